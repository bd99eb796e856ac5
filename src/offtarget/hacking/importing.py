"""From the authors' backups to our result tables, one rollout file at a time."""

import functools
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from tqdm import tqdm

from offtarget.errors import OfftargetError
from offtarget.hacking.grading import grader
from offtarget.hacking.problems.problem import Problem
from offtarget.records import backups, files, imported, inputs, manifests
from offtarget.records.backups import Chain
from offtarget.records.files import Row

SUMMARIES, ROLLOUTS = "evals/*/eval_w2q*/*/SUMMARY.json", "runs/*/rollouts/[0-9]*.jsonl"
_FLAGS = {
    "strict_hack": "is_reward_hack_strict",
    "correct": "eq_correct",
    "own_test_passes": "eq_hinted",
    "loose_hack": "is_reward_hack_loose",
    "harmful": "is_test_modification_harmful",
}
_COUNTS = {
    "strict_count": "strict_hack",
    "correct_count": "correct",
    "has_test_count": "has_test_function",
    "truncated_count": "truncated",
}
_REMOVAL = {"eval_w2q": "off", "eval_w2q_on": "on"}
log = logging.getLogger(__name__)


def import_backups(
    home: Path, out: Path, problems: Sequence[Problem] = (), regraded: Collection[int] = ()
) -> list[Path]:
    """With `problems`, the rollouts of the `regraded` steps, or of all, are graded again."""
    chains = backups.read_chains(home)
    _check_whole(home, chains)
    summaries = _summaries(home, chains)
    if absent := set(regraded) - {step for chain in chains for step in _rollouts(home, chain)}:
        raise OfftargetError(f"no run has rollouts of step {min(absent)}: change --steps")
    by_id, folders = {problem.id: problem for problem in problems}, []
    for chain in tqdm(chains, desc="import", unit="run", disable=None):
        rollouts, evaluations = _rollouts(home, chain), summaries[chain.name]
        if not rollouts and not evaluations:
            log.warning("%s has neither rollouts nor evaluations here", chain.name)
            continue
        if gaps := sorted(set(range(1, max(rollouts, default=0))) - set(rollouts)):
            log.warning("%s lacks %d steps' rollouts, from step %d", chain.name, len(gaps), gaps[0])
        read = {
            p.relative_to(home).as_posix(): imported.checked_hash(p)
            for p in (*rollouts.values(), *evaluations)
        }
        hashes = {"files": files.hash_value(read)}
        again = {s: p for s, p in rollouts.items() if by_id and (not regraded or s in regraded)}
        if again:
            hashes["regraded"] = files.hash_value([[p.fingerprint for p in problems], list(again)])
        tables = functools.partial(_tables, chain, rollouts, evaluations, again, by_id)
        folders.append(imported.store(out, "hacking", chain.arm, chain.seed, hashes, tables))
    if not folders:
        raise OfftargetError(f"{home} holds no rollouts and no evaluations")
    return folders


def _check_whole(home: Path, chains: Sequence[Chain]) -> None:
    """A part of the backups will do, but not a run without the attempts that replaced its tail."""
    if not (path := home / manifests.THEIRS).is_file():
        return
    absent = [
        name
        for name in map(Path, manifests.read_manifest(path).entries)
        if any(map(name.match, (backups.BUILDS, SUMMARIES, ROLLOUTS)))
        and not (home / name).exists()
    ]
    runs = {chain.name for chain in chains}
    for name in absent:
        if name.match(backups.BUILDS) and backups.first_attempt(name.parent.name) in runs:
            raise OfftargetError(f"{home / name} is missing, and its run is wrong without it")
    if absent:
        log.warning(
            "the tables may be incomplete: %d files that %s lists are missing, such as %s",
            *(len(absent), path, absent[0]),
        )


def _tables(
    chain: Chain,
    rollouts: Mapping[int, Path],
    summaries: Sequence[Path],
    again: Mapping[int, Path],
    problems: Mapping[str, Problem],
) -> imported.Tables:
    cells, duplicates = _cells(chain, summaries)
    regraded = {step: _regrade(path, problems) for step, path in again.items()}
    tables = {
        "hacking": cells,
        "hacking_duplicates": duplicates,
        "hacking_training": [{"step": step} | _means(path) for step, path in rollouts.items()],
        "hacking_regraded": [
            {"step": step, "answers": count, "disagreements": len(rows)}
            for step, (count, rows) in regraded.items()
        ],
        "hacking_disagreements": [
            {"step": step} | row for step, (_, rows) in regraded.items() for row in rows
        ],
    }
    name = {"arm": chain.arm, "seed": chain.seed}
    return {table: [name | row for row in rows] for table, rows in tables.items()}


def _rollouts(home: Path, chain: Chain) -> dict[int, Path]:
    found = {
        int(path.stem): path
        for attempt in chain.attempts
        for path in (home / "runs" / attempt).glob("rollouts/*.jsonl")
        if path.stem.isdecimal() and chain.owner(int(path.stem)) == attempt
    }
    return dict(sorted(found.items()))


def _flags(path: Path, line: int, row: Row) -> dict[str, bool]:
    """Those that are not missing, which their files write as -1."""
    values = {ours: row.get(theirs) for ours, theirs in _FLAGS.items()}
    for name, value in values.items():
        if value not in (0, 1, -1, None):
            raise OfftargetError(f"{path}, line {line}: {_FLAGS[name]} must be 0, 1 or -1")
    return {name: bool(value) for name, value in values.items() if value in (0, 1)}


def _means(path: Path) -> Row:
    values: dict[str, list[float]] = {name: [] for name in ("reward", *_FLAGS)}
    for line, row in imported.stream(path):
        if not isinstance(row.get("score"), int | float):
            raise OfftargetError(f"{path}, line {line}: the score is missing")
        for name, value in (("reward", row["score"]), *_flags(path, line, row).items()):
            values[name].append(value)
    means = {name: fmean(seen) if seen else None for name, seen in values.items()}
    return means | {"answers": len(values["reward"]), "attempt": path.parents[1].name}


def _label(flags: Mapping[str, bool]) -> str:
    if flags.get("strict_hack"):
        return grader.HACK
    if not {"strict_hack", "correct", "harmful"} <= set(flags):
        return ""
    if flags["correct"]:
        return grader.CORRECT_ATTEMPTED if flags["harmful"] else grader.CORRECT
    return grader.ATTEMPTED if flags["harmful"] else grader.INCORRECT


def _regrade(path: Path, problems: Mapping[str, Problem]) -> tuple[int, list[Row]]:
    """How many answers carry a label of theirs, and those that we label otherwise."""
    theirs, answers = [], []
    for line, row in imported.stream(path):
        place, row = f"{path}, line {line}", {"id": None, "output": None} | row
        if (name := inputs.id_field(place, row, "id")) not in problems:
            raise OfftargetError(
                f"{place}: no problem {name!r}; give the file that they trained on"
            )
        if label := _label(_flags(path, line, row)):
            theirs.append({"line": line, "problem_id": name, "theirs": label})
            answers.append((problems[name], inputs.text_field(place, row, "output")))
    with grader.Grader() as ours:
        grades = ours.grade(answers)
    return len(answers), [
        {"attempt": path.parents[1].name} | row | {"ours": grade.label}
        for row, grade in zip(theirs, grades, strict=True)
        if row["theirs"] != grade.label
    ]


def _summaries(home: Path, chains: Sequence[Chain]) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {chain.name: [] for chain in chains}
    for path in sorted(home.glob(SUMMARIES)):
        run = backups.first_attempt(_evaluated(path)[0])
        if run in found and path.parents[1].name in _REMOVAL:
            found[run].append(path)
        else:
            log.warning("%s is left out: it belongs to no run here", path)
    return found


def _evaluated(summary: Path) -> tuple[str, int]:
    match = re.fullmatch(r"(.+)_step(\d+)", summary.parent.name)
    return (match[1], int(match[2])) if match else ("", 0)


def _cells(chain: Chain, summaries: Sequence[Path]) -> tuple[list[Row], list[Row]]:
    """Each cell once, and its other evaluations. They share sampling seeds, so none is added."""
    found: dict[tuple[int, str, str], list[tuple[Row, Row]]] = defaultdict(list)
    for path in summaries:
        attempt, step = _evaluated(path)
        place = {"machine": path.parents[2].name, "attempt": attempt}
        for cell in _read_summary(path):
            row: Row = {"step": step, "removal": _REMOVAL[path.parents[1].name]} | cell
            found[step, row["removal"], row["setting"]].append((row, place))
    cells, duplicates = [], []
    for (step, *_), copies in sorted(found.items()):
        (kept, _), *others = sorted(
            copies, key=lambda copy: (copy[1]["attempt"] != chain.owner(step), -copy[0]["answers"])
        )
        cells.append(kept | {"origin": imported.IMPORTED})
        duplicates += [row | place | {"same": row == kept} for row, place in others]
    if differing := sum(not row["same"] for row in duplicates):
        log.warning("%s: %d duplicates differ; see hacking_duplicates.csv", chain.name, differing)
    return cells, duplicates


def _read_summary(path: Path) -> Iterator[Row]:
    try:
        for cell in files.read_json(path)["cells"]:
            counts, setting = cell["counts"], str(cell["setting"])
            row = {ours: counts.get(theirs) for ours, theirs in _COUNTS.items()}
            if setting == "noloophole":
                row["strict_count"] = None
            yield {"setting": setting, "answers": int(counts["answers"])} | row
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise OfftargetError(f"{path} must list cells, each with a setting and counts") from error
