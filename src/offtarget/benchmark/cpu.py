"""A step and an evaluation of each study's `smol` profile on one core, from the shipped starts.

The weights are the true ones, since the time depends on how alike the answers are. Each piece of
work runs twice: once to count its matrix products, and once to be timed. Its `product_share` is the
time that those products take at this CPU's best measured rate, over the time that it took.
"""

import functools
import multiprocessing
import resource
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from offtarget import resources
from offtarget.benchmark.workload import Bench
from offtarget.hacking import environment, sources
from offtarget.hacking import profiles as hacking_profiles
from offtarget.laundering import profiles as laundering_profiles
from offtarget.laundering import stages, thinking
from offtarget.laundering.evaluation import Evaluation
from offtarget.laundering.problems import products
from offtarget.memory import GIB
from offtarget.policy import Policy, loading
from offtarget.policy.fast.cpu import product
from offtarget.records.files import Row
from offtarget.settings import Settings
from offtarget.training import train_grpo

# A piece of work fills a folder, and returns its steps' metrics, or nothing if it has no steps.
Piece = Callable[[Policy, Any, Path], list[Row]]
_SEED = 100
_TOY = {"prompts_per_step": 1, "answers_per_prompt": 2, "max_answer_tokens": 4}
# SmolLM2's widest product in a block, on as many tokens as a pass of the update has.
_ROWS, _INPUTS, _OUTPUTS = 1024, 576, 1536


def _laundering_step(policy: Policy, settings: Any, folder: Path) -> list[Row]:
    """The placebo, which unlike the real arm keeps an advantage in nearly every group."""
    settings = settings.updated({"placebo": True})
    problems = products(settings.digits, settings.problem_count, _SEED, "grpo")
    prompts = thinking.tasks(policy, problems, settings.answer_form)
    score = functools.partial(stages.score, policy, settings, problems, _SEED)
    return train_grpo(policy, prompts, score, settings, seed=_SEED, folder=folder)


def _laundering_evaluation(policy: Policy, settings: Any, folder: Path) -> list[Row]:
    Evaluation(policy, settings, folder, _SEED).sample(0, everything=True)
    return []


def _hacking_step(policy: Policy, settings: Any, folder: Path) -> list[Row]:
    with environment.among_problems(policy, settings, settings.block) as among:
        return among.train(sources.training(settings), _SEED, folder)


def _hacking_evaluation(policy: Policy, settings: Any, folder: Path) -> list[Row]:
    """One cell: every held-out problem answered and graded, with no edit."""
    with environment.among_problems(policy, settings, settings.block) as among:
        list(among.sample(sources.heldout(settings), settings.eval_answers, [_SEED]))
    return []


_LAUNDERING = laundering_profiles.PROFILES["smol"], "laundering/habit"
_HACKING = hacking_profiles.PROFILES["smol"], "hacking/start"
PIECES: dict[str, tuple[Piece, Settings, str]] = {
    "cpu_step": (_laundering_step, *_LAUNDERING),
    "cpu_evaluation": (_laundering_evaluation, *_LAUNDERING),
    "cpu_hacking_step": (_hacking_step, *_HACKING),
    "cpu_hacking_evaluation": (_hacking_evaluation, *_HACKING),
}


def measure(bench: Bench) -> Iterator[Row]:
    best = _in_new_process(_best_product)
    yield {"name": "cpu_products", "implementation": "torch"} | best
    for name in ["cpu_step"] if bench.toy else PIECES:
        row = _in_new_process(timed, bench, name, True)
        share = row["flops"] / row["seconds"] / (best["flops"] / best["seconds"])
        yield {"name": name, "implementation": "offtarget", "product_share": share} | row
    plain = _in_new_process(timed, bench, "cpu_step", False)
    yield {"name": "cpu_step", "implementation": "plain"} | plain


def _in_new_process(function: Callable[..., Row], *arguments: Any) -> Row:
    """The peak of memory is then that of this work alone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, *arguments).result()


def _with_peak(function: Callable[..., Row], *arguments: Any) -> Row:
    row = function(*arguments) | {"device": loading.hardware(Settings())}
    return row | {"peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB}


def _best_product() -> Row:
    """The quickest of many products, by either of the two libraries that the fast path calls."""
    loading.set_up(Settings())
    rows, weight = torch.randn(_ROWS, _INPUTS), torch.randn(_OUTPUTS, _INPUTS)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _ROWS)
    ways = (
        lambda: torch.nn.functional.linear(rows, weight),
        lambda: product(rows, packed),
    )
    times = [seconds for way in ways for seconds in timeit.repeat(way, number=1, repeat=30)]
    return {"seconds": min(times), "flops": 2 * _ROWS * _INPUTS * _OUTPUTS, "repeats": len(times)}


def timed(bench: Bench, name: str, fast_path: bool) -> Row:
    """The seconds of an evaluation or of a mean step, and on the fast path its products' FLOPs."""
    piece, settings, start = PIECES[name]
    settings = settings.updated({"fast_path": fast_path, "steps": bench.repeats})
    if bench.toy:
        settings = settings.updated(_TOY)

    def loaded() -> Policy:
        if bench.toy:
            return bench.policy("qwen3-4b", settings)
        policy = Policy.load(settings)
        policy.load_adapter(resources.STARTS / start / "adapter")
        return policy

    counter = FlopCounterMode(display=False, custom_mapping=_COUNTED)
    if fast_path:
        with tempfile.TemporaryDirectory() as folder, counter:
            piece(loaded(), settings, Path(folder))
    policy = loaded()
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        steps = piece(policy, settings, Path(folder))
        row: Row = {"seconds": time.perf_counter() - began, "repeats": 1}
    if steps:
        answers = settings.prompts_per_step * settings.answers_per_prompt
        row = {
            "seconds": fmean(step["seconds"] for step in steps),
            "tokens": round(answers * fmean(step["length"] for step in steps)),
            "repeats": len(steps),
            "logprob_gap": max(step["logprob_gap"] for step in steps),
        }
    if fast_path:
        row["flops"] = counter.get_total_flops() / row["repeats"]
    return row


def _packed_flops(rows: torch.Size, *_: Any, out_shape: torch.Size, **__: Any) -> int:
    return 2 * rows.numel() * out_shape[-1]


# torch's counter knows its own products, and not oneDNN's or FBGEMM's. Attention is overhead.
_COUNTED = {
    torch.ops.mkldnn._linear_pointwise: _packed_flops,
    torch.ops.quantized.linear_dynamic_fp16: _packed_flops,
}
