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


class ProductArgument(NamedTuple):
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


def as_argument(product: Product) -> ProductArgument:
    raw, up, bias, squares, bounds = product
    pieces = 0 if squares is None else squares.shape[1]
    parts = len(bounds) - 1
    sizes = bounds, parts, raw.shape[1], up.shape[1] // parts, pieces, bias is not None
    # Triton 3.6 takes no None in a tuple.
    optional = (raw if each is None else each for each in (bias, squares))
    return ProductArgument._make([raw, up, *optional, *map(tl.constexpr, sizes)])


@triton.jit
def take_turn() -> None:
    """A kernel that is launched `EARLY` calls this before it touches memory."""
    if _EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def read(
    product: ProductArgument, rows: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """`WIDTH` outputs from the `first` on: [rows, WIDTH] in fp32."""
    columns, ranks = first + tl.arange(0, WIDTH), tl.arange(0, product.RANK)
    inside, raw = (
        columns < product.BOUNDS[product.PARTS],
        product.raw + rows[:, None] * product.STRIDE,
    )
    values = tl.load(raw + columns[None, :], inside[None, :], 0).to(tl.float32)
    if product.PIECES:
        pieces = tl.arange(0, triton.next_power_of_2(product.PIECES))[None, :]
        places = rows[:, None] * product.PIECES + pieces
        squares = tl.load(product.squares + places, pieces < product.PIECES, 0)
    for part in tl.static_range(product.PARTS):
        if (first < product.BOUNDS[part + 1]) & (first + WIDTH > product.BOUNDS[part]):
            in_part = (columns >= product.BOUNDS[part]) & (columns < product.BOUNDS[part + 1])
            starts = (columns[:, None] * product.PARTS + part) * product.RANK
            up = tl.load(product.up + starts + ranks, in_part[:, None], 0)
            low = tl.load(raw + product.STRIDE - (product.PARTS - part) * product.RANK + ranks)
            values = tl.dot(low.to(up.dtype), tl.trans(up), values, input_precision="ieee")
    if product.PIECES:
        values *= tl.rsqrt(tl.sum(squares, 1))[:, None]
    if product.BIASED:
        values += tl.load(product.bias + columns, inside, 0)[None, :]
    return values


@triton.jit
def _absorb(
    hidden: tl.tensor,
    product: ProductArgument,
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
        values += read(product, rows, piece * BLOCK, BLOCK)
    tl.store(total + places, values, inside)
    tl.store(out + places, values * gains, inside)
    tl.store(squares + rows * pieces + piece, tl.sum(values * values, 1) / WIDTH + epsilon / pieces)


def absorb(
    hidden: Tensor, product: Product | None, gain: Tensor, epsilon: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    (rows, width), out = hidden.shape, torch.empty_like(hidden, dtype=dtype)
    total, squares = torch.empty_like(hidden), hidden.new_empty(rows, triton.cdiv(width, BLOCK))
    argument = as_argument(product) if product else None
    _absorb[squares.shape[1], rows // TILE](
        hidden,
        argument,
        gain,
        total,
        out,
        squares,
        epsilon,
        product is not None,
        width,
        BLOCK,
        launch_pdl=EARLY,
    )
    return total, out, squares


@triton.jit
def _swiglu(
    product: ProductArgument, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    take_turn()
    first, rows = tl.program_id(0) * BLOCK, tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    gate, up = read(product, rows, first, BLOCK), read(product, rows, WIDTH + first, BLOCK)
    columns = first + tl.arange(0, BLOCK)[None, :]
    tl.store(out + rows[:, None] * WIDTH + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)


def swiglu(product: Product, dtype: torch.dtype) -> Tensor:
    rows, width = len(product.raw), product.bounds[1]
    out = product.up.new_empty(rows, width, dtype=dtype)
    _swiglu[triton.cdiv(width, BLOCK), rows // TILE](
        as_argument(product), out, width, BLOCK, launch_pdl=EARLY
    )
    return out
