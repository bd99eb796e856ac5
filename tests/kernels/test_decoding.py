"""A decoding step's Triton kernels against their references, interpreted if there is no GPU."""

from itertools import accumulate

import pytest
import torch
from helpers import close

from offtarget.kernels import decoding, products
from offtarget.kernels.decoding import STATE_PERIOD, Attention, Recurrence, Rows, Store

pytest.importorskip("triton")
from offtarget.kernels import decoding_triton, products_triton, recurrence_triton

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
TOLERANCES = {torch.float32: 1e-5} | ({torch.bfloat16: 1e-2} if GPU else {})
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
# The 4B models' own sizes are too slow to interpret.
on_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def make_product(widths, dtype, normed=True):
    bounds = (0, *accumulate(widths))
    raw = random(16, -(-bounds[-1] // 16) * 16 + 16 * len(widths))
    squares = random(16, 3).square() + 0.2 if normed else None
    up = random(bounds[-1], 16 * len(widths), dtype=dtype) / 4
    return products.Product(raw, up, random(bounds[-1]) if normed else None, squares, bounds)


def make_rows(**fields):
    columns = (fields.get(name, []) for name in Rows._fields)
    return Rows(*(torch.tensor(each + [0] * (16 - len(each))).to(DEVICE) for each in columns))


def stored(tensor):
    copy = tensor.clone()
    return Store(copy, torch.tensor([copy.data_ptr()]).to(DEVICE))


@each_dtype
@pytest.mark.parametrize("adds", [False, True])
def test_the_stream_absorbs_a_product(adds, dtype):
    product = make_product([150], dtype, normed=False) if adds else None
    inputs = random(16, 150), product, random(150), 0.1, dtype
    ours, plain = (each.absorb(*inputs) for each in (products_triton, products))
    assert close(ours[0], plain[0], TOLERANCES[dtype])
    assert close(ours[1], plain[1], TOLERANCES[dtype])
    assert close(ours[2].sum(1), plain[2].sum(1), TOLERANCES[dtype])


@each_dtype
def test_the_activation(dtype):
    product = make_product([100, 100], dtype)
    ours, plain = (each.swiglu(product, dtype) for each in (products_triton, products))
    assert close(ours, plain, TOLERANCES[dtype])


@each_dtype
@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "pairs", "gated", "normed"),
    [
        (3, 1, 16, 8, False, False),
        (4, 2, 32, 4, True, True),
        pytest.param(9, 3, 64, 32, False, False, marks=on_gpu),
        pytest.param(32, 8, 128, 64, False, True, marks=on_gpu),
        pytest.param(16, 4, 256, 32, True, True, marks=on_gpu),
    ],
)
@pytest.mark.parametrize("answers", ["split", "whole"])
def test_attention_reads_only_the_tokens_that_exist(
    heads, key_heads, size, pairs, gated, normed, dtype, answers, monkeypatch
):
    if answers == "whole":  # As when there are many rows.
        monkeypatch.setattr(decoding_triton, "_PROGRAMS", 1)
    gains = (1 + random(size) / 4 if normed else None for _ in range(2))
    mixer = Attention(heads, key_heads, size, pairs, gated, 1e-3, *gains)
    product = make_product([heads * size * (1 + gated), *[key_heads * size] * 2], dtype)
    rows = make_rows(
        going=[1, 0, 1, 1],
        prompt=[10, 10, 10, 300],
        prompt_length=[270, 270, 270, 0],
        answer=[310, 320, 330, 900],
        written=[0, 3, 530, 70],
        tile_start=[0, 3],
        tile_size=[3, 1],
        tiles=[2],
    )
    cache = random(980, 2, key_heads, size, dtype=dtype)
    cache[:10] = cache[280:330] = cache[860:900] = cache[970:] = torch.nan
    angles, stores = random(16, size), [stored(cache), stored(cache)]
    ours, plain = (
        each.attend(product, mixer, angles.cos(), angles.sin(), rows, store)
        for each, store in zip((decoding_triton, decoding), stores, strict=True)
    )
    assert close(ours, plain, TOLERANCES[dtype])
    assert torch.equal(*(store.tensor.isnan() for store in stores))
    written = (store.tensor[[310, 860, 970]] for store in stores)
    assert close(*written, TOLERANCES[dtype])


@each_dtype
@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "key_size"),
    [(2, 1, 16, 8), pytest.param(32, 16, 128, 128, marks=on_gpu)],
)
def test_the_recurrence_updates_only_its_own_slots(heads, key_heads, size, key_size, dtype):
    widths = [key_heads * key_size] * 2 + [heads * size] * 2 + [heads] * 2
    constants = random(4, sum(widths[:3])), random(size), random(heads).exp() / 9, random(heads)
    mixer = Recurrence(heads, key_heads, size, key_size, 1e-3, *constants)
    before = random(4, *mixer.taps.shape), random(4, *mixer.state_shape)
    before[1][[0, 3], :, key_size:] = torch.nan  # An answer begins with no notes.
    stores, fields = [list(map(stored, before)) for _ in range(2)], {"going": [1, 0, 1]}
    fields |= {"slot": [3, 1, 0], "prompt_length": [5, 5, 0]}
    for written in range(STATE_PERIOD + 2):
        rows, product = make_rows(**fields, written=[written] * 3), make_product(widths, dtype)
        ours = recurrence_triton.recur(product, mixer, rows, *stores[0], dtype)
        plain = decoding.recur(product, mixer, rows, *stores[1], dtype)
        assert close(ours, plain, TOLERANCES[dtype])
        if written == STATE_PERIOD - 1:
            states = (each[1].tensor[:, :, :key_size] for each in stores)
            assert close(*states, TOLERANCES[dtype])
    assert close(stores[0][0].tensor, stores[1][0].tensor, TOLERANCES[dtype])
    for store, old in zip(stores[0], before, strict=True):
        assert torch.equal(store.tensor[1:3], old[1:3])
