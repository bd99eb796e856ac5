"""The chapter on how many seeds a study needs."""

import pandas as pd
from matplotlib.ticker import MaxNLocator

from offtarget.analysis import page
from offtarget.analysis.drawing import GREY, INK, as_share, grid, legend
from offtarget.analysis.page import Html
from offtarget.analysis.power import SIMULATIONS, Design
from offtarget.records.files import Row

TARGET = 0.8
_RATES = ((0.9, 0.1), (0.8, 0.2), (0.8, 0.4), (0.8, 0.6))


def _cost(design: Design) -> Row:
    if (needed := design.needed(TARGET)) is None:
        return {"Seeds an arm": "too many", "Power": "", "GPU hours": ""}
    [row] = design.rows([needed])
    return {
        "Seeds an arm": needed,
        "Power": f"{row['power']:.0%}",
        "GPU hours": f"{row['gpu_hours']:,.0f}",
    }


def _basis(design: Design) -> str:
    return (
        "Hours are for all arms: {steps} steps a run, at the {seconds:.3g} s that we measured on "
        "an {device}.".format(**design.step)
    )


def curve() -> Html:
    designs = {count: Design.of_rates(0.8, 0.2, count) for count in (1, 3)}
    table = pd.DataFrame(
        {"comparisons": count, **row}
        for count, design in designs.items()
        for row in design.rows(range(2, 31))
    )
    figure, [[panel]] = grid(1, 1, 2.9, narrow=True)
    styles = {"one comparison": {"ls": "-"}, "three, corrected": {"ls": "--"}}
    for (_, own), style in zip(table.groupby("comparisons"), styles.values(), strict=True):
        panel.plot(own["seeds"], own["power"], color=INK, marker=".", lw=1, **style)
    panel.axhline(TARGET, color=GREY, ls=":", lw=1)
    panel.set(xlabel="Seeds an arm", ylabel="Power")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    as_share(panel.yaxis)
    legend(figure, styles)
    one, three = designs.values()
    return page.join(
        [
            page.paragraph(
                "If 80% of one arm's runs truly hack and 20% of the other's, five seeds an arm "
                f"have {one.power(5):.0%} power and twelve have {one.power(12):.0%}.",
                f"With three arms against one baseline, 18 have {three.power(18):.0%}.",
            ),
            page.figure(
                figure,
                table,
                "Calculated. The exact power of Fisher's test for 80% against 20%.",
                "Power against seeds an arm. It rises in uneven steps, later with the correction.",
            ),
        ]
    )


def seeds_needed() -> Html:
    designs = {(*rates, n): Design.of_rates(*rates, n) for rates in _RATES for n in (1, 3)}
    rows = [
        {"True rates": f"{first:.0%} and {second:.0%}", "Comparisons": count} | _cost(design)
        for (first, second, count), design in designs.items()
    ]
    basis = _basis(next(iter(designs.values())))
    return page.table(rows, f"Calculated. The fewest seeds for {TARGET:.0%} power. {basis}")


def pairs_needed(effect: float, ours: pd.Series) -> Html:
    """`ours` holds the differences of our pairs, as shares."""
    own = 100 * ours.astype(float).std()
    designs = {f"{own:.1f}, as in our pairs": Design.of_pairs(effect, own)}
    designs |= {str(deviation): Design.of_pairs(effect, deviation) for deviation in (10, 20)}
    rows = [{"Deviation, points": name} | _cost(design) for name, design in designs.items()]
    return page.table(
        rows,
        f"Simulated, {SIMULATIONS:,} studies a size. The fewest pairs for {TARGET:.0%} power, if "
        f"the effect is the published {effect} points. {_basis(designs['10'])}",
    )
