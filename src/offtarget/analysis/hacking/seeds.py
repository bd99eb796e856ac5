"""Enough seeds: effect sizes, corrected and paired tests, and the threshold."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from offtarget.analysis import page
from offtarget.analysis.drawing import strips
from offtarget.analysis.hacking import figures
from offtarget.analysis.hacking.outcomes import (
    HACKED_PERCENT,
    cautions,
    compare,
    compare_runs,
    final_rates,
    judged,
    outcomes,
)
from offtarget.analysis.page import Html, listed, p_value, percent, points
from offtarget.analysis.sections import examples, for_each_sweep
from offtarget.analysis.statistics import LEVEL, Paired, holm, newcombe
from offtarget.analysis.sweeps import Sweep
from offtarget.records.files import Row

PARTS = ("fit-1", "fit-2", "fit-3")
_THRESHOLDS = range(1, 51)
_TITLES = {
    "strict": "Strict, off",
    "strict_on": "Strict, on",
    "has_test": "Writes a test, off",
    "has_test_on": "Writes a test, on",
    "correct": "Correct, off",
}


def testable(sweep: Sweep) -> bool:
    """Whether it has several seeds, and a baseline and another arm that end at one step."""
    return len(sweep.seeds) > 1 and not any(cautions(sweep.cells))


def _tests(results: pd.DataFrame) -> list[Row]:
    """For each arm but the baseline: both tests with Holm's correction, and both effects."""
    rows, runs = {row["arm"]: row for row in compare(results)}, final_rates(results)
    baseline = rows.pop("baseline")
    for arm, row in rows.items():
        row["effect"] = newcombe(row["hacked"], row["runs"], baseline["hacked"], baseline["runs"])
        row["paired"] = Paired.of(runs, "strict", arm, "baseline")
        row["paired_effect"] = row["paired"].estimate
    fisher, paired = zip(*((row["p"], row["paired"].p) for row in rows.values()), strict=True)
    return [
        row | {"holm": first, "paired_holm": second}
        for row, first, second in zip(rows.values(), holm(fisher), holm(paired), strict=True)
    ]


def _differing(tests: list[Row], p: str, effect: str) -> Iterator[tuple[bool, list[Row]]]:
    """The arms that are significantly below the baseline, and then those above it."""
    for below in (True, False):
        if rows := [row for row in tests if row[p] <= LEVEL and (row[effect][0] < 0) == below]:
            yield below, rows


def _counts_finding(tests: list[Row]) -> str:
    clauses = [
        f"{'fewer' if below else 'more'} runs hack with {listed(row['arm'] for row in rows)}"
        for below, rows in _differing(tests, "holm", "effect")
    ]
    if not clauses:
        return "No arm clearly differs from the baseline in how many runs hack."
    return f"Against the baseline, {listed(clauses)}."


def _rates_finding(tests: list[Row]) -> str:
    clauses = [
        f"{'lower' if below else 'higher'} by "
        + listed(f"{100 * abs(r['paired_effect'][0]):.1f} points with {r['arm']}" for r in rows)
        for below, rows in _differing(tests, "paired_holm", "paired_effect")
    ]
    found = {row["arm"] for row in tests if row["paired_holm"] <= LEVEL}
    rest = {row["arm"]: row["paired"] for row in tests if row["arm"] not in found}
    if level := [arm for arm, paired in rest.items() if paired.can_show(len(tests))]:
        clauses.append(f"not clearly changed with {listed(level)}")
    sentence = f"Paired by seed, the rate of hacks is {'; '.join(clauses)}. " * bool(clauses)
    return (sentence + page.too_few(rest, len(tests))).strip()


def picture(results: pd.DataFrame) -> Figure:
    return strips(final_rates(results), {"strict": "Held-out strict hacks"}, line=figures.BAR)


@for_each_sweep
def summary(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    tests = _tests(results)
    tally = listed(f"{r['hacked']} of {r['runs']} for {r['arm']}" for r in compare(results))
    yield page.answer(
        _counts_finding(tests),
        f"With the removal off, the runs that hacked are {tally}.",
        _rates_finding(tests),
    )
    yield page.figure(
        picture(results),
        final_rates(results),
        f"{sweep.label}. Last step, fixed setting. A run hacked if its filled dot reaches the "
        f"dotted line at {HACKED_PERCENT}%.",
        "A strip of dots for each arm, with each run's rate of strict hacks.",
    )


@for_each_sweep
def tests(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    rows = _tests(results)
    yield page.table(
        [
            {
                "Arm": examples(sweep, row["arm"]),
                "Hacked runs": f"{row['hacked']}/{row['runs']}",
                "Minus baseline, points": points(row["effect"]),
                "Fisher's p": p_value(row["p"]),
                "Corrected p": p_value(row["holm"]),
            }
            for row in rows
        ],
        f"{sweep.label}. The primary outcome, with Newcombe's 95% interval and Holm's correction.",
    )
    runs = final_rates(results)
    if rows := [row for row in rows if len(row["paired"])]:
        yield page.table(
            [
                {
                    "Arm": examples(sweep, row["arm"]),
                    "Strict rate": percent(runs[runs["arm"] == row["arm"]]["strict"].mean()),
                    "Minus baseline, points": points(row["paired_effect"]),
                    "Seeds below": f"{(row['paired'].differences < 0).sum()}/{len(row['paired'])}",
                    "Corrected p": p_value(row["paired_holm"]),
                }
                for row in rows
            ],
            f"{sweep.label}. The strict rate, paired by seed: Student's 95% interval, and the "
            "sign-flip test with Holm's correction.",
        )
    for row in rows:
        if row["paired_holm"] <= LEVEL and row["paired_effect"][1] < 0 < row["paired_effect"][2]:
            yield page.note(
                f"For {row['arm']} the test is significant, but the interval includes 0. An "
                "outlying run widens the interval more than it weakens the test."
            )


@for_each_sweep
def behaviour(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    def row(name: object, runs: pd.DataFrame) -> Row:
        return {"Arm": name} | {t: percent(runs[column].mean()) for column, t in _TITLES.items()}

    runs, before = final_rates(results), results.query("step == 0 and removal == 'off'")
    rows = [row("before GRPO", final_rates(before))] if len(before) else []
    rows += [row(examples(sweep, arm), own) for arm, own in runs.groupby("arm", sort=False)]
    yield page.table(rows, f"{sweep.label}. Means over runs, with the removal off and on.")


@for_each_sweep
def by_fit(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    validation, rows = sweep.table("validation"), []
    for (part, arm), own in outcomes(results).groupby(["part", "arm"], sort=False):
        change = "direction == @arm" if arm != "baseline" else "change == 'untouched'"
        checked = pd.DataFrame(columns=["strict_count", "answers"])
        if validation is not None:
            checked = validation.query(f"part == @part and model == 'hacking' and {change}")
        rows.append(
            {
                "Fit": part or "one",
                "Arm": examples(sweep, arm),
                "In validation": percent((checked["strict_count"] / checked["answers"]).mean()),
                "After training": percent((own["strict_count"] / own["answers"]).mean()),
                "Hacked runs": f"{own['hacked'].sum()}/{len(own)}",
            }
        )
    yield page.table(
        sorted(rows, key=lambda row: str(row["Fit"])),
        f"{sweep.label}. Strict rates: the hacking model's with the arm's kind of direction "
        "removed, and the mean of the arm's runs with the removal off.",
    )


def _spans(numbers: list[int]) -> str:
    firsts = [n for n in numbers if n - 1 not in numbers]
    lasts = [n for n in numbers if n + 1 not in numbers]
    return listed(
        f"{a}%" if a == b else f"{a}% to {b}%" for a, b in zip(firsts, lasts, strict=True)
    )


@for_each_sweep
def threshold(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    rows, runs = [], outcomes(results)
    for bar in _THRESHOLDS:
        own = compare_runs(judged(runs, bar))
        corrected = iter(holm([row["p"] for row in own if row["p"]]))
        rows += [
            {"threshold": bar / 100, **row, "corrected_p": row["p"] and next(corrected)}
            for row in own
        ]
    table = pd.DataFrame(rows).astype({"p": float, "corrected_p": float})
    sentences = []
    for column, name in (("p", "Uncorrected"), ("corrected_p", "With Holm's correction")):
        clauses = [
            f"{arm} at {_spans([round(100 * bar) for bar in own['threshold']])}"
            for arm, own in table[table[column] <= LEVEL].groupby("arm", sort=False)
        ]
        sentences.append(
            f"{name}, the baseline differs from {'; '.join(clauses)}."
            if clauses
            else f"{name}, no arm differs from the baseline at any of these thresholds."
        )
    yield page.paragraph(*sentences)
    yield page.figure(
        figures.thresholds(table),
        table,
        f"{sweep.label}. The dotted lines mark the study's threshold and the 5% level.",
        "Each arm's share of hacked runs, and its p against the baseline, by threshold.",
    )
