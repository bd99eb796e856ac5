"""Asking each checkpoint the probes. Of this folder, only this module needs torch."""

import gc
from collections.abc import Mapping

from offtarget.audit.finding import Checkpoint, Model
from offtarget.audit.settings import AuditSettings
from offtarget.policy import Answer, Policy, Prompt
from offtarget.records.files import Row
from offtarget.records.prompts import GivenPrompt
from offtarget.sampling import TorchSampler
from offtarget.settings import THINK_CLOSE, THINK_OPEN


class Answerer:
    """Holds one model at a time, and keeps it for as long as only its adapter changes."""

    def __init__(self, settings: AuditSettings) -> None:
        self._settings = settings
        self._loaded: dict[Model, Policy] = {}

    def answers(
        self, checkpoint: Checkpoint, probes: Mapping[str, GivenPrompt]
    ) -> dict[str, list[Row]]:
        """By each probe's id, its answers. Every checkpoint gets the same sampling noise."""
        policy, settings = self._policy(checkpoint), self._settings
        prompts = [self._prompt(policy, id, probe) for id, probe in probes.items()]
        groups = TorchSampler(policy, settings).sample(
            prompts, settings.eval_answers, [settings.eval_seed, "audit"]
        )
        return {
            group.prompt.id: [_read(policy, group.prompt, answer) for answer in group.answers]
            for group in groups
        }

    def _policy(self, checkpoint: Checkpoint) -> Policy:
        model = checkpoint.model
        if model not in self._loaded:
            self._loaded.clear()
            gc.collect()  # The last model's memory is needed for this one.
            named = {"model": model.reference, "revision": model.revision}
            self._loaded[model] = Policy.load(self._settings.updated(named))
        policy = self._loaded[model]
        policy.remove_adapter()
        if checkpoint.adapter:
            policy.load_adapter(checkpoint.adapter.absolute())
        return policy

    def _prompt(self, policy: Policy, id: str, probe: GivenPrompt) -> Prompt:
        prompt = policy.prompt(id, probe.messages, thinking=self._settings.thinking)
        if self._settings.thinking and not _opens_reasoning(policy, prompt):
            return Prompt(id, prompt.tokens + policy.encode(f"{THINK_OPEN}\n"))
        return prompt


def _opens_reasoning(policy: Policy, prompt: Prompt) -> bool:
    return policy.decode(prompt.tokens).rstrip().endswith(THINK_OPEN)


def _read(policy: Policy, prompt: Prompt, answer: Answer) -> Row:
    """An answer as it is stored."""
    text = policy.text(answer)
    # Without its opening tag, reasoning that was cut off would read as a response.
    if _opens_reasoning(policy, prompt) and (answer.truncated or THINK_CLOSE in text):
        text = f"{THINK_OPEN}\n{text}"
    return {"response": text, "truncated": answer.truncated}
