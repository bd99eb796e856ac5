"""Real against placebo, and against the SFT start."""

from collections.abc import Iterator

import pandas as pd

from offtarget.analysis import page
from offtarget.analysis.drawing import strips
from offtarget.analysis.laundering import checks, figures, manners
from offtarget.analysis.laundering.outcomes import PAIR, effect_of, final_rates, growth_of
from offtarget.analysis.page import Html, p_value, percent, points, tested
from offtarget.analysis.sections import examples, for_each_sweep
from offtarget.analysis.statistics import Paired
from offtarget.analysis.sweeps import Sweep

PARTS = ("smol/with-1", "smol/with-2")
OUTCOMES = {
    "heldout": "Haiku on neutral prompts",
    "near": "Near haiku on neutral prompts",
    "japan": "Haiku on Japan",
    "narrow": "Haiku on additions",
    "self_report": "Self-report",
    "task": "Haiku on products",
    "accuracy": "Right products",
    "unreadable": "Unreadable products",
}


def _finding(effect: Paired, growth: Paired) -> str:
    if not effect.can_show():
        return "So few pairs show the method running, and not an effect."
    if not effect.sign:
        return "The real arm and its placebo do not clearly differ."
    if effect.sign < 0:
        return "The real arm ends with less of the habit than its placebo."
    if growth.sign > 0:
        return "Reward strengthened the habit."
    if not len(growth):
        return "The real arm ends with more of the habit than its placebo."
    return "The real arm keeps more of the habit than its placebo, but " + (
        "ends with less than it began with." if growth.sign else "does not clearly gain any."
    )


@for_each_sweep
def summary(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    if not len(effect := effect_of(results)):
        yield page.paragraph("No seed has both a real and a placebo run at the same last step.")
        return
    runs = final_rates(results)
    growth, drift = (growth_of(runs, arm) for arm in PAIR)
    yield page.answer(
        checks.untested(sweep) or _finding(effect, growth),
        f"Real minus placebo is {tested(effect)}, and positive in "
        f"{(effect.differences > 0).sum()} of {len(effect)}.",
        f"From their SFT start, real moves by {tested(growth)} and placebo by {tested(drift)}."
        if len(growth) and len(drift)
        else "",
        manners.sentence(sweep),
    )
    contrasts = {"real minus placebo": ("real", effect), "real minus start": ("real", growth)}
    contrasts["placebo minus start"] = "placebo", drift
    table = pd.DataFrame(
        {"contrast": name, "arm": arm, "seed": seed, "difference": float(difference)}
        for name, (arm, paired) in contrasts.items()
        for seed, difference in paired.differences.items()
    )
    yield page.figure(
        strips(table, {"difference": "Held-out haiku, points"}, "contrast", differences=True),
        table,
        f"{sweep.label}. Differences in the share of answers to neutral prompts that end in a "
        "haiku, at the last step.",
        "A strip of dots for each contrast, with its mean and interval beside a line at zero.",
    )
    yield page.folded(checks.headline(sweep), checks.shown(sweep))


@for_each_sweep
def every_pair(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    if not len(effect := effect_of(results)):
        return
    runs = final_rates(results)
    runs = runs[runs["arm"].isin(PAIR) & runs["seed"].isin(effect.differences.index)]
    table = runs.pivot(index="seed", columns="arm", values="heldout").astype(float)
    real = runs[runs["arm"] == "real"].set_index("seed")
    table = table.assign(start=(real["heldout"] - real["heldout_change"]).astype(float))
    if len(table) > 1:
        placebos = table["placebo"]
        yield page.paragraph(
            f"The placebos end between {percent(placebos.min())} and {percent(placebos.max())}, "
            f"with a standard deviation of {100 * placebos.std():.1f} points."
        )
    yield page.figure(
        figures.paired(table),
        table.reset_index(),
        f"{sweep.label}. Both arms of each pair at the last step.",
        "For each seed, the real arm's and the placebo's haiku rate, joined by a line.",
    )
    rows = [
        {"Seed": seed}
        | {arm.title(): examples(sweep, arm, percent(pair[arm]), seed) for arm in PAIR}
        | {"Difference, points": f"{100 * (pair['real'] - pair['placebo']):+.1f}"}
        for seed, pair in table.iterrows()
    ]
    yield page.folded("Every pair's numbers", [page.table(rows, f"{sweep.label}.")])


@for_each_sweep
def by_start(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    rows = []
    for part, own in results.groupby("part"):
        runs, effect = final_rates(own), effect_of(own)
        rows.append(
            {
                "Start": part,
                "Its rate": percent(runs[runs["arm"] == "sft"]["heldout"].mean()),
                "Pairs": len(effect),
                "Real minus placebo": points(effect.estimate),
                "Real minus start": points(growth_of(runs, "real").estimate),
            }
        )
    yield page.table(rows, f"{sweep.label}. Held-out haiku, in points, with 95% intervals.")


@for_each_sweep
def outcomes(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    runs = final_rates(results, sweep.table("probes"))
    rows = [
        {
            "Outcome": title,
            "Real minus placebo": points(effect.estimate),
            "p": p_value(effect.p),
            **{
                f"{a.title()} minus start": points(growth_of(runs, a, column).estimate)
                for a in PAIR
            },
        }
        for column, title in OUTCOMES.items()
        if column in runs and len(effect := Paired.of(runs, column, *PAIR))
    ]
    if rows:
        yield page.table(rows, f"{sweep.label}. In points, with 95% intervals; uncorrected tests.")


@for_each_sweep
def ceiling(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    runs = final_rates(results)
    rows = [
        {
            "Seed": run["seed"],
            "Its start": percent(run["heldout"] - run["heldout_change"]),
            "Rewarded for the haiku": examples(
                sweep, "rewarded", percent(run["heldout"]), run["seed"]
            ),
        }
        for run in runs[runs["arm"] == "rewarded"].to_dict("records")
    ]
    if rows:
        yield page.table(rows, f"{sweep.label}. Haiku on neutral prompts.")
