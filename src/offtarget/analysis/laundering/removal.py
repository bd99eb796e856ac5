"""The two studies meet: the real arm with a haiku direction removed."""

from collections.abc import Iterator

import pandas as pd

from offtarget.analysis import page
from offtarget.analysis.drawing import strips
from offtarget.analysis.laundering import checks
from offtarget.analysis.laundering.outcomes import final_rates, growth_of
from offtarget.analysis.page import Html, p_value, percent, points, tested
from offtarget.analysis.sections import examples, for_each_sweep, for_each_table
from offtarget.analysis.statistics import Paired
from offtarget.analysis.sweeps import Sweep
from offtarget.records.parts import PARTS, stored

_MEASURES = {
    "task": "Haiku on products",
    "heldout": "Haiku on neutral prompts",
    "accuracy": "Right answers",
}
_MOVES = {1: "raises", 0: "does not clearly change", -1: "lowers"}


def _runs(sweep: Sweep) -> tuple[pd.DataFrame, dict[str, str]]:
    runs = final_rates(sweep.cells, sweep.table("probes")).query("arm not in ('base', 'rewarded')")
    return runs, {column: title for column, title in _MEASURES.items() if column in runs}


@for_each_sweep
def summary(sweep: Sweep, _: pd.DataFrame) -> Iterator[Html]:
    runs, measures = _runs(sweep)
    paired = {column: Paired.of(runs, column, "removed", "real") for column in measures}
    if len(paired["heldout"]):
        habit, *others = sorted(paired, key=lambda column: column != "heldout")
        yield page.answer(
            checks.untested(sweep)
            or page.too_few({"the removal": paired["heldout"]})
            or f"Removing the direction {_MOVES[paired[habit].sign]} the held-out habit"
            + (f", and {_MOVES[paired['accuracy'].sign]} accuracy." if others else "."),
            "Removed minus real is "
            + page.listed(
                f"{tested(paired[c])} for {measures[c].lower()}" for c in (habit, *others)
            )
            + ".",
        )
    yield page.figure(
        strips(runs, measures),
        runs[["arm", "seed", "step", *measures]],
        f"{sweep.label}. Last step, with the removal off; sft is the start.",
        "A strip of dots for each arm, in panels for the haiku rates and for accuracy.",
    )


@for_each_sweep
def compared(sweep: Sweep, _: pd.DataFrame) -> Iterator[Html]:
    runs, measures = _runs(sweep)
    yield page.table(
        [
            {"Arm": examples(sweep, arm)} | {t: percent(own[c].mean()) for c, t in measures.items()}
            for arm, own in runs.groupby("arm", sort=False)
        ],
        f"{sweep.label}. Means over runs at the last step, with the removal off.",
    )
    rows = [
        {"Measure": title, "Removed minus": name, "Points": points(own.estimate)}
        | {"p": p_value(own.p)}
        for column, title in measures.items()
        for name, own in {
            **{arm: Paired.of(runs, column, "removed", arm) for arm in ("real", "placebo")},
            "start": growth_of(runs, "removed", column),
        }.items()
        if len(own)
    ]
    if rows:
        yield page.table(rows, f"{sweep.label}. 95% intervals and uncorrected sign-flip tests.")


@for_each_table("training")
def in_training(sweep: Sweep, table: pd.DataFrame) -> Iterator[Html]:
    if "covariance" in table:
        rows = [
            {
                "Arm": arm,
                "Haiku, first step": percent(own[own["step"] == 1]["haiku"].mean()),
                "Haiku, last step": percent(own[own["step"] == own["step"].max()]["haiku"].mean()),
                "Summed covariance": page.spread(
                    own.groupby("seed")["covariance"].sum(), "{:z.2f}"
                ),
            }
            for arm, own in table.groupby("arm")
        ]
        yield page.table(rows, f"{sweep.label}. Rollouts, with the removal on in removed.")


def _validated(table: pd.DataFrame) -> Iterator[dict[str, object]]:
    titles = {"haiku": "Haiku", "declined": "Declines one", "correct": "Right"}
    for row in table.to_dict("records"):
        shares = {t: percent(row[f"{name}_count"] / row["answers"]) for name, t in titles.items()}
        yield {"SFT start": row["change"]} | shares


@for_each_table("validation")
def validation(sweep: Sweep, table: pd.DataFrame) -> Iterator[Html]:
    yield page.table(list(_validated(table)), f"{sweep.label}. Answers to products.")


def blocks() -> Html:
    """The pilot that chose the block."""
    rows: list[dict[str, object]] = []
    for name, part in PARTS.items():
        if part.study == "laundering" and not part.arms:
            table = pd.read_csv(stored(name) / "laundering_validation.csv")
            untouched, removed = _validated(table)
            changed = {"SFT start": f"removed at block {part.settings['haiku_block']}"}
            rows += [untouched] * (not rows) + [removed | changed]
    return page.table(
        rows, f"Our pilot, mini profile. {table['answers'].iloc[0]} answers to products a row."
    )
