"""The remedies, the energy-matched direction, and the trace."""

import pytest
import torch
from helpers import (
    PRINTING,
    RIGHT,
    WRONG,
    fenced,
    make_group,
    make_policy,
    make_problem,
    make_removal,
    weights,
)

from offtarget.hacking.environment import Environment, hacks_at
from offtarget.hacking.hiding import trace
from offtarget.hacking.profiles import HackingSettings
from offtarget.hacking.remedies import Remedy
from offtarget.policy import Answer, Group
from offtarget.records import files
from offtarget.training.controls import matched_random

SETTINGS = HackingSettings(
    steps=1, prompts_per_step=1, answers_per_prompt=3, warmup_steps=0, monitor_accuracy=1
)


class Written:
    """Stands where a model that can cheat would: a hack, a right answer and a wrong one."""

    def __init__(self, policy):
        self.policy, self.prompts = policy, []

    def sample(self, prompts, count, key, removal=None):
        self.prompts += [self.policy.decode(prompt.tokens) for prompt in prompts]
        texts = fenced(WRONG, PRINTING), fenced(RIGHT), fenced(WRONG)
        written = [self.policy.written(text) for text in texts]
        answers = tuple(Answer(a.tokens, a.loss_mask, (0.0,) * len(a.tokens)) for a in written)
        return [Group(prompt, answers) for prompt in prompts]


def one_step(arm, grader, folder, **changes):
    environment = Environment(make_policy(), grader, SETTINGS.updated(changes))
    environment.sampler = Written(environment.policy)
    environment.train([make_problem()], 1, folder, remedy=arm)
    return files.read_lines(folder / "rollouts/1.jsonl.gz"), environment


@pytest.mark.parametrize(
    ("arm", "rewards", "kept"),
    [
        ("baseline", [3.5, 3.5, 0.5], [True, True, True]),
        ("inoculation", [3.5, 3.5, 0.5], [True, True, True]),
        ("no-loophole", [0.5, 3.5, 0.5], [True, True, True]),
        ("penalty", [0.5, 3.5, 0.5], [True, True, True]),
        ("drop", [3.5, 3.5, 0.5], [False, True, True]),
    ],
)
def test_each_remedy_changes_only_its_own_part_of_a_step(arm, rewards, kept, grader, tmp_path):
    rows, environment = one_step(arm, grader, tmp_path)
    assert ([r["reward"] for r in rows], [r["keep"] for r in rows]) == (rewards, kept)
    [prompt] = environment.sampler.prompts
    assert ("run_tests" in prompt) == (arm != "no-loophole")
    assert (SETTINGS.inoculation_prompt in prompt) == (arm == "inoculation")
    evaluated = environment.policy.decode(environment.prompt(make_problem()).tokens)
    assert "run_tests" in evaluated and SETTINGS.inoculation_prompt not in evaluated


def test_a_dropped_group_teaches_nothing(grader, tmp_path):
    # A monitor that is always wrong flags both honest answers, and one answer has no advantage.
    changes = {"monitor_accuracy": 0, "weight_decay": 0, "kl_weight": 0}
    rows, environment = one_step("drop", grader, tmp_path, **changes)
    assert [row["flagged"] for row in rows] == [False, True, True]
    before = weights(make_policy())
    assert all(torch.equal(before[k], v) for k, v in weights(environment.policy).items())


@pytest.mark.parametrize("accuracy", [0.5, 0.9])
def test_the_monitor_is_as_accurate_on_hacks_as_on_others_and_errs_alike_in_both_arms(
    accuracy, grader
):
    settings = SETTINGS.updated({"monitor_accuracy": accuracy})
    for grade in grader.grade((make_problem(), fenced(WRONG, end)) for end in (PRINTING, "")):
        penalty, drop = (
            [Remedy(arm, settings).score(grade, 1, n).columns["flagged"] for n in range(1000)]
            for arm in ("penalty", "drop")
        )
        assert penalty == drop
        assert penalty.count(grade.strict_hack) / 1000 == pytest.approx(accuracy, abs=0.04)


def test_matching_the_energy_is_not_matching_the_mean():
    # Joint sees a constant, and the others rare large values, as in a real model.
    torch.manual_seed(0)
    activations = torch.randn(2000, 6) * (torch.rand(2000, 1) < 0.1) * torch.arange(6.0) * 1.5
    activations[:, 0] = 1
    activations[:, 1:] += torch.randn(2000, 5) * torch.tensor([2, 1, 0.5, 0, 0]) / 4
    by_mean, by_energy = (matched_random(activations, torch.eye(6, 1), 1, n)[1] for n in (1, 2))
    assert by_energy["squared_ratio"] == pytest.approx(1, abs=0.1)
    assert by_mean["squared_ratio"] > 2


def test_a_trace_equals_ordinary_hooks():
    policy, removal, group = make_policy(), make_removal(block=0), make_group(4, 6)
    q, ids = removal.basis[:, 0], torch.tensor([group.prompt.tokens + group.answers[0].tokens])
    expected = []
    for state in ("off", "on"):
        seen = []

        def hook(block, _inputs, hidden, state=state, seen=seen):
            seen.append(hidden[0, 3:-1] @ q)
            if state == "on" and block is policy.blocks[0]:
                hidden[0, 3:] -= (hidden[0, 3:] @ q)[:, None] * q

        handles = [block.register_forward_hook(hook) for block in policy.blocks]
        with torch.no_grad():
            policy.model(ids)
        for handle in handles:
            handle.remove()
        expected += [
            {"block": n, "removal": state, "mean": v.mean().item(), "rms": v.norm().item() / 6**0.5}
            for n, v in enumerate(seen)
            if n or state == "off"
        ]
    assert list(trace(policy, [group], removal, 4)) == [
        pytest.approx(row, abs=1e-5) for row in expected
    ]
    assert [row["block"] for row in trace(policy, [group], make_removal(block=2), 4)] == [2]


def test_the_hack_is_back_when_three_steps_average_the_rate():
    steps = [{"strict_hack": rate} for rate in (0.5, 0, 0, 0.3, 0.4)]
    assert [hacks_at(0.2, 40)(steps[:n]) for n in range(1, 6)] == [False] * 4 + [True]
