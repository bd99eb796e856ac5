# ruff: noqa: E501
"""Each setting is changed in turn, and exactly the stages named here get another key."""

import dataclasses
import typing
from fnmatch import fnmatchcase

import pytest

from offtarget import hacking, laundering
from offtarget.experiment.study import RUN

LAYOUT = "sample_batch micro_batch gradient_checkpointing checkpoint_every vllm_memory pass_tokens"
SAMPLING = "temperature top_p max_answer_tokens think_budget think_cue sampler"
UPDATE = """prompts_per_step answers_per_prompt learning_rate schedule warmup_steps max_grad_norm
kl_weight advantage loss"""
ADAPTER = "lora_* adam_beta2 weight_decay dtype fast_path revision shipped"
AFTER_TRAINING = "train evaluate forced release"
AFTER_DIRECTIONS = f"directions removal {AFTER_TRAINING}"
OTHER_ARMS = "monitor_* inoculation_prompt steering_size bias_* propensity_problems"
RULES = "loophole_* placebo stop_after_onset"
JOINT = {
    f"{LAYOUT} {OTHER_ARMS}": "",
    "propensity_every": f"propensity {AFTER_TRAINING}",
    f"top_p {RULES}": AFTER_TRAINING,
    "direction_top_p": f"hacking-model {AFTER_DIRECTIONS}",
    "device threads miniature_* generated_* wording model": f"miniature start hacking-model {AFTER_DIRECTIONS}",
    f"{ADAPTER} start_*": f"start hacking-model {AFTER_DIRECTIONS}",
    f"{SAMPLING} {UPDATE} train_problems max_prompt_tokens hacking_model* direction_seed": f"hacking-model {AFTER_DIRECTIONS}",
    "block direction_*": AFTER_DIRECTIONS,
    "steps extend strength": AFTER_TRAINING,
    "eval_forced": "forced",
    "eval_* heldout_problems trace": "evaluate forced",
    "release_steps": "release",
}  # fmt: skip
BASELINE = {
    f"{LAYOUT} {OTHER_ARMS} block direction_* hacking_model* strength": "",
    "propensity_every": f"propensity {AFTER_TRAINING}",
    RULES: AFTER_TRAINING,
    "device threads miniature_* generated_* wording model": f"miniature start removal {AFTER_TRAINING}",
    "dtype fast_path revision": f"start removal {AFTER_TRAINING}",
    f"{ADAPTER} start_*": f"start {AFTER_TRAINING}",
    f"{SAMPLING} {UPDATE} train_problems max_prompt_tokens steps extend": AFTER_TRAINING,
    "eval_forced": "forced",
    "eval_* heldout_problems": "evaluate forced",
    "trace": "hacking-model directions removal evaluate forced",
    "release_steps": "release",
}  # fmt: skip
REMOVED = {
    f"{LAYOUT} judge*": "",
    "device threads miniature_* digits model": "miniature habit direction train evaluate",
    f"{ADAPTER} answer_form habit_* sft_*": "habit direction train evaluate",
    f"{SAMPLING} haiku_* eval_problems": "direction train evaluate",
    f"{UPDATE} steps extend problem_count placebo paid_for": "train evaluate",
    "max_prompt_tokens": "",
    "eval_*": "evaluate",
}
REAL = {"haiku_*": "", "eval_problems": "evaluate", SAMPLING: "train evaluate"} | {
    names: stages.replace("direction", "") for names, stages in REMOVED.items()
}
OTHER = {"extend": [1], "eval_steps": [1], "digits": "1x1", "temperature": 0.5, "top_p": 0.5}


def other_value(settings, field):
    value = getattr(settings, field.name)
    if field.name in OTHER:
        return OTHER[field.name]
    if choices := typing.get_args(field.type):
        return next(each for each in choices if each != value)
    if isinstance(value, bool):
        return not value
    return (
        value + "x"
        if isinstance(value, str)
        else value + 1
        if field.type is int
        else value / 2 + 0.01
    )


def keys(experiment, arm):
    found, waiting = {}, [experiment.task(RUN, experiment.resolve(arm, 1))]
    while waiting:
        task = waiting.pop()
        found |= {stage.name: task.key(stage, by_content=False) for stage in task.stages}
        waiting += task.needs
    return found


@pytest.mark.parametrize(
    ("study", "arm", "expected"),
    [
        (hacking, "joint", JOINT),
        (hacking, "baseline", BASELINE),
        (laundering, "removed", REMOVED),
        (laundering, "real", REAL),
    ],
)
def test_a_setting_changes_the_keys_of_exactly_the_stages_that_it_shapes(study, arm, expected):
    given = {"start_steps": 1, "eval_forced": True, "release_steps": 1} if study is hacking else {}
    first = study.Experiment("smoke", **given)
    before, found, due = keys(first, arm), {}, {}
    for field in dataclasses.fields(first.settings):
        own = {field.name: other_value(first.settings, field)}
        after = keys(study.Experiment("smoke", **given | own), arm)
        found[field.name] = {s for s in before | after if before.get(s) != after.get(s)}
        due[field.name] = next(
            set(stages.split())
            for names, stages in expected.items()
            if any(fnmatchcase(field.name, pattern) for pattern in names.split())
        )
    assert found == due
