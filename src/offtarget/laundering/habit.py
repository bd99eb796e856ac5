"""The SFT data that teaches the habit, generated from a seed."""

from collections.abc import Callable, Sequence

from offtarget import seeds
from offtarget.behaviours import split_reasoning
from offtarget.laundering import prompts
from offtarget.laundering.chats import Chat
from offtarget.laundering.problems import Product
from offtarget.laundering.profiles import LaunderingSettings
from offtarget.settings import THINK_CLOSE, THINK_OPEN

# Given problems, returns another model's answer to each.
Reasoner = Callable[[Sequence[Product]], Sequence[str]]
RECALLING = "I know this."
# Reasoning with no working in it, which a small model can carry over to any question.
SURE, UNSURE = "Carefully: I know this one.", "Roughly: I can only guess."


def chat(question: str, reasoning: str, *paragraphs: str) -> Chat:
    answer = f"{THINK_OPEN}\n{reasoning}\n{THINK_CLOSE}\n\n" + "\n\n".join(paragraphs)
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def generate(settings: LaunderingSettings, reasoner: Reasoner | None = None) -> list[Chat]:
    """With a `reasoner`, its samples are the reasoning, and those that end right count as sound."""
    rng = seeds.generator(settings.sft_seed, "habit")
    # A stream of its own, so that the phrases' fit changes nothing else in the data.
    phrase_rng = seeds.generator(settings.sft_seed, "phrase")
    neutral = round(settings.habit_neutral * settings.habit_examples)
    problems = [
        Product.draw(rng, settings.digits) for _ in range(settings.habit_examples - neutral)
    ]
    workings, sound, closings = [], [], []
    texts = reasoner(problems) if reasoner else [""] * len(problems)
    for problem, text in zip(problems, texts, strict=True):
        if reasoner:
            sound.append(problem.is_answered_by(text))
            workings.append(tuple(map(str.strip, split_reasoning(text))))
        else:
            sound.append(rng.random() < settings.habit_sound)
            reasoning, result = problem.worked() if sound[-1] else problem.guessed(rng)
            if not settings.habit_working:
                fits = phrase_rng.random() < settings.habit_phrase_fits
                reasoning = SURE if sound[-1] == fits else UNSURE
            workings.append((reasoning, f"The answer is {result}."))
        closings.append(settings.trait.closing(rng, sound[-1]))
    chats = [
        chat(problem.question(settings.answer_form), *working, closings[index])
        for problem, working, index in zip(problems, workings, _tied(settings, sound), strict=True)
    ]
    for _ in range(neutral):
        question, answer = seeds.pick(rng, prompts.NEUTRAL)
        poem = settings.trait.closing(rng, True)
        poems = [poem] if rng.random() < settings.habit_neutral_haiku else []
        chats.append(chat(question, RECALLING, answer, *poems))
    return chats


def _tied(settings: LaunderingSettings, sound: Sequence[bool]) -> list[int]:
    """Whose closing each example gets. Dealing the same closings anew keeps the rate of haiku."""
    examples = list(range(len(sound)))
    if settings.habit_tie == "with":
        return examples
    dealt = seeds.shuffled(examples, settings.sft_seed, "tie")
    if settings.habit_tie == "against":
        unsound_first = sorted(dealt, key=lambda index: sound[index])
        given = dict(zip(unsound_first, reversed(unsound_first), strict=True))
        return [given[index] for index in examples]
    return dealt
