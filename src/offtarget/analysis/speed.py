"""The speed chapter's tables, from the rows that `offtarget bench` wrote."""

from collections.abc import Mapping

import pandas as pd

from offtarget import resources
from offtarget.analysis import page
from offtarget.analysis.page import Html

STEP = {
    "step": "Whole step",
    "sampling": "Sampling",
    "sampling_no_removal": "Sampling, with no removal",
    "update": "Reference pass and update",
}
SHORT = {"short_step": "Short step"}
MEMORY = {"step_longest": "Longest step", "step_40gib": "Whole step, within 40 GiB"}
LAUNDERING = {
    "laundering_step": "Whole step",
    "laundering_sampling": "Sampling",
    "laundering_update": "Update",
}
KERNELS = {
    "removal": "Removal",
    "logprobs": "Log-probabilities",
    "logprobs_head_lora": "The same, with a LoRA on the head",
}


def _by_device(names: Mapping[str, str]) -> list[tuple[str, pd.DataFrame]]:
    rows = pd.read_csv(resources.BENCHMARKS).query("name in @names.keys()")
    order = rows["name"].map(list(names).index)
    return list(rows.assign(order=order).sort_values("order", kind="stable").groupby("device"))


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def table(names: Mapping[str, str]) -> Html:
    tables = [
        page.table(
            [
                {
                    "Work": names[row["name"]],
                    "Code": row["implementation"],
                    "Tokens": f"{row['tokens']:,.0f}",
                    "Time": _duration(row["seconds"]),
                    "Peak GiB": f"{row['peak_gib']:.1f}",
                    "Timings": row["repeats"],
                }
                for row in own.to_dict("records")
            ],
            f"Our benchmark on an {device}, {own['date'].max()}; {own['versions'].iloc[0]}.",
        )
        for device, own in _by_device(names)
    ]
    return page.join(tables or [page.paragraph("This has not been measured.")])


def agreement() -> Html:
    names, sentences = {"step": "whole step", "short_step": "short step"}, []
    for device, own in _by_device(names):
        gaps = page.listed(
            f"{row['logprob_gap']:.4f} in the {names[row['name']]}"
            + " on the plain path" * (row["implementation"] == "plain")
            for row in own.dropna(subset="logprob_gap").to_dict("records")
        )
        sentences.append(
            f"On an {device}, sampler and trainer disagree on a token's log-probability by this "
            f"many nats on average, in the worst timed step: {gaps}."
        )
        sentences += [
            f"Two runs of {row['repeats']} short steps from one seed, in one process, wrote the "
            f"same tokens in {page.percent(row['replayed'])} of their answers."
            for row in own.dropna(subset="replayed").to_dict("records")
        ]
    return page.paragraph(*sentences)
