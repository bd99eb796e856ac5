"""What runs inside vLLM: the edits to the residual stream, and our own choice of tokens.

This leans on the internals of one vLLM version's V1 model runner, which shares our process.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.platforms import current_platform
from vllm.v1.outputs import SamplerOutput

from offtarget.policy.edits.edit import Edits, Place
from offtarget.policy.structure import find_blocks
from offtarget.sampling.drafts import Draft, advance
from offtarget.sampling.vllm_edits import Affine, by_block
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
    """The position that predicts the answer's first token."""
    return len(draft.prompt.tokens) - 1


class BlockEdit:
    """A forward hook that adds `affine` to the rows of a block's output where `mask` is 1.

    Graphs skip Python, so it always runs, from fixed buffers. To be off is to hold zeros.
    """

    def __init__(self, mask: Tensor, width: int, rank: int) -> None:
        self.mask = mask
        with torch.device(mask.device):
            self.affine = Affine.zeros(width, rank)
            self.rows = torch.zeros(1, dtype=torch.int64)

    def hold(self, affine: Affine | None) -> None:
        """Copy a map of at most this rank into the buffers, and begin counting rows."""
        for buffer in (*self.affine, self.rows):
            buffer.zero_()
        if affine is not None:
            self.affine.read[:, : affine.rank] = affine.read
            self.affine.write[:, : affine.rank] = affine.write
            self.affine.shift.copy_(affine.shift)

    def apply(self, _block: Any, _inputs: Any, output: Any) -> Any:
        # Most of vLLM's blocks return two tensors whose sum is the residual stream.
        hidden, *rest = output if isinstance(output, tuple) else (output,)
        stream = hidden.float()
        if rest and rest[0] is not None:
            stream = stream + rest[0].float()
        mask = self.mask[: hidden.shape[0]]
        self.rows.add_(mask.sum().long())
        hidden = (hidden.float() + mask * self.affine.change(stream)).to(hidden.dtype)
        return (hidden, *rest) if rest else hidden


class Hook:
    """Edits the stream after each of `blocks`, and draws the tokens, for one call's drafts."""

    def __init__(self, runner: Any, blocks: Sequence[int], rank: int) -> None:
        config = runner.model_config.hf_text_config
        self._width = config.hidden_size
        self.mask = torch.zeros(runner.max_num_tokens, 1, dtype=torch.float32, device=runner.device)
        self._blocks = {block: BlockEdit(self.mask, self._width, rank) for block in blocks}
        model = runner.get_model()
        text = model.get_language_model() if hasattr(model, "get_language_model") else model
        modules = find_blocks(text, config.num_hidden_layers)
        for block, edit in self._blocks.items():
            modules[block].register_forward_hook(edit.apply)
        self._runner, self._stock_prepare = runner, runner._prepare_inputs
        runner._prepare_inputs, runner._sample = self._prepare_inputs, self._sample

    def begin(self, drafts: Sequence[Draft], edits: Edits, settings: Settings) -> None:
        self._drafts, self._edits, self._settings, self._repeated = drafts, edits, settings, 0
        maps = by_block(edits, self._width)
        self._on = bool(maps)
        for block, edit in self._blocks.items():
            edit.hold(maps.get(block))

    def edited_rows(self) -> Counter[Place]:
        """By block, as counted on the device. A row that was recomputed counts once."""
        return Counter({n: int(edit.rows) - self._repeated for n, edit in self._blocks.items()})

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
        """Edit the logits and draw from them, as the torch sampler does.

        vLLM's sampler has other noise, and no log-probability between temperature and top-p.
        """
        tokens = torch.zeros(len(logits), 1, dtype=torch.int32, device=logits.device)
        rows, drafts = list(self._due), list(self._due.values())
        if rows:
            # An edit may keep a tensor that it makes here, and the trainer's autograd must take it.
            with torch.inference_mode(False), torch.no_grad():
                drawn = advance(drafts, logits[rows], self._settings, self._edits)
            tokens[rows, 0] = drawn.int()
        return SamplerOutput(sampled_token_ids=tokens, logprobs_tensors=None)
