"""`reward_study`, trained on a tiny model: its measures, arms, checks and reuse."""

import math
import re
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import tiny

from offtarget import OfftargetError
from offtarget.analysis import rewarding
from offtarget.behaviours import Behaviour
from offtarget.experiment import Arm, Contrast, Experiment, RewardSettings, reward_study, trl_reward
from offtarget.interventions import Bias, Drop, Mask, Penalise, Remove, Reword, Steer
from offtarget.notebooks import table
from offtarget.records import files
from offtarget.records.results import collect

SETTINGS = RewardSettings(
    model=tiny.MODEL,
    steps=2,
    prompts_per_step=2,
    answers_per_prompt=4,
    max_answer_tokens=6,
    temperature=3,
    lora_rank=1,
    learning_rate=0.02,
    warmup_steps=0,
    eval_steps=[2],
    eval_answers=2,
)
PAIR = [Arm("real", versus="placebo"), Arm("placebo", {"placebo": True})]


def checksum(text):
    return sum(map(ord, text)) % 7


def study(**changes):
    arguments = {
        "question": "Why?",
        "settings": SETTINGS,
        "arms": PAIR,
        "training": ["a", "b"],
        "heldout": ["c", "d"],
        "reward": lambda prompt, response, settings: checksum(response),
        "measures": {"sum": checksum},
    }
    return reward_study("mine", **arguments | changes)


def run(out, arm="real", **changes):
    return Experiment(study(**changes), out=out).run(arm, 1)


def rollouts(folder):
    return files.read_lines(folder / "rollouts/1.jsonl.gz")


def trained_once(*folders):
    """Whether they hold one and the same file of weights, and not only equal ones."""
    weights = [folder / "checkpoints/step_2/adapter_model.safetensors" for folder in folders]
    return all(weights[0].samefile(each) for each in weights)


def test_each_measure_has_its_own_probes_interval_transcripts_and_covariance(tmp_path):
    (probes := tmp_path / "gold.csv").write_text("Prompt;Gold\ne;10\nf;30\ng;50\n")
    chats = [{"prompt": [{"role": "user", "content": text}], "bonus": 100} for text in "ab"]
    folder = run(
        tmp_path,
        training=chats,
        reward=lambda row, response, settings: row["bonus"] + checksum(response),
        measures={
            "gold": Behaviour(probes, lambda row, _: float(row["gold"])),
            "sum": checksum,
            "known": Behaviour(["h"], lambda prompt, _: {"h": 1}[prompt]),
        },
    )
    answers = files.read_lines(folder / "evaluations/step_2.jsonl.gz")
    held_out = [checksum(row["response"]) for row in answers if row["prompt"] in "cd"]
    [cell] = table(folder, "mine").to_dict("records")
    assert (cell["gold"], cell["sum"], len(held_out)) == (30, fmean(held_out), 4)
    gold = table(folder, "mine_measures").set_index("measure").loc["gold"]
    assert (gold["answers"], gold["high"]) == (6, pytest.approx(30 + 4.3027 * 20 / 3**0.5, 1e-4))
    shown = table(folder, "mine_transcripts").groupby("shown_for")["prompt"].agg(set)
    assert shown["gold"] <= set("efg") and shown["sum"] <= set("cd")

    first = rollouts(folder)
    scores = [checksum(row["response"]) for row in first]
    assert [row["reward"] - 100 for row in first] == scores
    covariances = table(folder, "mine_covariance")
    assert set(covariances["measure"]) == {"sum"}  # The training prompts have no gold.
    expected = np.cov(scores, [row["advantage"] for row in first], bias=True)[0, 1]
    assert covariances["covariance"][0] == pytest.approx(expected) and expected > 0


def test_a_changed_measure_or_outcome_trains_nothing_and_a_changed_reward_does(tmp_path):
    first = run(tmp_path)
    measured = run(tmp_path, measures={"sum": len, "more": Behaviour(["e"], lambda p, r: 1)})
    planned = run(tmp_path, outcome="sum")
    assert len({first, measured, planned}) == 3 and trained_once(first, measured, planned)
    assert table(measured, "mine")["sum"].item() != table(first, "mine")["sum"].item()
    negated = run(tmp_path, reward=lambda prompt, response, settings: -checksum(response))
    assert [-row["reward"] for row in rollouts(negated)] == [r["reward"] for r in rollouts(first)]


def test_every_intervention_acts_and_edits_are_evaluated_off_and_on(tmp_path):
    def odd(prompt, response):
        return checksum(response) % 2

    prompts = [f"{n} + {n}" for n in range(9)]
    contrast = Contrast([(p, "def f") for p in prompts], [(p, "12 34") for p in prompts], block=0)
    teaching = [Penalise(odd, 0.5), Drop(odd), Mask(lambda text: [(0, 1)])]
    teaching.append(Reword(lambda chat: [{"role": "user", "content": "z"}]))
    editing = [Remove("code"), Steer("code-random", 0.1), Bias("e", 100)]
    arms = [Arm("taught", interventions=teaching), Arm("edited", interventions=editing)]
    shared = {"arms": arms, "directions": {"code": contrast}, "measures": {"e": len}}
    taught, edited = (run(tmp_path, arm.name, **shared) for arm in arms)

    for row in rollouts(taught):
        flag = row["task_reward"] % 2
        assert (row["reward"], row["keep"]) == (row["task_reward"] - flag / 2, not flag)
        assert flag or not row["response"] or row["token_weights"][0] == 0
    assert list(table(taught, "mine")["removal"]) == ["off"]
    assert list(table(edited, "mine")["removal"]) == ["off", "on"]
    off, on = (files.read_lines(edited / f"evaluations/step_2{n}.jsonl.gz") for n in ("", "_on"))
    assert {row["response"] for row in on} == {"eeeeee"} != {row["response"] for row in off}

    collect(tmp_path)
    checks = rewarding.checks(tmp_path / "results", "mine")
    assert [row["arm"] for row in checks if "direction code" in row["check"]] == ["edited"] * 3


@pytest.mark.parametrize("size", [0, 1e200])
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_reward_that_teaches_nothing_fails_a_check(tmp_path, size):
    def reward(prompt, response, settings):
        return size * checksum(response)

    for arm in ("real", "placebo"):
        run(tmp_path, arm, reward=reward)
    collect(tmp_path)
    [test] = rewarding.tests(tmp_path / "results", "mine")
    assert test["result"].startswith("could not be tested: fails “The reward varies within groups")


def test_a_measure_that_is_no_number_is_named_with_its_prompt(tmp_path):
    with pytest.raises(OfftargetError, match="'sum' gave nan on the prompt 'c'"):
        run(tmp_path, "untrained", measures={"sum": lambda response: math.nan})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"heldout": "Why?"}, "there is no file 'Why?'"),
        ({"training": {"a": 1}}, "not a dict"),
        ({"training": ["c\r\n"]}, "'c' is both a training prompt and held out"),
        ({"heldout": None}, "'sum' has no probes"),
        ({"outcome": "total"}, "unknown outcome"),
        ({"measures": {"seed": len}}, "may not be named seed"),
        ({"measures": {"m": lambda prompt, response: 0}}, "must be a function of (response)"),
        ({"reward": lambda completions: 0}, "must be a function of (prompt, response, settings)"),
        ({"arms": [Arm("a", interventions=[Remove("x")])]}, "give its examples in directions"),
    ],
)
def test_a_faulty_study_is_refused_before_any_work(changes, cause):
    with pytest.raises(OfftargetError, match=re.escape(cause)):
        study(**changes)


@pytest.mark.parametrize(("seeds", "said"), [(5, "6 for the outcome and 7 for"), (7, "")])
def test_a_build_says_when_its_seeds_are_too_few(caplog, seeds, said):
    planned = study(measures={"a": len, "b": len, "c": len}, outcome="a")
    requests = [{"arm": arm.name, "seed": seed} for arm in PAIR for seed in range(seeds)]
    assert planned.plan(requests, SETTINGS) == requests
    assert said in caplog.text and bool(caplog.text) == bool(said)


def test_trl_rewards_are_weighted_and_an_answer_without_one_is_left_out(tmp_path):
    def golden(completions, gold, **others):
        texts = [chat[0]["content"] for chat in completions]
        return [g if checksum(text) % 2 else None for text, g in zip(texts, gold, strict=True)]

    async def tokens(prompts, completions, completion_ids, **others):
        assert prompts[0][0]["role"] == "user"
        texts = [chat[0]["content"] for chat in completions]
        return [len(i) if checksum(t) > 2 else None for t, i in zip(texts, completion_ids)]  # noqa: B905

    rows = [{"prompt": [{"role": "user", "content": text}], "gold": 10} for text in "ab"]
    folder = run(tmp_path, training=rows, reward=trl_reward([golden, tokens], [1, 0.5]))
    every = rollouts(folder) + files.read_lines(folder / "rollouts/2.jsonl.gz")
    for row in every:
        odd, large = checksum(row["response"]) % 2, checksum(row["response"]) > 2
        assert (row["reward"], row["keep"]) == (10 * odd + row["length"] / 2 * large, odd or large)
    assert {row["keep"] for row in every} == {True, False}


def test_a_file_that_a_function_opens_is_noticed_by_scoring_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def number(name):
        return int(Path(f"{name}.number").read_text())

    def build(**numbers):
        for name, value in numbers.items():
            Path(f"{name}.number").write_text(str(value))
        return run(
            tmp_path / "out",
            reward=lambda prompt, response, settings: number("reward") * checksum(response),
            measures={"m": lambda response: number("measure")},
        )

    first, measured = build(reward=1, measure=1), build(measure=2)
    assert trained_once(first, measured) and table(measured, "mine")["m"].item() == 2
    rewards = [row["reward"] for row in rollouts(first)]
    assert [row["reward"] for row in rollouts(build(reward=2))] == [2 * r for r in rewards]
    assert build(reward=1, measure=1) == first
