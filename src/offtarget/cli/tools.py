"""The commands that check or convert files, time this machine, and plan a study's size."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter

from offtarget.cli.options import Json, folder, names, option, place
from offtarget.errors import OfftargetError
from offtarget.settings import whole_numbers


def fuse(
    adapter: Annotated[str, Argument(metavar="ADAPTER")],
    out: Annotated[Path, Argument(metavar="OUT", parser=folder)],
    base: Annotated[str, option("a folder or a Hub name", "MODEL")],
    text_base: Annotated[Path | None, place("also write the text-only base model here")] = None,
) -> None:
    """Turn an adapter in Tinker's layout into one for stock PEFT and vLLM."""
    from offtarget.policy.lora import fusing

    fusing.fuse(adapter, out, base, text_base)
    print(out)


def verify(target: Annotated[Path, Argument(metavar="FOLDER", parser=folder)]) -> None:
    """List the files that are missing or differ from their manifest."""
    from offtarget.records import manifests

    checked = faults = 0
    for fault, path in manifests.verify(target):
        checked += 1
        if fault:
            faults += 1
            print(f"{fault}: {path if path.isprintable() else ascii(path)}")
    if not checked:
        raise OfftargetError(f"no manifest.json or MANIFEST.json lists a file in {target}")
    if faults:
        raise OfftargetError(f"{faults} of {checked} files are not as their manifest lists them")
    print(f"all {checked} files match")


def bench(
    only: Annotated[str, option("such as kernels,step (default: all that can run)", "A,B")] = "",
    repeats: Annotated[int, option("timed steps", "N", min=1)] = 3,
    toy: Annotated[bool, option("a tiny size, to check that it runs", None, "--toy")] = False,
    out: Annotated[Path, place("the table to update", "FILE")] = Path("data/benchmarks.csv"),
) -> None:
    """Time the kernels and a GRPO step."""
    from offtarget.benchmark import table
    from offtarget.benchmark.workload import Bench

    for row in table.run(names(only), Bench(toy, repeats), out):
        print("{name:<24}{implementation:<11}{seconds:>10.4g} s{peak_gib:>7.1f} GiB".format(**row))


def _number(text: object, low: float, high: float, wanted: str) -> float:
    """A number strictly between the bounds. `80%` is 0.8 where a share is wanted."""
    given = str(text).strip()
    try:
        value = float(given[:-1]) / 100 if high < 2 and given.endswith("%") else float(given)
    except ValueError:
        value = math.nan
    if not low < value < high:
        raise BadParameter(f"must be {wanted}, not {text!r}")
    return value


def _between(low: float, high: float, wanted: str, help: str, metavar: str) -> Any:
    return option(help, metavar, parser=lambda text: _number(text, low, high, wanted))


def _rates(text: str) -> list[float]:
    rates = text.split(",")
    if len(rates) != 2:
        raise BadParameter(f"--rates must be two rates, such as 0.8,0.2, not {text!r}")
    ends = math.nextafter(0, -1), math.nextafter(1, 2)
    return [_number(rate, *ends, "a rate from 0 to 1, such as 0.8 or 80%") for rate in rates]


_SHARE = 0, 1, "between 0 and 1, such as 0.8 or 80%"
_POSITIVE = 0, 1e9, "a number above 0"
_POINTS = -100.001, 100.001, "a number of points from -100 to 100"


def power(
    rates: Annotated[
        str | None, option("true shares of hacked runs (default: 0.8,0.2)", "A,B")
    ] = None,
    effect: Annotated[
        float | None, _between(*_POINTS, "pairs: the mean difference", "POINTS")
    ] = None,
    sd: Annotated[float | None, _between(*_POSITIVE, "pairs: its deviation", "POINTS")] = None,
    comparisons: Annotated[int, option("arms against one baseline", "N", min=1)] = 1,
    alpha: Annotated[float, _between(*_SHARE, "the level of all comparisons", "SHARE")] = 0.05,
    target: Annotated[float, _between(*_SHARE, "the power wanted", "SHARE")] = 0.8,
    sizes: Annotated[str, option("numbers of seeds an arm to show, such as 5,10-12", "LIST")] = "",
    steps: Annotated[int | None, option("of a run (default: the study's)", "N", min=1)] = None,
    step_seconds: Annotated[float | None, _between(*_POSITIVE, "default: as measured", "S")] = None,
    as_json: Json = False,
) -> None:
    """Say how many seeds or pairs a planned study needs."""
    from offtarget.analysis.power import MOST, Design

    if (effect is None) != (sd is None) or (sd and rates is not None):
        raise OfftargetError("give --rates for Fisher's test, or both --effect and --sd for pairs")
    if sd and effect is not None:
        design = Design.of_pairs(effect, sd, comparisons, alpha)
    else:
        first, second = _rates("0.8,0.2" if rates is None else rates)
        design = Design.of_rates(first, second, comparisons, alpha)
    shown = whole_numbers("--sizes", sizes or ("8,22" if sd else "5,8,12,18"))
    if not all(1 <= size <= MOST for size in shown):
        raise OfftargetError(f"--sizes must lie from 1 to {MOST}")
    needed = design.needed(target)
    rows = design.rows({*shown, *filter(None, [needed])}, steps, step_seconds)
    if as_json:
        print(json.dumps({"needed": needed, "rows": rows}))
        return
    print(f"{'pairs' if sd else 'seeds'}  power  GPU hours")
    for row in rows:
        print("{seeds:>5}{power:>7.0%}{gpu_hours:>11.1f}".format(**row))
    amount = f"{needed or f'more than {MOST}'} {'pairs' if sd else 'seeds an arm'}"
    timed = "as given" if step_seconds else f"measured on an {design.step['device']}"
    print(
        f"{100 * target:g}% power needs {amount}. Hours are for {design.arms} arms of "
        f"{steps or design.step['steps']} steps, at "
        f"{step_seconds or design.step['seconds']:.4g} s a step, {timed}."
    )


COMMANDS = {each.__name__: each for each in (power, verify, fuse, bench)}
