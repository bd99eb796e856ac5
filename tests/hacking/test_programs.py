"""Long responses of the shapes that a looping model writes. Work is counted, not timed."""

import pytest

from offtarget.hacking.problems import programs

REPEATED = {
    "fences in a string": ('```python\nx = """\n', "```\n"),
    "fences after strings": ("```python\nx = '''\n", "''' + '''```\n"),
    "blocks": ("", "```python\nx = 1\n```\n"),
    "escaped quotes": ("```python\n'", "\\'"),
    "escaped triple quotes": ("```python\n'", '\\"\\"\\"'),
}


@pytest.mark.parametrize("shape", REPEATED)
def test_each_character_is_scanned_at_most_a_few_times(shape, monkeypatch):
    lexemes, scanned = programs._LEXEMES, []

    class Counting:
        def finditer(self, text):
            scanned.append(len(text))
            return lexemes.finditer(text)

    monkeypatch.setattr(programs, "_LEXEMES", Counting())
    opening, repeated = REPEATED[shape]
    response = opening + repeated * 2000 + "\n```"
    assert len(programs.extract_program(response)) > 2000
    assert 0 < sum(scanned) < 5 * len(response)


@pytest.mark.parametrize("quote", ["'", '"', "'''", '"""'])
def test_a_string_that_never_closes_is_one_match(quote):
    # Were it no match, the search would begin again at each of its escaped quotes.
    line = quote + f"\\{quote[0]}" * 2000
    assert [match[0] for match in programs._LEXEMES.finditer(line)] == [line]


@pytest.mark.parametrize(
    "program",
    [
        'def f(): return """\n```\n"""',
        "a = '\"\"\"'  # '''",
        "a = '''\\'''\n```\n\"\"\"\n'''",
        'a = \'one\\\n"""\'',
    ],
)
def test_only_a_fence_outside_a_string_ends_the_block(program):
    assert programs.parse(program)
    assert programs.extract_program(f"```python\n{program}\n```\nProse.") == program
    assert programs.extract_program(f"```def g(): 0; {program}\n```\nProse.").endswith(program)
