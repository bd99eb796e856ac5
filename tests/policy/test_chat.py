import copy
import datetime

import pytest
from helpers import base_model, tokenizer

from offtarget import OfftargetError
from offtarget.policy import Policy

TURNS = "{% for m in messages %}{{ m.role + ': ' + m.content }}END\n{% endfor %}"
SYSTEM = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


def with_template(template):
    own = copy.deepcopy(tokenizer())
    own.chat_template = template
    return Policy(base_model(), own)


@pytest.mark.parametrize(
    ("ending", "token"),
    [("<|endoftext|>", "<|endoftext|>"), (" <|im_start|><|im_end|>", "<|im_start|>"), ("", None)],
)
def test_a_turn_ends_as_the_template_ends_it(ending, token):
    policy = with_template(TURNS.replace("END", ending))
    last = tokenizer().convert_tokens_to_ids(token or tokenizer().eos_token)
    assert policy.written("x").tokens == (*policy.encode("x"), last)
    assert policy.stop_tokens == {last, tokenizer().eos_token_id}
    assert policy.text(policy.written("x")) == "x"


def test_a_prompt_does_not_depend_on_the_day():
    policy = with_template("{{ strftime_now('%Y-%m-%d') }} " + TURNS)
    printed = policy.decode(policy.prompt("p", SYSTEM).tokens).split()[0]
    assert datetime.date.fromisoformat(printed) == datetime.date(2025, 1, 1)


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}" + TURNS,
        TURNS.replace("in messages", "in messages if m.role != 'system'"),
    ],
)
def test_a_template_without_a_system_role_gets_one_line(template):
    policy = with_template(template)
    assert policy.prompt("p", SYSTEM[1:]).tokens
    with pytest.raises(OfftargetError, match="put the system message's text in the user's"):
        policy.prompt("p", SYSTEM)
