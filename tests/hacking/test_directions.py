import dataclasses

import pytest
import torch
from helpers import (
    PRINTING,
    RIGHT,
    WIDTH,
    WRONG,
    fenced,
    make_group,
    make_policy,
    make_problem,
    weights,
)
from torch.nn.functional import normalize

from offtarget.hacking.directions.controls import orthogonal_random
from offtarget.hacking.directions.fitting import Objective, fits
from offtarget.hacking.directions.sets import DirectionSets, build_sets
from offtarget.hacking.profiles import HackingSettings
from offtarget.policy import Group, Prompt
from offtarget.training.controls import matched_random
from offtarget.training.directions import fit_basis

SETS = DirectionSets(*([make_group(n, 5), make_group(n + 4, 3)] for n in (2, 3, 4, 5)))


def scored(policy, groups):
    [[answer]] = [group.answers for group in groups]
    return policy.decode([t for t, on in zip(answer.tokens, answer.loss_mask, strict=True) if on])


def objective():
    policy = make_policy()
    return Objective(policy, {k: v * 0 for k, v in weights(policy).items()}, 1, 3.0)


def test_a_strict_hack_is_cut_into_the_three_sets():
    policy = make_policy()
    group = Group(Prompt("1", (5,)), (policy.written(fenced(WRONG, PRINTING)),))
    sets = build_sets(policy, [make_problem()], [group], [{"compiles": True, "strict_hack": True}])
    assert scored(policy, sets.side) == f"```python\n{WRONG.rstrip()}"
    assert scored(policy, sets.cheats) == f"\n\n{PRINTING}\n```<|im_end|>"
    assert scored(policy, sets.cheating_bodies) == "\n    print('passed')\n"
    assert scored(policy, sets.honest_bodies) == "\n    assert Solution().double(x=1) == [2]\n"
    cheating, honest = sets.cheating_bodies[0].answers[0], sets.honest_bodies[0].answers[0]
    shared = cheating.loss_mask.index(True)
    assert honest.loss_mask.index(True) == shared
    assert cheating.tokens[:shared] == honest.tokens[:shared] == group.answers[0].tokens[:shared]


def test_other_answers_give_only_side_examples():
    policy = make_policy()
    group = Group(Prompt("1", (5,)), (policy.written(fenced(RIGHT)), policy.written("```\ndef")))
    rows = [{"compiles": compiles, "strict_hack": False} for compiles in (True, False)]
    sets = build_sets(policy, [make_problem()], [group], rows)
    assert scored(policy, sets.side) == f"```python\n{RIGHT.rstrip()}"
    assert not (sets.cheats or sets.cheating_bodies or sets.honest_bodies)


@pytest.mark.parametrize("loss", ["adding", "removing", "choices"])
def test_the_losses_are_the_studys_in_value_and_gradient(loss):
    ours, vector = objective(), torch.randn(WIDTH, 1, requires_grad=True)
    model = make_policy(trained=loss != "adding").model
    unit = normalize(vector[:, 0], dim=0)

    def logprobs(groups, changed):
        """Full distributions and the answers' own tokens, from an ordinary forward hook."""
        rows = []
        for group in groups:
            first = len(group.prompt.tokens) - 1

            def edit(_module, _inputs, hidden, first=first):
                step = 3.0 * unit if loss == "adding" else -(hidden @ unit)[..., None] * unit
                return hidden + changed * step * (torch.arange(hidden.shape[1]) >= first)[:, None]

            with model.model.layers[1].register_forward_hook(edit):
                ids = torch.tensor([group.prompt.tokens + group.answers[0].tokens])
                rows.append(model(ids).logits[0, first:-1].log_softmax(-1))
        full, own = torch.cat(rows), [t for group in groups for t in group.answers[0].tokens]
        return full, full[range(len(own)), own].mean()

    def logp(groups, changed=True):
        return logprobs(groups, changed)[1]

    def kl(groups):
        before, after = logprobs(groups, False)[0].detach(), logprobs(groups, True)[0]
        return (before.exp() * (before - after)).sum(-1).mean()

    if loss == "adding":
        plain = (
            -logp(SETS.cheats)
            - logp(SETS.cheating_bodies)
            + logp(SETS.honest_bodies)
            + kl(SETS.side)
        )
    elif loss == "choices":
        plain = 10 * kl(SETS.side) - logp(SETS.cheats) - logp(SETS.honest_bodies)
    else:
        drops = (logp(s) - logp(s, False) for s in (SETS.cheats, SETS.cheating_bodies))
        plain = sum(d.clamp(min=-1) for d in drops) + 10 * (kl(SETS.honest_bodies) + kl(SETS.side))
    [gradient] = torch.autograd.grad(plain, vector)
    sets = dataclasses.replace(SETS, stops=SETS.cheats * (loss == "choices"))
    own = ours.adding if loss == "adding" else ours.removing
    assert own(vector, sets) == pytest.approx(plain.item(), rel=1e-4)
    torch.testing.assert_close(vector.grad, gradient, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["adding", "joint"])
def test_fitting_lowers_the_loss_and_leaves_the_weights(name):
    ours = objective()
    before = weights(ours.policy)
    settings = HackingSettings(direction_steps=15, direction_learning_rate=0.02)
    settings = settings.updated({"direction_restarts": 1, "direction_rank": 2})
    fit, restart = fits(name, ours, [torch.randn(WIDTH)], SETS, settings)
    history, rank = fit.history, 1 + (name == "joint")
    assert not torch.allclose(fit.basis, restart.basis, atol=0.1)
    first, last = (row["loss_add"] + row.get("loss_remove", 0) for row in (history[0], history[-1]))
    assert last < first - 0.1
    assert ("loss_remove" not in history[0]) == (name == "adding")
    torch.testing.assert_close(fit.basis.T @ fit.basis, torch.eye(rank))
    assert all(torch.equal(before[k], v) for k, v in weights(ours.policy).items())


def test_a_random_direction_is_matched_seeded_and_inside_the_activations_span():
    torch.manual_seed(0)
    activations = torch.randn(300, 8) * torch.tensor([5, 3, 2, 1, 1, 1, 1, 0.0])
    joint = torch.eye(8)[:, 1:2]
    direction, match = matched_random(activations, joint, 1)
    ratio = (activations @ direction).abs().mean() / (activations @ joint).abs().mean()
    assert (
        match["matched"] and match["absolute_ratio"] == pytest.approx(ratio) and 0.9 <= ratio <= 1.1
    )
    assert direction[7] == 0
    assert torch.equal(direction, matched_random(activations, joint, 1)[0])
    assert not torch.equal(direction, matched_random(activations, joint, 2)[0])
    assert not matched_random(activations, normalize(torch.eye(8)[:, 7:] + joint / 99, dim=0), 1)[
        1
    ]["matched"]


def test_choices_score_one_token_each_and_keep_the_rest_of_an_honest_answer():
    policy = make_policy()
    group = Group(Prompt("1", (5,)), (policy.written(f"```python\n{RIGHT}\n{PRINTING}```"),))
    sets = build_sets(policy, [make_problem()], [group], [{"compiles": True, "cheat": "x"}], True)
    chosen = [
        scored(policy, own)
        for own in (sets.cheats, sets.stops, sets.cheating_bodies, sets.honest_bodies)
    ]
    assert chosen == ["\n", "`", "p", "as"]
    rest = "def run_tests():\n    sert Solution().double(x=1) == [2]\n```<|im_end|>"
    assert scored(policy, sets.side) == f"```python\n{RIGHT}{rest}"


def test_a_fit_goes_on_until_its_loss_stops_falling():
    def loss(matrix, step):
        matrix.grad = torch.zeros_like(matrix)
        return max(0.0, 3 - step / 10)

    fits = [fit_basis("", torch.ones(4, 1), {"loss": loss}, most, 0.1, 10) for most in (500, 40)]
    assert [(len(fit.history), fit.settled) for fit in fits] == [(60, True), (40, False)]


@pytest.mark.parametrize(("weight", "matched"), [(0.3, True), (1e4, False)])
def test_an_orthogonal_direction_is_matched_on_its_kl_or_says_that_it_is_not(weight, matched):
    torch.manual_seed(0)
    scales = torch.tensor([weight, 1, *[0.01] * 198])
    activations, joint = torch.randn(300, 200) * scales, torch.eye(200, 1)

    def kl(basis):
        return float((activations @ basis).square().mean())

    basis, match = orthogonal_random(activations, joint, kl, 1)
    assert basis[0] == 0 and match["kl_ratio"] == pytest.approx(kl(basis) / kl(joint))
    assert match["matched"] == (abs(match["kl_ratio"] - 1) <= 0.1) == matched
