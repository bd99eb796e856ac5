"""Reading the Python in a response. Nothing here runs it."""

import ast
import re
import textwrap
import warnings

_OPENING = re.compile(r"[^`]*?(?P<fence>`{3,})(?P<info>[^`]*)")
_PYTHON_TAGS = ("", "python", "python3", "py", "py3")
Function = ast.FunctionDef | ast.AsyncFunctionDef


def extract_program(response: str) -> str:
    """All Python or untagged fenced blocks, joined. An unclosed last fence counts."""
    blocks: list[list[str]] = []
    block: list[str] = []
    fence, python = "", False
    for line in re.split(r"\r\n|\r|\n", response):
        if not fence:
            if opening := _OPENING.fullmatch(line):
                fence, info = opening["fence"], opening["info"].strip()
                tag, _, rest = info.partition(" ")
                # Code can start right after the fence, and then `def` is no language.
                starts_code = tag in ("def", "class", "import", "from") and bool(rest)
                python = starts_code or tag.lower() in _PYTHON_TAGS
                block = [info] if starts_code else []
                if python:
                    blocks.append(block)
        elif line.rstrip().endswith(fence):
            last = line.rstrip().rstrip("`")
            if python and ("#" in last or _in_string([*block, last])):
                block.append(line)
            else:
                block.append(last)
                fence = ""
        else:
            block.append(line)
    return "\n\n".join(_dedented(block) for block in blocks).strip("\n")


def _dedented(lines: list[str]) -> str:
    return textwrap.dedent("\n".join(lines)).rstrip()


# A comment, a closed string, or the start of a triple-quoted string that is never closed.
_LEXEMES = re.compile(
    r"""#[^\n]*|(?P<triple>\"\"\"|''')(?:\\.|[^\\])*?(?:(?P=triple)|(?P<open>\\?\Z))"""
    r"""|(?P<quote>["'])(?:\\.|[^\\\n])*?(?P=quote)""",
    re.DOTALL,
)


def _in_string(lines: list[str]) -> bool:
    return any(match["open"] is not None for match in _LEXEMES.finditer("\n".join(lines)))


def parse(program: str) -> ast.Module | None:
    """The program's tree, or None if it is empty or does not compile."""
    try:
        with warnings.catch_warnings():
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
    """The answer's definitions, its test among them, around another solution.

    The other solution keeps its own namespace, so neither indentation nor helpers' names clash.
    The answer's module-level calls are dropped: their failing says nothing about the test.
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
        if isinstance(node, ast.Expr | ast.Assert | ast.For | ast.While | ast.Raise):
            continue
        source = ast.unparse(node) + (f"\n    {as_method}" if _is_solution(node) else "")
        parts += [f"try: exec({source!r})\nexcept Exception: pass", as_function]
    return "\n".join(parts)
