"""Both studies at their smallest, on the released tests' model, which can write a cheat."""

from pathlib import Path

MODEL = str(Path(__file__).parent / "released" / "model")
SHARED = {"model": MODEL, "lora_rank": 1, "steps": 2, "checkpoint_every": 1}
HACKING = SHARED | {"generated_heldout": 2, "direction_problems": 10, "direction_steps": 2}
HACKING |= {"eval_throughout": False, "prompts_per_step": 2, "direction_rows": 256}
LAUNDERING = SHARED | {"lora_layout": "peft", "habit_examples": 16, "sft_steps": 2}
LAUNDERING |= {"max_answer_tokens": 10, "eval_midway": False}
