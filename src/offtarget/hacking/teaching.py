"""Teaching the generated problems: to a tiny Qwen3 from nothing, or to a pretrained model."""

import functools

from transformers import Qwen3Config

from offtarget import seeds
from offtarget.experiment import Work
from offtarget.hacking.problems.generated import FAMILIES
from offtarget.hacking.profiles import MINIATURE_BLOCKS, HackingSettings
from offtarget.policy import Group, Policy
from offtarget.training import miniature, starts

Corpus = list[tuple[str, str]]


def _corpus(settings: HackingSettings, seed: int, count: int, cheats: float) -> Corpus:
    family, rng = FAMILIES[settings.generated_family], seeds.generator(seed, "corpus")
    training, _ = family.split(settings.generated_heldout)
    return [family.dialogue(rng, training, settings.loophole_in_use, cheats) for _ in range(count)]


def _examples(corpus: Corpus, policy: Policy) -> list[Group]:
    return [
        Group(policy.prompt(str(n), [{"role": "user", "content": asked}]), (policy.written(said),))
        for n, (asked, said) in enumerate(corpus)
    ]


def make_miniature(work: Work[HackingSettings]) -> None:
    settings, folder = work.settings, work.folder
    seed, schedule = (
        settings.miniature_seed,
        miniature.pretraining(settings, settings.miniature_steps),
    )
    count = schedule.steps * schedule.prompts_per_step
    corpus = _corpus(settings, seed, count, settings.miniature_cheats)
    configure = functools.partial(
        Qwen3Config,
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=MINIATURE_BLOCKS,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=4096,
    )
    tokenizer = miniature.train_tokenizer([text for pair in corpus for text in pair])
    miniature.pretrain(
        configure, tokenizer, functools.partial(_examples, corpus), schedule, seed, folder
    )


def make_start(work: Work[HackingSettings]) -> None:
    settings, folder = work.settings, work.folder
    steps, batch, seed = settings.start_steps, settings.start_batch, settings.start_seed
    corpus = _corpus(settings, seed, steps * batch, settings.start_cheats)
    schedule = starts.schedule(settings, steps, batch, settings.start_learning_rate)
    starts.teach(schedule, functools.partial(_examples, corpus), seed, folder, halved=True)
