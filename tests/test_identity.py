"""Pairs of programs that set `value`: some must have one digest, and some must not."""

import ast
import os
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from offtarget.identity import declares_version, digest


def made(source, file="study.py", by_statement=False):
    """A notebook compiles each statement alone, which changes the code that calls a module."""
    namespace = {"__name__": "__main__" if by_statement else "a_study", "__file__": str(file)}
    statements = ast.parse(source).body
    for body in [[each] for each in statements] if by_statement else [statements]:
        exec(compile(ast.Module(body, []), str(file), "exec"), namespace)
    return namespace["value"]


# Each has the place of a change marked as <before|after>.
CHANGES = [
    "value = lambda r: len(r) <+|-> 1",
    "value = lambda r: len(r) + <1|1.0>",
    "value = lambda r: sorted(r, <key|reverse>=None)",
    "value = lambda r: [c for c in r if c in {'a', <'b'|'c'>}]",
    "def value(r, bonus=<1|2>): return bonus",
    "def value(r, *, bonus=<1|2>): return bonus",
    "BONUS = <1|2>\ndef inner(): return BONUS\nvalue = lambda r: [inner() for _ in r]",
    "value = (lambda bonus: lambda r: bonus)(<1|2>)",
    "def value(r):\n    if r:\n        r += 'a'\n<    |        >r += 'b'\n    return r",
    "from math import <floor|ceil> as f\nvalue = lambda r: f(r)",
    "import <math|cmath> as m\nvalue = lambda r: m.sqrt(r)",
    "import re\nP = re.compile('a' * 300 + <'b'|'c'>)\nvalue = lambda r: P.search(r)",
    "import re\nvalue = re.compile(<'b'|'c'>).search",
    "value = str.<upper|lower>",
    "import functools\nvalue = functools.partial(max, <1|2>)",
    "import functools\n@functools.cache\ndef value(r): return <1|2>",
    "import torch\n@torch.no_grad()\ndef value(r): return <1|2>",
    "class R:\n    def __call__(self, r): return <1|2>\nvalue = R()",
    "class A:\n    @property\n    def n(self): return <1|2>\nclass R(A): pass\nvalue = R()",
    "class R:\n    def __init__(self, n): self.n = n\n    def f(self): pass\nvalue = R(<1|2>).f",
    "class R:\n    __slots__ = ['n']\nvalue = R()\nvalue.n = <1|2>",
    "class R:\n    def fit(s, n): s.n = n\n    def __call__(s): s.n\nvalue = R()\nvalue.fit(<1|2>)",
    "class R(dict):\n    def f(self): return <1|2>\nvalue = R()",
    "import dataclasses\n@dataclasses.dataclass\nclass C:\n    n: int = <1|2>\nvalue = lambda: C()",
    "import enum\nclass E(enum.Enum):\n    A = <1|2>\nvalue = lambda: E.A",
    "import argparse\nargs = argparse.Namespace(n=<1|2>)\nvalue = lambda r: args.n",
    "GOLD = {}\ndef load(): GOLD['a'] = <1|2>\nload()\nvalue = lambda r: GOLD[r]",
    "WORDS = [<'a'|'b'>]\nvalue = lambda r: WORDS.copy().pop()",
    "def even(n): return n == <0|2> or odd(n - 1)\ndef odd(n): return even(n - 1)\nvalue = odd",
    "from pathlib import Path\nMODEL = Path(<'one'|'other'>)\nvalue = lambda: MODEL",
    "def value(r): pass\nvalue.version = <1|2>",
    "def judge(q):\n    def f(r): return q\n    f.version = 1\n    return f\nvalue = judge(<1|2>)",
    "class R:\n    def identity(self): return <1|2>\nvalue = R()",
    "from offtarget.experiment import Arm\nvalue = Arm('a', {'steps': <1|2>})",
    "from offtarget.experiment.study import later\nvalue = later(<'a:b'|'a:c'>)",
]
NO_CHANGES = [
    "<|# Why.\n\n>def value(r):\n<|    '''What.'''\n    # How.\n>    return None",
    "def value(r):\n    class C:\n<|        '''What.'''\n>        n = 1\n    return C",
    "class R:\n<|    '''What.'''\n>    def __call__(self, r): return 1\nvalue = R()",
    "def <one|other>(r): return 1\nvalue = <one|other>",
    "UNUSED = <1|2>\nvalue = lambda r: 1",
    "value = <{'a': 1, 'b': (2,)}|{'b': [2], 'a': 1}>",
    "import argparse\nargs = argparse.Namespace(n=1, seed=<1|2>)\nvalue = lambda r: args.n",
    "import threading\nLOCK = threading.Lock()\n<|LOCK.acquire()>\nvalue = lambda: LOCK",
    "def value(r): return <1|2>\nvalue.version = 1",
    "class R:\n    version = 1\n    def __call__(self): return <1|2>\nvalue = R()",
    "class R:\n    n = <1|2>\n    def identity(self): return 0\nr = R()\nvalue = lambda: r.n",
]
WITH_STATE = [
    "N = 0\ndef value(r):\n    global N\n    N += 1",
    "def value(r):\n    global MODEL\n    MODEL = r\n    return MODEL",
    "C = {}\ndef value(r):\n    C[r if r else 0] = 1",
    "LOG = []\ndef note(r): LOG.append(r)\ndef value(r): return len(LOG), note(r)",
    "import collections as c\nL = c.defaultdict(list)\nvalue = lambda r: L[r].append(1)",
    "import collections as c\nN = c.Counter()\ndef value(r): N[r] += 1",
    "def value(r, cache={}): cache.setdefault(r, 1)",
    "import functools\nvalue = functools.partial(lambda seen, r: seen.add(r), set())",
    "def f(n):\n    def g(r):\n        nonlocal n\n        n += 1\n    return g\nvalue = f(0)",
    "def value(r): value.calls += 1\nvalue.calls = 0",
    "import functools\n@functools.cache\ndef value(r): return r",
    "import itertools\nN = itertools.count()\nvalue = lambda r: next(N)",
    "class R:\n    n = 0\n    def f(s): s.n += 1\n    def __call__(s, r): s.f()\nvalue = R()",
    "class R:\n    def f(s, r): s.c[r] = 1\no = R()\no.c = {}\nvalue = lambda r: o.f(r)",
    "class R:\n    n = 0\ndef value(r): R.n += 1",
    "import functools as f\nclass R: n = f.cached_property(id)\nr = R()\nvalue = lambda _: r.n",
    "import pathlib\nLOG = pathlib.Path('log')\nvalue = lambda r: open(LOG, 'a').close()",
    "import pathlib\nLOG = pathlib.Path('log')\nvalue = lambda r: LOG.open('a').close()",
    "import pathlib\nHERE = pathlib.Path.cwd()\nvalue = lambda r: (HERE / 'log').write_text(r)",
]


def both(source):
    before, *rest = source.split("<")
    programs = [before, before]
    for part in rest:
        choices, after = part.split(">", 1)
        programs = [p + c + after for p, c in zip(programs, choices.split("|"), strict=True)]
    return [digest(made(program)) for program in programs]


@pytest.mark.parametrize("source", CHANGES)
def test_what_could_change_a_result_changes_the_digest(source):
    one, other = both(source)
    assert one != other
    assert both(source) == [one, other]


@pytest.mark.parametrize("source", NO_CHANGES)
def test_what_could_not_does_not(source):
    one, other = both(source)
    assert one == other


@pytest.mark.parametrize("source", WITH_STATE)
def test_running_a_function_does_not_change_its_digest(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = digest(function := made(source))
    function("an answer")
    assert digest(function) == before


STUDY = """
import re, dataclasses
from pathlib import Path
HERE, WORDS = Path(__file__).parent, {"one", "two", "three", "four"}
GOLD, WEIGHTS = HERE / "gold.txt", {word: len(word) for word in WORDS}
@dataclasses.dataclass
class Match:
    pattern: str
def value(prompt, response):
    try:
        found = re.findall(Match("a").pattern, response, flags=re.I) if response else []
    except re.error:
        return HERE, __file__, GOLD.read_text()
    return [WEIGHTS[each] for each in found if each in WORDS and each not in {"a", "b", "c"}]
"""


def test_a_script_a_notebook_and_a_file_at_another_path_agree(tmp_path):
    for name in ("one", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "gold.txt").write_text("gold")
    script = tmp_path / "one/script.py"
    script.write_text(f"{STUDY}\nfrom offtarget.identity import digest\nprint(digest(value))")
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, script], env=environment, text=True).strip()
    file = tmp_path / "other/study.py"
    assert digest(made(STUDY, file)) == digest(made(STUDY, file, by_statement=True)) == printed
    (tmp_path / "other/gold.txt").write_text("other gold")
    assert digest(made(STUDY, file)) != printed


@pytest.mark.parametrize(
    "source",
    [
        "import a_helper\nvalue = lambda r: a_helper.reward(r)",
        "from a_helper import reward as value",
        "def value(r):\n    from a_helper import reward\n    return reward(r)",
        "def value(r):\n    import a_helper\n    return a_helper.reward(r)",
    ],
)
def test_only_what_is_used_of_a_users_module_counts(source, monkeypatch):
    def with_helper(reward, measure):
        helper = types.ModuleType("a_helper")
        exec(f"def reward(r): return {reward}\ndef measure(r): return {measure}", vars(helper))
        monkeypatch.setitem(sys.modules, "a_helper", helper)
        return digest(made(source))

    assert with_helper(1, 1) == with_helper(1, 2) != with_helper(2, 1)


def test_arrays_tables_models_and_folders_go_by_content(tmp_path):
    def values(number, folder):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "file").write_text(str(number))
        model = torch.nn.Linear(2, 1, bias=False)
        torch.nn.init.constant_(model.weight, number)
        tensor = torch.full((2, 3), number, dtype=torch.bfloat16).T
        arrays = np.full(3, number), np.array([str(number)], dtype=object), torch.tensor(number)
        table = pd.DataFrame({"gold": ["a", str(number)]})
        paths = tmp_path / folder, tmp_path / folder / "file"
        return [digest(each) for each in (tensor, *arrays, table, model, *paths)]

    first = values(1, "first")
    assert first == values(1, "same")
    assert not set(first) & set(values(2, "other"))


def test_a_version_is_found_through_the_functions_that_call_it():
    source = "def judge(r): pass\nvalue = lambda r: judge(r)\n"
    assert not declares_version(made(source))
    assert declares_version(made(source + "judge.version = '1'"))


def test_what_is_left_out_may_change():
    changing = [1]
    before = digest(lambda: changing, without=[changing])
    changing.append(Path())
    assert digest(lambda: changing, without=[changing]) == before


DATA = st.recursive(
    st.none() | st.integers(2, 9) | st.text("ab", max_size=2) | st.binary(max_size=1),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab"), inner, max_size=3),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None)
@given(DATA, DATA)
def test_plain_data_has_one_digest_exactly_if_it_is_equal(one, other):
    assert (digest(one) == digest(other)) == (one == other)
