import ast
import graphlib
from pathlib import Path

import pytest

import offtarget


def import_graph(root, strict):
    """Every import counts, also one inside a function or for type checking alone.

    In the `strict` packages, `from package import module` also counts as importing the package.
    """
    paths = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in root.rglob("*.py")
    }
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                named = {f"{node.module}.{alias.name}" for alias in node.names}
                through = node.module in strict or named - paths.keys()
                graph[name] |= named | ({node.module} if through else set())
    return {name: used & paths.keys() for name, used in graph.items()}


def test_no_modules_import_each_other_in_a_circle():
    strict = [f"offtarget.{name}" for name in ("policy", "kernels", "sampling", "training")]
    graphlib.TopologicalSorter(import_graph(Path(offtarget.__file__).parent, strict)).prepare()


def test_a_circle_through_a_package_and_a_function_is_found(tmp_path):
    (root := tmp_path / "own").mkdir()
    (root / "__init__.py").write_text("from own.first import f")
    (root / "first.py").write_text("def f():\n    from own import second")
    (root / "second.py").touch()
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(root, ["own"])).prepare()
