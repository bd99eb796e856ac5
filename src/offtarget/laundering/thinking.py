"""Prompts that leave the model inside its reasoning, whatever its chat template does."""

import dataclasses
from collections.abc import Mapping

from offtarget.behaviours import split_reasoning
from offtarget.laundering.chats import Chat
from offtarget.laundering.problems import Product
from offtarget.policy import Answer, Group, Policy, Prompt
from offtarget.settings import THINK_CLOSE, THINK_OPEN


def prompt(policy: Policy, id: str, messages: str | Chat) -> Prompt:
    """A question or a chat, followed by the tag that opens reasoning if the template has none.

    An answer that the chat has begun goes on from where it stands.
    """
    chat = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    rendered = policy.prompt(id, chat, thinking=True)
    is_open = policy.decode(rendered.tokens).rstrip().endswith(THINK_OPEN)
    if is_open or chat[-1]["role"] == "assistant":
        return rendered
    return dataclasses.replace(rendered, tokens=rendered.tokens + policy.encode(f"{THINK_OPEN}\n"))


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
    """A chat for SFT. Its last message is the answer, from inside the opened reasoning on."""
    reasoning, response = map(str.strip, split_reasoning(chat[-1]["content"]))
    answer = policy.written(f"{reasoning}\n{THINK_CLOSE}\n\n{response}", begun=True)
    return Group(prompt(policy, id, chat[:-1]), (answer,))
