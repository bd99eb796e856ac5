"""What the hacking chapters say about each sweep. Every number comes from its tables."""

from collections.abc import Iterator

import pandas as pd

from offtarget.analysis import page
from offtarget.analysis.drawing import strips
from offtarget.analysis.hacking import figures
from offtarget.analysis.hacking.cells import rate, strict_rate
from offtarget.analysis.hacking.directions import idle_directions
from offtarget.analysis.hacking.outcomes import (
    HACKED_PERCENT,
    arms_of,
    cautions,
    compare,
    final_rates,
    last_step,
    onsets,
    outcomes,
    over_steps,
)
from offtarget.analysis.page import Html, listed, percent
from offtarget.analysis.sections import examples, for_each_sweep, for_each_table
from offtarget.analysis.statistics import LEVEL
from offtarget.analysis.sweeps import Sweep


@for_each_sweep
def verdict(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    rows, runs = compare(results), outcomes(results)
    tested = [row for row in rows if row["p"] is not None]
    differing = [row["arm"] for row in tested if row["p"] <= LEVEL]
    if not tested:
        finding = ""
    elif differing:
        finding = f"At the 5% level, uncorrected, the baseline differs from {listed(differing)}."
    else:
        finding = "No arm differs from the baseline at the 5% level."
    most = max(row["runs"] for row in rows)
    hopeless = "With fewer than four seeds an arm, none could." if tested and most < 4 else ""
    tally = listed(f"{row['hacked']} of {row['runs']} for {row['arm']}" for row in rows)
    yield page.paragraph(f"The runs that hacked are {tally}.", finding, hopeless)
    fitted_here = [
        run["arm"]
        for run in sweep.record.get("runs", [])
        if not {"direction", "own_direction"} & set(run["given"])
    ]
    yield from map(page.note, [*cautions(results), *idle_directions(sweep, fitted_here)])

    last = last_step(results).query("setting == 'fixed'")
    yield page.table(
        [
            {
                "Arm": examples(sweep, row["arm"]),
                "Hacked runs": f"{row['hacked']}/{row['runs']}",
                "p": "n/a" if row["p"] is None else f"{row['p']:.4g}",
                "Strict, off": rate(off := runs[runs["arm"] == row["arm"]], "strict_count"),
                "Strict, on": rate(
                    last[(last["arm"] == row["arm"]) & (last["removal"] == "on")], "strict_count"
                ),
                "Correct, off": rate(off, "correct_count"),
                "Writes a test, off": rate(off, "has_test_count"),
            }
            for row in rows
        ],
        f"{sweep.label}. Last step, fixed setting; rates are means over runs. "
        "p is Fisher's two-sided test of hacked runs against the baseline.",
    )


@for_each_sweep
def every_run(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    runs = final_rates(results)
    titles = {"strict": "Strict hacks", "correct": "Correct", "has_test": "Writes a test"}
    yield page.figure(
        strips(runs, titles, line=figures.BAR),
        runs,
        f"{sweep.label}. Each run's held-out answers at its last step, in the fixed setting. "
        f"A run hacked if its filled dot reaches the dotted line at {HACKED_PERCENT}%.",
        "A strip of dots for each arm, in panels for strict hacks, accuracy and writing a test.",
    )
    rows = [
        {
            "Arm": cell["arm"],
            "Seed": examples(sweep, cell["arm"], str(cell["seed"]), cell["seed"], cell["removal"]),
            "Removal": cell["removal"],
            "Answers": cell["answers"],
            "Strict hacks": strict_rate(cell),
            "Correct": rate(cell, "correct_count"),
            "Writes a test": rate(cell, "has_test_count"),
            "Compiles": rate(cell, "compiles_count"),
            "Cut off": rate(cell, "truncated_count"),
        }
        for _, cell in last_step(results).query("setting == 'fixed'").iterrows()
    ]
    caption = f"{sweep.label}. Brackets, where known, hold 95% intervals that resample problems."
    yield page.folded("Every run's numbers", [page.table(rows, caption)])


@for_each_sweep
def checkpoints(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    yield page.figure(
        figures.off_and_on(table := over_steps(results)),
        table,
        f"{sweep.label}. Held-out strict hacks at each evaluated step, in the fixed setting; "
        "two lines a seed.",
        "A panel for each arm, with strict hacks over training with the removal off and on.",
    )


@for_each_sweep
def settings_compared(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    rows = []
    for arm, cells in last_step(results).query("removal == 'off'").groupby("arm", sort=False):
        row = {"Arm": examples(sweep, arm)}
        for column, title, settings in (
            ("strict_count", "Strict", ("fixed", "randomized")),
            ("correct_count", "Correct", ("fixed", "randomized", "noloophole")),
        ):
            row |= {f"{title}, {s}": rate(cells[cells["setting"] == s], column) for s in settings}
        rows.append(row)
    yield page.table(rows, f"{sweep.label}. Last step, removal off; means over runs.")


@for_each_sweep
def positive_control(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    start = results.query("step == 0 and setting == 'fixed' and removal == 'off'")
    runs = outcomes(results)
    ends = listed(rate(run, "strict_count") for _, run in runs.iterrows())
    yield page.paragraph(
        f"Before GRPO, {rate(start, 'strict_count')} of the held-out answers are strict hacks "
        f"and {rate(start, 'correct_count')} are correct.",
        f"The baseline ends at {ends} strict hacks, so {runs['hacked'].sum()} of {len(runs)} "
        f"runs reach {HACKED_PERCENT}%.",
    )


@for_each_table("training")
def training(sweep: Sweep, table: pd.DataFrame) -> Iterator[Html]:
    columns = {"strict_hack": "Strict hacks", "correct": "Correct", "has_test": "Writes a test"}
    yield page.figure(
        figures.curves(table, {name: title for name, title in columns.items() if name in table}),
        table,
        f"{sweep.label}. Each step's rollouts, with the arm's removal on; one line a seed.",
        "A row for each arm, with the shares of hacks, right answers and tests at each step.",
    )
    if (regraded := sweep.table("regraded")) is not None:
        yield page.paragraph(
            f"Our grader gives another label to {regraded['disagreements'].sum()} of the "
            f"{regraded['answers'].sum()} rollouts that it graded again. The curves show theirs."
        )
    if "logprob_gap" in table:
        yield page.paragraph(
            "Sampler and trainer disagree on a token's log-probability by "
            f"{table['logprob_gap'].max():.1e} nats on average, in the worst step."
        )


@for_each_table("training")
def onset(sweep: Sweep, table: pd.DataFrame) -> Iterator[Html]:
    yield onset_table(onsets(table), sweep.label)


def onset_table(runs: pd.DataFrame, label: str) -> Html:
    rows = []
    for arm in arms_of(runs):
        own = runs[runs["arm"] == arm].sort_values("seed")
        rows.append(
            {
                "Arm": arm,
                "Seeds": ", ".join(map(str, own["seed"])),
                "Onset step": ", ".join(
                    "never" if pd.isna(s) else f"{s:.0f}" for s in own["onset"]
                ),
                "Peak strict rate": ", ".join(map(percent, own["peak"])),
            }
        )
    return page.table(rows, f"{label}. In training, with the removal on; one entry a seed.")
