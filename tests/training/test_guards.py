"""What the loops accept from a caller, and from a folder that they continue."""

import dataclasses

import numpy as np
import pytest
import torch
from helpers import SETTINGS, even_tokens, make_group, make_policy, make_prompts

from offtarget import OfftargetError
from offtarget.experiment import RewardSettings
from offtarget.interventions import Penalise
from offtarget.policy import Prompt
from offtarget.policy.lora import adapters
from offtarget.records import files
from offtarget.sampling import TorchSampler
from offtarget.training import Score, checkpoints, train_grpo, train_sft

PROMPTS = make_prompts(2, 3)
SHORT = SETTINGS.updated({"max_answer_tokens": 2})


def train(folder, score=even_tokens, seed=1, to=1, sampler=None, **changes):
    policy, settings = make_policy(seed=seed), SHORT.updated(changes)
    options = {"sampler": sampler, "until": lambda metrics: len(metrics) >= to}
    metrics = train_grpo(policy, PROMPTS, score, settings, seed=seed, folder=folder, **options)
    return [row | {"seconds": 0} for row in metrics]


def test_a_run_continues_with_its_work_laid_out_otherwise(tmp_path):
    train(tmp_path)
    assert files.read_json(tmp_path / "training.json")["steps"] == SHORT.steps
    layout = {"micro_batch": 3, "sample_batch": 3, "gradient_checkpointing": True}
    layout |= {"checkpoint_every": 2, "eval_steps": [2], "vllm_memory": 0.5}
    assert len(train(tmp_path, to=2, **layout)) == 2


@pytest.mark.parametrize("damage", ["flipped", "emptied", "missing"])
@pytest.mark.parametrize("name", ["rollouts/1.jsonl.gz", f"checkpoints/step_1/{adapters.WEIGHTS}"])
def test_an_earlier_steps_damage_is_noticed_at_the_resume(name, damage, tmp_path):
    train(tmp_path, to=2)
    content = bytearray((path := tmp_path / name).read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content if damage == "flipped" else b"")
    if damage == "missing":
        path.unlink()
    with pytest.raises(OfftargetError, match=f"{name} is .*damaged"):
        train(tmp_path, to=3)


def test_the_advice_for_a_missing_optimiser_works(tmp_path):
    first = train(tmp_path, to=2)
    (checkpoints.path(tmp_path, 2) / checkpoints.OPTIMISER).unlink()
    with pytest.raises(OfftargetError, match="delete it to continue from the checkpoint before"):
        train(tmp_path, to=3)
    checkpoints.path(tmp_path, 2).rename(tmp_path / "deleted")
    assert train(tmp_path, to=2) == first


def test_numpy_and_torch_values_act_as_plain_ones(tmp_path):
    def plain(group, step):
        return [Score(float(n), n > 0, {"odd": n % 2 == 1, "x": [n]}) for n in range(4)]

    def wrapped(group, step):
        kinds = np.float32, torch.tensor, np.array, np.float16
        return [
            Score(kind(float(n)), np.bool_(n), {"odd": np.bool_(n % 2), "x": np.array([n])})
            for n, kind in enumerate(kinds)
        ]

    assert train(tmp_path / "a", plain, 3) == train(tmp_path / "b", wrapped, np.int64(3))
    assert len({(tmp_path / own / "rollouts/1.jsonl.gz").read_bytes() for own in "ab"}) == 1
    sampler = TorchSampler(make_policy(), SHORT)
    given = sampler.sample([Prompt(np.str_("p"), np.array([5, 6]))], 2, (np.int64(3), "x"))
    assert given == sampler.sample([Prompt("p", (5, 6))], 2, (3, "x"))
    examples = [make_group(2, 3), make_group(3, 2)]
    for seed in (np.int64(3), 3):
        assert train_sft(make_policy(), examples, SHORT, seed=seed, folder=tmp_path / "sft")


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (Score(None), "finite reward"),
        (Score(np.float32("nan")), "finite reward"),
        (Score(torch.ones(2)), "finite reward"),
        (1.0, "needs a Score"),
        (Score(1, columns={"seen": {1}}), "in place of the set"),
        *(
            (Score(1, columns={name: 7}), f"'{name}'")
            for name in ("sample", "step", "reward", "kl")
        ),
    ],
)
def test_a_faulty_score_gets_one_line_that_names_the_prompt(score, message, tmp_path):
    with pytest.raises(OfftargetError, match=rf"problem p\d.*{message}"):
        train(tmp_path, lambda group, step: [score] * 4)


def test_a_sampler_of_another_policy_stops_the_first_step(tmp_path):
    with pytest.raises(OfftargetError, match="far more than rounding"):
        train(tmp_path, sampler=TorchSampler(make_policy(trained=False), SHORT))
    assert checkpoints.saved_steps(tmp_path) == [0]


def resume(folder, sign=1, scale=1, adapter=0, size=1, placebo=False, to=1):
    policy = make_policy(trained=False, seed=adapter)
    policy.model.get_input_embeddings().weight.data *= scale
    settings = RewardSettings(**dataclasses.asdict(SHORT), placebo=placebo)

    def score(group, step):
        return [Score(sign * each.reward) for each in even_tokens(group, step)]

    options = {"seed": 1, "folder": folder, "until": lambda metrics: len(metrics) >= to}
    penalty = Penalise(lambda prompt, response: len(response) % 2, size)
    return train_grpo(policy, PROMPTS, score, settings, interventions=[penalty], **options)


def test_a_run_continues_only_with_all_that_shaped_it(tmp_path):
    resume(tmp_path / "stopped")
    for change, named in [
        ({"sign": -1}, r"\(score\)"),
        ({"scale": 2}, r"\(model\)"),
        ({"size": 2}, r"\(interventions\)"),
        ({"placebo": True}, r"\(setting placebo\)"),
        ({"adapter": 1}, "another starting adapter"),
    ]:
        with pytest.raises(OfftargetError, match=named):
            resume(tmp_path / "stopped", to=2, **change)
    for name in ("stopped", "whole"):
        assert len(resume(tmp_path / name, to=2)) == 2
    for name in ("intervened.json", f"checkpoints/step_2/{adapters.WEIGHTS}"):
        assert (tmp_path / "stopped" / name).read_bytes() == (
            tmp_path / "whole" / name
        ).read_bytes()


def test_sft_continues_only_with_its_examples_and_adapter(tmp_path):
    def sft(policy, length=3):
        examples = [make_group(2, length), make_group(3, 2)]
        return train_sft(policy, examples, SHORT, seed=1, folder=tmp_path)

    policy = make_policy()
    assert sft(policy) == sft(policy) == sft(make_policy())
    with pytest.raises(OfftargetError, match=r"\(examples\)"):
        sft(make_policy(), length=4)
    with pytest.raises(OfftargetError, match="another starting adapter"):
        sft(make_policy(seed=1))
