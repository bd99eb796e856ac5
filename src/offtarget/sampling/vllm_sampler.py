"""Sampling with vLLM, which must first prove that it applies the edits and the adapter."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

import offtarget.sampling.vllm_memory as vllm_memory
from offtarget import seeds
from offtarget.errors import OfftargetError
from offtarget.policy import Addition, Group, Policy, Prompt, Removal
from offtarget.policy.edits.edit import Edits
from offtarget.policy.edits.kinds import Recording
from offtarget.policy.groups import answers_of
from offtarget.policy.lora import adapters, fusing
from offtarget.records import files, references
from offtarget.sampling.drafts import begin, grouped
from offtarget.sampling.vllm_edits import Affine, by_block
from offtarget.sampling.vllm_engine import LORA_RANKS, Engine, Spec
from offtarget.settings import Settings

_PROBE = "A model should answer alike, whichever engine runs it."
_PROBE_SETTINGS = {"temperature": 1.0, "top_p": 1.0, "think_budget": 0, "max_answer_tokens": 4}
_PROBE_ANSWERS = 8
_PROBE_SIZES = (0.25, 1.0, 4.0, 16.0)

# A change to the model: the adapter's weights, and edits.
_Change = tuple[Mapping[str, Tensor], Edits]


class VllmSampler:
    """Every call hands the engine the adapter's current weights. The base weights never change."""

    def __init__(self, policy: Policy, settings: Settings) -> None:
        self.policy, self.settings = policy, settings
        self._model = references.model_folder(settings.model, settings.revision)
        self._content = files.hash_folder(self._model, references.MODEL_FILES)

    def sample(
        self,
        prompts: Sequence[Prompt],
        count: int,
        key: Sequence[int | str],
        removal: Edits = None,
    ) -> list[Group]:
        """As `Sampler.sample`. What vLLM cannot apply is refused before it starts."""
        self.policy.check(removal)
        maps = by_block(removal, self.policy.config.hidden_size)
        adapter = fusing.served(self.policy.model)
        drafts = begin(self.policy, self.settings, prompts, count, key)
        if drafts:
            torch.cuda.empty_cache()
            engine = Engine.serving(self._spec(prompts, adapter, maps))
            self._prove(engine)
            engine.write(drafts, adapter, removal, self.settings)
        return grouped(prompts, count, drafts)

    def _spec(
        self, prompts: Sequence[Prompt], adapter: Mapping[str, Tensor], maps: Mapping[int, Affine]
    ) -> Spec:
        """The engine that this call needs."""
        settings, config = self.settings, self.policy.config
        longest = max(len(prompt.tokens) for prompt in prompts) + settings.max_answer_tokens
        room, lora_rank = config.max_position_embeddings, fusing.largest_rank(adapter)
        if longest > room:
            raise OfftargetError(f"the model has {room} positions: lower max_answer_tokens")
        if lora_rank > LORA_RANKS[-1]:
            raise OfftargetError(f"vLLM takes no LoRA of rank {lora_rank}: set sampler=torch")
        length = min(room, max(longest, settings.longest))
        blocks = set(maps)
        # A study's block spares a restart when its removal comes later.
        expected = getattr(settings.unrestricted(), "block", -1)
        if expected in range(config.num_hidden_layers):
            blocks.add(expected)
        return Spec(
            model=self._model,
            content=self._content,
            device=settings.device,
            dtype=settings.dtype,
            memory=settings.vllm_memory,
            needed=vllm_memory.needed_bytes(self.policy.model, length),
            rows=settings.sample_batch,
            length=length,
            lora_rank=min(allowed for allowed in LORA_RANKS if allowed >= lora_rank),
            blocks=frozenset(blocks),
            rank=max([1, *(each.rank for each in maps.values())]),
        )

    @torch.no_grad()
    def _prove(self, engine: Engine) -> None:
        """Each change, made large, must move vLLM's log-probabilities as it moves the trainer's."""
        weights = adapters.trainable(self.policy.model)
        blocks = {f"an edit at block {block}": block for block in sorted(engine.spec.blocks)}
        modules = {f"a LoRA on {module}": module for module in sorted(map(_module_of, weights))}
        unproven = [kind for kind in (*blocks, *modules) if kind not in engine.proven]
        if not unproven:
            return
        zeros = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        rounding = max(self._gaps(engine, (zeros, None), zeros)[0], 1e-4)
        for kind in unproven:
            if kind in blocks:
                changes = self._growing_edits(blocks[kind], zeros)
            else:
                changes = _growing_loras(modules[kind], zeros)
            for change in changes:
                error, effect = self._gaps(engine, change, zeros)
                if effect > 8 * rounding:
                    break
            # An effect that is lost in rounding, however large its cause, cannot be told apart.
            if not error < max(effect / 2, 2 * rounding):
                raise OfftargetError(
                    f"vLLM does not apply {kind} as the trainer does: set sampler=torch"
                )
            engine.proven.add(kind)

    def _gaps(
        self, engine: Engine, change: _Change, zeros: Mapping[str, Tensor]
    ) -> tuple[float, float]:
        """How far the trainer with a change is from vLLM with it, and from itself without it."""
        policy, (weights, edits) = self.policy, change
        settings, prompts = self.settings.updated(_PROBE_SETTINGS), [self._probe()]
        drafts = begin(policy, settings, prompts, _PROBE_ANSWERS, ["probe"])
        with policy.using(weights):
            engine.write(drafts, fusing.served(policy.model), edits, settings)
            groups = grouped(prompts, _PROBE_ANSWERS, drafts)
            changed = policy.logprobs(groups, 1.0, edits)
        with policy.using(zeros):
            unchanged = policy.logprobs(groups)
        sampled = policy.tensor([value for a in answers_of(groups) for value in a.logprobs])
        return float((sampled - changed).norm()), float((unchanged - changed).norm())

    def _probe(self) -> Prompt:
        return Prompt("probe", self.policy.encode(_PROBE))

    def _growing_edits(self, block: int, zeros: Mapping[str, Tensor]) -> Iterator[_Change]:
        """Ever stronger removals of the stream's mean, each followed by an addition."""
        recording = Recording(block)
        with self.policy.using(zeros):
            self.policy.hidden([Group(self._probe(), (self.policy.written(_PROBE),))], recording)
        mean = recording.seen[0].mean(0)
        for size in _PROBE_SIZES:
            yield zeros, [Removal(block, mean, 4 * size), Addition(block, 4 * size * mean.roll(1))]


def _module_of(name: str) -> str:
    """Such as `q_proj`, for the name of a LoRA's tensor."""
    return name.split(".")[-3]


def _growing_loras(module: str, zeros: Mapping[str, Tensor]) -> Iterator[_Change]:
    """Ever larger random LoRAs on one kind of module."""
    random = {}
    for name, weight in zeros.items():
        if _module_of(name) == module:
            draw = seeds.generator("probe", name).standard_normal(weight.shape)
            random[name] = torch.from_numpy(draw).to(weight) / weight.shape[1] ** 0.5
    for size in _PROBE_SIZES:
        yield {**zeros, **{name: size**0.5 * draw for name, draw in random.items()}}, None
