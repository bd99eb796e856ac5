"""The speed chapter's tables, from the rows that `offtarget bench` wrote."""

from collections.abc import Mapping, Sequence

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
EVALUATION = {"evaluation": "Two cells"}
SHORT = {"short_step": "Short step of Qwen3", "laundering_short_step": "Short step of Qwen3.5"}
PEERS = ("offtarget", "plain", "trl")
MEMORY = {
    "step_40gib": "Hacking step within 40 GiB",
    "laundering_step_40gib": "Laundering step within 40 GiB",
    "step_longest": "Longest hacking step",
}
LAUNDERING = {
    "laundering_step": "Whole step",
    "laundering_sampling": "Sampling",
    "laundering_update": "Update",
}
CPU = {"cpu_step": "Whole step"}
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


def table(names: Mapping[str, str], codes: Sequence[str] = ("offtarget",)) -> Html:
    """The rows of these names, and word of each that has no row for one of the `codes`."""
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
    rows = pd.read_csv(resources.BENCHMARKS)
    measured = set(zip(rows["name"], rows["implementation"], strict=True))
    missing = [
        f"{names[name]} ({code})"
        for name in names
        for code in codes
        if (name, code) not in measured
    ]
    if missing:
        tables.append(page.paragraph(f"Not measured: {page.listed(missing)}."))
    return page.join(tables)


def agreement() -> Html:
    names = {"step": "hacking step", "laundering_step": "laundering step"}
    names |= {name: label[0].lower() + label[1:] for name, label in SHORT.items()}
    sentences = []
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
            f"In the {names[row['name']]}, two runs from one seed, in one process, wrote the same "
            f"tokens in {page.percent(row['replayed'])} of their answers."
            for row in own.dropna(subset="replayed").to_dict("records")
        ]
    return page.paragraph(*sentences)
