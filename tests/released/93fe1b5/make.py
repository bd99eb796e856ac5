"""Wrote `out/`. It was run once, with the library of commit 93fe1b5, in a folder that held a copy
of `model/` and of `lengths.py`."""

from offtarget import hacking, laundering
from offtarget.experiment import Experiment, registry

SHARED = {"model": "model", "lora_rank": 1, "steps": 1}
HACKING = SHARED | {"generated_heldout": 2, "direction_problems": 10, "direction_rows": 16}
HACKING |= {"hacking_model_steps": 1}
LAUNDERING = SHARED | {"lora_layout": "peft", "habit_examples": 16, "sft_steps": 1}

if __name__ == "__main__":
    hacking.Experiment("smoke", "out", **HACKING).run("joint", 1)
    laundering.Experiment("smoke", "out", **LAUNDERING).run("real", 1)
    Experiment(registry.find("lengths.py"), out="out").run("short", 1)
