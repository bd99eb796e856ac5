"""What runs inside vLLM: the edit to the residual stream, and our own choice of tokens.

This leans on the internals of one vLLM version's V1 model runner, which shares our process.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.platforms import current_platform
from vllm.v1.outputs import SamplerOutput

from offtarget.kernels.removal import remove
from offtarget.policy.edits.edit import Edit
from offtarget.policy.edits.kinds import Addition
from offtarget.policy.edits.removal import Removal
from offtarget.policy.structure import find_blocks
from offtarget.sampling.drafts import Draft, advance
from offtarget.settings import Settings

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as StockWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as StockWorker


class Worker(StockWorker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        # Any later, and compiled code and captured graphs would silently go without it.
        self.hook = Hook(self.model_runner, **self.vllm_config.additional_config["offtarget"])


def first_edited(draft: Draft) -> int:
    return len(draft.prompt.tokens) - 1


class Hook:
    """Graphs skip Python, so the edit always runs, from fixed buffers; off is a mask of zeros."""

    def __init__(self, runner: Any, block: int, rank: int) -> None:
        config = runner.model_config.hf_text_config
        with torch.device(runner.device):
            self.mask = torch.zeros(runner.max_num_tokens, 1, dtype=torch.float32)
            self.basis = torch.zeros(config.hidden_size, rank, dtype=torch.float32)
            self.vector = torch.zeros(config.hidden_size, dtype=torch.float32)
            self.strength = torch.zeros(1, dtype=torch.float32)
            self.rows = torch.zeros(1, dtype=torch.int64)
        model = runner.get_model()
        text = model.get_language_model() if hasattr(model, "get_language_model") else model
        find_blocks(text, config.num_hidden_layers)[block].register_forward_hook(self._edit)
        self._runner, self._stock_prepare = runner, runner._prepare_inputs
        runner._prepare_inputs, runner._sample = self._prepare_inputs, self._sample

    def begin(self, drafts: Sequence[Draft], edit: Edit | None, settings: Settings) -> None:
        self._drafts, self._settings, self._on, self._repeated = drafts, settings, bool(edit), 0
        for buffer in (self.basis, self.vector, self.strength, self.rows):
            buffer.zero_()
        if isinstance(edit, Removal):
            [(basis, centre)] = edit.directions.values()
            self.basis[:, : basis.shape[1]] = basis
            if centre is not None:
                self.vector.copy_(edit.strength * (basis * centre).sum(1))
            self.strength.fill_(edit.strength)
        elif isinstance(edit, Addition):
            self.vector.copy_(edit.vector)
        elif edit:
            raise TypeError(f"vLLM cannot apply a {type(edit).__name__}")

    def edited_rows(self) -> int:
        """Counted on the device, by the edit itself. A row that was recomputed counts once."""
        return int(self.rows) - self._repeated

    def _edit(self, _block: Any, _inputs: Any, output: Any) -> Any:
        # Most of vLLM's blocks return two tensors whose sum is the residual stream.
        hidden, *rest = output if isinstance(output, tuple) else (output,)
        stream = hidden.float()
        if rest and rest[0] is not None:
            stream = stream + rest[0].float()
        mask = self.mask[: hidden.shape[0]]
        self.rows.add_(mask.sum().long())
        change = remove(stream, self.basis, self.strength) + self.vector - stream
        hidden = (hidden.float() + mask * change).to(hidden.dtype)
        return (hidden, *rest) if rest else hidden

    def _prepare_inputs(self, scheduled: Any, counts: np.ndarray) -> Any:
        prepared = self._stock_prepare(scheduled, counts)
        batch, mask, offset = self._runner.input_batch, np.zeros(len(self.mask), np.float32), 0
        self._due: dict[int, Draft] = {}
        for row, (request, count) in enumerate(zip(batch.req_ids, counts.tolist(), strict=True)):
            draft = self._drafts[self._runner.requests[request].sampling_params.extra_args["draft"]]
            start = int(batch.num_computed_tokens_cpu[row])
            newest = len(draft.prompt.tokens) - 1 + len(draft.tokens)
            if self._on:
                first = max(start, first_edited(draft))
                mask[offset + first - start : offset + count] = 1
                self._repeated += max(0, min(start + count, newest) - first)
            # Any other row is part-way through a prompt, and vLLM discards its token.
            if start + count > newest:
                self._due[row] = draft
            offset += count
        self.mask.copy_(torch.from_numpy(mask)[:, None])
        return prepared

    def _sample(self, logits: Tensor, _speculated: Any) -> Any:
        """vLLM's own has other noise, and no log-probability between temperature and top-p."""
        tokens = torch.zeros(len(logits), 1, dtype=torch.int32, device=logits.device)
        if rows := list(self._due):
            tokens[rows, 0] = advance(list(self._due.values()), logits[rows], self._settings).int()
        return SamplerOutput(sampled_token_ids=tokens, logprobs_tensors=None)
