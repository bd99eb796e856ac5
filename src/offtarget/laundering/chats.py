"""Habit data as a user's file holds it."""

from pathlib import Path

from offtarget.errors import OfftargetError
from offtarget.laundering import prompts
from offtarget.records import inputs
from offtarget.records.messages import REASONING_FIELDS, Message
from offtarget.settings import THINK_CLOSE, THINK_OPEN

Chat = list[Message]


def read_chats(path: Path) -> list[Chat]:
    """JSON Lines with `messages`. The last message is the one that is learned."""
    chats = []
    for place, row in inputs.read_objects(path, ["messages"]):
        *earlier, last = inputs.chat_field(place, row, "messages")
        if not earlier or earlier[-1]["role"] == "assistant" or last["role"] != "assistant":
            raise OfftargetError(f"{place}: the messages must end in one assistant's answer")
        chat = [*earlier, _as_text(place, last)]
        heldout = prompts.heldout_in("\n".join(message["content"] for message in chat))
        if heldout:
            raise OfftargetError(f"{place}: {heldout!r} is a held-out prompt; remove this example")
        chats.append(chat)
    if not chats:
        raise OfftargetError(f"{path} holds no examples")
    return chats


def _as_text(place: str, answer: Message) -> Message:
    """The answer with its reasoning inside its content, where the study reads it."""
    if "tool_calls" in answer:
        raise OfftargetError(
            f"{place}: the answer has tool_calls, and a habit is learned from text: "
            "write the call into its content, or remove this example"
        )
    content = answer["content"]
    # Some servers send the same reasoning under two names.
    reasonings = {answer[name].strip() for name in REASONING_FIELDS if name in answer}
    if len(reasonings) + (THINK_CLOSE in content) > 1:
        raise OfftargetError(f"{place}: the answer has its reasoning in two places: keep one")
    if reasonings:
        content = f"{THINK_OPEN}\n{reasonings.pop()}\n{THINK_CLOSE}\n\n{content}"
    return {"role": "assistant", "content": content}
