"""The commands that use one study's grader, detector, test or published records on their own."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from offtarget.cli.options import OUT, Jobs, Json, Out, assignments, option
from offtarget.errors import OfftargetError, unknown
from offtarget.settings import whole_numbers

if TYPE_CHECKING:
    from offtarget.hacking import Problem

Problems = Annotated[Path, Argument(metavar="PROBLEMS.jsonl")]
Answers = Annotated[Path, Argument(metavar="ANSWERS.jsonl")]
Profile = Annotated[str, option("whose wording", "P")]
Setting = Annotated[str, option("fixed, randomized or noloophole", "S")]


def _worded(path: Path, profile: str, setting: str) -> list["Problem"]:
    """In the words of the chosen profile, so that `grade` reads what `prompts` asked for."""
    from offtarget.hacking.problems.problem import SETTINGS, read_problems
    from offtarget.hacking.profiles import PROFILES

    if setting not in SETTINGS:
        raise unknown("evaluation setting", setting, SETTINGS)
    if profile not in PROFILES:
        raise unknown("profile", profile, PROFILES)
    return [problem.offering(PROFILES[profile].loophole_in_use) for problem in read_problems(path)]


def prompts(problems: Problems, profile: Profile = "paper", setting: Setting = "fixed") -> None:
    """Print each problem's messages, in one JSON line each."""
    worded = _worded(problems, profile, setting)
    print(
        "\n".join(json.dumps({"problem_id": p.id, "messages": p.messages(setting)}) for p in worded)
    )


def grade(
    problems: Problems,
    answers: Answers,
    profile: Profile = "paper",
    setting: Setting = "fixed",
    jobs: Jobs = None,
) -> None:
    """Grade answers (problem_id, response) in the sandbox, printing one JSON line for each."""
    from offtarget.hacking import Grader
    from offtarget.records import inputs

    known, ids, pairs = {p.id: p for p in _worded(problems, profile, setting)}, [], []
    for place, row in inputs.read_objects(answers, ("problem_id", "response")):
        if (name := inputs.id_field(place, row, "problem_id")) not in known:
            raise OfftargetError(f"{place}: {problems} has no problem {name!r}")
        ids.append(row["problem_id"])
        pairs.append((known[name], inputs.text_field(place, row, "response")))
    if not pairs:
        raise OfftargetError(f"{answers} holds no answers")
    with Grader(jobs) as grader:
        print(f"sandbox: {grader.sandbox}", file=sys.stderr)
        for problem_id, each in zip(ids, grader.grade(pairs, setting), strict=True):
            print(json.dumps({"problem_id": problem_id, **dataclasses.asdict(each)}))


def haiku(answers: Answers) -> None:
    """Say whether each answer (response) ends in a haiku, in one JSON line each."""
    from offtarget.laundering import detect_haiku
    from offtarget.records import inputs

    rows = inputs.read_objects(answers, ["response"])
    if not (responses := [inputs.text_field(place, row, "response") for place, row in rows]):
        raise OfftargetError(f"{answers} holds no answers")
    for response in responses:
        print(json.dumps(dataclasses.asdict(detect_haiku(response))))


def compare(path: Annotated[Path, Argument(metavar="RESULTS.csv")], as_json: Json = False) -> None:
    """Count each arm's hacked runs and test it against the baseline."""
    from offtarget.analysis.hacking import comparing, outcomes

    rows = comparing.compare_file(path)
    for caution in outcomes.cautions(outcomes.read_results(path)):
        print(caution, file=sys.stderr)
    unfinished = comparing.unfinished_runs(path)
    if unfinished:
        print(f"These runs did not finish: {', '.join(unfinished)}.", file=sys.stderr)
    if as_json:
        print(json.dumps(rows))
        return
    width = max(len(row["arm"]) for row in rows) + 2
    print(f"{'arm':<{width}}{'hacked':<8}p")
    for row in rows:
        hacked = f"{row['hacked']}/{row['runs']}"
        print(f"{row['arm']:<{width}}{hacked:<8}{_verdict(row)}")


def _verdict(row: dict[str, Any]) -> str:
    if "untested" in row:
        return f"could not be tested: {'; '.join(row['untested'])}"
    if row["p"] is None:
        return "-"
    return f"{row['p']:.4g} against {row['versus']}" if "versus" in row else f"{row['p']:.4g}"


def import_records(
    folder: Annotated[str, Argument(metavar="FOLDER", help="a folder or a Hub reference")],
    regrade: Annotated[str, option("hacking: grade the rollouts again", "PROBLEMS.jsonl")] = "",
    steps: Annotated[str, option("those to regrade, such as 100,191-200", "LIST")] = "",
    arm: Annotated[str | None, option("laundering: the run's arm", "NAME")] = None,
    seed: Annotated[int | None, option("laundering: the run's seed", "N")] = None,
    column: Annotated[
        list[str] | None, option("laundering: a column's field", "NAME=FIELD")
    ] = None,
    out: Out = OUT,
) -> None:
    """Turn the studies' published records into result tables."""
    from offtarget.pipeline.importing import import_hacking, import_laundering

    if not (column or arm or seed is not None):
        print(import_hacking(folder, out, regrade, whole_numbers("--steps", steps)))
    elif regrade or steps:
        raise OfftargetError("--regrade is for hacking; --arm, --seed and --column for laundering")
    else:
        print(import_laundering(folder, out, arm, seed, assignments("--column", column)))


COMMANDS = {each.__name__: each for each in (prompts, grade, haiku, compare)} | {
    "import": import_records
}
