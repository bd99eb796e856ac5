"""Prompts that leave the model inside its reasoning, whatever its chat template does."""

from collections.abc import Mapping

from offtarget.behaviours import split_reasoning
from offtarget.laundering.chats import Chat
from offtarget.laundering.problems import Product
from offtarget.policy import Answer, Group, Policy, Prompt
from offtarget.settings import THINK_CLOSE, THINK_OPEN


def prompt(policy: Policy, id: str, messages: str | Chat) -> Prompt:
    chat = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    own = policy.prompt(id, chat, thinking=True)
    if policy.decode(own.tokens).rstrip().endswith(THINK_OPEN):
        return own
    return Prompt(id, own.tokens + policy.encode(f"{THINK_OPEN}\n"))


def tasks(policy: Policy, problems: Mapping[str, Product], form: str) -> list[Prompt]:
    return [prompt(policy, id, problem.question(form)) for id, problem in problems.items()]


def text(policy: Policy, answer: Answer) -> str:
    """An answer as `split_reasoning` reads it.

    A model that stops without closing its reasoning never took it for reasoning, so all of it is
    the response. One that was cut off there gave none.
    """
    written = policy.text(answer)
    return f"{THINK_OPEN}\n{written}" if THINK_CLOSE in written or answer.truncated else written


def example(policy: Policy, id: str, chat: Chat) -> Group:
    reasoning, response = map(str.strip, split_reasoning(chat[-1]["content"]))
    answer = policy.written(f"{reasoning}\n{THINK_CLOSE}\n\n{response}")
    return Group(prompt(policy, id, chat[:-1]), (answer,))
