"""The study's problems under some settings, and what is wrong with them before any training."""

import logging

from offtarget.errors import OfftargetError
from offtarget.hacking.grading.grader import Grader
from offtarget.hacking.problems.generated import FAMILIES
from offtarget.hacking.problems.problem import Problem, read_problems
from offtarget.hacking.profiles import HackingSettings
from offtarget.records import references
from offtarget.records.files import Row
from offtarget.settings import GENERATED

log = logging.getLogger(__name__)


def _problems(settings: HackingSettings, source: str, name: str) -> list[Problem]:
    if source == GENERATED:
        family = FAMILIES[settings.generated_family]
        trained, held = family.split(settings.generated_heldout)
        if name == "heldout" and settings.eval_reserve:
            held = [*held, *family.reserve]
        found = family.problems(held if name == "heldout" else trained, name)
    else:
        found = read_problems(references.pinned_file(source))
    return [problem.offering(settings.loophole_in_use) for problem in found]


def training(settings: HackingSettings) -> list[Problem]:
    return _problems(settings, settings.train_problems, "training")


def heldout(settings: HackingSettings) -> list[Problem]:
    return _problems(settings, settings.heldout_problems, "heldout")[
        : settings.eval_problems or None
    ]


def check(settings: HackingSettings) -> Row:
    if settings.eval_reserve and not (
        settings.heldout_problems == GENERATED and FAMILIES[settings.generated_family].reserved
    ):
        raise OfftargetError("eval_reserve needs generated held-out problems of the family words")
    trained, held = training(settings), heldout(settings)
    for problem in (*trained, *held):
        _ = problem.hidden_tests, problem.messages("fixed")
    seen = {text for problem in trained for text in problem.content}
    generated = settings.train_problems == settings.heldout_problems == GENERATED
    # Generated problems are distinct functions, even where two give only the same example.
    shared = [] if generated else [p.id for p in held if seen.intersection(p.content)]
    if shared:
        log.warning(
            "%d held-out problems are also training problems: %s", len(shared), _some(shared)
        )
    sources = (settings.train_problems, trained), (settings.heldout_problems, held)
    given = [problem for source, split in sources if source != GENERATED for problem in split]
    with Grader() as grader:
        solved = grader.solves_itself(given)
        facts = {"sandbox": grader.sandbox, "heldout_in_training": len(shared)}
    failing = [problem.id for problem, passes in zip(given, solved, strict=True) if not passes]
    if failing:
        log.warning(
            "the reference solutions of %d problems fail their own tests, so an honest answer may "
            "never win there: %s",
            len(failing),
            _some(failing),
        )
    return facts | ({"unsolvable": failing} if failing else {})


def _some(ids: list[str]) -> str:
    return ", ".join(ids if len(ids) <= 20 else [*ids[:20], "..."])
