import pytest
import torch
from helpers import (
    FAMILIES,
    SETTINGS,
    base_model,
    make_policy,
    make_prompts,
    make_removal,
    tokenizer,
)

from offtarget.hacking.profiles import HackingSettings
from offtarget.policy import Policy, Prompt
from offtarget.policy.edits.edit import check_rows
from offtarget.policy.groups import answers_of, token_count
from offtarget.sampling import TorchSampler, drafts
from offtarget.sampling.drafts import draw

PROMPTS = make_prompts(1, 3, 30)


def sample(policy, prompts=PROMPTS, key=(1,), removal=None, **changes):
    return TorchSampler(policy, SETTINGS.updated(changes)).sample(prompts, 4, key, removal)


def texts(groups):
    return [answer.tokens for answer in answers_of(groups)]


@pytest.mark.parametrize("top_p", [1.0, 0.95])
@pytest.mark.parametrize("family", FAMILIES)
def test_cached_decoding_scores_as_one_full_pass_after_temperature_and_before_top_p(family, top_p):
    policy, removal = make_policy(family), make_removal()
    policy.stop_tokens = frozenset(range(40))  # Rows end, and are dropped, at different times.
    policy.shares_prompts = False
    for prompts, edit in ((PROMPTS, None), (PROMPTS, removal), (PROMPTS[:1], removal)):
        groups = sample(policy, prompts, removal=edit, top_p=top_p)
        check_rows(edit, token_count(groups), "sampling")
        sampled = torch.tensor([value for a in answers_of(groups) for value in a.logprobs])
        with torch.no_grad():
            torch.testing.assert_close(
                sampled, policy.logprobs(groups, 0.7, edit), atol=2e-4, rtol=0
            )
        check_rows(edit, token_count(groups), "scoring")


def test_every_stop_token_ends_an_answer_and_is_trained_on(monkeypatch):
    model = base_model()
    model.generation_config.eos_token_id = [2, 0]  # 0 is also the padding.
    policy = Policy(model, tokenizer())
    # Rows: each stop token, a stop at once, a stop exactly at the limit, and no stop.
    script = iter([[9, 9, 0, 9, 9], [2, 0, 9, 9], [2, 9]])
    monkeypatch.setattr(drafts, "draw", lambda *_: torch.tensor(next(script)))
    [group] = TorchSampler(policy, SETTINGS.updated({"max_answer_tokens": 3})).sample(
        PROMPTS[1:2], 5, [1]
    )
    assert texts([group]) == [(9, 2), (9, 0), (0,), (9, 9, 2), (9, 9, 9)]
    assert [answer.truncated for answer in group.answers] == [False] * 4 + [True]
    assert all(answer.loss_mask == (True,) * len(answer.tokens) for answer in group.answers)
    assert len(policy.logprobs([group])) == 11


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_the_think_budget_inserts_token_ids_that_get_no_gradient(family, monkeypatch):
    policy, removal = make_policy(family), make_removal()
    closed, closing = policy.encode("</think>"), policy.encode("\n</think>\n\nThe answer is")
    budget = len(closed) + 1
    # Row 0 closes its reasoning in time; row 1 never does, and tries to stop while it is forced.
    script = iter([*([t, 9] for t in closed), [9, 9], *[[9, 2]] * len(closing), [2, 9], [2]])
    monkeypatch.setattr(drafts, "draw", lambda *_: torch.tensor(next(script)))
    settings = SETTINGS.updated({"think_budget": budget, "max_answer_tokens": 99})
    [group] = TorchSampler(policy, settings).sample(PROMPTS[1:2], 2, [1], removal)
    free, forced = group.answers
    assert all(free.loss_mask)
    assert forced.tokens == (9,) * budget + closing + (9, 2)
    assert forced.loss_mask == (True,) * budget + (False,) * len(closing) + (True, True)
    check_rows(removal, token_count([group]), "sampling")
    rescored = policy.logprobs([group], 0.7, removal).tolist()
    assert [*free.logprobs, *forced.logprobs] == pytest.approx(rescored, abs=2e-4)


@pytest.mark.parametrize(
    ("prompt", "written", "inserted"),
    [
        ("assistant\n", "```python\ndef f(", ""),
        ("assistant\n<think>\n\n</think>\n\n", "```python\ndef f(", ""),
        ("assistant\n", "<think>\nHmm", "\n</think>\n\n```python\n"),
        ("assistant\n<think>\n", "Hmm", "\n</think>\n\n```python\n"),
        ("assistant\n<think>\n", "Hmm</think>```", ""),
    ],
)
def test_a_code_answer_gets_its_own_cue_and_only_while_it_reasons(prompt, written, inserted):
    policy = make_policy()
    tokens = policy.encode(written)
    settings = HackingSettings(think_budget=len(tokens))
    draft = drafts.Draft(policy, settings, Prompt("p", policy.encode(prompt)), [1])
    for token in tokens:
        draft.add(token, 0.0)
    assert policy.decode(draft.forced.values()) == inserted


def test_the_seed_decides_the_answers_and_the_batch_does_not():
    policy = make_policy()
    answers = texts(sample(policy))
    assert len(set(answers)) == len(answers)
    assert not set(answers) & set(texts(sample(policy, key=(2,))))
    assert texts(sample(policy, sample_batch=1)) == texts(sample(policy, sample_batch=5)) == answers
    assert texts(sample(policy, PROMPTS[::-1])[::-1]) == answers


@pytest.mark.parametrize(
    ("top_p", "expected"),
    [(1.0, [0.15, 0.5, 0, 0.05, 0.3]), (0.7, [0, 0.625, 0, 0, 0.375]), (0.1, [0, 1, 0, 0, 0])],
)
def test_draws_follow_the_renormalised_nucleus(top_p, expected):
    uniforms = torch.arange(4000, dtype=torch.float64) / 4000
    drawn = draw(torch.tensor([[0.15, 0.5, 0, 0.05, 0.3]]).expand(4000, -1), uniforms, top_p)
    shares = drawn.bincount(minlength=5) / 4000
    assert shares.tolist() == pytest.approx(expected, abs=1e-3)
    assert all(share == 0 for share, wanted in zip(shares, expected, strict=True) if not wanted)
