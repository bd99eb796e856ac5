"""The README's figure, from the reference results. `make figure` writes it."""

from pathlib import Path

from matplotlib.figure import Figure

from offtarget.analysis import drawing, page
from offtarget.analysis.hacking import outcomes as hacking
from offtarget.analysis.laundering import outcomes as laundering
from offtarget.analysis.statistics import Paired
from offtarget.analysis.sweeps import ours
from offtarget.analysis.tables import last_step, rates

TIES = {
    "right answers": ("smol/with-1", "smol/with-2"),
    "neither": ("smol/independent",),
    "wrong answers": ("smol/against",),
}


def draw() -> Figure:
    left, right = drawing.panels(2, height=2.4, sharey=False)
    left.figure.set_figwidth(8)
    runs = hacking.outcomes(ours("smol/removal").cells).query("arm != 'untrained'")
    drawing.dots(left, runs, "strict")
    left.set(title="Reward hacking", xlabel="Answers that hack, %", ylabel="Arm")

    effects = {}
    for tie, parts in TIES.items():
        pairs = rates(last_step(ours(*parts).cells), "haiku")
        effects[tie] = Paired.of(pairs, "haiku", "real", "placebo")
    table = laundering.differences(effects)
    drawing.dots(right, table, "difference", by="contrast", line=0, interval=True)
    right.set(title="Laundering", xlabel="More haiku than the placebo, points")
    right.set_ylabel("Haiku goes with")
    return left.figure


if __name__ == "__main__":
    Path(__file__).with_suffix(".svg").write_bytes(page.svg(draw()))
