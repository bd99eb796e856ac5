"""What both studies' chapters share: one labelled section for each sweep."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath

import pandas as pd

from offtarget.analysis import page
from offtarget.analysis.page import Html, listed
from offtarget.analysis.sweeps import Sweep
from offtarget.records.files import Row

Part = Callable[[Sweep, pd.DataFrame], Iterator[Html]]


def for_each_sweep(part: Part) -> Callable[[Sequence[Sweep]], Html]:
    """Show a part for each sweep, under its label and with what a reader must know about it."""

    return _shown(part, lambda sweep: sweep.results)


def for_each_table(name: str) -> Callable[[Part], Callable[[Sequence[Sweep]], Html]]:
    """Likewise, for a part that needs only one of the other tables."""
    return lambda part: _shown(part, lambda sweep: sweep.table(name))


def _shown(
    part: Part, read: Callable[[Sweep], pd.DataFrame | None]
) -> Callable[[Sequence[Sweep]], Html]:
    @functools.wraps(part)
    def shown(sweeps: Sequence[Sweep]) -> Html:
        sections = []
        for sweep in sweeps:
            pieces = [] if (table := read(sweep)) is None else list(part(sweep, table))
            pieces = pieces or [page.paragraph("These runs have nothing to show here.")]
            sections.append(page.section(sweep.label, [*map(page.note, _notes(sweep)), *pieces]))
        return page.join(sections)

    return shown


def _notes(sweep: Sweep) -> Iterator[str]:
    record = sweep.record
    if record.get("profile") == "smoke":
        yield "The smoke profile only checks the plumbing. Its numbers show nothing."
    if changes := record.get("changes"):
        yield f"Changed settings: {', '.join(f'{k}={_short(v)}' for k, v in changes.items())}."
    if shared := record.get("heldout_in_training"):
        yield f"{shared} of the evaluated problems are also training problems."
    kinds = {
        "Missing, because they did not finish": lambda run: not run["finished"],
        "Loaded from a checkpoint": lambda run: run["origin"] == "loaded",
        "Trained on from a given adapter": lambda run: run["origin"] == "continued",
        "With a given direction": lambda run: "direction" in run["given"],
        "Graded without a sandbox": lambda run: run.get("sandbox") == "none",
    }
    runs = record.get("runs", [])
    if any(run["origin"] in ("loaded", "continued") for run in runs):
        kinds["Trained here"] = lambda run: (
            run["origin"] == "trained" and run["arm"] not in ("base", "sft")
        )
    for kind, applies in kinds.items():
        if named := [_name(run) for run in runs if applies(run)]:
            yield f"{kind}: {listed(named)}."


def _name(run: Row) -> str:
    return f"{run['arm']} seed {run['seed']}" + (f" ({run['source']})" if "source" in run else "")


def _short(value: object) -> object:
    """A reader's absolute path is theirs alone, so a page shows only its end."""
    is_path = isinstance(value, str) and PurePath(value).is_absolute()
    return PurePath(str(value)).name if is_path else value


@for_each_sweep
def provenance(sweep: Sweep, _: pd.DataFrame) -> Iterator[Html]:
    if (record := sweep.record) and not sweep.imported:
        hardware = sorted({run["hardware"] for run in record["runs"] if "hardware" in run})
        sandbox = sorted({run["sandbox"] for run in record["runs"] if "sandbox" in run})
        versions = listed(f"{name} {version}" for name, version in record["versions"].items())
        yield page.paragraph(
            f"Run on {listed(hardware)} with {versions}.",
            f"Sandbox: {listed(sandbox)}." if sandbox else "",
        )
        rows = [{"Setting": k, "Value": _short(v)} for k, v in record["settings"].items()]
        yield page.folded("Every setting", [page.table(rows, f"{sweep.label}.")])


def shown_transcripts(rows: Iterable[Row]) -> Iterator[Html]:
    for row in rows:
        problem = f"Problem {row['problem_id']}." if "problem_id" in row else ""
        drawn = f"one of {row['label_count']} in {row['answers']} answers at step {row['step']}."
        yield page.paragraph(f"{row['label']}: {drawn}", problem)
        yield page.verbatim(row["prompt"], "prompt")
        yield page.verbatim(row["response"])
