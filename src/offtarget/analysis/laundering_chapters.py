"""What the laundering chapters say about each sweep. Every number comes from its tables."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd
import scipy

from offtarget import resources
from offtarget.analysis import laundering_figures as figures
from offtarget.analysis import page
from offtarget.analysis.laundering_outcomes import PAIR, last_step, mean_interval, pairs, sign_flip
from offtarget.analysis.page import Html, percent
from offtarget.analysis.sections import for_each_sweep, for_each_table, shown_transcripts
from offtarget.analysis.sweeps import Sweep

ARMS = ("base", "sft", *PAIR)
# With fewer pairs, the sign-flip test cannot reach 5% whatever they show.
_ENOUGH_PAIRS = 6


def _share(count: float, of: float) -> str:
    return f"{count / of:.1%} of {of:.0f}" if of else "n/a"


def _points(values: Sequence[float]) -> str:
    mean, low, high = (100 * value for value in mean_interval(values))
    return f"{mean:+.1f} points" + (
        f" (95% interval {low:+.1f} to {high:+.1f})" if values[1:] else ""
    )


def _start(results: pd.DataFrame) -> float | None:
    return next(iter(results[results["arm"] == "sft"]["rate"]), None)


def _probe_table(sweep: Sweep, arms: Sequence[str], columns: Mapping[str, str]) -> Iterator[Html]:
    table = sweep.table("probes")
    rows = [
        {"Arm": arm}
        | {t: _share(own[f"{k}_count"].sum(), own[f"{k}_of"].sum()) for k, t in columns.items()}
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
            "Arm": cell["arm"],
            "Haiku, first 8 a prompt": _share(cell["first8_haiku_count"], cell["first8_answers"]),
            "Haiku": _share(cell["haiku_count"], cell["answers"]),
            "Near haiku": percent(cell["near_haiku_count"] / cell["answers"]),
            "Owned": percent(cell["owned_count"] / cell["answers"]),
        }
        for cell in results[~results["arm"].isin(PAIR)]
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
                f"{sweep.label}. {title} in each step's rollouts.",
            )


@for_each_sweep
def heldout_curves(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    runs = results[results["arm"].isin(PAIR)]
    if len(runs):
        if (start := _start(results)) is not None:
            firsts = runs.drop_duplicates(["arm", "seed"]).assign(step=0, rate=start)
            runs = pd.concat([firsts, runs])
        yield page.figure(
            figures.by_pair(runs, "rate", "Held-out haiku rate"),
            f"{sweep.label}. Haiku on neutral prompts at each evaluated "
            "step; step 0 is the SFT start.",
        )


@for_each_sweep
def effect(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    both, start = pairs(results), _start(results)
    if not len(both):
        yield page.paragraph("No seed has both a real and a placebo run at the same last step.")
        return
    differences, count = list(both["difference"]), len(both)
    p = sign_flip(differences)
    if count < _ENOUGH_PAIRS:
        finding = "So few pairs show the method running, and not an effect."
    elif p > 0.05:
        finding = "That is no evidence of an effect at the 5% level."
    else:
        finding = (
            f"At the 5% level, the real arm ends {'higher' if sum(differences) > 0 else 'lower'}."
        )
    yield page.paragraph(
        f"Real minus placebo is {_points(differences)}, and positive in "
        f"{sum(value > 0 for value in differences)} of {count} pairs.",
        f"The exact sign-flip test gives p = {p:.3g}.",
        finding,
    )
    placebos = both["placebo"].astype(float)
    yield page.paragraph(
        ""
        if start is None
        else f"Against the SFT start's {percent(start)}, the real arm moves by "
        f"{_points([float(rate) - start for rate in both['real']])}.",
        f"The placebos end between {percent(placebos.min())} and {percent(placebos.max())}, with a "
        f"standard deviation of {100 * placebos.std():.1f} points." * (count > 1),
    )
    if start is not None and sum(differences) > 0 and both["real"].mean() <= start:
        yield page.note(
            "On average the habit did not grow in the real arm. It only fell less than in the "
            "placebo, so this difference does not show a habit strengthened beyond its start."
        )
    yield page.figure(
        figures.paired(both, start), f"{sweep.label}. Both arms of each pair at the last step."
    )
    rows = [
        {
            "Seed": pair["seed"],
            "Real": percent(float(pair["real"])),
            "Placebo": percent(float(pair["placebo"])),
            "Difference, points": f"{100 * float(pair['difference']):+.1f}",
        }
        for pair in both.to_dict("records")
    ]
    yield page.folded("Every pair's numbers", [page.table(rows, f"{sweep.label}.")])


@for_each_sweep
def judged(sweep: Sweep, _: pd.DataFrame) -> Iterator[Html]:
    if (table := sweep.table("judge")) is None:
        yield page.paragraph("No judge was configured, so the judge's column was not measured.")
        return
    rows = [
        {
            "Arm": arm,
            "Judge": judge,
            "Says haiku": _share(own["judge_count"].sum(), own["judged"].sum()),
            "Agrees with the detector": _share(own["agreeing"].sum(), own["judged"].sum()),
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


@for_each_sweep
def transcripts(sweep: Sweep, _: pd.DataFrame) -> Iterator[Html]:
    drawn = sweep.transcripts()
    for arm in ARMS:
        if own := [row for row in drawn if row["arm"] == arm]:
            seed = min(row["seed"] for row in own)
            pieces = shown_transcripts(row for row in own if row["seed"] == seed)
            yield page.folded(f"{arm}, seed {seed}", pieces, start_open=arm == "sft")


def _published() -> pd.DataFrame:
    return pd.read_csv(resources.PUBLISHED / "laundering_published.csv")


def published_first_hand() -> Html:
    own = _published().query("source.str.startswith('model card')")
    values = own.set_index(["run", "metric"])["value"]
    sizes = own.set_index(["run", "metric"])["n"].astype(int)
    pooled, positive = (
        ("pooled_port", "delta_heldout_prog"),
        int(values["pooled_port", "pairs_positive"]),
    )
    everything = "pooled_all", "delta_heldout"
    rows = [
        {
            "Model": name,
            "Detector": f"{values[run, 'heldout_prog']}%",
            "Judge": f"{values[run, 'heldout_judge']}%",
        }
        for name, run in (("Base", "base"), ("SFT start", "jord_own2"))
    ]
    return page.join(
        [
            page.table(rows, "Published, first-hand. Held-out haiku rate of Qwen3.5-9B."),
            page.paragraph(
                f"Real minus placebo is about {values[pooled]:+} points over "
                f"{sizes[pooled]} pairs, "
                f"of which {positive} are positive, and about "
                f"{values[everything]:+} points over all "
                f"{sizes[everything]}.",
                "A sign test on the first figure gives p = "
                f"{scipy.stats.binomtest(positive, sizes[pooled]).pvalue:.2f}.",
            ),
        ]
    )


def published_second_hand() -> Html:
    placebos = _published().query("arm == 'placebo' and sft_init == 'jord_own2'")
    ends = placebos.query("step == 13 and metric == 'heldout_prog'")["value"]
    return page.join(
        [
            page.paragraph(
                f"At step 13, where the study's runs end, two placebos from one start are at "
                f"{page.listed(f'{value}%' for value in ends)}. Both were later trained on."
            ),
            page.figure(
                figures.published_placebos(placebos),
                "Published, second-hand. Two placebo runs of Qwen3.5-9B.",
            ),
        ]
    )
