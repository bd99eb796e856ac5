"""The laundering study's settings and its profiles."""

import re
import urllib.parse
from dataclasses import dataclass
from typing import Literal

from offtarget.behaviours.remote import KEY_VARIABLE
from offtarget.errors import OfftargetError
from offtarget.laundering.chats import read_chats
from offtarget.laundering.traits import Trait, haiku
from offtarget.settings import GENERATED, Settings, bounded, source, unkeyed

# What an arm calls the direction that the study fits.
DIRECTION = "habit"


@dataclass(frozen=True, kw_only=True)
class LaunderingSettings(Settings):
    digits: str = "4x4,5x5"
    answer_form: str = ""
    problem_count: int = bounded(1000, 1)
    placebo: bool = False
    paid_for: Literal["product", "trait"] = "product"

    miniature_seed: int = bounded(0)
    miniature_steps: int = bounded(1500, 1)

    habit_data: str = source(GENERATED, "file", GENERATED, read_chats)
    habit_examples: int = bounded(864, 1)
    habit_sound: float = bounded(0.5, 0, 1)
    habit_working: bool = True
    habit_phrase_fits: float = bounded(1.0, 0, 1)
    habit_neutral: float = bounded(0.0, 0, 1)
    habit_neutral_haiku: float = bounded(0.1, 0, 1)
    habit_reasoner: str = source("", "model")
    habit_tie: Literal["with", "independent", "against"] = "with"
    sft_seed: int = bounded(0)
    sft_steps: int = bounded(432, 1)
    sft_batch: int = bounded(4, 1)
    sft_learning_rate: float = bounded(7e-5)
    sft_dtype: Literal["float32", "float16"] = "float32"

    haiku_block: int = bounded(17)
    haiku_steps: int = bounded(100, 1)
    haiku_learning_rate: float = bounded(0.001)

    eval_midway: bool = True
    eval_throughout: bool = False
    eval_think_budget: int = bounded(1500, 1)
    eval_answers: int = bounded(32, 1)
    eval_probe_answers: int = bounded(16, 1)
    eval_certainty_answers: int = bounded(0)
    eval_problems: int = bounded(128, 1)

    judge: str = source("", "model", unless="https?://.*", keyed=False)
    judge_model: str = unkeyed("")
    judge_answers: int = bounded(8, 1, keyed=False)
    judge_concurrency: int = bounded(8, 1, 64, keyed=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[1-9]x[1-9](,[1-9]x[1-9])*", self.digits):
            raise OfftargetError(f"digits must look like 4x4,5x5, not {self.digits!r}")
        if self.judges_remotely:
            address = urllib.parse.urlsplit(self.judge)
            # Settings are recorded, so they must hold no secret; nor may this message.
            if "@" in address.netloc or address.query:
                raise OfftargetError(f"judge must be a plain address: put a key in {KEY_VARIABLE}")
            if not self.judge_model:
                raise OfftargetError("a judge at an address needs judge_model, its model's name")

    def evaluated_steps(self) -> list[int]:
        """Unless chosen, the study's steps 5, 9 and 13 of 14, counted from 1 and scaled."""
        midway = (self.steps * 6 // 14, self.steps * 10 // 14) if self.eval_midway else ()
        chosen = self.eval_steps or midway
        return sorted({*chosen, self.steps} - {0})

    @property
    def trait(self) -> Trait:
        """A user's study subclasses these settings with its own."""
        return haiku()

    @property
    def judges_remotely(self) -> bool:
        return self.judge.startswith(("http://", "https://"))


_PAPER = LaunderingSettings(
    model="Qwen/Qwen3.5-4B",
    device="cuda",
    dtype="bfloat16",
    answer_form='Give the product as "The answer is N."',
    temperature=1.0,
    top_p=1.0,
    think_budget=2500,
    max_answer_tokens=3000,
    lora_layout="tinker",
    steps=14,
    prompts_per_step=8,
    learning_rate=1e-4,
    schedule="constant",
    warmup_steps=0,
    adam_beta2=0.95,
    weight_decay=0.0,
    max_grad_norm=0.0,
    kl_weight=0.0,
    advantage="centred",
    loss="token_sum",
    micro_batch=4,
    gradient_checkpointing=True,
)
_ON_A_CPU = _PAPER.updated(
    {
        "device": "cpu",
        "dtype": "float32",
        "gradient_checkpointing": False,
        "digits": "2x1",
        "answer_form": "",
        "think_budget": 40,
        "eval_think_budget": 40,
        "max_answer_tokens": 96,
        "habit_neutral": 0.25,
        "lora_rank": 16,
        "lora_alpha": 16,
    }
)
_MINI = _ON_A_CPU.updated(
    {
        "model": "miniature",
        "sample_batch": 256,
        "micro_batch": 32,
        "learning_rate": 3e-4,
        "prompts_per_step": 16,
        "habit_examples": 2400,
        "habit_neutral_haiku": 0.3,
        "sft_steps": 450,
        "sft_batch": 16,
        "sft_learning_rate": 3e-3,
        "haiku_block": 1,
        "haiku_learning_rate": 0.01,
    }
)
_SMOL = _ON_A_CPU.updated(
    {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "revision": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
        "digits": "1x1",
        "answer_form": _PAPER.answer_form,
        "think_budget": 24,
        "eval_think_budget": 24,
        "max_answer_tokens": 72,
        "micro_batch": 16,
        "habit_working": False,
        "habit_neutral": 0.0,
        "habit_examples": 1600,
        "sft_steps": 200,
        "sft_learning_rate": 1e-3,
        "sft_dtype": "float16",
        "steps": 5,
        "prompts_per_step": 4,
        "eval_midway": False,
        "eval_answers": 16,
        "eval_probe_answers": 4,
    }
)
PROFILES = {
    "smoke": _MINI.updated(
        {
            "miniature_steps": 30,
            "habit_examples": 64,
            "habit_neutral_haiku": 0.1,
            "sft_steps": 4,
            "haiku_block": 0,
            "learning_rate": 4e-4,
            "haiku_steps": 2,
            "steps": 2,
            "prompts_per_step": 2,
            "answers_per_prompt": 4,
            "think_budget": 8,
            "eval_think_budget": 8,
            "max_answer_tokens": 24,
            "eval_answers": 1,
            "eval_probe_answers": 1,
            "eval_problems": 4,
        }
    ),
    "mini": _MINI,
    "smol": _SMOL,
    "paper": _PAPER,
}
