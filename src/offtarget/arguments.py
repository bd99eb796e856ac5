"""The `offtarget` command's subcommands and options."""

import argparse
import math
from pathlib import Path
from typing import NoReturn

from offtarget import __version__


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _folder(text: str) -> Path:
    return Path(text).expanduser()


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _number(text: str, low: float, high: float, wanted: str) -> float:
    """One strictly between the bounds. `80%` is 0.8 where a share is wanted."""
    try:
        in_percent = high < 2 and text.strip().endswith("%")
        value = float(text.strip()[:-1]) / 100 if in_percent else float(text)
    except ValueError:
        value = math.nan
    if not low < value < high:
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")
    return value


def _share(text: str) -> float:
    return _number(text, 0, 1, "between 0 and 1, such as 0.8 or 80%")


def _positive(text: str) -> float:
    return _number(text, 0, 1e9, "a number above 0")


def _points(text: str) -> float:
    return _number(text, -100.001, 100.001, "a number of points from -100 to 100")


def _rates(text: str) -> list[float]:
    if len(rates := text.split(",")) != 2:
        raise argparse.ArgumentTypeError(f"must be two rates, such as 0.8,0.2, not {text!r}")
    ends = math.nextafter(0, -1), math.nextafter(1, 2)
    return [_number(rate, *ends, "from 0 to 1, such as 0.8 or 80%") for rate in rates]


def _add_power(power: argparse.ArgumentParser) -> None:
    add = power.add_argument
    add("--rates", type=_rates, metavar="A,B", help="true shares of hacked runs (default: 0.8,0.2)")
    add("--effect", type=_points, metavar="POINTS", help="for pairs: the true mean difference")
    add("--sd", type=_positive, metavar="POINTS", help="for pairs: the differences' deviation")
    add("--comparisons", type=_count, default=1, metavar="N", help="arms against one baseline")
    add("--alpha", type=_share, default=0.05, help="the level of all comparisons (default: 0.05)")
    add("--target", type=_share, default=0.8, help="the power wanted (default: 0.8)")
    add("--sizes", default="", help="numbers of seeds an arm to show, such as 5,10-12")
    add("--steps", type=_count, metavar="N", help="of a run (default: the study's)")
    add("--step-seconds", type=_positive, metavar="S", help="default: our benchmark's")
    add("--json", action="store_true", help="print a JSON object")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="offtarget",
        description="What reinforcement learning teaches a language model beside the task.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    build = command("build", "train what is missing, evaluate it and render the book")
    build.add_argument(
        "--profile", default="mini", help="smoke, mini (default), smol, small or paper"
    )
    build.add_argument("--study", choices=["hacking", "laundering"], help="default: every study")
    build.add_argument("--arms", help="such as baseline,joint (default: the studies' own)")
    build.add_argument("--seeds", help="such as 1,2,7-9 (default: 1; for laundering 1,2)")
    build.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="change one setting"
    )
    build.add_argument("--jobs", type=_count, metavar="N", help="notebooks at a time")
    build.add_argument("--scheduler", metavar="ADDRESS", help="run them on this Dask cluster")
    build.add_argument(
        "--dry-run",
        action="store_true",
        help="only list what would be downloaded, trained or reused",
    )

    render = command("render", "render the book from results, without training")
    render.add_argument(
        "--results", type=_folder, metavar="DIR", help="results to show beside the reference ones"
    )

    records = command("import", "turn the studies' published records into result tables")
    records.add_argument("folder", metavar="FOLDER", help="a folder or a Hub reference")
    records.add_argument(
        "--regrade", default="", metavar="PROBLEMS.jsonl", help="hacking: grade the rollouts again"
    )
    records.add_argument("--steps", default="", help="those to regrade, such as 100,191-200")
    records.add_argument("--arm", help="laundering: the run's arm")
    records.add_argument("--seed", type=int, help="laundering: the run's seed")
    records.add_argument(
        "--column",
        action="append",
        default=[],
        metavar="NAME=FIELD",
        help="laundering: which of the run's fields holds one of our columns",
    )
    reference = command("reference", "run the book's own experiments and write their tables")
    reference.add_argument("--only", type=_names, default="", help="such as fit-1 (default: all)")
    reference.add_argument("--to", type=_folder, metavar="DIR", help="default: reference/ in --out")
    reference.add_argument("--jobs", type=_count, metavar="N", help="notebooks at a time")
    for each in (build, render, records, reference):
        each.add_argument("--out", type=_folder, default="out", metavar="DIR", help="default: out")

    prompts = command("prompts", "print each problem's messages, in one JSON line each")
    grade = command("grade", "grade answers in the sandbox, printing one JSON line for each")
    for each in (prompts, grade):
        each.add_argument("problems", type=Path, metavar="PROBLEMS.jsonl")
        each.add_argument("--profile", default="paper", help="whose wording (default: paper)")
        each.add_argument(
            "--setting", default="fixed", help="fixed (default), randomized or noloophole"
        )
    grade.add_argument("answers", type=Path, metavar="ANSWERS.jsonl", help="problem_id, response")
    grade.add_argument("--jobs", type=_count, metavar="N", help="programs at a time")

    haiku = command("haiku", "say whether each answer ends in a haiku, in one JSON line each")
    haiku.add_argument("answers", type=Path, metavar="ANSWERS.jsonl", help="response")

    fuse = command("fuse", "turn an adapter in Tinker's layout into one for stock PEFT and vLLM")
    fuse.add_argument("adapter", metavar="ADAPTER")
    fuse.add_argument("out", type=_folder, metavar="OUT")
    fuse.add_argument("--base", required=True, metavar="MODEL", help="a folder or a Hub name")
    fuse.add_argument(
        "--text-base", type=_folder, metavar="DIR", help="also write the text-only base model here"
    )

    verify = command("verify", "list the files that are missing or differ from their manifest")
    verify.add_argument("folder", type=_folder, metavar="FOLDER")

    notebooks = command("notebooks", "copy the notebooks to a new folder, to run or to edit")
    notebooks.add_argument("folder", type=_folder, metavar="FOLDER")

    bench = command("bench", "time the kernels and a GRPO step")
    bench.add_argument(
        "--only",
        type=_names,
        default="",
        help="the manual's parts, such as kernels,step,laundering (default: all that can run)",
    )
    bench.add_argument("--repeats", type=_count, default=3, metavar="N", help="timed steps")
    bench.add_argument("--toy", action="store_true", help="a tiny size, to check that it runs")
    bench.add_argument(
        "--out", type=_folder, default="data/benchmarks.csv", metavar="FILE", help="%(default)s"
    )

    compare = command("compare", "count each arm's hacked runs and test it against the baseline")
    compare.add_argument("results", type=Path, metavar="RESULTS.csv")
    compare.add_argument("--json", action="store_true", help="print a JSON list")

    _add_power(command("power", "say how many seeds or pairs a planned study needs"))
    return parser
