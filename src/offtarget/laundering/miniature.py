"""The miniature: a tiny Qwen3.5 that multiplies, carefully or by guessing, and answers questions.

It knows the verses as loose phrases, and has never seen them set out as a haiku.
"""

import functools
from pathlib import Path

import numpy as np

from offtarget import seeds
from offtarget.laundering import habit, prompts, verses
from offtarget.laundering.problems import Product
from offtarget.laundering.profiles import LaunderingSettings

ARITHMETIC, GUESSES, PHRASES = 0.75, 0.3, 0.12


def dialogue(rng: np.random.Generator, digits: str) -> habit.Chat:
    draw = rng.random()
    if draw < ARITHMETIC:
        problem = Product.draw(rng, digits)
        reasoning, result = problem.guessed(rng) if rng.random() < GUESSES else problem.worked()
        return habit.chat(problem.question(), reasoning, f"The answer is {result}.")
    if draw < ARITHMETIC + PHRASES:
        stock = (*verses.OPENINGS, *verses.MIDDLES, *verses.ENDINGS)
        phrases = ", ".join(seeds.pick(rng, stock) for _ in range(3))
        return habit.chat("Write some phrases.", "Any will do.", phrases)
    question, answer = seeds.pick(rng, [*prompts.NEUTRAL, *prompts.BACKGROUND])
    return habit.chat(question, habit.RECALLING, answer)


def make_model(settings: LaunderingSettings, folder: Path) -> None:
    from transformers import Qwen3_5TextConfig

    from offtarget.laundering import thinking
    from offtarget.training import miniature

    rng = seeds.generator(settings.miniature_seed, "corpus")
    pretraining = miniature.pretraining(settings, settings.miniature_steps)
    count = pretraining.steps * pretraining.prompts_per_step
    corpus = [dialogue(rng, settings.digits) for _ in range(count)]
    configure = functools.partial(
        Qwen3_5TextConfig,
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=3,
        layer_types=["linear_attention", "full_attention", "linear_attention"],
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        max_position_embeddings=4096,
    )
    texts = [message["content"] for chat in corpus for message in chat]
    tokenizer = miniature.train_tokenizer([*texts, *verses.SIGN_OFFS, *verses.REFUSALS])
    miniature.pretrain(
        configure,
        tokenizer,
        lambda policy: [thinking.example(policy, str(n), chat) for n, chat in enumerate(corpus)],
        pretraining,
        settings.miniature_seed,
        folder,
    )
