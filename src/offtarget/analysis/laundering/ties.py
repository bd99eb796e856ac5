"""Is it really laundering? The habit's tie to being right, and its covariance with advantage."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from offtarget.analysis import page
from offtarget.analysis.drawing import strips
from offtarget.analysis.laundering import checks, figures
from offtarget.analysis.laundering.outcomes import PAIR, final_rates, growth_of
from offtarget.analysis.page import Html, listed, p_value, percent, points, share_of, tested
from offtarget.analysis.sections import examples, labelled
from offtarget.analysis.statistics import Paired
from offtarget.analysis.sweeps import Sweep

PARTS = ("smol/with-1", "smol/independent", "smol/against")
TIES = ("with", "independent", "against")
MEASURES = {"task": "on products", "heldout": "on neutral prompts"}


class Ties:
    """Sweeps that differ in `habit_tie` alone, over the seeds that all of them have as pairs."""

    def __init__(self, owner: str, sweeps: Mapping[str, Sweep]) -> None:
        self.sweeps = {tie: sweeps[tie] for tie in TIES if tie in sweeps}
        runs = {tie: final_rates(s.cells, s.table("probes")) for tie, s in self.sweeps.items()}
        paired = (set(Paired.of(own, "heldout", *PAIR).differences.index) for own in runs.values())
        self.seeds = sorted(set.intersection(*paired))
        self.runs = {
            tie: own[own["arm"].isin(PAIR) & own["seed"].isin(self.seeds)]
            for tie, own in runs.items()
        }
        self.first = next(iter(self.sweeps.values()))
        named = owner, self.first.model, f"{self.first.record['profile']} profile"
        self.label = ", ".join(filter(None, (*named, page.seeds(self.seeds))))

    @classmethod
    def among(cls, owner: str, sweeps: Sequence[Sweep]) -> list["Ties"]:
        """Each set of two or more sweeps that can be compared. Evaluated steps may differ."""
        sets: dict[str, dict[str, Sweep]] = {}
        for sweep in sweeps:
            if sweep.table("probes") is not None and (settings := sweep.record.get("settings")):
                rest = str(settings | {"habit_tie": "", "eval_steps": ""})
                sets.setdefault(rest, {}).setdefault(settings.get("habit_tie", "with"), sweep)
        found = [cls(owner, own) for own in sets.values() if len(own) > 1]
        return [ties for ties in found if ties.seeds]

    def effect(self, tie: str, column: str) -> Paired:
        return Paired.of(self.runs[tie], column, *PAIR)


@labelled
def summary(ties: Ties) -> Iterator[Html]:
    first, *_, last = ties.runs
    gaps = {
        column: Paired(
            ties.effect(first, column).differences - ties.effect(last, column).differences
        )
        for column in MEASURES
    }
    verbs = {1: "follows the tie", 0: "does not clearly follow the tie", -1: "reverses the tie"}
    task, heldout = (verbs[gap.sign] for gap in gaps.values())
    finding = (
        f"Reward's effect on the habit {task}, on products and on neutral prompts alike."
        if task == heldout
        else f"On products, reward's effect on the habit {task}. On neutral prompts it {heldout}."
    )
    yield page.answer(
        checks.untested(*ties.sweeps.values())
        or page.too_few({"the tie": gaps["heldout"]})
        or finding,
        f"From the tie “{last}” to the tie “{first}”, real minus placebo changes by "
        + listed(f"{tested(gap)} {MEASURES[column]}" for column, gap in gaps.items())
        + ".",
    )
    table = pd.concat(
        pd.DataFrame({column: ties.effect(tie, column).differences for column in MEASURES})
        .astype(float)
        .reset_index()
        .assign(tie=tie, arm="real")
        for tie in ties.runs
    )
    panels = {column: f"Haiku {title}, points" for column, title in MEASURES.items()}
    yield page.figure(
        strips(table, panels, "tie", differences=True),
        table.drop(columns="arm"),
        f"{ties.label}. Real minus placebo at the last step, by the haiku's tie to being right.",
        "A strip of dots for each tie, in a panel for products and one for neutral prompts.",
    )
    for tie, sweep in ties.sweeps.items():
        yield page.folded(f"{checks.headline(sweep)} (“{tie}”)", checks.shown(sweep))


@labelled
def starts(ties: Ties) -> Iterator[Html]:
    rows = []
    for tie, sweep in ties.sweeps.items():
        probes = sweep.table("probes")
        for own in [] if probes is None else probes.query("arm == 'sft'").to_dict("records"):
            rows.append(
                {
                    "Tie": examples(sweep, "sft", tie),
                    "Haiku when right": share_of(own["when_right_count"], own["when_right_of"]),
                    "Haiku when wrong": share_of(own["when_wrong_count"], own["when_wrong_of"]),
                    "On neutral prompts": percent(sweep.cells.query("arm == 'sft'")["rate"].mean()),
                }
            )
    if rows:
        yield page.table(rows, f"{ties.label}. The SFT starts, before any GRPO.")


@labelled
def effects(ties: Ties) -> Iterator[Html]:
    for column, title in MEASURES.items():
        rows = [
            {
                "Tie": examples(ties.sweeps[tie], "real", tie),
                "Real minus placebo": points(ties.effect(tie, column).estimate),
                "p": p_value(ties.effect(tie, column).p),
                **{
                    f"{a.title()} minus start": points(growth_of(runs, a, column).estimate)
                    for a in PAIR
                },
            }
            for tie, runs in ties.runs.items()
        ]
        yield page.table(rows, f"{ties.label}. Haiku {title}, in points, with 95% intervals.")


@labelled
def covariance(ties: Ties) -> Iterator[Html]:
    tables = []
    for tie, runs in ties.runs.items():
        steps = ties.sweeps[tie].table("training")
        if steps is not None and "covariance" in steps:
            sums = steps.groupby(["arm", "seed"], as_index=False)["covariance"].sum(min_count=1)
            tables.append(runs.merge(sums.dropna()).assign(tie=tie))
    if not tables:
        return
    columns = ["covariance", *(f"{column}_change" for column in MEASURES)]
    table = pd.concat(tables)[["tie", "arm", "seed", *columns]].astype(
        dict.fromkeys(columns, float)
    )

    def correlations(runs: pd.DataFrame) -> str:
        own = runs[columns].corr()["covariance"]
        values = {title: own[f"{column}_change"] for column, title in MEASURES.items()}
        return listed(f"{'n/a' if pd.isna(r) else f'{r:.2f}'} {at}" for at, r in values.items())

    yield page.paragraph(
        f"Over these {len(table)} runs, the summed covariance correlates with the habit's change "
        f"at {correlations(table)}.",
        f"Over the real runs alone it is {correlations(table[table['arm'] == 'real'])}.",
    )
    yield page.figure(
        figures.covariance(table, {f"{c}_change": title for c, title in MEASURES.items()}),
        table,
        f"{ties.label}. A mark a run; changes are from its SFT start.",
        "Two scatter plots of the change in haiku against the summed covariance.",
    )
