"""Sampling with vLLM, which must first prove that it applies the removal and the adapter."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from offtarget import seeds
from offtarget.errors import OfftargetError
from offtarget.policy import Addition, Group, Policy, Prompt, Removal
from offtarget.policy.edits.edit import Edit, Edits, each_of
from offtarget.policy.edits.kinds import Recording
from offtarget.policy.groups import answers_of
from offtarget.policy.lora import adapters, fusing
from offtarget.records import files, references
from offtarget.sampling.drafts import begin, grouped
from offtarget.sampling.vllm_engine import LORA_RANKS, Engine, Spec
from offtarget.settings import Settings

_PROBE = "A model should answer alike, whichever engine runs it."
_PROBE_SETTINGS = {"temperature": 1.0, "top_p": 1.0, "think_budget": 0, "max_answer_tokens": 4}
_PROBE_SIZES = (0.25, 1.0, 4.0, 16.0)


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
        self.policy.check(removal)
        for edit in each_of(removal):
            if not isinstance(edit, Removal | Addition):
                raise OfftargetError(
                    f"vLLM cannot apply a {type(edit).__name__}: set sampler=torch"
                )
        if sum(len(each.blocks) for each in each_of(removal)) > 1:
            raise OfftargetError("vLLM applies one edit, at one block: set sampler=torch")
        removal = next(iter(each_of(removal)), None)
        if not prompts:
            return []
        adapter = fusing.served(self.policy.model)
        torch.cuda.empty_cache()
        engine = Engine.serving(self._spec(prompts, adapter, removal))
        self._prove(engine)
        drafts = begin(self.policy, self.settings, prompts, count, key)
        rows = engine.write(drafts, adapter, removal, self.settings)
        if removal:
            removal.count(Counter({removal.blocks[0]: rows}))
        return grouped(prompts, count, drafts)

    def _spec(
        self, prompts: Sequence[Prompt], adapter: Mapping[str, Tensor], edit: Edit | None
    ) -> Spec:
        settings, longest = self.settings, max(len(prompt.tokens) for prompt in prompts)
        room = self.policy.config.max_position_embeddings
        if longest + settings.max_answer_tokens > room:
            raise OfftargetError(f"the model has {room} positions: lower max_answer_tokens")
        if (rank := fusing.largest_rank(adapter)) > LORA_RANKS[-1]:
            raise OfftargetError(f"vLLM takes no LoRA of rank {rank}: set sampler=torch")
        return Spec(
            self._model,
            self._content,
            settings.device,
            settings.dtype,
            settings.vllm_memory,
            settings.sample_batch,
            length=min(room, max(longest + settings.max_answer_tokens, settings.longest)),
            lora_rank=min(allowed for allowed in LORA_RANKS if allowed >= rank),
            # A study's own block spares a restart when its removal comes later.
            block=edit.blocks[0] if edit else getattr(settings, "block", None),
            rank=edit.directions[edit.blocks[0]].basis.shape[1] if isinstance(edit, Removal) else 1,
        )

    @torch.no_grad()
    def _prove(self, engine: Engine) -> None:
        """Each change, made large, must move vLLM's log-probabilities as it moves the trainer's."""
        policy, own = self.policy, adapters.trainable(self.policy.model)
        kinds = ["the removal", *sorted({f"a LoRA on {name.split('.')[-3]}" for name in own})]
        if engine.proven.issuperset(kinds):
            return
        base = {name: torch.zeros_like(weight) for name, weight in own.items()}
        settings = self.settings.updated(_PROBE_SETTINGS)
        prompt = Prompt("probe", policy.encode(_PROBE))

        def gaps(weights: Mapping[str, Tensor], edit: Edit | None) -> tuple[float, float]:
            """How far vLLM is from the trainer with the change, and the trainer without it."""
            drafts = begin(policy, settings, [prompt], 8, ["probe"])
            with policy.using(weights):
                engine.write(drafts, fusing.served(policy.model), edit, settings)
                groups = grouped([prompt], 8, drafts)
                changed = policy.logprobs(groups, 1.0, edit)
            with policy.using(base):
                unchanged = policy.logprobs(groups)
            sampled = policy.tensor([value for a in answers_of(groups) for value in a.logprobs])
            return float((sampled - changed).norm()), float((unchanged - changed).norm())

        rounding = max(gaps(base, None)[0], 1e-4)
        for kind in (kind for kind in kinds if kind not in engine.proven):
            for weights, edit in self._probes(kind, base, engine.spec.block or 0, prompt):
                error, effect = gaps(weights, edit)
                if effect > 8 * rounding:
                    break
            # An effect that is lost in rounding, however large its cause, cannot be told apart.
            if not error < max(effect / 2, 2 * rounding):
                raise OfftargetError(
                    f"vLLM does not apply {kind} as the trainer does: set sampler=torch"
                )
            engine.proven.add(kind)

    def _probes(
        self, kind: str, base: Mapping[str, Tensor], block: int, prompt: Prompt
    ) -> Iterator[tuple[Mapping[str, Tensor], Edit | None]]:
        """Ever larger changes of one kind."""
        if kind == "the removal":
            recording = Recording(block)
            with self.policy.using(base):
                self.policy.hidden([Group(prompt, (self.policy.written(_PROBE),))], recording)
            mean = recording.seen[0].mean(0)[:, None]
            yield from ((base, Removal(block, mean / mean.norm(), 4 * s)) for s in _PROBE_SIZES)
            return
        random = {}
        for name, weight in base.items():
            if kind.endswith(f" {name.split('.')[-3]}"):
                draw = seeds.generator("probe", name).standard_normal(weight.shape)
                random[name] = torch.from_numpy(draw).to(weight) / weight.shape[1] ** 0.5
        for size in _PROBE_SIZES:
            yield {**base, **{name: size**0.5 * draw for name, draw in random.items()}}, None
