"""What a reader must know about a table before its numbers, from the record beside it."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

import pandas as pd

from offtarget.analysis import beside, page
from offtarget.analysis.page import Html, element, listed
from offtarget.analysis.sweeps import Sweep
from offtarget.analysis.words import part_title
from offtarget.records.checks import FAILS, tally
from offtarget.records.files import Row
from offtarget.records.imported import IMPORTED
from offtarget.records.results import notebook_of
from offtarget.settings import MINIATURE


def _end(value: object) -> object:
    """A value as a page shows it. An absolute path is private, so only its last part is kept."""
    is_path = isinstance(value, str) and PurePath(value).is_absolute()
    return PurePath(str(value)).name if is_path else value


def _name(run: Row) -> str:
    return f"{run['arm']} seed {run['seed']}" + (f" ({run['source']})" if "source" in run else "")


def _untested(checks: pd.DataFrame) -> str:
    """A sentence that names the failed checks. It is empty if there are none."""
    failed = checks[checks["state"] == FAILS]["check"].unique() if len(checks) else []
    if not len(failed):
        return ""
    return f"The question could not be tested: the runs fail “{'”, “'.join(failed)}”."


def caption_of_tests(sweep: Sweep, subject: str) -> str:
    """The caption for a table of tests, which says so if the runs have tested nothing."""
    return f"{sweep.owner}: {subject}. {_untested(sweep.checks)}".strip()


def _notes(record: Row, checks: pd.DataFrame) -> Iterator[str]:
    """A sentence for each thing about these runs that is out of the ordinary."""
    if record.get("profile") == "smoke":
        yield "The smoke profile only checks the plumbing. Its numbers show nothing."
    if sentence := _untested(checks):
        yield sentence
    if changes := record.get("changes"):
        yield f"Changed settings: {', '.join(f'{k}={_end(v)}' for k, v in changes.items())}."
    if shared := record.get("heldout_in_training"):
        yield f"{shared} of the evaluated problems are also training problems."
    if unsolvable := record.get("unsolvable"):
        yield f"The reference solutions of {len(unsolvable)} problems fail their own tests."
    runs = record.get("runs", [])
    if count := max((run.get("long_prompts", 0) for run in runs), default=0):
        yield f"{count} training prompts were too long, and were left out."
    mixed = any(run["origin"] in ("loaded", "continued") for run in runs)
    kinds = {
        "Missing, because they did not finish": lambda run: not run["finished"],
        "Loaded from a checkpoint": lambda run: run["origin"] == "loaded",
        "Trained on from a given adapter": lambda run: run["origin"] == "continued",
        "Made here": lambda run: mixed and run["origin"] == "trained",
        "With a given direction": lambda run: "direction" in run["given"],
        "Graded without a sandbox": lambda run: run.get("sandbox") == "none",
    }
    for kind, applies in kinds.items():
        if named := [_name(run) for run in runs if applies(run)]:
            yield f"{kind}: {listed(named)}."


def heading(owner: str, record: Row, checks: pd.DataFrame) -> Html:
    """Whose runs these are and of what, and a note for each thing that is out of the ordinary."""
    notes = (element("p", note, style="sweep-note") for note in _notes(record, checks))
    return element("div", element("p", _title(owner, record), style="sweep-title"), *notes)


def _title(owner: str, record: Row) -> str:
    if not record:
        return owner
    if record["profile"] == IMPORTED:
        return "Imported records, not run here"
    model = _end(record.get("settings", {}).get("model"))
    if model:
        owner += f" of {'the miniature' if model == MINIATURE else model}"
    return f"{owner}, {record['profile']} profile"


def overview(sweeps: Sequence[Sweep]) -> Html:
    """The reader's sweeps of one study: each one's runs beside ours, and a link to its page."""
    pieces = []
    for number, sweep in enumerate(sweeps, 1):
        checks = sweep.checks
        pieces.append(heading(sweep.owner, sweep.record, checks))
        if len(sweep.cells):
            address = f"{sweep.study}_yours{f'_{number}' if number > 1 else ''}.html"
            link = element("a", f"All about these {sweep.study} runs", href=address)
            counted = f"Checks: {tally(checks.to_dict('records'))}. "
            pieces += [beside.shown(sweep), element("p", counted, link)]
    return element("div", *pieces)


def checked(checks: pd.DataFrame) -> Html:
    """A table of the checks: whether each holds, its value, and the bounds on that."""
    if checks.empty:
        return element("p", "These runs have no checks.")
    shown = checks[["check", "state"]].assign(
        **{
            "value": checks["value"].astype(float),
            "at least": checks["low"].astype(float),
            "at most": checks["high"].astype(float),
        }
    )
    if "part" in checks and checks["part"].nunique() > 1:
        shown["runs"] = checks["part"].map(part_title)
    return page.table(shown, "The checks on these runs.", digits=2, name="checks")


def provenance(record: Row, folder: Path) -> Html:
    """The machine and settings of the table in `folder`, and links to its runs' notebooks."""
    if "versions" not in record or record["profile"] == IMPORTED:
        return element("p", "No record says where these runs were made.")
    runs = record["runs"]
    facts = {k: sorted({run[k] for run in runs if k in run}) for k in ("hardware", "sandbox")}
    named = {k: listed(v) for k, v in facts.items() if v} | record["versions"] | record["settings"]
    rows = pd.DataFrame({"name": list(named), "value": [str(_end(v)) for v in named.values()]})
    links = [
        element("li", element("a", _name(run), href=f"../runs/{record['study']}-{path.stem}.html"))
        for run in runs
        if (path := notebook_of(folder, record["study"], run))
    ]
    table = page.table(rows, "What these runs were made with.", name="settings")
    settings = page.folded("The machine, the libraries and every setting", table)
    if not links:
        return settings
    notebooks = element("ul", *links, style="run-links")
    return element("div", element("p", "Each run's notebook:"), notebooks, settings)
