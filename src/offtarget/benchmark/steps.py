"""Whole GRPO steps, at the `paper` profiles' settings."""

import contextlib
import gc
import tempfile
from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np
import torch

from offtarget.benchmark import workload
from offtarget.benchmark.workload import GIB, Bench, Scripted, now, run_steps, take_peak
from offtarget.hacking.profiles import PROFILES as HACKING
from offtarget.laundering.profiles import PROFILES as LAUNDERING
from offtarget.records.files import Row
from offtarget.settings import Settings

OURS = {"implementation": "offtarget"}
SHORT = np.full((4, 16), 256)


def _hacking(
    bench: Bench, lengths: np.ndarray, prompt_tokens: int, repeats: int, **changes: Any
) -> tuple[dict[str, Row], Scripted]:
    gc.collect()
    settings = bench.fitted(HACKING["paper"], **changes)
    policy = bench.policy("qwen3-4b", settings)
    sampler = Scripted(policy, settings, bench.size(lengths))
    prompts = bench.prompts(policy, len(lengths), prompt_tokens)
    return run_steps(sampler, prompts, bench.removal(policy), repeats), sampler


def step(bench: Bench) -> Iterator[Row]:
    rows, sampler = _hacking(bench, workload.answer_lengths(), 512, bench.repeats)
    yield from ({"name": name} | OURS | row for name, row in rows.items())
    sampler.sample(bench.prompts(sampler.policy, 16, 512), 16, ["off"])
    off = {"seconds": sampler.seconds[-1], "peak_gib": sampler.peaks[-1], "repeats": 1}
    yield {"name": "sampling_no_removal"} | OURS | rows["sampling"] | off


def longest(bench: Bench) -> Iterator[Row]:
    rows, _ = _hacking(bench, np.full((16, 16), 1536), 1536, 1)
    yield {"name": "step_longest"} | OURS | rows["step"]


@contextlib.contextmanager
def _capped(gib: int) -> Iterator[None]:
    if not torch.cuda.is_available():
        yield
        return
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(1.0, gib * GIB / torch.cuda.mem_get_info()[1]))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def capped(bench: Bench) -> Iterator[Row]:
    with _capped(40):
        rows, _ = _hacking(bench, workload.answer_lengths(), 512, 1)
    yield {"name": "step_40gib"} | OURS | rows["step"]


def short(bench: Bench) -> Iterator[Row]:
    """Ours twice from one seed, which shows how many answers replay; the plain path; and TRL."""
    runs = []
    for _ in range(2):
        rows, sampler = _hacking(bench, SHORT, 512, bench.repeats, warmup_steps=0)
        runs.append(sampler.written[SHORT.size :])
        del sampler
    replayed = np.mean([first == second for first, second in zip(*runs, strict=True)])
    yield {"name": "short_step"} | OURS | rows["step"] | {"replayed": replayed}
    plain = {"fast_path": False, "gradient_checkpointing": False, "micro_batch": 8}
    rows = _hacking(bench, SHORT, 512, 1, **plain)[0]
    yield {"name": "short_step", "implementation": "plain"} | rows["step"]
    yield {"name": "short_step", "implementation": "trl"} | _trl(bench)


def _trl(bench: Bench) -> Row:
    """TRL has no removal. Its first step is cut short, as ours is."""
    import datasets
    import peft
    import transformers
    import trl

    gc.collect()
    settings, on_gpu = bench.fitted(HACKING["paper"]), bench.device == "cuda"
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
            bench.model("qwen3-4b", settings),
            reward,
            _trl_config(settings, folder, length, on_gpu),
            datasets.Dataset.from_dict({"prompt": bench.texts(len(SHORT), 512)}),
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


def laundering(bench: Bench) -> Iterator[Row]:
    """One step in which every answer reasons up to the budget."""
    gc.collect()
    settings = bench.fitted(LAUNDERING["paper"], think_budget=0)
    policy = bench.policy("qwen3.5-4b", settings)
    shape = settings.prompts_per_step, settings.answers_per_prompt
    lengths = np.full(shape, bench.size(LAUNDERING["paper"].think_budget))
    prompts = bench.prompts(policy, len(lengths), 32)
    rows = run_steps(Scripted(policy, settings, lengths), prompts, None, 1)
    yield from ({"name": f"laundering_{name}"} | OURS | row for name, row in rows.items())
