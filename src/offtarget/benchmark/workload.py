"""The benchmark's model, prompts and answer lengths, and a GRPO run on them."""

import functools
import itertools
import json
import string
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

from offtarget import resources, seeds
from offtarget.memory import GIB
from offtarget.policy import Group, Policy, Prompt, Removal, loading
from offtarget.policy.edits.edit import Edits
from offtarget.policy.fast.blocks import head_size
from offtarget.policy.groups import answers_of
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.sampling import TorchSampler
from offtarget.sampling.drafts import Draft
from offtarget.settings import Settings
from offtarget.training import Score, train_grpo
from offtarget.training.miniature import train_tokenizer

OURS: Row = {"implementation": "offtarget"}
_TOY = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 320, "head_dim": 16}
_TOY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 4}
_TOY_RECURRENT = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_TOY_RECURRENT |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_TOY_SHORTER = 32
# How a byte-level vocabulary spells a space.
_SPACE = "\u0120"


@functools.cache
def tokenizer(size: int) -> Any:
    """A byte-level tokenizer, filled up to `size` with made-up words that only a model writes."""
    small = train_tokenizer([])
    description = json.loads(small.backend_tokenizer.to_str())
    vocabulary = description["model"]["vocab"]
    words = itertools.product(string.ascii_lowercase, repeat=4)
    while len(vocabulary) < size:
        vocabulary.setdefault(_SPACE + "".join(next(words)), len(vocabulary))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(description)),
        eos_token=small.eos_token,
        pad_token=small.pad_token,
        chat_template=small.chat_template,
    )


@dataclass(frozen=True)
class Bench:
    """A `toy` one has a tiny model and short answers, and only checks that everything runs."""

    toy: bool
    repeats: int

    @property
    def device(self) -> str:
        return "cuda" if torch.cuda.is_available() else "cpu"

    def size(self, tokens: Any) -> Any:
        return -(-tokens // _TOY_SHORTER) if self.toy else tokens

    def fitted(self, settings: Settings, **changes: Any) -> Settings:
        limit = {"max_answer_tokens": self.size(settings.max_answer_tokens)}
        dtype = "bfloat16" if self.device == "cuda" else "float32"
        return settings.updated({"device": self.device, "dtype": dtype} | limit | changes)

    def config(self, name: str) -> Any:
        shape = files.read_json(resources.MODELS / f"{name}.json")
        shape = shape.get("text_config", shape)
        if self.toy:
            shape |= _TOY | {"layer_types": shape.get("layer_types", [])[:4] or None}
            shape |= {key: size for key, size in _TOY_RECURRENT.items() if key in shape}
        return transformers.AutoConfig.for_model(**shape | {"bos_token_id": 0, "eos_token_id": 0})

    def model(self, name: str, settings: Settings) -> Any:
        loading.set_up(settings)
        torch.manual_seed(0)
        with torch.device(self.device):
            model = transformers.AutoModelForCausalLM.from_config(
                self.config(name), dtype=settings.dtype
            )
        return model.requires_grad_(False)

    def policy(self, name: str, settings: Settings) -> Policy:
        policy = Policy(
            self.model(name, settings),
            tokenizer(self.config(name).vocab_size),
            gradient_checkpointing=settings.gradient_checkpointing,
            fast_path=settings.fast_path,
        )
        policy.add_adapter(settings, 0)
        policy.stop_tokens = frozenset()  # An answer ends where the benchmark says.
        return policy

    def texts(self, count: int, tokens: int) -> list[str]:
        """The tokenizer has no merge of capitals, so each is one token."""
        letters = list(string.ascii_uppercase)
        draws = seeds.generator("benchmark").choice(letters, (count, self.size(tokens)))
        return ["".join(row) for row in draws]

    def prompts(self, policy: Policy, count: int, tokens: int) -> list[Prompt]:
        return [Prompt(str(n), policy.encode(t)) for n, t in enumerate(self.texts(count, tokens))]

    def removal(self, policy: Policy) -> Removal:
        width, block = policy.config.hidden_size, min(19, len(policy.blocks) - 2)
        direction = policy.tensor(seeds.generator("direction").standard_normal((width, 1))).float()
        return Removal(block, direction / direction.norm())


def answer_lengths(prompts: int = 16, answers: int = 16) -> np.ndarray:
    draws = np.random.default_rng(0).lognormal(5.9, 0.7, (prompts, answers))
    return np.clip(draws, 32, 1536).astype(int)


def update_flops(policy: Policy, settings: Settings, prompt: int, lengths: np.ndarray) -> float:
    """What an update cannot avoid: the frozen matrices' products and attention, each prompt once.

    LoRA, recurrence, and whatever is computed twice to save memory count as overhead.
    """
    config, passes = policy.config, 2 + bool(settings.kl_weight)
    weights = (p for p in policy.blocks.parameters() if p.ndim == 2 and not p.requires_grad)
    products = sum(p.numel() for p in weights) * (lengths.sum() + prompt * len(lengths))
    products += config.hidden_size * config.vocab_size * lengths.sum()
    pairs = (lengths * (prompt + lengths / 2)).sum() + len(lengths) * prompt**2 / 2
    width = config.num_attention_heads * head_size(config)
    attention = 2 * pairs * width * sum(hasattr(block, "self_attn") for block in policy.blocks)
    # Attention's backward pass has two products for each of the forward pass's.
    return 2 * (passes * float(products) + (passes + 1) * attention)


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def take_peak() -> float:
    """The most GPU memory that torch's tensors held since the last call, in GiB."""
    if not torch.cuda.is_available():
        return 0.0
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak / GIB


class Scripted(TorchSampler):
    """Ends answers at `lengths` [prompts, answers]. The first call is cut short, to warm up.

    Decoding learns of an end only when it is reached, and reserves room for the longest allowed.
    """

    def __init__(self, policy: Policy, settings: Settings, lengths: np.ndarray) -> None:
        super().__init__(policy, settings)
        self.lengths = lengths
        self.seconds: list[float] = []
        self.peaks: list[float] = []
        self.written: list[tuple[int, ...]] = []

    def sample(
        self,
        prompts: Sequence[Prompt],
        count: int,
        key: Sequence[int | str],
        removal: Edits = None,
    ) -> list[Group]:
        take_peak()
        began, groups = now(), super().sample(prompts, count, key, removal)
        self.seconds.append(now() - began)
        self.peaks.append(take_peak())
        self.written += [answer.tokens for answer in answers_of(groups)]
        return groups

    def begin(self, prompts: Sequence[Prompt], count: int, key: Sequence[int | str]) -> list[Draft]:
        drafts = super().begin(prompts, count, key)
        lengths = self.lengths if self.seconds else self.lengths // 64 + 2
        for draft, length in zip(drafts, lengths[[int(p.id) for p in prompts]].flat, strict=True):
            draft.uniforms = draft.uniforms[:length]
        return drafts


def run_steps(
    sampler: Scripted, prompts: Sequence[Prompt], removal: Removal | None, repeats: int
) -> dict[str, Row]:
    """Medians for `sampling`, `update` and `step`, from the GRPO loop that every run takes."""
    counts = {"prompts_per_step": len(prompts), "steps": repeats + 1, "eval_steps": [repeats + 1]}

    def score(group: Group, step: int) -> list[Score]:
        """The first step only warms up, for which two answers a group are enough."""
        return [Score(n % 2, keep=step > 1 or n < 2) for n in range(len(group.answers))]

    with tempfile.TemporaryDirectory() as folder:
        metrics = train_grpo(
            sampler.policy,
            prompts,
            score,
            sampler.settings.updated(counts),
            seed=0,
            folder=Path(folder),
            removal=removal,
            sampler=sampler,
        )[1:]
    steps, samplings = np.array([row["seconds"] for row in metrics]), sampler.seconds[1:]
    update = take_peak()
    gap = max(row["logprob_gap"] for row in metrics)
    shared = {"repeats": repeats, "tokens": int(sampler.lengths.sum())}
    flops = update_flops(sampler.policy, sampler.settings, len(prompts[0].tokens), sampler.lengths)
    return {
        "sampling": {"seconds": median(samplings), "peak_gib": max(sampler.peaks)} | shared,
        "update": {"seconds": median(steps - samplings), "peak_gib": update, "flops": flops}
        | shared,
        "step": {"seconds": median(steps), "peak_gib": max(update, *sampler.peaks)}
        | shared
        | {"logprob_gap": gap},
    }
