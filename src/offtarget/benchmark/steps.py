"""Whole GRPO steps, at the `paper` profiles' settings."""

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from offtarget.benchmark import peer, workload
from offtarget.benchmark.workload import OURS, Bench, Scripted, now, run_steps, take_peak
from offtarget.hacking.profiles import PROFILES as HACKING
from offtarget.laundering.profiles import PROFILES as LAUNDERING
from offtarget.memory import GIB
from offtarget.policy import Prompt, Removal
from offtarget.policy.groups import token_count
from offtarget.records.files import Row
from offtarget.sampling.together import Request, sample_together
from offtarget.settings import Settings

SHORT = np.full((4, 16), 256)
# What an 80 GB card leaves to torch. On a larger card the steps are held to it too.
CARD_GIB = 78
# The same for a card of 24 GB.
SMALL_CARD_GIB = 22


@dataclass(frozen=True)
class _Study:
    """`prefix` begins the names of its rows."""

    prefix: str
    model: str
    settings: Settings
    prompt_tokens: int
    lengths: np.ndarray
    removes: bool


_PAPER = LAUNDERING["paper"]
HACKING_STEP = _Study("", "qwen3-4b", HACKING["paper"], 512, workload.answer_lengths(), True)
# Every answer reasons up to the think budget, and ends there.
LAUNDERING_STEP = _Study(
    "laundering_",
    "qwen3.5-4b",
    _PAPER.updated({"think_budget": 0}),
    32,
    np.full((_PAPER.prompts_per_step, _PAPER.answers_per_prompt), _PAPER.think_budget),
    False,
)


@contextlib.contextmanager
def capped(gib: int) -> Iterator[None]:
    """Inside, torch may take only so much of the GPU."""
    gc.collect()
    if not torch.cuda.is_available():
        yield
        return
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(1.0, gib * GIB / torch.cuda.mem_get_info()[1]))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def _set_up(
    bench: Bench, study: _Study, **changes: Any
) -> tuple[Scripted, list[Prompt], Removal | None]:
    settings = bench.fitted(study.settings, **changes)
    policy = bench.policy(study.model, settings)
    return (
        Scripted(policy, settings, bench.size(study.lengths)),
        bench.prompts(policy, len(study.lengths), study.prompt_tokens),
        bench.removal(policy) if study.removes else None,
    )


def step(study: _Study, bench: Bench) -> Iterator[Row]:
    with capped(CARD_GIB):
        rows = run_steps(*_set_up(bench, study), bench.repeats)
    yield from ({"name": study.prefix + name} | OURS | row for name, row in rows.items())


def longest(bench: Bench) -> Iterator[Row]:
    study = replace(HACKING_STEP, prompt_tokens=1536, lengths=np.full((16, 16), 1536))
    with capped(CARD_GIB):
        rows = run_steps(*_set_up(bench, study), 1)
    yield {"name": "step_longest"} | OURS | rows["step"]


def on_a_small_card(study: _Study, bench: Bench) -> Iterator[Row]:
    with capped(SMALL_CARD_GIB):
        rows = run_steps(*_set_up(bench, study), 1)
    yield {"name": f"{study.prefix}step_24gib"} | OURS | rows["step"]


def evaluation(bench: Bench) -> Iterator[Row]:
    """Two of the hacking study's cells, of 119 problems each: with the removal off, and on."""
    lengths = workload.answer_lengths(bench.size(119), HACKING["paper"].eval_answers)
    with capped(CARD_GIB):
        sampler, prompts, removal = _set_up(bench, replace(HACKING_STEP, lengths=lengths))
        sampler.sample(prompts[:26], lengths.shape[1], ["warm-up"])
        cells = [Request(prompts, lengths.shape[1], ["timed"], edit) for edit in (None, removal)]
        began = now()
        tokens = sum(map(token_count, sample_together(sampler, cells)))
        result = {"seconds": now() - began, "peak_gib": take_peak(), "repeats": 1, "tokens": tokens}
    yield {"name": "evaluation"} | OURS | result


def short(study: _Study, bench: Bench) -> Iterator[Row]:
    """Ours twice from one seed, which shows how many answers replay; the plain path; and TRL."""
    study, name, runs = replace(study, lengths=SHORT), {"name": f"{study.prefix}short_step"}, []
    for _ in range(2):
        gc.collect()
        sampler, prompts, removal = _set_up(bench, study, warmup_steps=0)
        rows = run_steps(sampler, prompts, removal, bench.repeats)
        runs.append(sampler.written[SHORT.size :])
        del sampler
    replayed = np.mean([first == second for first, second in zip(*runs, strict=True)])
    yield name | OURS | rows["step"] | {"replayed": replayed}
    gc.collect()
    plain = {"fast_path": False, "gradient_checkpointing": False, "micro_batch": 8}
    rows = run_steps(*_set_up(bench, study, **plain), 1)
    yield name | {"implementation": "plain"} | rows["step"]
    sizes = dict(zip(("prompts_per_step", "answers_per_prompt"), SHORT.shape, strict=True))
    sizes |= {"max_answer_tokens": bench.size(int(SHORT.max())), "micro_batch": 8}
    settings = bench.fitted(study.settings, **sizes)
    yield name | peer.trl_steps(bench, study.model, settings, study.prompt_tokens, 1, liger=True)
