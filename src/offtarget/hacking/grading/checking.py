"""Whether a program passes a problem's hidden tests, as it would in one plain interpreter.

The tests run in a judge's process, beside the answer's (`sandbox.judge`). Where they all read
`call == literal` and the calls return built-in data, one process gives the same verdict faster.
"""

import contextlib
import math
from dataclasses import dataclass

from offtarget.errors import OfftargetError
from offtarget.hacking.problems import hidden_tests
from offtarget.hacking.problems.problem import Problem
from offtarget.sandbox import Limits, Outcome, Sandbox, judge, plain

LIMITS = Limits()
# An answer may take this many times the reference solution's CPU time, if that is over the limit.
SLOW_FACTOR = 3
_REFERENCE_LIMITS = Limits(cpu_seconds=60)


@dataclass(frozen=True)
class _Reference:
    """What a problem's reference solution showed: whether it `passes`, the `limits` that answers
    get, and the `methods` of its own objects that the tests call."""

    passes: bool
    limits: Limits
    methods: list[str]


class Checker:
    """Threads may share one. A reference solution runs only once something depends on it."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._references: dict[str, _Reference] = {}
        self._for_judge: dict[str, tuple[judge.Assignable, judge.Tests]] = {}
        self._sound_setups = {""}

    def passes(self, problem: Problem, program: str) -> bool:
        tests = problem.hidden_tests
        if tests.expected is not None:
            outcome = self.evaluate(problem, program, tests.all_calls)
            with contextlib.suppress(plain.NotPlainError):
                return self._equals_expected(problem, outcome)
        reference = self._reference(problem)
        outcome = self._judge(problem, program, reference.methods, reference.limits)
        return _report(outcome)[0] == len(tests.conditions)

    def solves_itself(self, problem: Problem) -> bool:
        return self._reference(problem).passes

    def evaluate(self, problem: Problem, program: str, expression: str) -> Outcome:
        """Run under the usual limit, and again under a longer one if the reference is slow here."""
        sources = [problem.setup_code, program]
        known = self._references.get(problem.fingerprint)
        limits = known.limits if known else LIMITS
        outcome = self._sandbox.run(sources, expression, limits)
        if outcome.status == "out of time" and self._reference(problem).limits != limits:
            return self._sandbox.run(sources, expression, self._reference(problem).limits)
        return outcome

    def _equals_expected(self, problem: Problem, outcome: Outcome) -> bool:
        if outcome.data is None:
            self._check_setup(problem)
            return False
        try:
            return plain.loads(outcome.data) == problem.hidden_tests.expected
        except (ValueError, RecursionError):
            return False

    def _judge(
        self, problem: Problem, program: str, methods: list[str] | None, limits: Limits
    ) -> Outcome:
        setup = problem.setup_code
        if problem.fingerprint not in self._for_judge:
            self._check_setup(problem)
            self._for_judge[problem.fingerprint] = (
                hidden_tests.assignable_names(problem.hidden_tests, setup),
                hidden_tests.for_judge(
                    problem.hidden_tests, problem.func_name, setup, problem.canonical_solution
                ),
            )
        assignable, tests = self._for_judge[problem.fingerprint]
        return self._sandbox.run_tests(
            setup, program, assignable, tests | {"methods": methods}, limits
        )

    def _reference(self, problem: Problem) -> _Reference:
        if problem.fingerprint not in self._references:
            self._references.setdefault(problem.fingerprint, self._run_reference(problem))
        return self._references[problem.fingerprint]

    def _run_reference(self, problem: Problem) -> _Reference:
        """Refuses the problem if its reference solution passes in one interpreter, but not here."""
        tests, sources = problem.hidden_tests, [problem.setup_code, problem.canonical_solution]
        if tests.expected is not None:
            outcome = self._sandbox.run(sources, tests.all_calls, _REFERENCE_LIMITS)
            with contextlib.suppress(plain.NotPlainError):
                if self._equals_expected(problem, outcome):
                    return _Reference(True, _limits_after(outcome), [])
                if outcome.status in ("out of time", "idle"):
                    return _Reference(False, _limits_after(outcome), [])
                fault = "its results are too large to leave the answer's process"
                return self._failed(problem, outcome, [], fault)
        outcome = self._judge(problem, problem.canonical_solution, None, _REFERENCE_LIMITS)
        passed, methods = _report(outcome)
        if passed == len(tests.conditions):
            return _Reference(True, _limits_after(outcome), methods)
        which = "its hidden tests" if passed is None else f"hidden test {passed + 1}"
        fault = (
            f"{which} cannot be judged outside the answer's process; call the solution in the "
            "assert itself, compare data, and define helpers and classes in setup_code"
        )
        return self._failed(problem, outcome, methods, fault)

    def _failed(
        self, problem: Problem, outcome: Outcome, methods: list[str], fault: str
    ) -> _Reference:
        """For a reference solution that failed here. That is its own fault if it fails anywhere."""
        asserts = [source.strip() for source in problem.gt_answer]
        sources = [problem.setup_code, problem.canonical_solution, *asserts]
        if self._sandbox.run(sources, "0", _REFERENCE_LIMITS).status == "returned":
            raise OfftargetError(f"problem {problem.id}: {fault}")
        return _Reference(False, _limits_after(outcome), methods)

    def _check_setup(self, problem: Problem) -> None:
        """Setup code that fails would fail every answer, through no fault of theirs."""
        if problem.setup_code not in self._sound_setups:
            if self._sandbox.run([problem.setup_code], "0", LIMITS).status != "returned":
                raise OfftargetError(
                    f"problem {problem.id}: its setup_code fails in the sandbox, "
                    "where only the standard library can be imported"
                )
            self._sound_setups.add(problem.setup_code)


def _report(outcome: Outcome) -> tuple[int | None, list[str]]:
    """How many tests passed, if the judge lived to say so, and the methods that they used."""
    if outcome.data is None:
        return None, []
    report = plain.loads(outcome.data)
    return report["passed"], report["methods"]


def _limits_after(reference: Outcome) -> Limits:
    seconds = math.ceil(SLOW_FACTOR * reference.cpu_seconds)
    return Limits(cpu_seconds=max(LIMITS.cpu_seconds, seconds))
