"""Reading a product inside a kernel. A program has a tile of rows and a block of columns."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from offtarget.kernels.products import TILE, Product

ROWS = tl.constexpr(TILE)
BLOCK = 64
# From Hopper on, a kernel can be launched while the one before it still runs.
EARLY = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
_EARLY = tl.constexpr(EARLY)


class Source(NamedTuple):
    """A `Product` as a kernel's argument, with its sizes known to the compiler."""

    raw: Any
    up: Any
    bias: Any
    squares: Any
    BOUNDS: Any
    PARTS: Any
    STRIDE: Any
    RANK: Any
    PIECES: Any
    BIASED: Any


def source_of(product: Product) -> Source:
    raw, up, bias, squares, bounds = product
    pieces = 0 if squares is None else squares.shape[1]
    sizes = bounds, len(bounds) - 1, raw.shape[1], up.shape[1], pieces, bias is not None
    # Triton 3.6 takes no None in a tuple.
    optional = (raw if each is None else each for each in (bias, squares))
    return Source._make([raw, up, *optional, *map(tl.constexpr, sizes)])


@triton.jit
def take_turn() -> None:
    """A kernel that is launched `EARLY` calls this before it touches memory."""
    if _EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def read(source: Source, rows: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`WIDTH` outputs from the `first` on: [rows, WIDTH] in fp32."""
    columns, ranks = first + tl.arange(0, WIDTH), tl.arange(0, source.RANK)
    inside, raw = columns < source.BOUNDS[source.PARTS], source.raw + rows[:, None] * source.STRIDE
    values = tl.load(raw + columns[None, :], inside[None, :], 0).to(tl.float32)
    if source.PIECES:
        pieces = tl.arange(0, triton.next_power_of_2(source.PIECES))[None, :]
        places = rows[:, None] * source.PIECES + pieces
        squares = tl.load(source.squares + places, pieces < source.PIECES, 0)
    for part in tl.static_range(source.PARTS):
        if (first < source.BOUNDS[part + 1]) & (first + WIDTH > source.BOUNDS[part]):
            own = (columns >= source.BOUNDS[part]) & (columns < source.BOUNDS[part + 1])
            up = tl.load(source.up + columns[:, None] * source.RANK + ranks, own[:, None], 0)
            low = tl.load(raw + source.STRIDE - (source.PARTS - part) * source.RANK + ranks)
            values = tl.dot(low.to(up.dtype), tl.trans(up), values, input_precision="ieee")
    if source.PIECES:
        values *= tl.rsqrt(tl.sum(squares, 1))[:, None]
    if source.BIASED:
        values += tl.load(source.bias + columns, inside, 0)[None, :]
    return values


@triton.jit
def _absorb(
    hidden: tl.tensor,
    source: Source,
    gain: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    squares: tl.tensor,
    epsilon: tl.tensor,
    ADDS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    piece, pieces = tl.program_id(0), tl.num_programs(0)
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    columns = piece * BLOCK + tl.arange(0, BLOCK)[None, :]
    places, inside = rows[:, None] * WIDTH + columns, columns < WIDTH
    values, gains = tl.load(hidden + places, inside, 0), tl.load(gain + columns, inside, 0)
    if ADDS:
        values += read(source, rows, piece * BLOCK, BLOCK)
    tl.store(total + places, values, inside)
    tl.store(out + places, values * gains, inside)
    tl.store(squares + rows * pieces + piece, tl.sum(values * values, 1) / WIDTH + epsilon / pieces)


def absorb(
    hidden: Tensor, product: Product | None, gain: Tensor, epsilon: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    (rows, width), out = hidden.shape, torch.empty_like(hidden, dtype=dtype)
    total, squares = torch.empty_like(hidden), hidden.new_empty(rows, triton.cdiv(width, BLOCK))
    source = source_of(product) if product else None
    _absorb[squares.shape[1], rows // TILE](
        hidden,
        source,
        gain,
        total,
        out,
        squares,
        epsilon,
        bool(product),
        width,
        BLOCK,
        launch_pdl=EARLY,
    )
    return total, out, squares


@triton.jit
def _swiglu(source: Source, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    take_turn()
    first, rows = tl.program_id(0) * BLOCK, tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    gate, up = read(source, rows, first, BLOCK), read(source, rows, WIDTH + first, BLOCK)
    columns = first + tl.arange(0, BLOCK)[None, :]
    tl.store(out + rows[:, None] * WIDTH + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)


def swiglu(product: Product, dtype: torch.dtype) -> Tensor:
    rows, width = len(product.raw), product.bounds[1]
    out = product.up.new_empty(rows, width, dtype=dtype)
    _swiglu[triton.cdiv(width, BLOCK), rows // TILE](
        source_of(product), out, width, BLOCK, launch_pdl=EARLY
    )
    return out
