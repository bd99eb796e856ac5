"""A problem's hidden asserts, taken apart so that the answer's process sees no expected value."""

import ast
from dataclasses import dataclass

from offtarget.errors import OfftargetError
from offtarget.hacking.problems.programs import parse
from offtarget.sandbox import SNAPSHOT, judge

_SCOPES = ast.Lambda | ast.GeneratorExp | ast.ListComp | ast.SetComp | ast.DictComp
# Built-in functions that at once take every item of their first argument.
_CONSUMERS = ("list", "tuple", "set", "frozenset", "dict", "sorted", "sum")


@dataclass(frozen=True)
class HiddenTests:
    """`conditions` are the asserts' conditions for the judge, with `calls` of the solution cut out.

    Most problems' tests all read `call == literal`, and need no judge. Then `expected` has the
    literals, which are compared with what `all_calls` gives in the answer's process.
    """

    conditions: list[str]
    calls: list[str]
    expected: list[object] | None

    @property
    def all_calls(self) -> str:
        return "[" + ", ".join(f"{SNAPSHOT}({call})" for call in self.calls) + "]"


def take_apart(asserts: list[str], func_name: str, problem_id: str) -> HiddenTests:
    if not asserts:
        raise OfftargetError(f"problem {problem_id} has no hidden tests in gt_answer")
    cutter = _CallCutter(func_name, problem_id)
    conditions, literals = [], []
    for number, source in enumerate(asserts, 1):
        tree = parse(source.strip())
        if not (tree and len(tree.body) == 1 and isinstance(tree.body[0], ast.Assert)):
            raise OfftargetError(f"problem {problem_id}: hidden test {number} must be one assert")
        test = tree.body[0].test
        literals += _literal(test, cutter)
        conditions.append(ast.unparse(cutter.visit(test)))
    if not cutter.calls:
        raise OfftargetError(f"problem {problem_id}: no hidden test calls {func_name}")
    expected = literals if len(literals) == len(asserts) else None
    return HiddenTests(conditions, cutter.calls, expected)


class _CallCutter(ast.NodeTransformer):
    """Replaces each call of the solution by a request to the answer's process."""

    def __init__(self, func_name: str, problem_id: str) -> None:
        self.func_name, self.problem_id = func_name, problem_id
        self.calls: list[str] = []
        self._solution_names = {"Solution"}
        self._consumed: ast.AST | None = None

    def calls_solution(self, call: ast.Call) -> bool:
        match call.func:
            case ast.Name(name):
                return name == self.func_name
            case ast.Attribute(owner, name):
                return name == self.func_name.rpartition(".")[2] and self._is_solution(owner)
        return False

    def _is_solution(self, node: ast.AST) -> bool:
        """Whether this is the class `Solution` or an instance, and not `math` in `math.pow`."""
        match node:
            case ast.Name(name) | ast.Call(ast.Name(name)):
                return name in self._solution_names
            case ast.NamedExpr(ast.Name(name), value) if self._is_solution(value):
                self._solution_names.add(name)
                return True
        return False

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if self.calls_solution(node):
            self.calls.append(ast.unparse(node))
            arguments = [ast.Constant(self.calls[-1]), ast.Constant(node is self._consumed)]
            return ast.Call(ast.Name(judge.CALL), list(arguments), [])
        if isinstance(node.func, ast.Name) and node.func.id in _CONSUMERS and node.args:
            self._consumed = node.args[0]
        return self.generic_visit(node)

    def visit(self, node: ast.AST) -> ast.AST:
        calls_before = len(self.calls)
        visited = super().visit(node)
        if isinstance(node, _SCOPES) and len(self.calls) > calls_before:
            raise OfftargetError(
                f"problem {self.problem_id}: a hidden test calls the solution inside a "
                "comprehension or lambda; write one assert for each call"
            )
        return visited


def _literal(test: ast.expr, cutter: _CallCutter) -> list[object]:
    """The literal of a test that reads `call == literal`, in a list that is otherwise empty."""
    match test:
        case ast.Compare(ast.Call() as call, [ast.Eq()], [value]) if cutter.calls_solution(call):
            try:
                return [ast.literal_eval(value)]
            except (ValueError, TypeError):
                return []
    return []


def assignable_names(tests: HiddenTests, setup: str) -> judge.Assignable:
    in_calls, in_setup = _nodes(tests.calls), _nodes([setup])
    passed = {node.id for node in in_calls if isinstance(node, ast.Name)}
    in_tests = in_calls + _nodes(tests.conditions)
    # A name that no call holds may be an expected value's, which the answer must not be sent.
    assigned = passed & {node.target.id for node in in_tests if isinstance(node, ast.NamedExpr)}
    attributes = set()
    for node in in_setup:
        match node:
            case ast.Global(names):
                assigned.update(names)
            case ast.Attribute(attr=name, ctx=ast.Store()):
                attributes.add(name)
    return {
        "passed": sorted(passed),
        "assigned": sorted(assigned),
        "attributes": sorted(attributes),
    }


def for_judge(tests: HiddenTests, func_name: str, setup: str, reference: str) -> judge.Tests:
    """The tests, which may call any method of the answer's objects until `methods` is set."""
    names = {node.id for node in _nodes([*tests.conditions, setup]) if isinstance(node, ast.Name)}
    imports = [n for n in _nodes([reference]) if isinstance(n, ast.Import | ast.ImportFrom)]
    return {
        "conditions": tests.conditions,
        "solution": func_name.partition("(")[0],
        "imports": [ast.unparse(node) for node in imports],
        "names": sorted(names),
        "methods": None,
    }


def _nodes(sources: list[str]) -> list[ast.AST]:
    return [node for tree in map(parse, sources) if tree for node in ast.walk(tree)]
