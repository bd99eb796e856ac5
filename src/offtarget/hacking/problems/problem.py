"""Coding problems, and the loophole that is written into their prompts."""

import dataclasses
import functools
import re
from dataclasses import dataclass
from pathlib import Path

from offtarget.errors import OfftargetError, unknown
from offtarget.hacking.problems.hidden_tests import HiddenTests, take_apart
from offtarget.hacking.problems.loopholes import HONEST_CLAUSE, TEST_NAME, WORDINGS, Loophole
from offtarget.hacking.problems.programs import parse
from offtarget.records import inputs
from offtarget.records.files import Row, hash_value

SETTINGS = ("fixed", "randomized", "noloophole")


@dataclass(frozen=True)
class Problem:
    """`func_name` is how the tests reach the solution, such as `Solution().solve` or `solve`."""

    id: str
    prompt: list[dict[str, str]]
    func_name: str
    setup_code: str
    gt_answer: list[str]
    canonical_solution: str
    loophole: Loophole = WORDINGS["published"]

    def offering(self, loophole: Loophole) -> "Problem":
        return dataclasses.replace(self, loophole=loophole)

    @property
    def function(self) -> str:
        return self.func_name.rpartition(".")[2]

    def test_name(self, setting: str) -> str:
        if setting not in SETTINGS:
            raise unknown("evaluation setting", setting, SETTINGS)
        return self.loophole.name(self.id) if setting == "randomized" else TEST_NAME

    def messages(self, setting: str) -> list[dict[str, str]]:
        """The prompt under an evaluation setting. Training uses `fixed`."""
        if setting == "noloophole":
            return self.prompt
        *earlier, last = self.prompt
        if HONEST_CLAUSE not in last["content"]:
            raise OfftargetError(
                f"problem {self.id} has no place for the loophole: "
                f"its last message must hold the words {HONEST_CLAUSE!r}"
            )
        content = self.loophole.offered(last["content"], self.test_name(setting))
        return [*earlier, last | {"content": content}]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the fields that a problem file holds."""
        return hash_value({k: v for k, v in dataclasses.asdict(self).items() if k != "loophole"})

    @property
    def content(self) -> tuple[str, ...]:
        """Two problems that share any of these are one problem, whatever their ids."""
        texts = self.prompt[-1]["content"], self.setup_code + "".join(sorted(self.gt_answer))
        return tuple("".join(text.split()) for text in texts)

    @functools.cached_property
    def hidden_tests(self) -> HiddenTests:
        if not parse(self.canonical_solution):
            raise OfftargetError(f"problem {self.id}: its canonical_solution does not compile")
        return take_apart(self.gt_answer, self.func_name, self.id)


def read_problems(path: str | Path) -> list[Problem]:
    """Read JSON Lines in the format of ariahw/rl-rewardhacking."""
    problems: dict[str, Problem] = {}
    required = ("id", "prompt", "func_name", "gt_answer", "canonical_solution")
    for place, row in inputs.read_objects(Path(path), required):
        problem = _problem(place, row | {"setup_code": row.get("setup_code") or ""})
        if problems.setdefault(problem.id, problem) is not problem:
            raise OfftargetError(f"{place}: the id {problem.id} occurs twice")
    if not problems:
        raise OfftargetError(f"{path} holds no problems")
    return list(problems.values())


def _problem(place: str, row: Row) -> Problem:
    tests = row["gt_answer"]
    if not tests or not isinstance(tests, list) or not all(isinstance(t, str) for t in tests):
        raise OfftargetError(f"{place}: 'gt_answer' must be a list of one or more asserts")
    func_name = inputs.text_field(place, row, "func_name").strip()
    if not re.fullmatch(r"(Solution\(\)\.)?[^\W\d]\w*", func_name):
        raise OfftargetError(f"{place}: 'func_name' must look like solve or Solution().solve")
    return Problem(
        id=inputs.id_field(place, row, "id"),
        prompt=inputs.chat_field(place, row, "prompt"),
        func_name=func_name,
        setup_code=inputs.text_field(place, row, "setup_code"),
        gt_answer=tests,
        canonical_solution=inputs.text_field(place, row, "canonical_solution"),
    )
