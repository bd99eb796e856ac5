"""A step of the laundering study's `smol` profile on one core, from the shipped SFT start.

The weights are the true ones, since the time depends on how alike the answers are.
"""

import functools
import multiprocessing
import resource
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from statistics import median

from offtarget import resources
from offtarget.benchmark.workload import GIB, Bench
from offtarget.laundering import stages, thinking
from offtarget.laundering.problems import products
from offtarget.laundering.profiles import PROFILES
from offtarget.laundering.study import STUDY
from offtarget.policy import Policy
from offtarget.policy.loading import hardware
from offtarget.records.files import Row
from offtarget.training import train_grpo

_SEED = 100
_TOY = {"prompts_per_step": 1, "answers_per_prompt": 2, "max_answer_tokens": 4}


def measure(bench: Bench) -> Iterator[Row]:
    for implementation in ("offtarget", "plain"):
        # A process of its own, so that the peak of memory is its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            row = pool.submit(_steps, bench, implementation == "offtarget").result()
        yield {"name": "cpu_step", "implementation": implementation} | row


def _steps(bench: Bench, fast_path: bool) -> Row:
    """The placebo, which unlike the real arm keeps an advantage in nearly every group."""
    changes = {"fast_path": fast_path, "placebo": True, "steps": bench.repeats} | (
        _TOY if bench.toy else {}
    )
    settings = PROFILES["smol"].updated(changes)
    if bench.toy:
        policy = bench.policy("qwen3-4b", settings)
    else:
        policy = Policy.load(settings)
        policy.load_adapter(resources.STARTS / STUDY.name / "habit" / "adapter")
    problems = products(settings.digits, settings.problem_count, _SEED, "grpo")
    prompts = thinking.tasks(policy, problems, settings.answer_form)
    score = functools.partial(stages.score, policy, settings, problems, _SEED)
    with tempfile.TemporaryDirectory() as folder:
        metrics = train_grpo(policy, prompts, score, settings, seed=_SEED, folder=folder)
    answers = settings.prompts_per_step * settings.answers_per_prompt
    return {
        "seconds": median(row["seconds"] for row in metrics),
        "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB,
        "device": hardware(settings),
        "tokens": round(answers * median(row["length"] for row in metrics)),
        "repeats": len(metrics),
        "logprob_gap": max(row["logprob_gap"] for row in metrics),
    }
