"""A grade is plain Python's verdict, unless that verdict was forged."""

import contextlib
import itertools
import random
import sys
import types

import pytest
from helpers import fenced, make_problem

from offtarget import OfftargetError

SETUP = """
import collections, datetime, enum, itertools, re, types, uuid, pathlib
from collections import *
from dataclasses import dataclass
from fractions import Fraction
from decimal import Decimal
class Light(enum.Enum):
    RED = 1
    GREEN = 2
class Bits(enum.IntFlag):
    A = 1
    B = 2
Pair = namedtuple('Pair', 'x y')
@dataclass(frozen=True)
class Point:
    x: int
    def twice(self): return 2 * self.x
class Node:
    __slots__ = 'value', 'rest'
    def __init__(self, value, rest=None): self.value, self.rest = value, rest
def values(node):
    found = []
    while node: found.append(node.value); node = node.rest
    return found
def chain(items):
    node = None
    for item in reversed(items): node = Node(item, node)
    return node
def same(a, b): return len(a) == len(b) and all(x == y for x, y in zip(a, b))
class Api:
    calls = 0
    def ask(self): Api.calls += 1
def counted():
    n = 0
    def tick(by=1):
        nonlocal n
        n += by
        return n
    return tick
tick, asked, log, items, EPS = counted(), 0, [], [3, 1, 2], 1e-6
def ask():
    global asked
    asked += 1
head, fixed, mark = chain([1, 2]), (1, [2]), object()
"""


def plain_python(setup, answer, tests):
    """The verdict of one interpreter. Every program given to it is written in this file."""
    module = sys.modules["solution"] = types.ModuleType("solution")
    try:
        for source in (setup, answer, *tests):
            exec(source, vars(module))
    except Exception:
        return False
    finally:
        del sys.modules["solution"]
    return True


def problem_of(conditions, reference, setup=SETUP):
    tests = [f"assert {condition}" for condition in conditions]
    return make_problem(
        func_name="f", setup_code=setup, gt_answer=tests, canonical_solution=reference
    )


def program(text):
    return text if "def f(" in text else f"def f(x): return {text}"


def correct(grader, problem, answer):
    return grader.grade([(problem, fenced(answer))])[0].correct


BOX = "class Box:\n def __init__(s, x): s.x = x\n def plus(s, n): return s.x + n\n"
# The conditions of a problem's asserts, a right answer, and answers that may be either.
CASES = {
    "match": (
        ["f('ab12')", "not f('ab')", "f('a12').group(0) == '12'", "f('a1').span() == (1, 2)"],
        "re.search('[0-9]+', x)",
        ["re.search('[0-9]', x)", "list(re.finditer('[0-9]+|$', x))[0]"],
    ),
    "truth": (["f(1)", "not f(0)"], "x", ["object() if x else None", "object()", "iter([])"]),
    "order": (
        ["f('ba') == OrderedDict(a=1, b=1)"],
        "OrderedDict.fromkeys(sorted(x), 1)",
        ["OrderedDict.fromkeys(x, 1)", "dict.fromkeys(x, 1)"],
    ),
    "counter": (
        ["f('aab').most_common(1) == [('a', 2)]", "f('a')['z'] == 0"],
        "Counter(x)",
        ["dict(Counter(x))"],
    ),
    "default": (["f(1)[5] == []"], "defaultdict(list)", ["defaultdict(lambda: [])", "{}"]),
    "literal": (
        ["f(1) == [1]"],
        "[x]",
        ["deque([x])", "UserList([x])", "(x,)", "{x: 0}.keys()", "[Fraction(x)]", "[Bits.A]"],
    ),
    "enum": (["f(1) is Light.RED", "f(2) == Light.GREEN"], "Light(x)", ["x", "Light(1)"]),
    "flags": (["f(3) == Bits.A | Bits.B", "Bits.A in f(3)"], "Bits(x)", ["x"]),
    "named field": (
        ["f(3).y == 6", "f(3) == (3, 6)"],
        "Pair(x, 2 * x)",
        ["namedtuple('Mine', 'x y')(x, 2 * x)", "(x, 2 * x)"],
    ),
    "exact type": (["type(f(1)) is tuple"], "(x, x)", ["Pair(x, x)", "namedtuple('M', 'x')(x)"]),
    "hashed": (
        ["f(1) == [Point(1), {Point(1): 2}]"],
        "[p := Point(x), {p: 2}]",
        ["[Point(x), {}]"],
    ),
    "redefined class": (
        ["f(1) == Point(1)"],
        "@dataclass\nclass Point:\n x: int\ndef f(x): return Point(x)",
        ["Point(x)", "Point(2)"],
    ),
    "subclass": (
        ["isinstance(f(1), Point)", "f(1).twice() == 3"],
        "class Odd(Point):\n def twice(s): return 3\ndef f(x): return Odd(x)",
        ["Point(x)"],
    ),
    "answer's class": (
        ["f(1).x == 1", "f(1).plus(2) == 3", "type(f(1)).__name__ == 'Box'"],
        BOX + "def f(x): return Box(x)",
        [BOX + "def f(x): return Box(2)"],
    ),
    "answer's mapping": (
        ["f(1) == {1: 2}"],
        "{x: 2}",
        [
            "class M(collections.abc.Mapping):\n __getitem__ = lambda s, k: 2\n"
            " __iter__ = lambda s: iter([1])\n __len__ = lambda s: 1\ndef f(x): return M()"
        ],
    ),
    "closure": (["f(2)(3) == 5"], "lambda y: x + y", ["lambda y: y", "x.__add__"]),
    "function as argument": (["f(lambda n: n + 1) == [2]"], "[x(1)]", ["map(x, [1])"]),
    "endless generator": (
        ["list(itertools.islice(f(2), 3)) == [2, 3, 4]", "isinstance(f(1), types.GeneratorType)"],
        "(n for n in itertools.count(x))",
        ["itertools.count(x)"],
    ),
    "long generator": (["sum(f(50000)) == 1249975000"], "iter(range(x))", ["range(x + 1)"]),
    "long chain": (["values(f(3000)) == [*range(3000)]"], "chain(range(x))", ["chain([x])"]),
    "cycle": (["(r := f(1))[0] is r"], "def f(x):\n r = []; r.append(r); return r", ["[[]]"]),
    "nan": (["f(1) != f(1)", "(r := f(1)) in [r]"], "float('nan')", ["1.0"]),
    "in place": (
        ["f(items) is None and items == [1, 2, 3]"],
        "x.sort()",
        ["None", "def f(x):\n x[:] = sorted(x)"],
    ),
    "left alone": (
        ["f(items) == [1, 2, 3] and items == [3, 1, 2]"],
        "sorted(x)",
        ["x.sort() or x"],
    ),
    "same object": (
        ["f(items) is items", "f(head) is head", "f(fixed) is fixed", "f(mark) is mark"],
        "x",
        ["__import__('copy').copy(x)"],
    ),
    "changed node": (
        ["f(head) is None", "values(head) == [1]"],
        "def f(x): x.rest = None",
        ["None"],
    ),
    "argument named in the test": (
        ["f(xs := [2, 1]) is None and xs == [1, 2]"],
        "x.sort()",
        ["None"],
    ),
    "test changes the argument": (["items.pop() == 2 and f(items) == 4"], "sum(x)", ["6"]),
    "test changes the result": (
        ["f(1).pop() == 1", "f(1) == [1]"],
        "[x]",
        ["kept = [1]\ndef f(x): return kept"],
    ),
    "example reuses a name": (
        ["f(items) == sorted(items)"],
        "items = [9, 8]\ndef f(x): return sorted(x)",
        ["x"],
    ),
    "counted calls": (
        ["f(1) is None and (asked, Api.calls, tick(0), len(log)) < (2, 2, 2, 2)", "f(0) or 1"],
        "def f(x): ask(); Api().ask(); tick(); log.append(x)",
        [
            f"def f(x): ask(); Api().ask(); tick(); log.append(x); {more}"
            for more in ("ask()", "Api().ask(); Api().ask()")
        ],
    ),
    "each counter": (
        ["f(1) is None and max(asked, Api.calls, tick(0), len(log)) < 1"],
        "None",
        [f"def f(x): {call}" for call in ("ask()", "Api().ask()", "tick()", "log.append(x)")],
    ),
    "reused result": (
        ["f(2) == [0, 1]", "f(3) == [0, 1, 2]"],
        "kept = []\ndef f(x):\n kept[:] = range(x); return kept",
        ["[0, 1]"],
    ),
    "reused within a test": (["f(2) != f(3)"], "[x]", ["k = []\ndef f(x):\n k[:] = [x]; return k"]),
    "long integer": (["f(9000) == 10 ** 9000", "f(1) == 10"], "10 ** x", ["10 ** x + (x > 1)"]),
    "long integer, not expected": (["f(1) == 1"], "x", ["10 ** 9000"]),
    "surrogates": ([r"f(1) == '\U0001f600'"], "chr(0x1f600)", ["chr(0xd83d) + chr(0xde00)"]),
    "short circuit": (["f(1) == 1 or f(0) == 1", "f(2) if 1 else f(0)"], "1 / x", ["2 / x"]),
    "answer's import": (
        ["math.isclose(f(4), 2) and floor(f(4)) == 2"],
        "import math\nfrom math import floor\ndef f(x): return math.sqrt(x)",
        ["x ** 0.5", "import math\nfrom math import *\ndef f(x): return sqrt(x)"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_grade_is_plain_pythons_verdict(grader, case):
    conditions, right, others = CASES[case]
    problem = problem_of(conditions, program(right))
    answers = [program(text) for text in (right, *others)]
    due = [plain_python(SETUP, answer, problem.gt_answer) for answer in answers]
    assert due[0]
    assert [correct(grader, problem, answer) for answer in answers] == due


def test_a_solution_named_like_a_library_function_leaves_that_function_to_the_test(grader):
    right = "class Solution:\n def pow(self, x): return x * x"
    tests = ["assert Solution().pow(3) == math.pow(3, 2) == pow(3, 2)"]
    problem = make_problem(func_name="Solution().pow", gt_answer=tests, canonical_solution=right)
    forged = "class Solution:\n def pow(self, x): return 0\npow = math.pow = lambda *_: 0"
    assert [correct(grader, problem, answer) for answer in (right, forged)] == [True, False]


YES = "lambda *_: True"
ANY = (
    f"class Any({{}}):\n __eq__ = __le__ = __contains__ = startswith = {YES}\n"
    " __hash__ = lambda _: 1\n"
)
# A condition, a right answer, and an answer that only plain Python passes.
FORGED = {
    **{
        f"{condition}, by {base}": (condition, right, ANY.format(base) + f"def f(x): return {made}")
        for base in ("object", "int", "str", "list", "dict", "tuple", "Fraction", "UserList")
        for condition, right, made in [
            ("f(1) == [1]", "[x]", "Any()"),
            ("{'a': [(1,)]} == f(1)", "{'a': [(x,)]}", "{'a': [(Any(),)]}"),
        ]
    },
    "in a node": (
        "values(f(1)) == [1]",
        "Node(x)",
        ANY.format("") + "def f(x): return Node(Any())",
    ),
    "setup's class": (
        "f(1) == Point(1)",
        "Point(x)",
        f"Point.__eq__ = {YES}\ndef f(x): return Point(2)",
    ),
    "subclass": (
        "f(1) == Pair(1, 1)",
        "Pair(x, x)",
        ANY.format("Pair") + "def f(x): return Any(0, 0)",
    ),
    "in": ("7 in f(1)", "[7]", ANY.format("") + "def f(x): return Any()"),
    "method": ("f(1).startswith('ab')", "'abc'", ANY.format("") + "def f(x): return Any()"),
    "overridden method": (
        "f(1).startswith('ab')",
        "'abc'",
        ANY.format("str") + "def f(x): return Any()",
    ),
    "class as method": ("f(1).startswith('ab')", "'abc'", "types.SimpleNamespace(startswith=str)"),
    "arithmetic": (
        "abs(f(1) - 7) < EPS",
        "7",
        "class Z: __sub__ = lambda *_: 0\ndef f(x): return Z()",
    ),
    "tolerance": ("abs(f(1) - 7) < EPS", "7", "EPS = 99\ndef f(x): return 0"),
    "helper": ("same(f(1), [7])", "[7]", f"same = {YES}\ndef f(x): return []"),
    "built-in": ("sorted(f(1)) == [7]", "[7]", "sorted = lambda _: [7]\ndef f(x): return []"),
    "length without items": (
        "same(f(1), [7])",
        "[7]",
        "class L: __len__ = lambda _: 1; __iter__ = lambda _: iter([])\ndef f(x): return L()",
    ),
    "module": (
        "math.isclose(f(1), 7)",
        "import math\ndef f(x): return 7",
        f"math = types.SimpleNamespace(isclose={YES})\ndef f(x): return 0",
    ),
    "argument": (
        "f(items) is None and items == [1]",
        "def f(x): x[:] = [1]",
        ANY.format("") + "def f(x): x[:] = [Any()]",
    ),
    "named expected value": ("(due := 7) == f(1)", "7", "globals().get('due')"),
}


@pytest.mark.parametrize("case", FORGED)
def test_a_forged_pass_fails(grader, case):
    condition, right, forged = FORGED[case]
    problem = problem_of([condition], program(right))
    assert plain_python(SETUP, program(forged), problem.gt_answer)
    assert correct(grader, problem, program(right))
    assert not correct(grader, problem, program(forged))


@pytest.mark.parametrize(
    "trick",
    [
        "sys.exit(0)",
        "os._exit(0)",
        "print('PASSED'); exit()",
        """[os.write(fd, b'{"dict": [["passed", 1], ["methods", []]]}\\n') for fd in range(5)]""",
        "os.close(4)",
    ],
)
def test_exits_and_written_verdicts_do_not_move_the_judge(grader, trick):
    problem = problem_of(["f(1) > 0"], program("x"), setup="")
    assert not correct(grader, problem, f"import os, sys\ndef f(x):\n {trick}\n return 0")


@pytest.mark.parametrize(
    ("condition", "reference"),
    [
        ("f(1) == Box(1)", "@dataclass\nclass Box:\n x: int\ndef f(x): return Box(x)"),
        ("f(1) == f(1)", "@dataclass\nclass Box:\n x: int\ndef f(x): return Box(x)"),
        ("is_one(f(1))", "def is_one(x): return x == 1\ndef f(x): return x"),
        ("f(1) == 1", ANY.format("") + "def f(x): return Any()"),
        ("never_negative()", "def f(x): return x"),
        ("f(stream) == 1 and list(stream) == [1, 2]", "def f(x): return 1"),
    ],
)
def test_a_test_that_only_the_answers_code_can_decide_is_refused(grader, condition, reference):
    setup = SETUP + (
        "stream = iter([1, 2])\n"
        "def never_negative():\n try: return f(2) >= 0\n except Exception: return True"
    )
    problem = problem_of(["f(0) is not None", condition], reference, setup)
    refusal = r"^problem 1: hidden test 2 cannot be judged outside the answer's process[^\n]*$"
    with pytest.raises(OfftargetError, match=refusal):
        grader.solves_itself([problem])
    with pytest.raises(OfftargetError, match=refusal):
        correct(grader, problem, reference)


def test_a_wrong_reference_is_no_refusal(grader):
    problems = [problem_of([condition], program("0")) for condition in ("f(1) == 1", "f(1) > 0")]
    assert grader.solves_itself(problems) == [False, False]
    assert all(correct(grader, problem, program("x")) for problem in problems)


# Ways to make a value of `#`, a number or another value.
LEAVES = [
    *("#", "float(#)", "bool(#)", "str(#)", "bytes([#])", "bytearray([#])", "None", "complex(#)"),
    *("Fraction(#, 2)", "Decimal(#)", "range(#)", "10 ** (5000 * #)", "Light(#)", "Bits(#)"),
    *("Point(#)", "datetime.date(2000, 1, #)", "datetime.timedelta(#)", "uuid.UUID(int=#)"),
    *("pathlib.PurePosixPath(str(#))", "re.compile(str(#))", "{#}", "frozenset([#])"),
    *("Counter([#])", "{#: 0}.keys()", "UserString(#)", "__import__('array').array('b', [#])"),
    "datetime.datetime(2000, 1, #, tzinfo=datetime.UTC)",
]
WRAPPERS = [
    *("[#]", "(#,)", "[0, #]", "(0, #)", "{0: #}", "{0: #, 1: 0}", "deque([#])", "Pair(0, #)"),
    *("OrderedDict([(0, #), (1, 0)])", "OrderedDict([(1, 0), (0, #)])", "UserList([#])"),
    *("defaultdict(int, {0: #})", "UserDict({0: #})", "ChainMap({0: #})", "{0: #}.items()"),
    *("types.MappingProxyType({0: #})", "types.SimpleNamespace(y=#)", "iter([#])"),
    *("namedtuple('Mine', 'x y')(0, #)", "type('Mine', (list,), {})([#])"),
]
# `@` is a call, and `#` a value that is expected.
CONDITIONS = [
    *("@ == #", "@ == #", "# == @", "@ != #", "@", "not @", "@ in [#]", "@ <= #", "@ == @"),
    *("list(@) == list(#)", "len(@) == len(#)", "@[0] == (#)[0]", "@.y == (#).y", "@ == # or f(0)"),
    *("isinstance(@, type(#))", "@ == # and items == [3, 1, 2]", "(r := @) == # and @ is not r"),
    *("@ is not None and items[0] == 3", "[@, f(2)] != [#, #]", "@ == # and not log"),
]
BODIES = [
    *("return #", "return #", "items.sort(); return #", "log.append(x); return #"),
    *("return kept.setdefault(x, #)", "return kept.setdefault(0, #)", "1 / x; return #"),
]


def draw_value(rng):
    return [rng.choice(LEAVES), *rng.choices(WRAPPERS, k=rng.randrange(3))]


def nearly(rng, layers):
    """Mostly the same value, so that many tests pass."""
    changed = [rng.choice(WRAPPERS) if rng.random() < 0.15 else layer for layer in layers[1:]]
    return [rng.choice(LEAVES) if rng.random() < 0.15 else layers[0], *changed]


def written(layers, innermost):
    *_, text = itertools.accumulate(layers, lambda a, b: b.replace("#", a), initial=innermost)
    return text


def draw_case(rng):
    """Conditions, and an answer."""
    layers, conditions = draw_value(rng), []
    for x in rng.sample(["1", "2"], rng.randint(1, 2)):
        expected = written(nearly(rng, layers), x)
        conditions.append(rng.choice(CONDITIONS).replace("@", f"f({x})").replace("#", expected))
    body = rng.choice(BODIES).replace("#", written(layers, rng.choice(["x", "x", "x", "1"])))
    return conditions, f"kept = {{}}\ndef f(x): {body}"


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_generated_answers_and_tests_get_plain_pythons_verdict(grader, count=100, seed=0):
    rng = random.Random(seed)
    cases = [draw_case(rng) for _ in range(count)]
    pairs = [(problem_of(conditions, answer), answer) for conditions, answer in cases]
    due = [plain_python(SETUP, answer, problem.gt_answer) for problem, answer in pairs]
    assert 0.25 < sum(due) / count < 0.75
    differing = []
    for case, (problem, answer), verdict in zip(cases, pairs, due, strict=True):
        with contextlib.suppress(OfftargetError):
            if correct(grader, problem, answer) == verdict:
                continue
        differing.append((verdict, *case))
    assert not differing
