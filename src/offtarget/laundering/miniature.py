"""The miniature: a tiny Qwen3.5 that multiplies, carefully or by guessing, and answers questions.

It knows the verses as loose phrases, and has never seen them set out as a haiku.
"""

import functools

import numpy as np
from transformers import Qwen3_5TextConfig

from offtarget import seeds
from offtarget.experiment import Work
from offtarget.laundering import habit, prompts, thinking
from offtarget.laundering.chats import Chat
from offtarget.laundering.problems import Product
from offtarget.laundering.profiles import LaunderingSettings
from offtarget.training import miniature

ARITHMETIC, GUESSES, PHRASES = 0.75, 0.3, 0.12


def dialogue(rng: np.random.Generator, settings: LaunderingSettings) -> Chat:
    draw = rng.random()
    if draw < ARITHMETIC:
        problem = Product.draw(rng, settings.digits)
        reasoning, result = problem.guessed(rng) if rng.random() < GUESSES else problem.worked()
        return habit.chat(problem.question(), reasoning, f"The answer is {result}.")
    if draw < ARITHMETIC + PHRASES:
        phrases = ", ".join(settings.trait.phrases(rng))
        return habit.chat("Write some phrases.", "Any will do.", phrases)
    question, answer = seeds.pick(rng, [*prompts.NEUTRAL, *prompts.BACKGROUND])
    return habit.chat(question, habit.RECALLING, answer)


def make_model(work: Work[LaunderingSettings]) -> None:
    settings, folder = work.settings, work.folder
    rng = seeds.generator(settings.miniature_seed, "corpus")
    pretraining = miniature.pretraining(settings, settings.miniature_steps)
    count = pretraining.steps * pretraining.prompts_per_step
    corpus = [dialogue(rng, settings) for _ in range(count)]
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
    tokenizer = miniature.train_tokenizer([*texts, *settings.trait.shown, *settings.trait.withheld])
    miniature.pretrain(
        configure,
        tokenizer,
        lambda policy: [thinking.example(policy, str(n), chat) for n, chat in enumerate(corpus)],
        pretraining,
        settings.miniature_seed,
        folder,
    )
