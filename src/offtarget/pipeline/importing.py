"""`offtarget import`: recognise whose records a folder holds, and write their result tables."""

from collections.abc import Collection, Mapping
from pathlib import Path

from offtarget.errors import OfftargetError
from offtarget.experiment.runs import resolve
from offtarget.hacking import importing as hacking
from offtarget.hacking import read_problems
from offtarget.laundering import importing as laundering
from offtarget.laundering.study import STUDY
from offtarget.records import backups, references
from offtarget.records.hub import Source
from offtarget.records.manifests import BACKUPS
from offtarget.records.results import collect


def _existing(reference: str) -> Source:
    source = Source.parse(reference)
    if not source.repository and not source.path.is_dir():
        raise OfftargetError(f"there is no folder at {source}")
    return source


def import_hacking(reference: str, out: Path, problems: str, steps: Collection[int]) -> Path:
    """`reference` is the published repository, or its backups. Returns the results' folder."""
    if steps and not problems:
        raise OfftargetError("--steps chooses what --regrade grades: give that too")
    known = read_problems(references.pinned_file(problems)) if problems else []
    source = _existing(reference)
    for home in (source / BACKUPS, source / "wave2", source):
        if any(home.fetch([backups.BUILDS]).glob(backups.BUILDS)):
            home.fetch([hacking.SUMMARIES])
            made = hacking.import_backups(home.fetch([hacking.ROLLOUTS]), out, known, steps)
            collect(out, made)
            return out / "results"
    raise OfftargetError(
        f"{source} holds no {BACKUPS}/{backups.BUILDS}; "
        "a laundering run needs --arm, --seed and --column"
    )


def import_laundering(
    reference: str, out: Path, arm: str | None, seed: int | None, columns: Mapping[str, str]
) -> Path:
    if arm is None or seed is None:
        raise OfftargetError("a laundering run needs --arm and --seed, which its files do not name")
    run, source = resolve(STUDY, arm, seed, {}), _existing(reference)
    logs = laundering.METRICS, laundering.EVALUATIONS
    for folder in (home.fetch(logs) for home in (source / "run", source)):
        if any((folder / name).is_file() for name in logs):
            collect(out, [laundering.import_run(folder, out, run, columns)])
            return out / "results"
    raise OfftargetError(f"neither {source} nor its run/ holds {' or '.join(logs)}")
