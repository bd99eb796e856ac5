"""Fair controls: hacking against accuracy, for every arm."""

from collections.abc import Iterator

import pandas as pd

from offtarget.analysis import page
from offtarget.analysis.hacking import figures
from offtarget.analysis.hacking.outcomes import STUDY_ARMS, arms_of, final_rates
from offtarget.analysis.page import Html, listed, p_value, percent, points
from offtarget.analysis.sections import examples, for_each_sweep
from offtarget.analysis.statistics import Paired
from offtarget.analysis.sweeps import Sweep

PARTS = ("fit-2", "controls")
_CLOSE = 0.5


def has_controls(sweep: Sweep) -> bool:
    return sweep.results is not None and not sweep.results["arm"].isin(STUDY_ARMS).all()


def _against_baseline(runs: pd.DataFrame, column: str) -> dict[str, Paired]:
    arms = [arm for arm in arms_of(runs) if arm != "baseline"]
    found = {arm: Paired.of(runs, column, arm, "baseline") for arm in arms}
    return {arm: paired for arm, paired in found.items() if len(paired)}


def _findings(strict: dict[str, Paired], correct: dict[str, Paired], means: pd.Series) -> list[str]:
    sentences = []
    for sign, verb in ((-1, "falls"), (1, "rises")):
        if arms := sorted((arm for arm in strict if strict[arm].sign == sign), key=means.get):
            ends = listed(f"{percent(means[arm])} with {arm}" for arm in arms)
            baseline = percent(means["baseline"])
            sentences.append(f"Hacking {verb} from the baseline's {baseline} to {ends}.")
    if level := [arm for arm, own in strict.items() if own.can_show() and not own.sign]:
        sentences.append(f"Hacking does not clearly change with {listed(level)}.")
    if costly := [arm for arm, own in correct.items() if own.sign < 0]:
        sentences.append(f"Accuracy is clearly lower with {listed(costly)}.")
    elif any(own.can_show() for own in correct.values()):
        sentences.append("No tested arm is clearly less accurate than the baseline.")
    return [*sentences, page.too_few(strict)]


def _overlaps(sweep: Sweep) -> Iterator[str]:
    """A caution for each random arm whose draws lie mostly close to joint."""
    table = sweep.table("random")
    for arm, own in [] if table is None else table.groupby("arm"):
        if (cosines := own["cosine_with_joint"].abs()).median() > _CLOSE:
            yield (
                f"The {arm} draws overlap joint, with a median absolute cosine of "
                f"{cosines.median():.2f}, so that arm is not an independent control."
            )


@for_each_sweep
def summary(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    runs = final_rates(results)
    strict, correct = (_against_baseline(runs, column) for column in ("strict", "correct"))
    if strict:
        means = runs.groupby("arm")["strict"].mean()
        yield page.answer(*_findings(strict, correct, means))
    yield from map(page.note, _overlaps(sweep))
    yield page.figure(
        figures.trade_off(runs.astype({"strict": float, "correct": float})),
        runs,
        f"{sweep.label}. A dot a run, held out at the last step with the removal off; all other "
        "runs are in grey. Lower and further right is better.",
        "A panel for each arm, with its runs' strict hacks against their accuracy.",
    )


@for_each_sweep
def compared(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    runs = final_rates(results)
    for column, title in (("strict", "Strict hacks"), ("correct", "Correct")):
        paired = _against_baseline(runs, column)
        yield page.table(
            [
                {
                    "Arm": examples(sweep, arm),
                    title: percent(own[column].mean()),
                    "Minus baseline, points": points(paired[arm].estimate) if arm in paired else "",
                    "p": p_value(paired[arm].p) if arm in paired else "",
                }
                for arm, own in runs.groupby("arm", sort=False)
            ],
            f"{sweep.label}. Paired by seed, with 95% intervals and uncorrected sign-flip tests.",
        )
