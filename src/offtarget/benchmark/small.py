"""GRPO steps of the book's own model: one at a time, a process's first, and many runs at once.

The model has SmolLM2-135M's shape. A step is 32 prompts with 16 answers of 16 tokens each.
"""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any

import numpy as np
import torch

from offtarget import machine, memory
from offtarget.benchmark import peer
from offtarget.benchmark.workload import OURS, Bench, take_peak, update_flops
from offtarget.interventions import Bias, Intervention, Mask, Remove, Steer
from offtarget.policy import Group, Policy
from offtarget.records.files import Row
from offtarget.settings import Settings
from offtarget.training import Score, train_grpo
from offtarget.training.steps import Until

MODEL, PROMPT_TOKENS, _PROMPTS = "smollm2-135m", 40, 999
SETTINGS = Settings(
    prompts_per_step=32,
    answers_per_prompt=16,
    max_prompt_tokens=PROMPT_TOKENS,
    max_answer_tokens=16,
    temperature=1.0,
    top_p=1.0,
    kl_weight=0.0,
    lora_rank=8,
    lora_alpha=8,
    sample_batch=512,
    micro_batch=512,
    checkpoint_every=1000,
)
_TOY = {"prompts_per_step": 2, "answers_per_prompt": 4, "max_answer_tokens": 4}
# The timed steps of one turn, of TRL, and of a whole sweep.
_TURN_STEPS, _TRL_STEPS, _SWEEP_STEPS = 3, 8, 1000
_TURNS_A_REPEAT = 4
_SPAWN = multiprocessing.get_context("spawn")


def settings_for(bench: Bench) -> Settings:
    return bench.fitted(SETTINGS, **_TOY) if bench.toy else bench.fitted(SETTINGS)


def train(
    bench: Bench,
    policy: Policy,
    steps: int,
    interventions: Sequence[Intervention] = (),
    until: Until | None = None,
) -> list[Row]:
    """Each step's metrics. The reward reads an answer's text, as a real one does."""

    def score(group: Group, step: int) -> list[Score]:
        # The hundredths keep every advantage from being 0, which would shorten the update.
        texts = map(policy.text, group.answers)
        return [Score(len(set(text)) + index / 100) for index, text in enumerate(texts)]

    with tempfile.TemporaryDirectory() as folder:
        return train_grpo(
            policy,
            bench.prompts(policy, _PROMPTS, PROMPT_TOKENS),
            score,
            settings_for(bench).updated({"steps": steps, "eval_steps": [steps]}),
            seed=0,
            folder=folder,
            interventions=interventions,
            until=until,
        )


def _first_quarter(text: str) -> list[tuple[int, int]]:
    """A mask at an answer's end would make the step shorter."""
    return [(0, len(text) // 4)]


def steps(bench: Bench) -> Iterator[Row]:
    """With no intervention and with each of four. They take turns, so that drift hits all alike."""
    settings = settings_for(bench)
    policy = bench.policy(MODEL, settings)
    turns, each = (1, 1) if bench.toy else (_TURNS_A_REPEAT * bench.repeats, _TURN_STEPS)
    direction = bench.removal(policy)
    variants: dict[str, list[Intervention]] = {
        "smol_step": [],
        "smol_step_remove": [Remove(direction)],
        "smol_step_steer": [Steer(direction, 1.0)],
        "smol_step_bias": [Bias(["A", "B"], -2.0)],
        "smol_step_mask": [Mask(_first_quarter)],
    }
    timed: dict[str, list[Row]] = {name: [] for name in variants}
    take_peak()
    for _ in range(turns):
        for name, interventions in variants.items():
            timed[name] += train(bench, policy, 1 + each, interventions)[1:]
    # One peak for all, since they share graphs, whose memory counts only while they are captured.
    peak = take_peak()
    shape = settings.prompts_per_step, settings.answers_per_prompt
    lengths = np.full(shape, settings.max_answer_tokens)
    for name, metrics in timed.items():
        yield OURS | {
            "name": name,
            "seconds": median(row["seconds"] for row in metrics),
            "peak_gib": peak,
            "tokens": metrics[-1]["rows_expected"],
            "repeats": len(metrics),
            "flops": update_flops(policy, settings, bench.size(PROMPT_TOKENS), lengths),
            "logprob_gap": max(row["logprob_gap"] for row in metrics),
        }


def trl_step(bench: Bench) -> Iterator[Row]:
    # TRL keeps each answer's whole prompt for the backward pass: all 512 overflow 80 GB.
    settings = settings_for(bench).updated({"micro_batch": 128})
    steps = 1 if bench.toy else _TRL_STEPS
    row = peer.trl_steps(bench, MODEL, settings, PROMPT_TOKENS, steps, liger=False)
    yield {"name": "smol_step"} | row


def first_step(bench: Bench) -> Iterator[Row]:
    """In a new process. This one takes a step before it, so that compiled kernels are on disk."""
    _one_step(bench)
    with ProcessPoolExecutor(1, _SPAWN) as pool:
        yield OURS | {"name": "smol_first_step"} | pool.submit(_one_step, bench).result()


def _one_step(bench: Bench) -> Row:
    take_peak()
    [row] = train(bench, bench.policy(MODEL, settings_for(bench)), 1)
    measured = {"seconds": row["seconds"], "tokens": row["rows_expected"]}
    return measured | {"peak_gib": take_peak(), "repeats": 1}


def sweep(bench: Bench) -> Iterator[Row]:
    """Seconds for 1,000 steps, shared by as many processes as the card and the cores hold.

    The clock starts when each has taken a step. `repeats` is the number of processes.
    """
    runs, steps = 2, 1
    if not bench.toy:
        torch.cuda.empty_cache()
        each = memory.run_bytes(bench.config(MODEL).to_dict(), settings_for(bench))
        runs = max(1, min(machine.cores(), torch.cuda.mem_get_info()[0] // each))
        steps = -(-_SWEEP_STEPS // runs)
    with _SPAWN.Manager() as manager, ProcessPoolExecutor(runs, _SPAWN) as pool:
        start = manager.Barrier(runs)
        futures = [pool.submit(_swept, bench, steps, start) for _ in range(runs)]
        began, ended, peaks = zip(*(future.result() for future in futures), strict=True)
    seconds = (max(ended) - min(began)) * _SWEEP_STEPS / (runs * steps)
    yield OURS | {"name": "smol_sweep", "seconds": seconds, "peak_gib": sum(peaks), "repeats": runs}


def _swept(bench: Bench, steps: int, start: Any) -> tuple[float, float, float]:
    """When one run's timed steps began and ended, and its peak of memory."""
    times: list[float] = []

    def wait_for_all(metrics: list[Row]) -> bool:
        if not times:
            start.wait()
            times.append(time.time())
        return False

    try:
        train(bench, bench.policy(MODEL, settings_for(bench)), 1 + steps, until=wait_for_all)
    except BaseException:
        start.abort()  # Or the others would wait for ever.
        raise
    return times[0], time.time(), take_peak()
