"""The two kernels beside their references."""

import functools
from collections.abc import Callable, Iterator
from statistics import median

import torch
from torch import nn

from offtarget.benchmark.workload import Bench, now, take_peak
from offtarget.kernels import logprobs, removal
from offtarget.memory import GIB
from offtarget.records.files import Row

_REPEATS = 7


def _timed(name: str, implementation: str, work: Callable[[], object], calls: int) -> Row:
    """The peak is what `work` needs beyond its inputs."""
    work()
    take_peak()
    held, seconds = torch.cuda.memory_allocated() / GIB, []
    for _ in range(_REPEATS):
        began = now()
        for _ in range(calls):
            work()
        seconds.append((now() - began) / calls)
    result = {"seconds": median(seconds), "peak_gib": take_peak() - held, "repeats": _REPEATS}
    return {"name": name, "implementation": implementation} | result


def measure(bench: Bench) -> Iterator[Row]:
    config, on_gpu = bench.config("qwen3-4b"), bench.device == "cuda"
    width, dtype = config.hidden_size, torch.bfloat16 if on_gpu else torch.float32
    with torch.device(bench.device):
        hidden = torch.randn(bench.size(65_536), width, dtype=dtype)
        mask = torch.ones(len(hidden), dtype=torch.bool)
        basis = nn.functional.normalize(torch.randn(width, 1), dim=0)
        head = nn.Linear(width, config.vocab_size, bias=False, dtype=dtype).requires_grad_(False)
        rows = hidden[: bench.size(16_384)].clone().requires_grad_()
        tokens = torch.randint(config.vocab_size, [len(rows)])
        down, up = torch.randn(width, 32) / width, torch.randn(32, config.vocab_size)

    for implementation, work in {
        "copy": hidden.clone,
        "plain": lambda: hidden.index_put((mask,), removal.remove(hidden[mask], basis, 1.0)),
        "offtarget": lambda: removal.remove_masked(hidden, mask, basis, 1.0),
    }.items():
        yield _timed("removal", implementation, work, 20) | {"tokens": len(hidden)}

    def adapted(states: torch.Tensor) -> torch.Tensor:
        return head(states) + states @ down.to(dtype) @ up.to(dtype)

    def both_ways(layer: logprobs.Head, weights: list[torch.Tensor], ours: bool) -> object:
        if ours:
            values = logprobs.token_logprobs(layer, rows, tokens, 0.7, on_gpu)
        else:
            values = logprobs.pick(layer(rows), tokens, 0.7)
        return torch.autograd.grad(values.sum(), [rows, *weights])

    for name, layer, weights in (
        ("logprobs", head, []),
        ("logprobs_head_lora", adapted, [down.requires_grad_(), up.requires_grad_()]),
    ):
        for implementation in ("plain", "offtarget"):
            passes = functools.partial(both_ways, layer, weights, implementation == "offtarget")
            yield _timed(name, implementation, passes, 1) | {"tokens": len(rows)}
