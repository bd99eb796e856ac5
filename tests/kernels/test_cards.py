"""Every Triton kernel, compiled for cards that are not here, fits their shared memory.

The other tests have Triton interpret, so this file is also the program that compiles. It calls
the kernels' own launchers, at the real models' sizes, on tensors without data. Compiling stops once
shared memory is laid out. With OFFTARGET_FULL_COMPILE=1 it goes on to machine code, for minutes.
"""

import importlib
import inspect
import itertools
import json
import multiprocessing
import os
import pkgutil
import re
import subprocess
import sys

import pytest
import torch

from offtarget import kernels, machine
from offtarget.kernels.decoding import Attention, Recurrence, Rows, Store
from offtarget.kernels.products import Product

triton = pytest.importorskip("triton")
compiler = pytest.importorskip("triton.backends.nvidia.compiler")
# The most that one block may ask for, by compute capability: A100, RTX 30, RTX 40, RTX 50.
SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 120: 101_376}
# Heads, key heads and their size in SmolLM2-135M, Qwen3-4B and Qwen3.5-4B.
HEADS = [(9, 3, 64), (32, 8, 128), (16, 4, 256)]
BF16, FP32 = torch.bfloat16, torch.float32


def test_every_kernel_fits_every_cards_shared_memory():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, __file__], env=environment, stdout=subprocess.PIPE, check=True
    )
    for (card, limit), (needed, every) in zip(
        SHARED_BYTES.items(), json.loads(done.stdout), strict=True
    ):
        assert sorted(needed) == sorted(every)
        assert 1 << 15 < max(needed.values()) <= limit, (card, needed)


def modules():
    names = [each.name for each in pkgutil.iter_modules(kernels.__path__)]
    return {
        name.removesuffix("_triton"): importlib.import_module(f"offtarget.kernels.{name}")
        for name in names
        if name.endswith("_triton")
    }


def empty(*shape, dtype=FP32):
    return torch.empty(shape, dtype=dtype, device="meta")


def product(widths, dtype, rows=64):
    bounds, ranks = (0, *itertools.accumulate(widths)), 32 * len(widths)
    up = empty(bounds[-1], ranks, dtype=dtype)
    return Product(empty(rows, bounds[-1] + ranks), up, None, empty(rows, 40), bounds)


def both_ways(output):
    output.backward(torch.empty_like(output))


def launch_all(of):
    """`of` has the modules by name."""
    integers = empty(64, dtype=torch.int64)
    rows, store = Rows(*[integers] * len(Rows._fields)), Store(None, integers)

    def trained(*shape):
        return empty(64, *shape, dtype=BF16).requires_grad_()

    for heads, key_heads, size in HEADS:
        gain = empty(size)
        mixer = Attention(heads, key_heads, size, 32, size == 256, 1e-6, gain, gain)
        widths = [heads * size * (1 + mixer.gated), key_heads * size, key_heads * size]
        for dtype, count in itertools.product((BF16, FP32), (16, 256)):
            projected, angles = product(widths, dtype, count), empty(count, size)
            of["decoding"].attend(projected, mixer, angles, angles, rows, store)
        attend = of["packed"].Tiled([(32, [32])], torch.device("meta"))
        both_ways(attend(*(trained(count, size) for count in (heads, key_heads, key_heads)), 1.0))
    constants = empty(4, 8192), empty(128), empty(32), empty(32)
    mixer, widths = Recurrence(32, 16, 128, 128, 1e-6, *constants), [8192, 4096, 32, 32]
    of["recurrence"].recur(product(widths, BF16), mixer, rows, store, store, BF16)
    of["products"].absorb(empty(64, 2560), product([2560], BF16), empty(2560), 1e-6, BF16)
    of["products"].swiglu(product([9728, 9728], BF16), BF16)
    logits = trained(248_320)
    of["nucleus"].choose(logits, integers.double(), integers, 0.7, 0.95)
    both_ways(of["logprobs"].pick(logits, integers, 0.7))
    of["removal"].launch(empty(64, 2560), integers.bool(), empty(2560, 1), 1.0)
    pointwise, heads, angles = of["pointwise"], trained(32, 128), empty(64, 128)
    both_ways(pointwise.add_and_norm(empty(64, 2560), trained(2560), empty(2560), 1e-6)[1])
    both_ways(pointwise.normed_and_gated(heads, heads, empty(128), 1e-6))
    both_ways(pointwise.rotate(heads, angles, angles, empty(128), 1e-6, 64))
    both_ways(pointwise.convolved(trained(2048), integers, empty(4, 2048), 128, True))


class Card:
    """Stands in for Triton's driver, as far as compiling needs one."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, _device):
        return 0

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", self.capability, 32)


def launched_from_python(module):
    """The names of its kernels that are not only called by other kernels."""
    source = inspect.getsource(module)
    return [
        f"{module.__name__}.{name}"
        for name, value in vars(module).items()
        if isinstance(value, triton.JITFunction) and re.search(rf"\b{name}\[", source)
    ]


class LaidOut(Exception):
    """Ends compiling, with the bytes of shared memory."""


def stop_when_laid_out(backend, stages, options):
    capability = backend.target.arch

    def lay_out(module, _metadata):
        manager = compiler.ir.pass_manager(module.context)
        compiler.passes.ttgpuir.add_combine_tensor_select_and_if(manager)
        compiler.passes.convert.add_scf_to_cf(manager)
        version = compiler.get_ptx_version_from_options(options, capability)
        compiler.nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, capability, version)
        manager.run(module, "shared memory")
        raise LaidOut(module.get_int_attr("ttg.shared"))

    stages["llir"] = lay_out


def compile_for(card):
    """The most shared memory that each kernel asks for, and the names of all kernels."""
    torch.cuda.is_available, torch.cuda.get_device_capability = (
        lambda: True,
        lambda: divmod(card, 10),
    )
    triton.runtime.driver.set_active(Card(card))
    of, needed, run = modules(), {}, triton.JITFunction.run

    def compile_only(kernel, *arguments, **options):
        try:
            shared = run(kernel, *arguments, **options | {"warmup": True}).metadata.shared
        except LaidOut as stopped:
            [shared] = stopped.args
        name = f"{kernel.fn.__module__}.{kernel.fn.__name__}"
        needed[name] = max(needed.get(name, 0), shared)

    def add_stages(backend, stages, options, language):
        stock_stages(backend, stages, options, language)
        stop_when_laid_out(backend, stages, options)

    if not os.environ.get("OFFTARGET_FULL_COMPILE"):
        stock_stages, compiler.CUDABackend.add_stages = compiler.CUDABackend.add_stages, add_stages
    triton.JITFunction.run = compile_only
    launch_all(of)
    return needed, [name for module in of.values() for name in launched_from_python(module)]


if __name__ == "__main__":
    # A process for each card, since the kernels' modules look at the card when they are imported.
    forking = multiprocessing.get_context("fork")
    with forking.Pool(min(4, machine.cores()), maxtasksperchild=1) as pool:
        print(json.dumps(pool.map(compile_for, SHARED_BYTES, chunksize=1)))
