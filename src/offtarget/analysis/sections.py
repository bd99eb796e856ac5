"""What both studies' chapters share: one labelled section for each sweep."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import urlencode

import pandas as pd

from offtarget.analysis import page
from offtarget.analysis.page import Html, listed
from offtarget.analysis.sweeps import Sweep
from offtarget.records.files import Row
from offtarget.records.parts import PARTS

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
            sections.append(_section(sweep.label, sweep, pieces))
        return page.join(sections)

    return shown


def labelled(part: Callable[[Any], Iterator[Html]]) -> Callable[[Sequence[Any]], Html]:
    """For a part that sets several sweeps side by side. Each set has a `label` and a `first`."""

    @functools.wraps(part)
    def shown(sets: Sequence[Any]) -> Html:
        return page.join(_section(each.label, each.first, list(part(each))) for each in sets)

    return shown


def _section(label: str, sweep: Sweep, pieces: Sequence[Html]) -> Html:
    pieces = pieces or [page.paragraph("These runs have nothing to show here.")]
    return page.section(label, [*map(page.note, _notes(sweep)), *pieces])


def _notes(sweep: Sweep) -> Iterator[str]:
    record = sweep.record
    if record.get("profile") == "smoke":
        yield "The smoke profile only checks the plumbing. Its numbers show nothing."
    if changes := record.get("changes"):
        pairs = (f"{name}={page.own_end(value)}" for name, value in changes.items())
        yield f"Changed settings: {', '.join(pairs)}."
    if shared := record.get("heldout_in_training"):
        yield f"{shared} of the evaluated problems are also training problems."
    if unsolvable := record.get("unsolvable"):
        yield f"The reference solutions of {len(unsolvable)} problems fail their own tests."
    if count := max((run.get("long_prompts", 0) for run in record.get("runs", [])), default=0):
        yield f"{count} training prompts were too long, and were left out."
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
        rows = [{"Setting": k, "Value": page.own_end(v)} for k, v in record["settings"].items()]
        yield page.folded("Every setting", [page.table(rows, f"{sweep.label}.")])


def examples(
    sweep: Sweep, arm: str, text: object = "", seed: int | None = None, removal: str | None = "off"
) -> object:
    """A table's cell that links to an arm's transcripts at its last step, if there are any."""
    if not any(any(folder.glob(f"{sweep.study}_transcripts.jsonl")) for folder in sweep.folders):
        return text or arm
    own = sweep.cells[sweep.cells["arm"] == arm]
    ends = set((own if seed is None else own[own["seed"] == seed]).groupby("seed")["step"].max())
    query = {"study": sweep.study, "runs": sweep.owner, "arm": arm, "seed": seed}
    query |= {"step": min(ends) if len(ends) == 1 else None, "removal": removal}
    chosen = {name: value for name, value in query.items() if value is not None}
    return page.link(text or arm, f"transcripts.html?{urlencode(chosen, errors='replace')}")


def commands(*names: str) -> Html:
    """How to run parts of the book's experiments again."""
    return page.join(
        [
            page.verbatim(f"offtarget reference --only {','.join(names)}"),
            page.paragraph("Or as ordinary builds, in which you can choose arms and seeds:"),
            page.verbatim("\n".join(PARTS[name].command for name in names)),
        ]
    )
