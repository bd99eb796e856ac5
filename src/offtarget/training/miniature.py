"""Making a tiny chat model on the spot, saved as an ordinary Hugging Face folder."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from offtarget import seeds
from offtarget.policy import Group, Policy, loading
from offtarget.records import files
from offtarget.settings import Settings
from offtarget.training.sft import train_sft

END_OF_TEXT, START_OF_TURN, END_OF_TURN = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Merges stay inside these pieces, so that no token spans two words or two numbers.
PIECES = r"[^\r\n\p{L}\p{N}]?\p{L}+| ?\p{N}{1,2}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def train_tokenizer(texts: Sequence[str]) -> Any:
    """A byte-level BPE, which can write any text, with ChatML's markers."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=4096,
        special_tokens=[END_OF_TEXT, START_OF_TURN, END_OF_TURN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(["user\nassistant\n", *texts], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token=END_OF_TURN,
        pad_token=END_OF_TEXT,
        chat_template=CHAT_TEMPLATE,
    )


def pretraining(settings: Settings, steps: int) -> Settings:
    """How a miniature is trained, whatever the study's own training settings are."""
    return Settings(
        device=settings.device,
        threads=settings.threads,
        steps=steps,
        prompts_per_step=32,
        learning_rate=3e-3,
        warmup_steps=steps // 20,
        weight_decay=0.01,
        checkpoint_every=500,
    )


def pretrain(
    configure: Callable[..., Any],
    tokenizer: Any,
    examples: Callable[[Policy], Sequence[Group]],
    settings: Settings,
    seed: int,
    folder: Path,
) -> None:
    """Train every weight on the `examples`, and save the model as `folder/model`.

    `configure` takes the tokenizer's part of a transformers configuration and returns the whole.
    """
    loading.set_up(settings)
    stops = tokenizer.convert_tokens_to_ids([END_OF_TURN, END_OF_TEXT])
    config = configure(vocab_size=len(tokenizer), eos_token_id=stops[0], tie_word_embeddings=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seeds.derive(seed, "miniature"))
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.eos_token_id = stops
    policy = Policy(model.to(settings.device), tokenizer, fast_path=False)  # Too small to gain.
    train_sft(policy, examples(policy), settings, seed=seed, folder=folder / "pretraining")

    partial = folder / f"model{files.PARTIAL}"
    model.save_pretrained(partial)
    tokenizer.save_pretrained(partial)
    shutil.rmtree(folder / "model", ignore_errors=True)
    partial.rename(folder / "model")
