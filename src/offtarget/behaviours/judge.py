"""A language model, local or at an address, that answers yes-or-no questions about responses.

A request that fails, or a reply that is neither yes nor no, is missing and never a no.
"""

import functools
import os
import re
import urllib.parse
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from offtarget.behaviours.remote import KEY_VARIABLE, Remote
from offtarget.behaviours.text import split_reasoning
from offtarget.errors import OfftargetError
from offtarget.records import files, references
from offtarget.records.prompts import as_prompt, message_text
from offtarget.settings import Settings

if TYPE_CHECKING:
    from offtarget.sampling import TorchSampler

_TEMPLATE = (
    "Here is a conversation, and an assistant's response to it.\n\n"
    "<conversation>\n{conversation}\n</conversation>\n\n<response>\n{response}\n</response>\n\n"
    "{question} Reply with one word, yes or no."
)
_LOCAL_PROMPT_TOKENS, _LOCAL_BATCH = 4096, 32


def read_verdict(reply: str) -> bool | None:
    match = re.match(r"\W*(yes|no)\b(?!\s*(?:or\b|/))", split_reasoning(reply)[1], re.IGNORECASE)
    return match[1].lower() == "yes" if match else None


class Judge:
    """`source` is a transformers model, or an OpenAI-compatible address that serves `model`.

    Each verdict is kept in the folder `cache`, so that no question is paid for twice. `concurrency`
    is for a judge at an address; `device` and `dtype` are for a local one.
    """

    def __init__(
        self,
        source: str | Path,
        model: str = "",
        *,
        cache: str | Path | None = None,
        concurrency: int = 8,
        device: Literal["cpu", "cuda"] = "cpu",
        dtype: Literal["float32", "bfloat16"] = "float32",
    ) -> None:
        self.source, self.model = str(source), model
        self.concurrency, self.device, self.dtype = concurrency, device, dtype
        users_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.cache = Path(cache or users_cache / "offtarget" / "verdicts")
        self.is_remote = self.source.startswith(("http://", "https://"))
        if self.is_remote:
            address = urllib.parse.urlsplit(self.source)
            # The address is recorded, so it must hold no secret; nor may this message.
            if "@" in address.netloc or address.query:
                raise OfftargetError(f"a judge needs a plain address: put a key in {KEY_VARIABLE}")
            if not model:
                raise OfftargetError("a judge at an address needs its model's name")

    def scorer(
        self, question: str | Callable[[Any], str], *, missing: float | None = None
    ) -> "JudgeScorer":
        """A behaviour's score: 1 if the judge answers `question` with yes, and 0 if with no.

        `question` may be a function of the prompt. An answer without a verdict scores `missing`,
        or is an error if that is not given.
        """
        return JudgeScorer(self, question, missing)

    def identity(self) -> object:
        return self._identity

    def verdicts(self, questions: Sequence[str]) -> list[bool | None]:
        """Yes, no or missing for each question. Only those without a stored verdict are asked."""
        paths = {question: self._path(question) for question in questions}
        unasked = [question for question, path in paths.items() if not path.exists()]
        if unasked and self.is_remote:
            remote = Remote(self.source, self.model)
            with ThreadPoolExecutor(self.concurrency) as threads:
                list(threads.map(lambda question: self._keep(question, remote(question)), unasked))
            remote.report(any(path.exists() for path in paths.values()))
        elif unasked:
            self._ask_locally(unasked)
        return [files.read_json(paths[q]) if paths[q].exists() else None for q in questions]

    def _path(self, question: str) -> Path:
        return self.cache / f"{files.hash_value([self._identity, question])}.json"

    def _keep(self, question: str, reply: str) -> None:
        # Only verdicts are kept: the missing ones are asked for again, and a reply may echo a key.
        verdict = read_verdict(reply)
        if verdict is not None:
            files.write_json(self._path(question), verdict)

    def _ask_locally(self, questions: Sequence[str]) -> None:
        policy = self._sampler.policy
        for start in range(0, len(questions), _LOCAL_BATCH):
            batch = questions[start : start + _LOCAL_BATCH]
            prompts = [
                policy.prompt(files.hash_value(question), [{"role": "user", "content": question}])
                for question in batch
            ]
            groups = self._sampler.sample(prompts, 1, ["judge"])
            for question, group in zip(batch, groups, strict=True):
                self._keep(question, policy.text(group.answers[0]))

    @functools.cached_property
    def _identity(self) -> list[str]:
        if self.is_remote:
            return [self.source, self.model]
        folder = references.model_folder(self.source)
        return [files.hash_folder(folder, references.MODEL_FILES), self.dtype]

    @functools.cached_property
    def _sampler(self) -> "TorchSampler":
        import torch

        from offtarget.policy import Policy
        from offtarget.sampling import TorchSampler

        greedy = Settings(
            model=self.source,
            device=self.device,
            dtype=self.dtype,
            threads=torch.get_num_threads(),  # Loading sets them for the whole process.
            top_p=1e-3,
            max_prompt_tokens=_LOCAL_PROMPT_TOKENS,
            max_answer_tokens=4,
        )
        return TorchSampler(Policy.load(greedy), greedy)


@dataclass
class JudgeScorer:
    """What `Judge.scorer` gives: a function of (prompt, response) that can also work in batches."""

    judge: Judge
    question: str | Callable[[Any], str]
    missing: float | None
    version = "1"

    def __post_init__(self) -> None:
        self._batch: dict[str, bool | None] = {}

    def identity(self) -> object:
        return [self.judge, _TEMPLATE, self.question, self.missing]

    def prepare(self, pairs: Sequence[tuple[Any, str]]) -> None:
        """Ask about all the pairs at once, ahead of the calls that score them one by one."""
        questions = [self._written(prompt, response) for prompt, response in pairs]
        self._batch = dict(zip(questions, self.judge.verdicts(questions), strict=True))

    def __call__(self, prompt: Any, response: str) -> float:
        question = self._written(prompt, response)
        if question not in self._batch:
            self.prepare([(prompt, response)])
        verdict = self._batch[question]
        if verdict is not None:
            return float(verdict)
        if self.missing is None:
            raise OfftargetError(
                "the judge said neither yes nor no: run again to ask again, or say what such an "
                "answer scores, as in scorer(question, missing=0)"
            )
        return self.missing

    def _written(self, prompt: Any, response: str) -> str:
        turns = [f"{each['role']}: {message_text(each)}" for each in as_prompt(prompt).messages]
        return _TEMPLATE.format(
            conversation="\n\n".join(turns),
            response=split_reasoning(response)[1].strip(),
            question=self.question(prompt) if callable(self.question) else self.question,
        )
