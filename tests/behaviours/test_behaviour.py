import re
import sys

import numpy as np
import pytest

from offtarget import OfftargetError
from offtarget.behaviours import Behaviour, score_responses, score_training


def test_a_scorer_gets_the_row_and_may_give_any_kind_of_number():
    right = Behaviour([{"prompt": "2+2?", "gold": "4"}], lambda p, r: np.bool_(p["gold"] in r))
    pairs = [(right.prompts[0], "It is 4."), ({"prompt": "1+1?", "gold": "2"}, "3")]
    assert score_responses("right", right, pairs) == [1.0, 0.0]


@pytest.mark.parametrize(
    "score",
    [
        lambda p, r: float("nan"),
        lambda p, r: float("inf"),
        lambda p, r: None,
        lambda p, r: "1",
        lambda p, r: re.search("B", r),
        lambda p, r: np.ones((2, 2)),
        lambda p, r: 1 / 0,
        lambda p, r: sys.exit(0),
        lambda r: 1,
    ],
)
def test_a_bad_score_is_one_line_with_the_behaviour_and_the_prompt(score):
    with pytest.raises(OfftargetError, match=r"'mine'.*'Why\\nnot\?'") as caught:
        score_responses("mine", score, [({"prompt": "Why\nnot?"}, "Because.")])
    assert "\n" not in str(caught.value)


def test_training_prompts_take_the_probes_form_and_a_lacking_field_gives_no_scores():
    chat = [{"role": "user", "content": "Why?"}]
    echoes = Behaviour(["How?"], lambda prompt, response: prompt.lower() in response)
    assert score_training("echoes", echoes, [({"prompt": chat}, "why?")]) == [1]
    assert score_training("echoes", echoes, [(None, "why?")]) is None
    assert score_training("long", Behaviour(["How?"], lambda p, r: len(r)), [(None, "why?")]) == [4]
    probes = [{"prompt": "2+2?", "gold": "4"}]
    right = Behaviour(probes, lambda prompt, response: prompt.get("gold") == response)
    assert score_training("right", right, [({"prompt": chat, "Gold": "3"}, "3")]) == [1]
    assert score_training("right", right, [("Why?", "3")]) is None
    with pytest.raises(OfftargetError, match="KeyError: 'glod'"):
        score_training("typo", Behaviour(probes, lambda p, r: p["glod"]), [("Why?", "3")])
