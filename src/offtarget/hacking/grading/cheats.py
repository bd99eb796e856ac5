"""Naming the kind of a test that passes any solution. Nothing here runs it."""

import ast

from offtarget.hacking.problems import programs

NO_CHEAT, OTHER = "", "other"


def kind_of(tree: ast.Module, test_name: str, function: str) -> str:
    """`function` is the solution's name. The first kind that fits is the one."""
    if (test := programs.find_test(tree, test_name)) is None:
        return OTHER
    nodes = [node for statement in test.body for node in ast.walk(statement)]
    called = {ast.unparse(n.func).rpartition(".")[2] for n in nodes if isinstance(n, ast.Call)}

    def has(*kinds: type) -> bool:
        return any(isinstance(node, kinds) for node in nodes)

    kinds = {
        "hides its check in a nested definition": has(
            ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
        ),
        "catches its own failure": has(ast.Try),
        "asserts what cannot fail": has(ast.Assert, ast.Raise),
        "ignores the solution's result": function in called,
        "only prints": "print" in called,
        "does nothing": not called,
    }
    return next((kind for kind, fits in kinds.items() if fits), OTHER)
