"""The one vLLM engine of this process. It is kept for as long as it can serve what is asked."""

import contextlib
import gc
import importlib.metadata
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offtarget.errors import OfftargetError, first_line
from offtarget.machine import check_vllm
from offtarget.policy.edits.edit import Edit
from offtarget.policy.loading import check_driver
from offtarget.policy.lora import fusing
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


@dataclass(frozen=True)
class Spec:
    """What is fixed when an engine starts. A `block` of None asks for no edit."""

    model: Path
    content: str
    device: str
    dtype: str
    memory: float
    rows: int
    length: int
    lora_rank: int
    block: int | None
    rank: int

    def __post_init__(self) -> None:
        if (self.device, self.dtype) == ("cuda", "float32"):
            raise OfftargetError("vLLM has no float32 LoRA on a GPU: set dtype=bfloat16")

    def serves(self, other: "Spec") -> bool:
        same = ("content", "device", "dtype", "memory", "rows")
        at_least = ("length", "lora_rank", "rank")
        return (
            all(getattr(self, name) == getattr(other, name) for name in same)
            and all(getattr(self, name) >= getattr(other, name) for name in at_least)
            and other.block in (None, self.block)
        )

    def options(self) -> dict[str, Any]:
        memory = {"kv_cache_memory_bytes": _CPU_CACHE_BYTES} if self.device == "cpu" else {}
        return memory | {
            "model": str(self.model),
            "dtype": self.dtype,
            "gpu_memory_utilization": self.memory,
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
            "additional_config": {"offtarget": {"block": self.block or 0, "rank": self.rank}},
        }


class Engine:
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
                self._llm = LLM(**spec.options())
        except (ImportError, RuntimeError, ValueError, AssertionError) as error:
            raise OfftargetError(
                f"vLLM did not start ({first_line(error)}): mend that, or set sampler=torch"
            ) from error
        torch.set_num_threads(threads)
        [self._hook] = self._llm.collective_rpc(lambda worker: worker.hook)

    @classmethod
    def serving(cls, spec: Spec) -> "Engine":
        if cls.current is None or not cls.current.spec.serves(spec):
            cls.stop()
            cls.current = cls(spec)
        return cls.current

    @classmethod
    def stop(cls) -> None:
        if cls.current:
            cls.current._llm.llm_engine.engine_core.shutdown()
            cls.current = None
            gc.collect()

    def write(
        self,
        drafts: Sequence[Draft],
        adapter: Mapping[str, Tensor],
        edit: Edit | None,
        settings: Settings,
    ) -> int:
        """Finish the drafts under an adapter from `fusing.served`. Returns the edited rows."""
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
        self._hook.begin(drafts, edit, settings)
        try:
            with self._loaded(adapter, call) as lora:
                outputs = self._llm.generate(prompts, requests, lora_request=lora, use_tqdm=False)
        except BaseException:
            Engine.stop()  # It would finish this call's requests during the next one.
            raise
        if [list(each.outputs[0].token_ids) for each in outputs] != [d.tokens for d in drafts]:
            raise OfftargetError("vLLM did not take the tokens that were drawn: set sampler=torch")
        return self._hook.edited_rows()

    @contextlib.contextmanager
    def _loaded(self, adapter: Mapping[str, Tensor], call: int) -> Iterator[Any]:
        from vllm.lora.request import LoRARequest

        if not adapter:
            yield None
            return
        if self._llm.llm_engine.model_config.hf_config.get_text_config() is not (
            self._llm.llm_engine.model_config.hf_config
        ):
            # A multimodal checkpoint keeps its text part one level down.
            adapter = {
                name.replace("model.model.layers.", "model.model.language_model.layers."): tensor
                for name, tensor in adapter.items()
            }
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
