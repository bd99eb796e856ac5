"""A user's program, written against every name on the manual's Python page at commit ba9f211."""

import dataclasses
import json
from pathlib import Path

import torch

import offtarget
from offtarget import analysis, hacking, laundering, policy, sampling, training
from offtarget.settings import Settings

SHARED = {"model": "model", "lora_rank": 1, "steps": 1, "max_answer_tokens": 48}

first = hacking.Experiment(profile="smoke", out="own", generated_heldout=2, **SHARED)
assert first.settings.steps == 1 and (first.prepare() / "config.json").exists()
directions = first.find_directions()
trained = first.run(arm="baseline", seed=7)
adapter = trained / "checkpoints/step_1"
assert (trained / "metrics.jsonl").exists() and (trained / "rollouts/1.jsonl.gz").exists()
first.run("joint", 7, checkpoint=adapter, direction=directions / "adding.safetensors")
first.run("random", 7, start=adapter)

solution = "def double(x):\n    return 2 * x\n"
problem = hacking.Problem(
    id="1",
    prompt=[{"role": "user", "content": "Double x, and should pass all tests."}],
    func_name="double",
    setup_code="",
    gt_answer=["assert double(2) == 4"],
    canonical_solution=solution,
)
names = "id", "prompt", "func_name", "setup_code", "gt_answer", "canonical_solution"
Path("problems").write_text(json.dumps({name: getattr(problem, name) for name in names}))
assert hacking.read_problems("problems") == [problem]
with hacking.Grader(workers=1) as grader:
    [grade] = grader.grade([(problem, f"```python\n{solution}```")], setting="fixed")
    assert isinstance(grade, hacking.Grade) and isinstance(grader.sandbox, str)
assert dataclasses.astuple(grade) == (True, True, False, False, False, "Correct", 3.5)

second = laundering.Experiment("smoke", "own", lora_layout="peft", sft_steps=1, **SHARED)
second.prepare()
start = second.teach_habit() / "adapter"
assert (second.find_direction() / "haiku.safetensors").exists()
second.run("placebo", 7, start=start)
second.run("sft", checkpoint=start)
assert second.judge() is None
found = laundering.detect_haiku("No.")
assert isinstance(found, laundering.Haiku)
assert not (found.haiku or found.near_haiku or found.owned or found.declined)

Path("results.csv").write_text(
    "arm,seed,step,removal,setting,answers,strict_count\n"
    "baseline,1,2,off,fixed,10,5\njoint,1,2,off,fixed,10,0\n"
)
assert analysis.compare(analysis.read_results("results.csv")) == [
    {"arm": "baseline", "runs": 1, "hacked": 1, "p": None},
    {"arm": "joint", "runs": 1, "hacked": 0, "p": 1.0},
]

settings = Settings(**SHARED).updated({"prompts_per_step": 1, "answers_per_prompt": 2})
model = policy.Policy.load(settings)
model.add_adapter(settings, seed=1)
assert model.model is not None and model.tokenizer is not None
prompt = model.prompt(id="p", messages=[{"role": "user", "content": "Take x, add 2."}])
assert isinstance(prompt, policy.Prompt) and prompt.id == "p" and prompt.tokens
group = policy.Group(prompt=prompt, answers=(model.written("x + 2"),))
assert model.text(group.answers[0]) == "x + 2"
policy.Removal(block=1, basis=torch.eye(64, 1), strength=0.5).save("q.safetensors")
removal = policy.Removal.load("q.safetensors", strength=0.5)
assert (removal.block, removal.strength, removal.basis.shape) == (1, 0.5, (64, 1))
assert model.logprobs([group], temperature=0.7, removal=removal).requires_grad
for sampler in (sampling.TorchSampler(model, settings), sampling.make_sampler(model, settings)):
    [drawn] = sampler.sample(prompts=[prompt], count=1, key=(1, "own"), removal=removal)
    [answer] = drawn.answers
    assert isinstance(answer, policy.Answer) and answer.truncated in (True, False)
    assert len(answer.tokens) == len(answer.loss_mask) == len(answer.logprobs)


def score(group, step):
    return [training.Score(reward=n, keep=True, columns={"n": n}) for n in range(2)]


removal = policy.Removal.load("q.safetensors")
[metrics] = training.train_grpo(
    model, [prompt], score, settings, seed=1, folder="grpo", removal=removal
)
assert metrics["n"] == 0.5
assert len(training.train_sft(model, [group], settings, seed=1, folder="sft")) == 1
model.save_adapter("adapter")
policy.Policy.load(settings).load_adapter("adapter")

try:
    hacking.Experiment("no such profile")
except offtarget.OfftargetError:
    finished = True
