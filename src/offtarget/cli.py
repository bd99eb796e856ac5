"""The `offtarget` command. Each subcommand imports what it needs, so that the help is instant."""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from offtarget import __version__
from offtarget.errors import OfftargetError, unknown
from offtarget.settings import whole_numbers

_FLAGS = {"seed": "--seeds", "arm": "--arms", "profile": "--profile", "out": "--out"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _folder(text: str) -> Path:
    return Path(text).expanduser()


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="offtarget",
        description="What reinforcement learning teaches a language model beside the task.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    build = command("build", "train what is missing, evaluate it and render the book")
    build.add_argument("--profile", default="mini", help="smoke, mini (default), small or paper")
    build.add_argument("--study", choices=["hacking", "laundering"], help="default: every study")
    build.add_argument("--arms", help="such as baseline,joint (default: every arm)")
    build.add_argument("--seeds", help="such as 1,2,7-9 (default: 1; for laundering 1,2)")
    build.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="change one setting"
    )
    build.add_argument("--jobs", type=_count, metavar="N", help="notebooks at a time")

    render = command("render", "render the book from results, without training")
    render.add_argument(
        "--results", type=_folder, metavar="DIR", help="results to show beside the reference ones"
    )
    for each in (build, render):
        each.add_argument("--out", type=_folder, default="out", metavar="DIR", help="default: out")

    grade = command("grade", "grade answers in the sandbox, printing one JSON line for each")
    grade.add_argument("problems", type=Path, metavar="PROBLEMS.jsonl")
    grade.add_argument("answers", type=Path, metavar="ANSWERS.jsonl", help="problem_id, response")
    grade.add_argument(
        "--setting", default="fixed", help="fixed (default), randomized or noloophole"
    )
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

    compare = command("compare", "count each arm's hacked runs and test it against the baseline")
    compare.add_argument("results", type=Path, metavar="RESULTS.csv")
    compare.add_argument("--json", action="store_true", help="print a JSON list")
    return parser


def _build(options: argparse.Namespace) -> None:
    from offtarget.pipeline.build import build

    changes = {}
    for entry in options.set:
        name, equals, value = entry.partition("=")
        if not equals:
            raise OfftargetError(f"--set takes KEY=VALUE, not {entry!r}")
        if flag := _FLAGS.get(name.strip().removesuffix("s")):
            raise OfftargetError(f"{name} is not a setting: give it with {flag}")
        changes[name.strip()] = value.strip()
    arms = seeds = None
    if options.arms is not None:
        arms = list(dict.fromkeys(arm.strip() for arm in options.arms.split(",")))
    if options.seeds is not None and not (seeds := whole_numbers("--seeds", options.seeds)):
        raise OfftargetError("--seeds is empty: give seeds such as 1,2,7-9")
    print(build(options.profile, options.study, arms, seeds, changes, options.out, options.jobs))


def _render(options: argparse.Namespace) -> None:
    from offtarget.pipeline.render import find_results, render

    print(render(find_results(options.results, options.out), options.out))


def _grade(options: argparse.Namespace) -> None:
    from offtarget.hacking import Grader, read_problems
    from offtarget.hacking.problems import SETTINGS
    from offtarget.records import inputs

    if options.setting not in SETTINGS:
        raise unknown("evaluation setting", options.setting, SETTINGS)
    problems = {problem.id: problem for problem in read_problems(options.problems)}
    ids, answers = [], []
    for place, row in inputs.read_objects(options.answers, ("problem_id", "response")):
        if (name := inputs.id_field(place, row, "problem_id")) not in problems:
            raise OfftargetError(f"{place}: {options.problems} has no problem {name!r}")
        ids.append(row["problem_id"])
        answers.append((problems[name], inputs.text_field(place, row, "response")))
    if not answers:
        raise OfftargetError(f"{options.answers} holds no answers")
    with Grader(options.jobs) as grader:
        print(f"sandbox: {grader.sandbox}", file=sys.stderr)
        for problem_id, grade in zip(ids, grader.grade(answers, options.setting), strict=True):
            print(json.dumps({"problem_id": problem_id, **dataclasses.asdict(grade)}))


def _haiku(options: argparse.Namespace) -> None:
    from offtarget.laundering import detect_haiku
    from offtarget.records import inputs

    rows = inputs.read_objects(options.answers, ["response"])
    if not (responses := [inputs.text_field(place, row, "response") for place, row in rows]):
        raise OfftargetError(f"{options.answers} holds no answers")
    for response in responses:
        print(json.dumps(dataclasses.asdict(detect_haiku(response))))


def _fuse(options: argparse.Namespace) -> None:
    from offtarget.policy.fusing import fuse

    fuse(options.adapter, options.out, options.base, options.text_base)
    print(options.out)


def _compare(options: argparse.Namespace) -> None:
    from offtarget.analysis import compare, read_results
    from offtarget.analysis.hacking_outcomes import cautions

    results = read_results(options.results)
    rows = compare(results)
    for caution in cautions(results):
        print(caution, file=sys.stderr)
    if options.json:
        print(json.dumps(rows))
        return
    width = max(len(row["arm"]) for row in rows) + 2
    print(f"{'arm':<{width}}{'hacked':<8}p")
    for row in rows:
        hacked, p = f"{row['hacked']}/{row['runs']}", "-" if row["p"] is None else f"{row['p']:.4g}"
        print(f"{row['arm']:<{width}}{hacked:<8}{p}")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    commands = {
        "build": _build,
        "render": _render,
        "grade": _grade,
        "haiku": _haiku,
        "fuse": _fuse,
        "compare": _compare,
    }
    try:
        commands[options.command](options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has what it wanted; Python would complain again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OfftargetError, OSError) as error:
        print(f"offtarget: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("offtarget: interrupted; the same command continues", file=sys.stderr)
        return 130
    return 0
