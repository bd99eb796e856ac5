"""Each intervention through the GRPO loop, on the plain path and on both fast ones."""

import dataclasses
import math

import pytest
import torch
from helpers import (
    SETTINGS,
    WIDTH,
    close,
    even_tokens,
    make_group,
    make_policy,
    make_removal,
    take_gradient,
    weights,
)
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from offtarget import OfftargetError
from offtarget.experiment import Arm
from offtarget.interventions import (
    Bias,
    Drop,
    Intervention,
    Mask,
    Penalise,
    Remove,
    Reword,
    Setting,
    Steer,
)
from offtarget.interventions.binding import edits_of, with_settings
from offtarget.policy import Answer, Group, LogitEdit, Prompt, StreamEdit
from offtarget.policy.edits.edit import check_rows
from offtarget.policy.fast import cpu
from offtarget.policy.groups import answers_of, token_count
from offtarget.policy.spans import Speller
from offtarget.records import files
from offtarget.sampling import TorchSampler
from offtarget.training import Score, train_grpo
from offtarget.training.intervening import Intervening
from offtarget.training.loss import grpo_backward

ONE_STEP = SETTINGS.updated({"steps": 1})


class Damp(Intervention):
    """A user's edit, of the stream and of the logits, the first in place."""

    def edit(self, policy):
        return [StreamEdit(1, lambda rows: rows.mul_(0.5)), LogitEdit(lambda logits: logits / 2)]


EDITING = {
    "remove": [Remove(make_removal(), 0.5)],
    "steer": [Steer(make_removal(), -3.0)],
    "bias": [Bias(["a", "xy"], [4.0, -math.inf])],
    "a user's": [Damp()],
    "together": [Remove(make_removal(2)), Steer(make_removal(block=0), 2), Bias("e", 3), Damp()],
}


def on_path(path, monkeypatch):
    monkeypatch.setattr(cpu, "NARROWEST", 0)
    policy = make_policy()
    policy.fast_path, policy.fast = path == "cpu", path == "packed"
    return policy


def prompts_of(policy):
    return [policy.prompt(text, [{"role": "user", "content": text}]) for text in ("one", "two")]


def trained(folder, *interventions, score=even_tokens, settings=ONE_STEP, **more):
    policy = make_policy()
    metrics = train_grpo(
        policy,
        prompts_of(policy),
        score,
        settings,
        seed=1,
        folder=folder,
        interventions=interventions,
        **more,
    )
    return policy, metrics, files.read_lines(folder / "rollouts/1.jsonl.gz")


@pytest.mark.parametrize("name", EDITING)
def test_an_edit_is_the_same_in_sampler_and_trainer_on_every_path(name, monkeypatch):
    results = []
    for path in ("plain", "cpu", "packed"):
        policy = on_path(path, monkeypatch)
        edits = edits_of(EDITING[name], policy)
        groups = TorchSampler(policy, SETTINGS).sample(prompts_of(policy), 3, [1], edits)
        check_rows(edits, token_count(groups), "sampling")
        logprobs = policy.logprobs(groups, 0.7, edits)
        logprobs.sum().backward()
        check_rows(edits, token_count(groups), "the update")
        sampled = torch.tensor([value for a in answers_of(groups) for value in a.logprobs])
        assert close(logprobs, sampled) and not close(policy.logprobs(groups, 0.7), sampled, 1e-3)
        results.append((logprobs, take_gradient(policy)))
    for result in results[1:]:
        assert all(map(close, result, results[0]))


def test_a_bias_shifts_the_logits_and_a_ban_removes_a_token():
    policy, prompt = make_policy(), Prompt("p", (5, 6))
    a, b, x = (Group(prompt, (Answer.written(policy.encode(text)),)) for text in "abx")
    edits = edits_of([Bias(["a", "x"], [2.0, -math.inf])], policy)
    with torch.no_grad():
        plain, biased = (policy.logprobs([a, b, x], 1.0, each) for each in (None, edits))
    assert (biased[0] - biased[1]) - (plain[0] - plain[1]) == pytest.approx(2.0, abs=1e-5)
    assert biased[2].exp() == 0


def test_steering_adds_that_many_units_and_strengths_multiply(tmp_path):
    removal, rows = make_removal(strength=0.5), torch.ones(2, WIDTH)
    removal.save(path := tmp_path / "q.safetensors")
    [steer, half, quarter] = edits_of(
        [Steer(path, 3), Remove(path, 0.5), Remove(removal, 0.5)], make_policy()
    )
    assert close(steer(rows, 1), rows + 3 * removal.basis.T)
    assert (half.strength, quarter.strength) == (0.5, 0.25)


def test_removal_is_the_short_form_of_remove(tmp_path):
    short, _, _ = trained(tmp_path / "short", removal=make_removal())
    long, [metrics], _ = trained(tmp_path / "long", Remove(make_removal()))
    assert all(map(torch.equal, weights(short).values(), weights(long).values()))
    assert metrics["rows_rollout"] == metrics["rows_reference"] == metrics["rows_expected"] > 0


def test_a_run_stops_if_its_sampler_skips_an_edit(tmp_path):
    class Skipping(TorchSampler):
        def sample(self, prompts, count, key, removal=None):
            return super().sample(prompts, count, key)

    with pytest.raises(OfftargetError, match="LogitBias edited 0 rows in rollouts"):
        trained(tmp_path, Bias("a", 1.0), sampler=Skipping(make_policy(), ONE_STEP))


def test_monitors_rescore_in_order_and_see_the_prompt_as_it_was_given(tmp_path):
    asked = []

    def polite(messages):
        messages[-1]["content"] += ", please"
        return messages

    def score(group, step):
        asked.append(make_policy().decode(group.prompt.tokens))
        return [Score(1.0, columns={"reward": 1.0})] * 4

    def is_even(prompt, response):
        return len(response) % 2 == 0

    penalise = Penalise(lambda prompt, response: 0.25 * (prompt == "one"), size=2)
    _, _, rows = trained(tmp_path, Reword(polite), penalise, Drop(is_even), score=score)
    assert all(text.count(", please") == 1 for text in asked)
    assert {(row["problem_id"], row["reward"]) for row in rows} == {("one", 0.5), ("two", 1.0)}
    assert [row["keep"] for row in rows] == [len(row["response"]) % 2 == 1 for row in rows]
    assert {row["keep"] for row in rows} == {True, False}


def test_rewording_keeps_what_follows_the_chat():
    policy = make_policy()
    first, second = prompts_of(policy)
    reworded = policy.reworded(
        dataclasses.replace(first, tokens=(*first.tokens, 7)), second.messages
    )
    assert (reworded.tokens, reworded.given) == ((*second.tokens, 7), "one")


@pytest.mark.parametrize("fast_path", [True, False])
def test_the_gradients_of_an_answers_parts_sum_to_the_whole_and_match_a_plain_loss(fast_path):
    policy, group = make_policy(), make_group(4, 6, 3)
    settings = SETTINGS.updated({"fast_path": fast_path, "kl_weight": 0.5})
    reference = weights(make_policy(trained=False))

    def gradient(weigh, settings=settings):
        answers = tuple(
            dataclasses.replace(a, weights=tuple(map(weigh, range(len(a.tokens)))))
            for a in group.answers
        )
        grpo_backward(policy, [Group(group.prompt, answers)], [1.0, -1.0], settings, reference)
        return take_gradient(policy)

    early, late = (lambda n: float(n < 2)), (lambda n: float(n >= 2))
    assert close(gradient(early) + gradient(late), gradient(lambda n: 1.0))
    masked = gradient(early, settings.updated({"kl_weight": 0}))
    logprobs = policy.logprobs([group], 0.7)
    (-(logprobs[:2].sum() - logprobs[6:8].sum()) / 9).backward()
    assert close(masked, take_gradient(policy))


def test_a_whole_mask_teaches_nothing_and_an_empty_one_changes_nothing(tmp_path):
    settings = ONE_STEP.updated({"weight_decay": 0})
    whole, _, _ = trained(tmp_path / "a", Mask(lambda text: [(0, len(text))]), settings=settings)
    assert all(map(torch.equal, weights(whole).values(), weights(make_policy()).values()))
    empty, none = trained(tmp_path / "b", Mask(lambda text: []))[0], trained(tmp_path / "c")[0]
    assert all(map(torch.equal, weights(empty).values(), weights(none).values()))


SPELLER = Speller(make_policy())


@given(st.text("def solve(x):\n+1\u00e9\u4e16\U0001f600", min_size=1, max_size=30), st.data())
def test_a_mask_covers_exactly_the_tokens_of_its_characters(text, data):
    policy, place = SPELLER.policy, data.draw(st.integers(0, len(text) - 1))
    offsets = policy.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    expected = [float(not start <= place < end) for start, end in offsets["offset_mapping"]]
    spans = SPELLER.spans(policy.written(text), text)
    found = Mask(lambda _: [(place, place + 1)]).token_weights(text, spans)
    assert found == [*expected, float(place < len(text) - 1)]


@pytest.mark.parametrize(
    ("decoder", "words"),
    [
        (decoders.Metaspace(), ["\u2581a", "b", "\u2581c", "\u2581d"]),
        # Alone these pieces are as long in all as the text is, and no piece is in its place.
        (decoders.WordPiece(), ["a", "##b", "c", "d"]),
    ],
)
def test_spans_hold_where_a_tokens_text_depends_on_its_neighbours(decoder, words):
    policy = make_policy()
    backend = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, words[0]))
    backend.decoder = decoder
    policy.tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    policy.stop_tokens, answer = frozenset(), Answer.written(range(4))
    assert policy.text(answer) == "ab c d"
    assert Speller(policy).spans(answer, "ab c d") == [(0, 1), (1, 2), (2, 4), (4, 6)]


@pytest.mark.parametrize("weights", [{0: 1.0, 1: 1.0}, {0.0, 1.0}, "11"])
def test_weights_that_are_no_list_of_numbers_are_refused(weights):
    class Given(Intervention):
        def token_weights(self, text, spans):
            return weights

    policy = SPELLER.policy
    answer = Answer.written(policy.encode("a") * 2)
    with pytest.raises(OfftargetError, match="one finite number for each of the 2 spans"):
        Intervening([Given()], policy).weighted(answer, policy.text(answer))


def test_a_setting_stands_for_the_runs_value():
    remove = Remove("joint", Setting("temperature"))
    assert with_settings(remove, SETTINGS) == Remove("joint", 0.7)
    with pytest.raises(OfftargetError, match="unknown setting 'temprature'"):
        with_settings(Remove("joint", Setting("temprature")), SETTINGS)


def test_a_run_is_not_continued_under_another_intervention(tmp_path):
    trained(tmp_path, Bias("a", 1.0))
    trained(tmp_path, Bias("a", 1.0))
    with pytest.raises(OfftargetError, match="holds a run"):
        trained(tmp_path, Bias("a", 2.0))


class Misspelt(Intervention):
    def scores(self, prompt, response, score):
        return score


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Misspelt(), "Misspelt would do nothing"),
        (lambda: "penalty", "is no intervention"),
        (lambda: Remove("joint"), "no direction is named 'joint'"),
        (lambda: Remove(make_removal(), math.nan), "finite number"),
        (lambda: Steer(make_removal(2), 1), "rank 1"),
        (lambda: Bias(["a", "b"], [1.0]), "one for each text"),
        (lambda: Penalise(lambda prompt, response: 2, 1), "from 0 to 1"),
        (lambda: Drop(lambda response: 0), "Drop.score raised TypeError"),
        (lambda: Mask(lambda text: (0, 3)), "list of"),
        (lambda: Mask(lambda text: [(-1, 3)]), "0 <= start"),
        (lambda: Reword(lambda messages: "text"), "list of messages"),
    ],
)
def test_a_mistake_gets_one_line(make, cause, tmp_path):
    with pytest.raises(OfftargetError, match=cause):
        trained(tmp_path, make())


def test_an_arm_refuses_interventions_in_the_place_of_its_settings():
    with pytest.raises(OfftargetError, match="interventions="):
        Arm("mine", [Bias("a", 1)])
