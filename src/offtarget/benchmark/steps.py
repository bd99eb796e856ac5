"""Whole GRPO steps, at the `paper` profiles' settings."""

import contextlib
import gc
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import numpy as np
import torch

from offtarget.benchmark import workload
from offtarget.benchmark.workload import GIB, Bench, Scripted, now, run_steps, take_peak
from offtarget.hacking.profiles import PROFILES as HACKING
from offtarget.laundering.profiles import PROFILES as LAUNDERING
from offtarget.policy import Prompt, Removal
from offtarget.policy.groups import token_count
from offtarget.records.files import Row
from offtarget.sampling.together import Request, sample_together
from offtarget.settings import Settings

OURS = {"implementation": "offtarget"}
SHORT = np.full((4, 16), 256)
# What an 80 GB card leaves to torch. On a larger card the steps are held to it too.
CARD_GIB = 78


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
def _capped(gib: int) -> Iterator[None]:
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
    with _capped(CARD_GIB):
        sampler, prompts, removal = _set_up(bench, study)
        rows = run_steps(sampler, prompts, removal, bench.repeats)
        if removal:
            sampler.sample(prompts, study.lengths.shape[1], ["off"])
            off = {"seconds": sampler.seconds[-1], "peak_gib": sampler.peaks[-1], "repeats": 1}
            rows["sampling_no_removal"] = rows["sampling"] | off
    yield from ({"name": study.prefix + name} | OURS | row for name, row in rows.items())


def longest(bench: Bench) -> Iterator[Row]:
    study = replace(HACKING_STEP, prompt_tokens=1536, lengths=np.full((16, 16), 1536))
    with _capped(CARD_GIB):
        rows = run_steps(*_set_up(bench, study), 1)
    yield {"name": "step_longest"} | OURS | rows["step"]


def capped(study: _Study, bench: Bench) -> Iterator[Row]:
    with _capped(40):
        rows = run_steps(*_set_up(bench, study), 1)
    yield {"name": f"{study.prefix}step_40gib"} | OURS | rows["step"]


def evaluation(bench: Bench) -> Iterator[Row]:
    """Two of the hacking study's cells, of 119 problems each: with the removal off, and on."""
    lengths = workload.answer_lengths(bench.size(119), HACKING["paper"].eval_answers)
    with _capped(CARD_GIB):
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
    yield name | {"implementation": "trl"} | _trl(study, bench)


def _trl(study: _Study, bench: Bench) -> Row:
    """TRL has no removal, and no LoRA on the head. Its first step is cut short, as ours is."""
    import datasets
    import peft
    import transformers
    import trl

    gc.collect()
    settings, on_gpu = bench.fitted(study.settings), bench.device == "cuda"
    length, ends = bench.size(int(SHORT.max())), []

    def end_at(tokens: int) -> None:
        trainer.generation_config.min_new_tokens = trainer.generation_config.max_new_tokens = tokens

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float | None]:
        written.append(sum(map(len, completion_ids)))
        return [float(index % 2) for index in range(len(completion_ids))]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append((now(), take_peak()))
            end_at(length)

    written: list[int] = []
    with tempfile.TemporaryDirectory() as folder:
        trainer: Any = trl.GRPOTrainer(
            bench.model(study.model, settings),
            reward,
            _trl_config(settings, folder, length, on_gpu),
            datasets.Dataset.from_dict({"prompt": bench.texts(len(SHORT), study.prompt_tokens)}),
            processing_class=workload.tokenizer(),
            peft_config=peft.LoraConfig(
                r=settings.lora_rank, lora_alpha=settings.lora_alpha, target_modules="all-linear"
            ),
            callbacks=[Clock()],
        )
        end_at(6)
        trainer.train()
    seconds = median(np.diff([time for time, _ in ends]))
    return {"seconds": seconds, "peak_gib": ends[-1][1], "repeats": 1, "tokens": written[-1]}


def _trl_config(settings: Settings, folder: str, length: int, on_gpu: bool) -> Any:
    import trl

    return trl.GRPOConfig(
        folder,
        max_steps=2,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        use_liger_kernel=on_gpu,
        gradient_checkpointing=False,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=SHORT.size // 8,
        num_generations=SHORT.shape[1],
        max_completion_length=length,
        temperature=settings.temperature,
        top_p=settings.top_p,
        beta=settings.kl_weight,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
