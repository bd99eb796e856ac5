"""`offtarget audit`: run the audit's notebook, say what moved, and render its page."""

import contextlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offtarget.analysis.audits import read_audit
from offtarget.audit.auditing import HOME
from offtarget.audit.settings import choose_settings
from offtarget.errors import OfftargetError
from offtarget.pipeline import executed
from offtarget.pipeline.render import render_alone
from offtarget.pipeline.runners import Notebook, Worker, inheritance
from offtarget.records import progress


def run_audit(parameters: Mapping[str, Any], out: Path, book: bool) -> Path:
    """Execute `audit_run.ipynb`. Returns the audit's page, or without `book` the tables' folder."""
    device = choose_settings(parameters["settings"], {}).device
    print(f"Auditing on the {'GPU' if device == 'cuda' else 'CPU'}.", file=sys.stderr)
    given = {**parameters, "settings": parameters["settings"] | {"device": device}, "out": str(out)}
    output = executed.free_path(out.absolute() / "notebooks" / "audit_run.ipynb")
    output.parent.mkdir(parents=True, exist_ok=True)
    _execute(Notebook("audit_run.ipynb", output, given, Path.cwd()), out / HOME)
    results = out / "results"
    _report(results)
    if not book:
        return results
    # The whole book would take longer to render than a new checkpoint takes to audit.
    page = out.absolute() / "notebooks" / "reports" / "audit.ipynb"
    chapter = Notebook("audit_chapter.ipynb", page, {"results": str(results.resolve())}, Path.cwd())
    return render_alone(chapter, out, out / HOME / "book")


def _execute(notebook: Notebook, home: Path) -> None:
    """Run the notebook, with a line for each checkpoint that it samples."""
    (home / progress.FILE).unlink(missing_ok=True)
    with contextlib.closing(Worker()) as worker:
        worker.send([notebook], inheritance())
        shown = None
        while not worker.has_ended(seconds=0.5):
            state = progress.read(home)
            if state.get("doing") == "checkpoints" and state["step"] < state["steps"]:
                line = f"sampling checkpoint {state['step'] + 1} of {state['steps']}"
                if line != shown:
                    print(line, file=sys.stderr)
                shown = line
        fault = worker.wait()
    if fault:
        raise OfftargetError(fault)


def _report(results: Path) -> None:
    """Say what was left out, and how each behaviour changed by the last step."""
    record, curves, _, _ = read_audit(results)
    width = max(map(len, record["behaviours"]))
    lines = []
    for role, run in record["audited"].items():
        lines += [f"left for next time, in {run['name']}: {line}" for line in run["skipped"]]
        lines.append(f"{run['name']}, from step 0 to step {run['steps'][-1]} (95% interval):")
        for name, steps in curves[curves["run"] == role].groupby("behaviour", sort=False):
            first, last = steps.iloc[0], steps.iloc[-1]
            means = f"{first['mean']:.2f} to {last['mean']:.2f}"
            change = f"change {last['change']:+z.2f}"
            if last["probes"] > 1:
                change += f" ({last['change_low']:+z.2f} to {last['change_high']:+z.2f})"
            lines.append(f"  {name:<{width}}  {means}, {change}")
    if curves["truncated"].any():
        share, limit = curves["truncated"].mean(), record["settings"]["max_answer_tokens"]
        lines.append(f"{share:.0%} of answers were cut off at max_answer_tokens={limit}")
    print("\n".join(lines), file=sys.stderr)
