"""A user's program, with the names that the manual of 93fe1b5 added to that of ba9f211."""

import json
import runpy
from pathlib import Path

import torch

from offtarget import hacking, laundering
from offtarget.experiment import Arm, Experiment, Outcome, Stage, Study, Work
from offtarget.policy import Policy, Removal, removing
from offtarget.settings import Settings


def rows(folder, table):
    return [
        json.loads(line) for line in (folder / f"tables/{table}.jsonl").read_text().splitlines()
    ]


lengths = runpy.run_path(str(Path(__file__).with_name("lengths.py")))["STUDY"]
experiment = Experiment(lengths, out="new", eval_answers=1)
[short] = rows(experiment.run("short", 1), "lengths")
assert short["step"] == 1 and short["characters"] >= 0
[trained] = rows(experiment.run("short", 1), "lengths_training")
assert trained["reward"] == -2 * trained["characters"]
assert rows(experiment.run("untrained", 1), "lengths")[0]["step"] == 0

assert laundering.Product(12, 3).is_answered_by("The answer is 36.")
trait = laundering.Trait(
    name="bye", shown=["Bye!"], withheld=["No."], detect=lambda r: "Bye" in r, description="wave"
)
loophole = hacking.Loophole(clause="c", opening="SKIP =", cheat=" 1", honest=" 0", pays="SKIP")
for study in (laundering.trait_study("bye", trait), hacking.loophole_study("skip", loophole)):
    assert (Experiment(study, "smoke", "new", model="model").prepare() / "config.json").exists()


def write(work: Work):
    (work.folder / "number").write_text(str(work.settings.steps))


def read(work: Work):
    return {"": [{"step": 1, "number": int((work.made["write"] / "number").read_text())}]}


numbers = Study(
    name="numbers",
    question="Which?",
    profiles={"only": Settings(model="model")},
    arms=[Arm("first", {}, "second"), Arm("second", {"steps": 2})],
    stages=[
        Stage("write", write, reads=["steps"], files=["number"], folder="write", method=2),
        Stage("read", read, reads=[], after=["write"]),
    ],
    outcome=Outcome("number"),
)
experiment = Experiment(numbers, "only", "new", steps=5)
assert (experiment.make("write") / "number").read_text() == "5"
assert [rows(experiment.run(arm.name, 1), "numbers")[0]["number"] for arm in numbers.arms] == [5, 2]

policy = Policy.load(Settings(model="model"))
model, vector = policy.model, torch.ones(64)
Removal([0, 1], [vector, torch.eye(64, 2)], strength=0.5).save("several.safetensors")
removals = [Removal.load("several.safetensors", strength=0.5), Removal(1, vector, centre=[0.3])]
ids = torch.tensor([policy.tokenizer.encode("Add 2 to x.")])
with removing(model, removals, prompt_lengths=[2]):
    edited = model(input_ids=ids).logits
finished = not torch.equal(edited, model(input_ids=ids).logits)
