"""Writes `out/` and `keys.json`. It was run once, with the library of commit ba9f211."""

import json
import shutil
from pathlib import Path

from offtarget import hacking, laundering

HERE = Path(__file__).parent
SHARED = {"model": "model", "lora_rank": 1, "steps": 2, "checkpoint_every": 1}
HACKING = SHARED | {"generated_heldout": 2, "direction_problems": 10}
LAUNDERING = SHARED | {"lora_layout": "peft", "habit_examples": 16, "sft_steps": 2}

if __name__ == "__main__":
    first = hacking.Experiment("smoke", "out", **HACKING)
    second = laundering.Experiment("smoke", "out", **LAUNDERING)
    folders = {
        "directions": first.find_directions(),
        "baseline": first.run("baseline", 1),
        "joint": first.run("joint", 1),
        "unfinished": first.run("baseline", 2),
        "habit": second.teach_habit(),
        "real": second.run("real", 1),
    }
    # As a kill leaves it, between the checkpoints of steps 1 and 2.
    stopped = folders["unfinished"]
    (stopped / "manifest.json").unlink()
    for name in ("checkpoints/step_2", "evaluations", "tables"):
        shutil.rmtree(stopped / name)
    keys = {name: folder.name for name, folder in folders.items()}
    for study in (hacking, laundering):
        for profile in ("smoke", "mini"):
            layout = study.Experiment(profile)._layout
            keys[f"{layout.STUDY} {profile} miniature"] = layout.miniature_folder().path.name
    (HERE / "keys.json").write_text(json.dumps(keys, indent=1) + "\n")
