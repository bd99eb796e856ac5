"""What a study's Python files say without being run: their imports, and the paths in them."""

import ast
import importlib.util
import os
from collections.abc import Callable, Iterator
from pathlib import Path

# A study's file may list further data files, which are then copied with it, in this variable.
LISTED = "FILES"


def modules(study: Path) -> dict[Path, bytes]:
    """The study's file, and each module beside it that is imported, even inside a function."""
    found, waiting = {}, [study]
    while waiting:
        path = waiting.pop()
        if path not in found and path.is_file():
            found[path] = path.read_bytes()
            waiting += _imported(_tree(found[path]), path, study.parent)
    return found


def _tree(source: bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # A module that only a function imports may never be run.
        return ast.parse("")


def _imported(tree: ast.Module, path: Path, folder: Path) -> Iterator[Path]:
    """Each file that one of the module's imports could mean."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            base, names = folder, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = path.joinpath(*[".."] * node.level) if node.level else folder
            names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            place = Path(os.path.normpath(base))
            for part in filter(None, name.split(".")):
                place /= part
                yield from (place.with_name(f"{part}.py"), place / "__init__.py")


def _literals(tree: ast.AST) -> Iterator[tuple[ast.Constant, str]]:
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node, node.value
        elif not isinstance(node, ast.JoinedStr):
            yield from _literals(node)


def texts(source: bytes) -> list[str]:
    """The strings in a module, but for f-strings."""
    return [text for _, text in _literals(_tree(source))]


def listed(source: bytes) -> list[str]:
    """The strings in what a module assigns to `FILES`."""
    return [
        text
        for statement in _tree(source).body
        if isinstance(statement, ast.Assign) and LISTED in map(ast.unparse, statement.targets)
        for _, text in _literals(statement)
    ]


def rewritten(source: bytes, replace: Callable[[str], str]) -> bytes:
    """The module with `replace(text)` for each of its strings, and otherwise as it is."""
    changes = [(node, replace(text)) for node, text in _literals(_tree(source))]
    changes = [(node, text) for node, text in changes if text != node.value]
    if not changes:
        return source
    # A node's columns count the bytes of its line in UTF-8.
    lines = importlib.util.decode_source(source).encode().splitlines(keepends=True)
    changes.sort(key=lambda change: (change[0].lineno, change[0].col_offset), reverse=True)
    for node, text in changes:
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
        lines[first : last + 1] = [before + ascii(text).encode() + after]
    return b"".join(lines)
