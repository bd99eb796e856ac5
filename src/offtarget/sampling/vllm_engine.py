"""The one vLLM engine of this process. It is kept for as long as it can serve what is asked."""

import contextlib
import dataclasses
import gc
import importlib.metadata
import itertools
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import offtarget.sampling.vllm_memory as vllm_memory
from offtarget.errors import OfftargetError, first_line
from offtarget.machine import check_vllm
from offtarget.policy.edits.edit import Edits, each_of
from offtarget.policy.loading import check_driver
from offtarget.policy.lora import fusing, multimodal
from offtarget.sampling.drafts import Draft
from offtarget.settings import Settings

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# The hook needs the V1 runner, in this process.
_REQUIRED = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_V2_MODEL_RUNNER": "0"}
_PREFERRED = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}
_CPU_CACHE_BYTES = 1 << 29
_PYPI_CUDA = 13


@dataclasses.dataclass(frozen=True)
class Spec:
    """What is fixed when an engine starts.

    `content` is the hash of the model's files. `memory` is the setting `vllm_memory`, and `needed`
    an estimate in bytes. The stream can be edited after `blocks`, by maps of at most `rank`.
    """

    model: Path
    content: str
    device: str
    dtype: str
    memory: float
    needed: int
    rows: int
    length: int
    lora_rank: int
    blocks: frozenset[int]
    rank: int

    def __post_init__(self) -> None:
        if (self.device, self.dtype) == ("cuda", "float32"):
            raise OfftargetError("vLLM has no float32 LoRA on a GPU: set dtype=bfloat16")

    def serves(self, other: "Spec") -> bool:
        """Whether an engine that was started with this can do what `other` asks."""
        same = ("content", "device", "dtype", "memory", "rows")
        at_least = ("length", "lora_rank", "rank")
        return (
            all(getattr(self, name) == getattr(other, name) for name in same)
            and all(getattr(self, name) >= getattr(other, name) for name in at_least)
            and self.blocks >= other.blocks
        )

    def options(self) -> dict[str, Any]:
        """The arguments of `vllm.LLM`, but for its share of the memory."""
        memory = {"kv_cache_memory_bytes": _CPU_CACHE_BYTES} if self.device == "cpu" else {}
        return memory | {
            "model": str(self.model),
            "dtype": self.dtype,
            "enforce_eager": self.device == "cpu",
            "max_model_len": self.length,
            "max_num_seqs": self.rows,
            "enable_lora": True,
            "max_lora_rank": self.lora_rank,
            "skip_tokenizer_init": True,
            "language_model_only": True,
            "generation_config": "vllm",
            # Scheduling ahead would run a step for answers that have ended.
            "async_scheduling": False,
            "worker_cls": "offtarget.sampling.vllm_worker.Worker",
            "additional_config": {"offtarget": {"blocks": sorted(self.blocks), "rank": self.rank}},
        }


class Engine:
    """A running vLLM. `proven` names the changes that it was seen to apply as the trainer does."""

    current: "Engine | None" = None

    def __init__(self, spec: Spec) -> None:
        check_vllm()
        if spec.device == "cuda":
            # A build for another CUDA than PyPI's says so in its version, as in 0.32.0+cu129.
            built = re.search(r"\+cu(\d\d)", importlib.metadata.version("vllm"))
            check_driver(int(built[1]) if built else _PYPI_CUDA, "vLLM")
        os.environ.update(_PREFERRED | dict(os.environ) | _REQUIRED)
        self.spec, self._calls, threads = spec, itertools.count(1), torch.get_num_threads()
        self.proven: set[str] = set()
        card = vllm_memory.Card(*torch.cuda.mem_get_info()) if spec.device == "cuda" else None
        default = vllm_memory.default_share(spec.needed, card) if card else vllm_memory.USUAL_SHARE
        share = spec.memory or default
        try:
            from vllm import LLM
            from vllm.platforms import current_platform

            # vLLM takes no device: its build and the machine decide.
            if current_platform.device_type != spec.device:
                raise OfftargetError(
                    f"device is {spec.device}, but this build of vLLM runs on "
                    f"{current_platform.device_type or 'nothing here'}: "
                    f"change device, install a build for {spec.device}, or set sampler=torch"
                )
            with contextlib.redirect_stdout(sys.stderr):
                self._llm = LLM(**spec.options(), gpu_memory_utilization=share)
        except (ImportError, RuntimeError, ValueError, AssertionError) as error:
            if card and "memory" in str(error):
                raise OfftargetError(vllm_memory.advice(share, spec.needed, card)) from error
            raise OfftargetError(
                f"vLLM did not start ({first_line(error)}): mend that, or set sampler=torch"
            ) from error
        torch.set_num_threads(threads)
        [self._hook] = self._llm.collective_rpc(lambda worker: worker.hook)

    @classmethod
    def serving(cls, spec: Spec) -> "Engine":
        """The running engine, or a new one if that cannot serve `spec`."""
        if cls.current and cls.current.spec.serves(spec):
            return cls.current
        if cls.current and cls.current.spec.content == spec.content:
            # Or edits at different blocks, taking turns, would each start it again.
            blocks, rank = cls.current.spec.blocks, cls.current.spec.rank
            spec = dataclasses.replace(spec, blocks=spec.blocks | blocks, rank=max(spec.rank, rank))
        cls.stop()
        cls.current = cls(spec)
        return cls.current

    @classmethod
    def stop(cls) -> None:
        if cls.current:
            cls.current._llm.llm_engine.engine_core.shutdown()
            cls.current = None
            gc.collect()
            torch.cuda.empty_cache()

    def write(
        self,
        drafts: Sequence[Draft],
        adapter: Mapping[str, Tensor],
        edits: Edits,
        settings: Settings,
    ) -> None:
        """Finish the drafts under an adapter from `fusing.served`, and count the edited rows."""
        from vllm import SamplingParams

        call, policy = next(self._calls), drafts[0].policy
        # The prefix cache knows nothing of the edit, which starts at a prompt's end. So only
        # prompts of one length, within one call, may share an entry.
        prompts = [
            {"prompt_token_ids": list(tokens), "cache_salt": f"{call}-{len(tokens)}"}
            for tokens in (draft.prompt.tokens for draft in drafts)
        ]
        requests = [
            SamplingParams(
                temperature=0,
                max_tokens=settings.max_answer_tokens,
                stop_token_ids=sorted(policy.stop_tokens),
                ignore_eos=True,
                detokenize=False,
                extra_args={"draft": index},
            )
            for index in range(len(drafts))
        ]
        self._hook.begin(drafts, edits, settings)
        try:
            with self._loaded(adapter, call) as lora:
                outputs = self._llm.generate(prompts, requests, lora_request=lora, use_tqdm=False)
        except BaseException:
            Engine.stop()  # It would finish this call's requests during the next one.
            raise
        if [list(each.outputs[0].token_ids) for each in outputs] != [d.tokens for d in drafts]:
            raise OfftargetError("vLLM did not take the tokens that were drawn: set sampler=torch")
        rows = self._hook.edited_rows()
        for edit in each_of(edits):
            edit.count(Counter({block: rows[block] for block in edit.blocks}))

    @contextlib.contextmanager
    def _loaded(self, adapter: Mapping[str, Tensor], call: int) -> Iterator[Any]:
        """The request that names the adapter to vLLM, for as long as vLLM holds it."""
        from vllm.lora.request import LoRARequest

        if not adapter:
            yield None
            return
        if multimodal.has_text_part(self._llm.llm_engine.model_config.hf_config):
            adapter = multimodal.with_whole_names(adapter)
        with tempfile.TemporaryDirectory(prefix="offtarget-") as folder:
            fusing.write_uniform(adapter, 1, Path(folder))
            request = LoRARequest(str(call), call, folder)
            try:
                self._llm.llm_engine.add_lora(request)
            except (ValueError, RuntimeError) as error:
                raise OfftargetError(
                    f"vLLM refuses the adapter ({first_line(error)}): set sampler=torch"
                ) from error
            yield request
            self._llm.llm_engine.remove_lora(call)
