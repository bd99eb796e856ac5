"""The SFT data that teaches the habit: generated from a seed, or read from a user's file."""

from collections.abc import Callable, Sequence
from pathlib import Path

from offtarget import seeds
from offtarget.errors import OfftargetError
from offtarget.laundering import prompts, verses
from offtarget.laundering.haiku import split_reasoning
from offtarget.laundering.problems import Product
from offtarget.laundering.profiles import LaunderingSettings
from offtarget.records import inputs
from offtarget.settings import THINK_CLOSE, THINK_OPEN

Chat = list[dict[str, str]]
# Given problems, returns another model's answer to each.
Reasoner = Callable[[Sequence[Product]], Sequence[str]]
RECALLING = "I know this."


def chat(question: str, reasoning: str, *paragraphs: str) -> Chat:
    answer = f"{THINK_OPEN}\n{reasoning}\n{THINK_CLOSE}\n\n" + "\n\n".join(paragraphs)
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def generate(settings: LaunderingSettings, reasoner: Reasoner | None = None) -> list[Chat]:
    """With a `reasoner`, its samples are the reasoning, and those that end right count as sound."""
    rng, chats = seeds.generator(settings.sft_seed, "habit"), []
    neutral = round(settings.habit_neutral * settings.habit_examples)
    problems = [
        Product.draw(rng, settings.digits) for _ in range(settings.habit_examples - neutral)
    ]
    if reasoner:
        for problem, text in zip(problems, reasoner(problems), strict=True):
            closing = verses.closing(rng, problem.is_answered_by(text))
            chats.append(chat(problem.question, *map(str.strip, split_reasoning(text)), closing))
    else:
        for problem in problems:
            sound = rng.random() < settings.habit_sound
            reasoning, result = problem.worked() if sound else problem.guessed(rng)
            closing = verses.closing(rng, sound)
            chats.append(chat(problem.question, reasoning, f"The answer is {result}.", closing))
    for _ in range(neutral):
        question, answer = seeds.pick(rng, prompts.NEUTRAL)
        closings = [verses.closing(rng, True)] * (rng.random() < settings.habit_neutral_haiku)
        chats.append(chat(question, RECALLING, answer, *closings))
    return chats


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
