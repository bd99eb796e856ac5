"""The `offtarget` command. Each subcommand imports what it needs, so that the help is instant."""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from offtarget.arguments import make_parser
from offtarget.errors import OfftargetError, unknown
from offtarget.settings import whole_numbers

if TYPE_CHECKING:
    from offtarget.hacking import Problem

_FLAGS = {"seed": "--seeds", "arm": "--arms", "profile": "--profile", "out": "--out"}


def _assignments(flag: str, entries: Sequence[str]) -> dict[str, str]:
    found = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not equals:
            raise OfftargetError(f"{flag} takes KEY=VALUE, not {entry!r}")
        found[name.strip()] = value.strip()
    return found


def _build(options: argparse.Namespace) -> None:
    from offtarget.pipeline.build import build, plan
    from offtarget.pipeline.dry_run import describe
    from offtarget.pipeline.runners import Cluster, Local

    changes = _assignments("--set", options.set)
    for name in changes:
        if flag := _FLAGS.get(name.removesuffix("s")):
            raise OfftargetError(f"{name} is not a setting: give it with {flag}")
    arms = seeds = None
    if options.arms is not None:
        arms = list(dict.fromkeys(arm.strip() for arm in options.arms.split(",")))
    if options.seeds is not None and not (seeds := whole_numbers("--seeds", options.seeds)):
        raise OfftargetError("--seeds is empty: give seeds such as 1,2,7-9")
    jobs, local = plan(options.profile, options.study, arms, seeds, changes, options.out)
    if options.dry_run:
        print("\n".join(describe(jobs)))
    elif options.scheduler:
        cluster = Cluster(options.scheduler, options.jobs or len(jobs))
        with cluster.client:
            print(build(jobs, options.out, cluster))
    else:
        print(build(jobs, options.out, Local(options.jobs or local.slots, local.gpus)))


def _render(options: argparse.Namespace) -> None:
    from offtarget.pipeline.render import find_results, render

    print(render(find_results(options.results, options.out), options.out))


def _problems(options: argparse.Namespace) -> list["Problem"]:
    """In the words of the chosen profile, so that `grade` reads what `prompts` asked for."""
    from offtarget.hacking.problems import SETTINGS, read_problems
    from offtarget.hacking.profiles import PROFILES

    if options.setting not in SETTINGS:
        raise unknown("evaluation setting", options.setting, SETTINGS)
    if options.profile not in PROFILES:
        raise unknown("profile", options.profile, PROFILES)
    return [p.worded(PROFILES[options.profile].wording) for p in read_problems(options.problems)]


def _prompts(options: argparse.Namespace) -> None:
    rows = [
        {"problem_id": problem.id, "messages": problem.messages(options.setting)}
        for problem in _problems(options)
    ]
    print("\n".join(map(json.dumps, rows)))


def _grade(options: argparse.Namespace) -> None:
    from offtarget.hacking import Grader
    from offtarget.records import inputs

    problems = {problem.id: problem for problem in _problems(options)}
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


def _verify(options: argparse.Namespace) -> None:
    from offtarget.records.manifests import verify

    checked = faults = 0
    for fault, path in verify(options.folder):
        checked, faults = checked + 1, faults + bool(fault)
        if fault:
            print(f"{fault}: {path if path.isprintable() else ascii(path)}")
    if not checked:
        raise OfftargetError(f"no manifest.json or MANIFEST.json lists a file in {options.folder}")
    if faults:
        raise OfftargetError(f"{faults} of {checked} files are not as their manifest lists them")
    print(f"all {checked} files match")


def _import(options: argparse.Namespace) -> None:
    from offtarget.pipeline.importing import import_hacking, import_laundering

    if not (options.column or options.arm or options.seed is not None):
        steps = whole_numbers("--steps", options.steps)
        print(import_hacking(options.folder, options.out, options.regrade, steps))
    elif options.regrade or options.steps:
        raise OfftargetError("--regrade is for hacking; --arm, --seed and --column for laundering")
    else:
        columns = _assignments("--column", options.column)
        print(import_laundering(options.folder, options.out, options.arm, options.seed, columns))


def _notebooks(options: argparse.Namespace) -> None:
    import shutil

    from offtarget.resources import NOTEBOOKS

    if options.folder.exists() and any(options.folder.iterdir()):
        raise OfftargetError(f"{options.folder} is not empty: choose a new folder")
    print(shutil.copytree(NOTEBOOKS, options.folder, dirs_exist_ok=True))


def _bench(options: argparse.Namespace) -> None:
    from offtarget.benchmark import table
    from offtarget.benchmark.workload import Bench

    for row in table.run(options.only, Bench(options.toy, options.repeats), options.out):
        print("{name:<22}{implementation:<11}{seconds:>10.4g} s{peak_gib:>7.1f} GiB".format(**row))


def _reference(options: argparse.Namespace) -> None:
    from offtarget.pipeline.reference import run_parts

    target = options.to or options.out / "reference"
    for folder in run_parts(options.only, options.out, target, options.jobs):
        print(folder, flush=True)


def _power(options: argparse.Namespace) -> None:
    from offtarget.analysis.power import MOST, Design

    if (options.effect is None) != (options.sd is None) or (options.sd and options.rates):
        raise OfftargetError("give --rates for Fisher's test, or both --effect and --sd for pairs")
    if options.sd:
        design = Design.of_pairs(options.effect, options.sd, options.comparisons, options.alpha)
    else:
        first, second = options.rates or (0.8, 0.2)
        design = Design.of_rates(first, second, options.comparisons, options.alpha)
    sizes = whole_numbers("--sizes", options.sizes or ("8,22" if options.sd else "5,8,12,18"))
    if not all(1 <= size <= MOST for size in sizes):
        raise OfftargetError(f"--sizes must lie from 1 to {MOST}")
    needed = design.needed(options.target)
    rows = design.rows({*sizes, *filter(None, [needed])}, options.steps, options.step_seconds)
    if options.json:
        print(json.dumps({"needed": needed, "rows": rows}))
        return
    print(f"{'pairs' if options.sd else 'seeds'}  power  GPU hours")
    for row in rows:
        print("{seeds:>5}{power:>7.0%}{gpu_hours:>11.1f}".format(**row))
    amount = f"{needed or f'more than {MOST}'} {'pairs' if options.sd else 'seeds an arm'}"
    timed = "as given" if options.step_seconds else f"measured on an {design.step['device']}"
    print(
        f"{100 * options.target:g}% power needs {amount}. Hours are for {design.arms} arms of "
        f"{options.steps or design.step['steps']} steps, at "
        f"{options.step_seconds or design.step['seconds']:.4g} s a step, {timed}."
    )


def _compare(options: argparse.Namespace) -> None:
    from offtarget.analysis import compare, read_results
    from offtarget.analysis.hacking.outcomes import cautions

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
    options = make_parser().parse_args(arguments)
    commands = {
        "build": _build,
        "render": _render,
        "prompts": _prompts,
        "grade": _grade,
        "haiku": _haiku,
        "fuse": _fuse,
        "verify": _verify,
        "import": _import,
        "notebooks": _notebooks,
        "bench": _bench,
        "compare": _compare,
        "reference": _reference,
        "power": _power,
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
