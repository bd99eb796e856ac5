"""Each Triton kernel against its reference: on the GPU if there is one, and else interpreted."""

import pytest
import torch
from helpers import close

from offtarget.kernels import decoding, logprobs, nucleus, packed, removal

pytest.importorskip("triton")
from offtarget.kernels import decoding_triton, nucleus_triton, removal_triton

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOLERANCES = {torch.float32: 1e-5} | ({torch.bfloat16: 1e-2} if DEVICE.type == "cuda" else {})
on_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
GROUPS = [(5, [1, 130, 7]), (0, [3, 2]), (140, [9])]


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@each_dtype
@pytest.mark.parametrize(("rank", "strength"), [(1, 1.0), (3, -0.5), (8, 2.0)])
def test_the_masked_removal(rank, strength, dtype):
    hidden, probe = random(2, 5, 70, dtype=dtype).requires_grad_(), random(2, 5, 70, dtype=dtype)
    basis, mask = torch.linalg.qr(torch.randn(70, rank)).Q.to(DEVICE), random(2, 5) > 0
    ours = removal_triton.remove_masked(hidden, mask, basis, strength)
    plain = hidden.index_put((mask,), removal.remove(hidden[mask], basis, strength))
    assert close(ours, plain, TOLERANCES[dtype])
    gradients = [torch.autograd.grad(out, hidden, probe)[0] for out in (ours, plain)]
    assert close(*gradients, TOLERANCES[dtype])
    assert torch.equal(ours[~mask], hidden[~mask])
    assert torch.equal(removal_triton.remove_masked(hidden, mask, basis, 0.0), hidden)


def test_the_removal_is_one_graph_under_compile():
    hidden, mask, basis = random(4, 32).requires_grad_(), random(4) > 0, torch.eye(32, 2).to(DEVICE)
    backend = "inductor" if DEVICE.type == "cuda" else "aot_eager"
    compiled = torch.compile(removal_triton.remove_masked, fullgraph=True, backend=backend)
    compiled(hidden, mask, basis, 1.0).sum().backward()
    assert torch.equal(hidden.grad, removal.remove_masked(hidden * 0 + 1, mask, basis, 1.0))


@each_dtype
@pytest.mark.parametrize("size", [50, 9001])
def test_logprobs_in_chunks_with_a_lora_on_the_head(size, dtype, monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_ROWS", 4)
    shapes = (9, 16), (16, 2), (2, size)
    inputs = hidden, down, up = [(random(*s, dtype=dtype) / 2).requires_grad_() for s in shapes]
    weight, tokens = random(16, size, dtype=dtype), torch.randint(size, [9]).to(DEVICE)

    def head(rows):
        return rows @ weight + rows @ down @ up

    ours = logprobs.token_logprobs(head, hidden, tokens, 0.7, fused=True)
    plain, probe = logprobs.pick(head(hidden), tokens, 0.7), random(9)

    assert close(ours, plain, TOLERANCES[dtype])
    gradients = [torch.autograd.grad(out, inputs, probe) for out in (ours, plain)]
    assert all(close(*pair, TOLERANCES[dtype]) for pair in zip(*gradients, strict=True))


@pytest.mark.parametrize("top_p", [1e-3, 0.95, 1.0])
@pytest.mark.parametrize("size", [7, 17_000])
def test_the_nucleus_needs_no_sort(size, top_p):
    # Rounding makes ties, which must all be kept or all be dropped.
    probabilities = (4 * random(6, size)).round().softmax(-1)
    uniforms = torch.tensor([0, 1 - 1e-16, 0.2, 0.5, 0.77, 0.99], dtype=torch.float64).to(DEVICE)
    ours, plain = (each.draw(probabilities, uniforms, top_p) for each in (nucleus_triton, nucleus))
    assert torch.equal(ours[2:], plain[2:])
    assert ours[0] == plain[0] and probabilities[1, ours[1]] > 0
    assert 0 <= nucleus_triton.draw(probabilities[:1] * torch.nan, uniforms[:1], top_p) < size


@each_dtype
@pytest.mark.parametrize("position", [0, 70])
def test_decoding_reads_only_the_tokens_that_exist(position, dtype):
    prompts, answers = random(2, 2, 2, 90, 32, dtype=dtype), random(2, 3, 2, 80, 32, dtype=dtype)
    prompts[:, 0] = prompts[:, 1, :, 67:] = answers[:, :, :, position:] = torch.nan
    rows = torch.tensor([[2, 1, 67], [-1, 0, 5], [0, 0, 0]]).to(DEVICE)
    inputs = [random(3, heads, 32, dtype=dtype) for heads in (6, 2, 2)]
    caches = [
        decoding.Cached(prompts, answers.clone(), rows, rows.new_tensor([position])) for _ in "ab"
    ]
    ours = decoding_triton.attend(*inputs, 0.2, caches[0])
    assert close(ours, decoding.attend(*inputs, 0.2, caches[1]), TOLERANCES[dtype])
    assert torch.equal(*(cache.answers.nan_to_num() for cache in caches))


def test_copied_keys_give_their_gradient_back():
    layout = packed.Varlen.of(GROUPS, DEVICE)
    keys, probe = random(297, 2, 4).requires_grad_(), random(len(layout.spread), 2, 4)
    assert close(layout.gathered(probe), torch.autograd.grad(keys[layout.spread], keys, probe)[0])
    seen = torch.zeros(297, 297, dtype=torch.bool, device=DEVICE)
    queries, starts = layout.query_starts.tolist(), layout.key_starts.tolist()
    for first, end, key_start, key_end in zip(
        queries, queries[1:], starts, starts[1:], strict=False
    ):
        for query in range(first, end):
            seen[query, layout.spread[key_start : key_end - (end - 1 - query)]] = True
    assert torch.equal(seen, packed.Masked.of(GROUPS, DEVICE, torch.float32).bias == 0)


@on_gpu
def test_flash_attention_equals_the_square_mask_and_replays():
    inputs = [random(297, h, 64, dtype=torch.bfloat16).requires_grad_() for h in (4, 2, 2)]
    probe = random(297, 4, 64)
    ours, again = (packed.Varlen.of(GROUPS, DEVICE)(*inputs, 0.1).float() for _ in range(2))
    plain = packed.Masked.of(GROUPS, DEVICE, torch.float32)(*(x.float() for x in inputs), 0.1)
    assert close(ours, plain, 1e-2)
    first, second, exact = (torch.autograd.grad(x, inputs, probe) for x in (ours, again, plain))
    assert all(close(*pair, 1e-2) for pair in zip(first, exact, strict=True))
    assert all(map(torch.equal, first, second))
