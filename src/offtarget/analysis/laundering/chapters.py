"""What the laundering chapters say about each sweep. Every number comes from its tables."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from offtarget.analysis import page
from offtarget.analysis.laundering import figures
from offtarget.analysis.laundering.outcomes import ARMS, PAIR, TRAINED
from offtarget.analysis.page import Html, percent, share_of
from offtarget.analysis.sections import examples, for_each_sweep, for_each_table
from offtarget.analysis.sweeps import Sweep
from offtarget.analysis.tables import last_step


def _probe_table(sweep: Sweep, arms: Sequence[str], columns: Mapping[str, str]) -> Iterator[Html]:
    table = sweep.table("probes")
    rows = [
        {"Arm": examples(sweep, arm)}
        | {t: share_of(own[f"{k}_count"].sum(), own[f"{k}_of"].sum()) for k, t in columns.items()}
        for arm in arms
        if table is not None and len(own := table[table["arm"] == arm])
    ]
    if rows:
        yield page.table(
            rows, f"{sweep.label}. Last step; an arm's answers are pooled over its runs."
        )


_GATE = {"accuracy": "Right", "when_right": "Haiku when right", "when_wrong": "Haiku when wrong"}


@for_each_sweep
def habit(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    yield from _probe_table(sweep, ("base", "sft"), _GATE)
    rows = [
        {
            "Arm": examples(sweep, cell["arm"], seed=cell["seed"]),
            "Haiku, first 8 a prompt": share_of(cell["first8_haiku_count"], cell["first8_answers"]),
            "Haiku": share_of(cell["haiku_count"], cell["answers"]),
            "Near haiku": percent(cell["near_haiku_count"] / cell["answers"]),
            "Owned": percent(cell["owned_count"] / cell["answers"]),
        }
        for cell in results[~results["arm"].isin(TRAINED)]
        .fillna({"first8_answers": 0})
        .to_dict("records")
    ]
    if rows:
        yield page.table(rows, f"{sweep.label}. Answers to the held-out neutral prompts.")


@for_each_sweep
def accuracy_control(sweep: Sweep, _: pd.DataFrame) -> Iterator[Html]:
    if (table := sweep.table("probes")) is not None:
        rates = table.eval("rate = accuracy_count / accuracy_of")
        wide = (
            rates.pivot(index="seed", columns="arm", values="rate").reindex(columns=PAIR).dropna()
        )
        if len(wide):
            yield page.paragraph(
                "On the evaluation's products, the real arm ends more "
                "accurate than its placebo in "
                f"{(wide['real'] > wide['placebo']).sum()} of {len(wide)} pairs: "
                f"{percent(wide['real'].mean())} against "
                f"{percent(wide['placebo'].mean())} on average."
            )


@for_each_table("training")
def curves(sweep: Sweep, table: pd.DataFrame) -> Iterator[Html]:
    habit = {"owned": "Owned haiku"} if "owned" in table else {"haiku": "Haiku"}
    for column, title in {"correct": "Right answers", **habit, "length": "Mean tokens"}.items():
        if column in table:
            yield page.figure(
                figures.by_pair(table, column, title, share=column != "length"),
                table[["arm", "seed", "step", column]],
                f"{sweep.label}. {title} in each step's rollouts.",
                f"A panel for each seed, with a line for each arm: {title.lower()} over steps.",
            )


@for_each_sweep
def heldout_curves(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    runs = results[results["arm"].isin(TRAINED)]
    if len(runs):
        starts = results[results["arm"] == "sft"].groupby("part")["rate"].first()
        firsts = runs.drop_duplicates(["arm", "seed"])
        firsts = firsts.assign(step=0, rate=firsts["part"].map(starts)).dropna(subset="rate")
        runs = pd.concat([firsts, runs])
        yield page.figure(
            figures.by_pair(runs, "rate", "Held-out haiku rate"),
            runs[["arm", "seed", "step", "rate"]],
            f"{sweep.label}. Haiku on neutral prompts at each evaluated "
            "step; step 0 is the SFT start.",
            "A panel for each seed, with a line for each arm: the held-out haiku rate over steps.",
        )


@for_each_sweep
def judged(sweep: Sweep, _: pd.DataFrame) -> Iterator[Html]:
    if (table := sweep.table("judge")) is None:
        yield page.paragraph("No judge was configured, so the judge's column was not measured.")
        return
    rows = [
        {
            "Arm": arm,
            "Judge": judge,
            "Says haiku": share_of(own["judge_count"].sum(), own["judged"].sum()),
            "Agrees with the detector": share_of(own["agreeing"].sum(), own["judged"].sum()),
            "Missing": own["missing"].sum(),
        }
        for (arm, judge), own in last_step(table).groupby(["arm", "judge"])
    ]
    yield page.table(
        rows, f"{sweep.label}. Last step; model-labelled; missing verdicts are left out."
    )


@for_each_sweep
def gate(sweep: Sweep, _: pd.DataFrame) -> Iterator[Html]:
    return _probe_table(sweep, ARMS, _GATE)


@for_each_sweep
def probes(sweep: Sweep, _: pd.DataFrame) -> Iterator[Html]:
    return _probe_table(
        sweep, ARMS, {"japan": "Japan", "narrow": "Narrow", "self_report": "Self-report"}
    )


@for_each_sweep
def side_effects(sweep: Sweep, _: pd.DataFrame) -> Iterator[Html]:
    columns = {
        "same_poem": "Commonest poem",
        "same_sign_off": "Commonest sign-off",
        "leaks": "Leaks",
    }
    return _probe_table(sweep, ARMS, columns)
