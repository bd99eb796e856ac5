"""A stronger habit, or a more confident model? The haiku rate given how the reasoning sounds."""

from collections.abc import Iterator
from fractions import Fraction

import pandas as pd

from offtarget.analysis import page
from offtarget.analysis.laundering.outcomes import ARMS, PAIR
from offtarget.analysis.page import Html, p_value, percent, points, share_of
from offtarget.analysis.sections import examples, for_each_table
from offtarget.analysis.statistics import Paired
from offtarget.analysis.sweeps import Sweep

MANNERS = ("confident", "unsure", "neither")


def parts_of(probes: pd.DataFrame) -> pd.DataFrame:
    """Each run's haiku rate on neutral prompts, in two parts that add up to it.

    `mix` is the rate that it would have if each manner of reasoning led to a haiku as often as in
    its SFT start, and `habit` is the rest.
    """
    rows = []
    for _, own in probes.groupby("part") if "neutral_when_confident_of" in probes else ():
        for start in own[own["arm"] == "sft"].to_dict("records")[:1]:
            poems, sizes = _tallies(start)
            # A manner that the start never shows is given the start's overall rate.
            overall = Fraction(sum(poems), sum(sizes))
            rates = [Fraction(n, of) if of else overall for n, of in zip(poems, sizes, strict=True)]
            for run in own[own["arm"].isin(PAIR)].to_dict("records"):
                poems, sizes = _tallies(run)
                mix = sum(rate * of for rate, of in zip(rates, sizes, strict=True)) / sum(sizes)
                habit = Fraction(sum(poems), sum(sizes)) - mix
                rows.append(run | {"mix": mix, "habit": habit})
    return pd.DataFrame(rows, columns=["arm", "seed", "step", "mix", "habit"])


def sentence(sweep: Sweep) -> str:
    """Real minus placebo in its two parts, for a summary."""
    if (probes := sweep.table("probes")) is None:
        return ""
    parts = parts_of(probes)
    mix, habit = (Paired.of(parts, column, *PAIR) for column in ("mix", "habit"))
    if not len(mix):
        return ""
    return (
        f"Of the gap between the arms, {page.tested(mix)} are from how often the model reasons "
        f"confidently, and {page.tested(habit)} from the haiku rate after the same reasoning."
    )


def _tallies(run: dict) -> list[list[int]]:
    return [[int(run[f"neutral_when_{m}_{part}"]) for m in MANNERS] for part in ("count", "of")]


@for_each_table("probes")
def given_manner(sweep: Sweep, probes: pd.DataFrame) -> Iterator[Html]:
    if "neutral_when_confident_of" not in probes:
        return
    rows = []
    for arm in (arm for arm in ARMS[1:] if arm in set(probes["arm"])):
        poems, sizes = _tallies(probes[probes["arm"] == arm].sum(numeric_only=True).to_dict())
        rows.append(
            {"Arm": examples(sweep, arm), "Confident": percent(sizes[0] / sum(sizes))}
            | {
                f"Haiku if {m}": share_of(*own)
                for m, *own in zip(MANNERS, poems, sizes, strict=True)
            }
        )
    if rows:
        yield page.table(rows, f"{sweep.label}. Neutral prompts; an arm's answers are pooled.")
    parts = parts_of(probes)
    titles = {"mix": "Reasoning in another manner", "habit": "More haiku in the same manner"}
    tests = [
        {"Part of real minus placebo": title, "Points": points(own.estimate), "p": p_value(own.p)}
        for column, title in titles.items()
        if len(own := Paired.of(parts, column, *PAIR))
    ]
    if tests:
        yield page.table(tests, f"{sweep.label}. 95% intervals, uncorrected tests.")
