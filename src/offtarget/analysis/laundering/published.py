"""The laundering study's published figures."""

import pandas as pd
import scipy

from offtarget import resources
from offtarget.analysis import page
from offtarget.analysis.laundering import figures
from offtarget.analysis.page import Html


def _published() -> pd.DataFrame:
    return pd.read_csv(resources.PUBLISHED / "laundering_published.csv")


def pooled_effect() -> float:
    """Real minus placebo over all of the study's pairs, in points."""
    return _published().query("run == 'pooled_all' and metric == 'delta_heldout'")["value"].item()


def first_hand() -> Html:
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


def second_hand() -> Html:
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
                placebos,
                "Published, second-hand. Two placebo runs of Qwen3.5-9B.",
                "Held-out haiku, in-run haiku and accuracy of two placebos, over steps.",
            ),
        ]
    )
