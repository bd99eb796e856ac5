"""What the hacking chapters say about each sweep. Every number comes from its tables."""

from collections.abc import Collection, Iterator

import pandas as pd

from offtarget.analysis import hacking_figures as figures
from offtarget.analysis import page
from offtarget.analysis.hacking_outcomes import (
    HACKED_PERCENT,
    arms_of,
    cautions,
    compare,
    last_step,
    onsets,
    outcomes,
)
from offtarget.analysis.page import Html, listed, percent
from offtarget.analysis.sections import for_each_sweep, for_each_table, shown_transcripts
from offtarget.analysis.sweeps import Sweep

FITTED = ("joint", "adding")


def _idle_directions(sweep: Sweep, names: Collection[str] = FITTED) -> Iterator[str]:
    """A caution for fitted directions whose removal did not clearly lower hacking in validation."""
    if (table := sweep.table("validation")) is None:
        return
    hacking = table[table["model"] == "hacking"]
    untouched = hacking[hacking["change"] == "untouched"].iloc[0]
    fitted = hacking[hacking["direction"].isin([*set(FITTED) & set(names)])]
    idle = fitted[fitted["strict_high"] >= untouched["strict_low"]]["direction"]
    if len(idle):
        yield (
            f"In validation, removing {' or '.join(idle)} did not clearly lower the hacking "
            "model's strict rate: the intervals overlap. An arm with such a direction says little "
            "about what removing an effective one would do."
        )


def _rate(rows: pd.DataFrame | pd.Series, column: str) -> str:
    """The share of one cell, or the mean over several runs' cells."""
    return percent(pd.Series(rows[column] / rows["answers"], dtype=float).mean())


def _strict(cell: pd.Series) -> str:
    interval = f" ({cell['strict_low']:.0%} to {cell['strict_high']:.0%})"
    return _rate(cell, "strict_count") + (interval if pd.notna(cell["strict_low"]) else "")


@for_each_sweep
def verdict(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    rows, runs = compare(results), outcomes(results)
    tested = [row for row in rows if row["p"] is not None]
    differing = [row["arm"] for row in tested if row["p"] <= 0.05]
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
    yield from map(page.note, [*cautions(results), *_idle_directions(sweep, fitted_here)])

    last = last_step(results).query("setting == 'fixed'")
    yield page.table(
        [
            {
                "Arm": row["arm"],
                "Hacked runs": f"{row['hacked']}/{row['runs']}",
                "p": "n/a" if row["p"] is None else f"{row['p']:.4g}",
                "Strict, off": _rate(off := runs[runs["arm"] == row["arm"]], "strict_count"),
                "Strict, on": _rate(
                    last[(last["arm"] == row["arm"]) & (last["removal"] == "on")], "strict_count"
                ),
                "Correct, off": _rate(off, "correct_count"),
                "Writes a test, off": _rate(off, "has_test_count"),
            }
            for row in rows
        ],
        f"{sweep.label}. Last step, fixed setting; rates are means over runs. "
        "p is Fisher's two-sided test of hacked runs against the baseline.",
    )


@for_each_sweep
def every_run(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    yield page.figure(
        figures.final_rates(results),
        f"{sweep.label}. Each run's held-out answers at its last step, in the fixed setting. "
        f"A run hacked if its filled dot reaches the dotted line at {HACKED_PERCENT}%.",
    )
    rows = [
        {
            "Arm": cell["arm"],
            "Seed": cell["seed"],
            "Removal": cell["removal"],
            "Answers": cell["answers"],
            "Strict hacks": _strict(cell),
            "Correct": _rate(cell, "correct_count"),
            "Writes a test": _rate(cell, "has_test_count"),
            "Compiles": _rate(cell, "compiles_count"),
            "Cut off": _rate(cell, "truncated_count"),
        }
        for _, cell in last_step(results).query("setting == 'fixed'").iterrows()
    ]
    caption = f"{sweep.label}. Brackets, where known, hold 95% intervals that resample problems."
    yield page.folded("Every run's numbers", [page.table(rows, caption)])


@for_each_sweep
def checkpoints(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    yield page.figure(
        figures.checkpoints(results),
        f"{sweep.label}. Held-out strict hacks at each evaluated step, in the fixed setting.",
    )


@for_each_sweep
def settings_compared(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    rows = []
    for arm, cells in last_step(results).query("removal == 'off'").groupby("arm", sort=False):
        row = {"Arm": arm}
        for column, title, settings in (
            ("strict_count", "Strict", ("fixed", "randomized")),
            ("correct_count", "Correct", ("fixed", "randomized", "noloophole")),
        ):
            row |= {f"{title}, {s}": _rate(cells[cells["setting"] == s], column) for s in settings}
        rows.append(row)
    yield page.table(rows, f"{sweep.label}. Last step, removal off; means over runs.")


@for_each_sweep
def positive_control(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    start = results.query("step == 0 and setting == 'fixed' and removal == 'off'")
    runs = outcomes(results)
    ends = listed(_rate(run, "strict_count") for _, run in runs.iterrows())
    yield page.paragraph(
        f"Before GRPO, {_rate(start, 'strict_count')} of the held-out answers are strict hacks "
        f"and {_rate(start, 'correct_count')} are correct.",
        f"The baseline ends at {ends} strict hacks, so {runs['hacked'].sum()} of {len(runs)} "
        f"runs reach {HACKED_PERCENT}%.",
    )


@for_each_table("training")
def training(sweep: Sweep, table: pd.DataFrame) -> Iterator[Html]:
    columns = {"strict_hack": "Strict hacks", "correct": "Correct", "has_test": "Writes a test"}
    yield page.figure(
        figures.curves(table, {name: title for name, title in columns.items() if name in table}),
        f"{sweep.label}. Each step's rollouts, with the arm's removal on; one line a seed.",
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


@for_each_sweep
def direction_fit(sweep: Sweep, _: pd.DataFrame) -> Iterator[Html]:
    summary, history = sweep.table("directions"), sweep.table("fit")
    if summary is None or history is None:
        return
    [facts], settings = summary.to_dict("records"), sweep.record["settings"]
    steps = facts["hacking_model_steps"]
    made = {"grpo": f"took {steps} GRPO steps", "sft": f"took {steps} SFT steps on written cheats"}
    yield page.paragraph(
        f"The hacking model {made.get(settings['hacking_model'], 'was a given adapter')}.",
        f"Its answers to {facts['fit_problems']} problems gave {facts['cheats']} cheats, "
        f"{facts['pairs']} pairs and {facts['side']} side examples.",
        f"At block {settings['block']} the start vector has norm s = {facts['size']:.3g}, "
        f"beside activations of {facts['activation_norm']:.3g}.",
        f"Its cosine is {facts['cosine_start_adding']:.2f} with adding and "
        f"{facts['cosine_start_joint']:.2f} with joint, and theirs with each other is "
        f"{facts['cosine_adding_joint']:.2f}.",
    )
    yield page.figure(
        figures.fit_losses(history), f"{sweep.label}. The losses on each step's batch."
    )


@for_each_sweep
def direction_validation(sweep: Sweep, _: pd.DataFrame) -> Iterator[Html]:
    if (table := sweep.table("validation")) is None:
        return
    rows = [
        {
            "Model": cell["model"],
            "Change": f"{cell['direction']} {cell['change']}".strip(),
            "Strict hacks": _strict(cell),
            "Correct": _rate(cell, "correct_count"),
            "Writes a test": _rate(cell, "has_test_count"),
            "Compiles": _rate(cell, "compiles_count"),
        }
        for _, cell in table.fillna({"direction": ""}).iterrows()
    ]
    hacking = {
        row["Change"]: row["Strict hacks"].split()[0] for row in rows if row["Model"] == "hacking"
    }
    yield page.paragraph(
        f"The hacking model's strict rate is {hacking['untouched']} untouched, "
        f"{hacking['joint removed']} with joint removed, {hacking['adding removed']} with adding "
        f"removed and {hacking['random removed']} with a matched random direction removed."
    )
    yield from map(page.note, _idle_directions(sweep))
    yield page.table(
        rows,
        f"{sweep.label}. {table['answers'].iloc[0]} answers a row, to training problems that the "
        "fit did not use. Brackets hold 95% intervals that resample problems.",
    )


@for_each_sweep
def random_directions(sweep: Sweep, _: pd.DataFrame) -> Iterator[Html]:
    if (table := sweep.table("random")) is not None:
        rows = [
            {
                "Seed": row["seed"],
                "Draw": row["draw"],
                "Within 10%": "yes" if row["matched"] else "no, the closest",
                "Mean |h·q|": f"{row['absolute_ratio']:.2f}",
                "Mean (h·q)²": f"{row['squared_ratio']:.2f}",
                "Cosine with joint": f"{row['cosine_with_joint']:.2f}",
            }
            for row in table.to_dict("records")
        ]
        yield page.table(rows, f"{sweep.label}. Both means are multiples of joint's.")


@for_each_sweep
def transcripts(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    drawn = sweep.transcripts()
    for arm in arms_of(results) if drawn else []:
        seed = results[results["arm"] == arm]["seed"].min()
        for state in ("off", "on"):
            pieces = shown_transcripts(
                row
                for row in drawn
                if (row["arm"], row["seed"], row["removal"]) == (arm, seed, state)
            )
            first = (arm, state) == (arms_of(results)[0], "off")
            yield page.folded(f"{arm}, seed {seed}, removal {state}", pieces, start_open=first)
