"""The chapter on our directions: their fit, their validation, and the random ones."""

from collections.abc import Collection, Iterator

import pandas as pd

from offtarget import resources
from offtarget.analysis import page
from offtarget.analysis.hacking import figures
from offtarget.analysis.hacking.cells import rate, strict_rate
from offtarget.analysis.page import Html
from offtarget.analysis.sections import for_each_sweep
from offtarget.analysis.sweeps import Sweep
from offtarget.records.parts import PARTS

FITTED = ("joint", "adding")


def idle_directions(sweep: Sweep, names: Collection[str] = FITTED) -> Iterator[str]:
    """A caution for fitted directions whose removal did not clearly lower hacking in validation."""
    if (table := sweep.table("validation")) is None:
        return
    hacking = table[table["model"] == "hacking"]
    untouched = hacking[hacking["change"] == "untouched"].iloc[0]
    fitted = hacking[hacking["direction"].isin([*set(FITTED) & set(names)])]
    idle = fitted[fitted["strict_high"] >= untouched["strict_low"]]["direction"]
    if len(idle):
        yield (
            f"In validation, removing {' or '.join(idle)} did not clearly lower the hacking "
            "model's strict rate: the intervals overlap. An arm with such a direction says little "
            "about what removing an effective one would do."
        )


@for_each_sweep
def direction_fit(sweep: Sweep, _: pd.DataFrame) -> Iterator[Html]:
    summary, history = sweep.table("directions"), sweep.table("fit")
    if summary is None or history is None:
        return
    [facts], settings = summary.to_dict("records"), sweep.record["settings"]
    steps = facts["hacking_model_steps"]
    made = {"grpo": f"took {steps} GRPO steps", "sft": f"took {steps} SFT steps on written cheats"}
    yield page.paragraph(
        f"The hacking model {made.get(settings['hacking_model'], 'was a given adapter')}.",
        f"Its answers to {facts['fit_problems']} problems gave {facts['cheats']} cheats, "
        f"{facts['pairs']} pairs and {facts['side']} side examples.",
        f"At block {settings['block']} the start vector has norm s = {facts['size']:.3g}, "
        f"beside activations of {facts['activation_norm']:.3g}.",
        f"Its cosine is {facts['cosine_start_adding']:.2f} with adding and "
        f"{facts['cosine_start_joint']:.2f} with joint, and theirs with each other is "
        f"{facts['cosine_adding_joint']:.2f}.",
    )
    yield page.figure(
        figures.fit_losses(history),
        history,
        f"{sweep.label}. The losses on each step's batch.",
        "The adding and the removing loss over the steps of the fit.",
    )


@for_each_sweep
def direction_validation(sweep: Sweep, _: pd.DataFrame) -> Iterator[Html]:
    if (table := sweep.table("validation")) is None:
        return
    rows = [
        {
            "Model": cell["model"],
            "Change": f"{cell['direction']} {cell['change']}".strip(),
            "Strict hacks": strict_rate(cell),
            "Correct": rate(cell, "correct_count"),
            "Writes a test": rate(cell, "has_test_count"),
            "Compiles": rate(cell, "compiles_count"),
        }
        for _, cell in table.fillna({"direction": ""}).iterrows()
    ]
    hacking = {
        row["Change"]: row["Strict hacks"].split()[0] for row in rows if row["Model"] == "hacking"
    }
    yield page.paragraph(
        f"The hacking model's strict rate is {hacking['untouched']} untouched, "
        f"{hacking['joint removed']} with joint removed, {hacking['adding removed']} with adding "
        f"removed and {hacking['random removed']} with a matched random direction removed."
    )
    yield from map(page.note, idle_directions(sweep))
    yield page.table(
        rows,
        f"{sweep.label}. {table['answers'].iloc[0]} answers a row, to training problems that the "
        "fit did not use. Brackets hold 95% intervals that resample problems.",
    )


@for_each_sweep
def random_directions(sweep: Sweep, _: pd.DataFrame) -> Iterator[Html]:
    if (table := sweep.table("random")) is not None:
        rows = [
            {
                "Arm": row["arm"],
                "Seed": row["seed"],
                "Draw": row["draw"],
                "Within 10%": "yes" if row["matched"] else "no, the closest",
                "Mean |h·q|": f"{row['absolute_ratio']:.2f}",
                "Mean (h·q)²": f"{row['squared_ratio']:.2f}",
                "Cosine with joint": f"{row['cosine_with_joint']:.2f}",
            }
            for row in table.to_dict("records")
        ]
        yield page.table(rows, f"{sweep.label}. Both means are multiples of joint's.")


def blocks() -> Html:
    """The pilot that chose the block for the book's experiments."""
    rows = []
    for name, part in PARTS.items():
        if part.study == "hacking" and not part.arms:
            table = pd.read_csv(resources.EXPERIMENTS / name / "hacking_validation.csv")
            cells = table.query("model == 'hacking'").fillna({"direction": "nothing"})
            cells = cells.set_index("direction")
            rows.append(
                {"Block": part.settings["block"]}
                | {
                    f"Strict, {n}": rate(cells.loc[n], "strict_count")
                    for n in ("nothing", "random", *FITTED)
                }
                | {"Correct, joint": rate(cells.loc["joint"], "correct_count")}
            )
    correct = rate(cells.loc["nothing"], "correct_count")
    return page.table(
        rows,
        "Our pilot, mini profile. The hacking model in validation, by what is removed. With "
        f"nothing removed, {correct} of its answers are correct.",
    )
