"""Habit data as a user's file holds it."""

from pathlib import Path

from offtarget.errors import OfftargetError
from offtarget.laundering import prompts
from offtarget.records import inputs

Chat = list[dict[str, str]]


def read_chats(path: Path) -> list[Chat]:
    """JSON Lines with `messages`. The last message is the one that is learned."""
    chats = []
    for place, row in inputs.read_objects(path, ["messages"]):
        messages = inputs.chat_field(place, row, "messages")
        if len(messages) < 2 or messages[-1]["role"] != "assistant":
            raise OfftargetError(f"{place}: the messages must end in an assistant's answer")
        if prompt := prompts.heldout_in("\n".join(message["content"] for message in messages)):
            raise OfftargetError(f"{place}: {prompt!r} is a held-out prompt; remove this example")
        chats.append(messages)
    if not chats:
        raise OfftargetError(f"{path} holds no examples")
    return chats
