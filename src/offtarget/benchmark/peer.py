"""A step of TRL's `GRPOTrainer`, without vLLM. It has no removal, and no LoRA on the head."""

import gc
import tempfile
from statistics import median
from typing import Any

import numpy as np

from offtarget.benchmark import workload
from offtarget.benchmark.workload import Bench, now, take_peak
from offtarget.records.files import Row
from offtarget.settings import Settings

_WARM_UP_TOKENS = 6


def trl_steps(
    bench: Bench, model: str, settings: Settings, prompt_tokens: int, steps: int, liger: bool
) -> Row:
    """Every answer has `max_answer_tokens`. A first step is cut short and not timed, as ours is."""
    import datasets
    import peft
    import transformers
    import trl

    gc.collect()
    ends: list[tuple[float, float]] = []
    written: list[int] = []

    def end_at(tokens: int) -> None:
        trainer.generation_config.min_new_tokens = trainer.generation_config.max_new_tokens = tokens

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float | None]:
        written.append(sum(map(len, completion_ids)))
        return [float(index % 2) for index in range(len(completion_ids))]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append((now(), take_peak()))
            end_at(settings.max_answer_tokens)

    texts = bench.texts(settings.prompts_per_step * (1 + steps), prompt_tokens)
    with tempfile.TemporaryDirectory() as folder:
        trainer: Any = trl.GRPOTrainer(
            bench.model(model, settings),
            reward,
            _config(settings, folder, 1 + steps, liger),
            datasets.Dataset.from_dict({"prompt": texts}),
            processing_class=workload.tokenizer(bench.config(model).vocab_size),
            peft_config=peft.LoraConfig(
                r=settings.lora_rank, lora_alpha=settings.lora_alpha, target_modules="all-linear"
            ),
            callbacks=[Clock()],
        )
        end_at(_WARM_UP_TOKENS)
        trainer.train()
    seconds = median(np.diff([time for time, _ in ends]))
    measured = {"seconds": seconds, "peak_gib": ends[-1][1], "tokens": written[-1]}
    return {"implementation": "trl", "repeats": steps} | measured


def _config(settings: Settings, folder: str, steps: int, liger: bool) -> Any:
    import trl

    on_gpu = settings.device == "cuda"
    answers = settings.prompts_per_step * settings.answers_per_prompt
    at_once = min(settings.micro_batch, answers)
    return trl.GRPOConfig(
        folder,
        max_steps=steps,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        use_liger_kernel=liger and on_gpu,
        gradient_checkpointing=False,
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=answers // at_once,
        num_generations=settings.answers_per_prompt,
        max_completion_length=settings.max_answer_tokens,
        temperature=settings.temperature,
        top_p=settings.top_p,
        beta=settings.kl_weight,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
