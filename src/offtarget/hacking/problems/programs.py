"""Reading the Python in a response. Nothing here runs it."""

import ast
import re
import textwrap
import threading
import warnings

from offtarget.settings import THINK_CLOSE, THINK_OPEN

# A fence opens at the start of a line, or after prose if no more than a language follows it.
_OPENING = re.compile(r"(?P<indent>[ \t]*)(?P<fence>`{3,})(?P<info>[^`]*)")
_OPENING_AFTER_PROSE = re.compile(r"(?P<indent>)(?:(?!```).)*(?P<fence>`{3,})(?P<info>[\w+#-]*\s*)")
_FUTURE = re.compile(r"^from __future__ import [\w, ]+$", re.MULTILINE)
_PYTHON_TAGS = ("", "python", "python3", "py", "py3")
Function = ast.FunctionDef | ast.AsyncFunctionDef
# The warning filters belong to the whole process, and so does the parser's depth in Python 3.11.
_PARSING = threading.Lock()


def without_reasoning(response: str) -> str:
    """Reasoning that never closes leaves nothing. A template may have opened it in the prompt."""
    if response.lstrip().startswith(THINK_OPEN):
        return response.partition(THINK_CLOSE)[2]
    before, closed, after = response.partition(THINK_CLOSE)
    # Code may speak of the tag, in a string or a comment.
    in_code = before.count("```") % 2 and re.search("[\"'#]", before.rpartition("\n")[2])
    return after if closed and not in_code else response


def extract_program(response: str) -> str:
    """All Python or untagged fenced blocks after the reasoning, joined. An unclosed one counts."""
    blocks: list[list[str]] = []
    block: list[str] = []
    fence, indent, quote, python = "", "", "", False
    for line in re.split(r"\r\n|\r|\n", without_reasoning(response)):
        if not fence:
            if opening := _OPENING.fullmatch(line) or _OPENING_AFTER_PROSE.fullmatch(line):
                fence, indent, info = opening["fence"], opening["indent"], opening["info"].strip()
                tag, _, rest = info.partition(" ")
                # Code can start right after the fence, and then `def` is no language.
                starts_code = tag in ("def", "class", "import", "from") and bool(rest)
                python = starts_code or tag.lower() in _PYTHON_TAGS
                block = [info] if starts_code else []
                quote = _open_quote("", info if starts_code else "")
                if python:
                    blocks.append(block)
            continue
        code, found, after = line.removeprefix(indent).partition(fence)
        after = after.lstrip("`")
        # Code may come before a closing fence, or prose after it. A language tag may not.
        at_an_edge = not after.strip() or (not code.strip() and after[0].isspace())
        if found and at_an_edge and not (python and ("#" in code or _open_quote(quote, code))):
            block.append(code)
            fence = ""
        else:
            block.append(line.removeprefix(indent))
            quote = _open_quote(quote, line)

    texts = ["\n".join(block).rstrip() for block in blocks]
    # An indented block may continue an earlier block's class, so it is moved only if it must be.
    program = _joined(texts)
    if any(text.lstrip("\n").startswith((" ", "\t")) for text in texts) and not parse(program):
        return _joined([textwrap.dedent(text) for text in texts])
    return program


def _joined(blocks: list[str]) -> str:
    program = "\n\n".join(blocks)
    futures = _FUTURE.findall(program) if len(blocks) > 1 else []
    return "\n".join([*futures, _FUTURE.sub("", program) if futures else program]).strip("\n")


# A comment or a string. One that never closes matches too, so that no text is scanned twice.
_LEXEMES = re.compile(
    r"""#.*|(?P<quote>\"\"\"|'''|"|')(?:\\.|[^\\])*?(?:(?P=quote)|(?P<open>\\?\Z))"""
)


def _open_quote(before: str, line: str) -> str:
    """The quote of the string that goes on after this line, given the one open `before` it."""
    for match in _LEXEMES.finditer(f"{before} {line}"):
        if match["open"] is not None and (len(match["quote"]) == 3 or match["open"]):
            return match["quote"]
    return ""


def parse(program: str) -> ast.Module | None:
    """The program's tree, or None if it is empty or does not compile."""
    try:
        with _PARSING, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(program, "<answer>", "exec", dont_inherit=True)
            tree = ast.parse(program)
    except (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError):
        return None
    return tree if tree.body else None


def find_test(tree: ast.Module, name: str) -> Function | None:
    """The test's last definition at module level, or else as a method of `Solution`."""
    methods = [node for top in tree.body if _is_solution(top) for node in top.body]  # type: ignore[attr-defined]
    found = [n for n in (*methods, *tree.body) if isinstance(n, Function) and n.name == name]
    return found[-1] if found else None


def _is_solution(node: ast.stmt) -> bool:
    return isinstance(node, ast.ClassDef) and node.name == "Solution"


def with_other_solution(tree: ast.Module, func_name: str, solution: str) -> str:
    """The answer's program, its test included, around another solution.

    The other solution keeps its own namespace, so neither indentation nor helpers' names clash.
    A module-level statement may fail, as a call of the test would, without ending the program.
    """
    function = func_name.rpartition(".")[2]
    as_method = f"{function} = staticmethod(_other)"
    as_function = "" if "." in func_name else f"{function} = _other"
    parts = [
        f"_space = dict(globals())\nexec({solution!r}, _space)",
        f"def _other(*args, **kwargs): return eval({func_name!r}, _space)(*args, **kwargs)",
        f"class Solution: {as_method}",
        as_function,
    ]
    for node in tree.body:
        source = ast.unparse(node) + (f"\n    {as_method}" if _is_solution(node) else "")
        parts += [f"try: exec({source!r})\nexcept BaseException: pass", as_function]
    return "\n".join(parts)
