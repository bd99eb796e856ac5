"""Each Triton kernel against its reference: on the GPU if there is one, and else interpreted."""

import pytest
import torch
from helpers import close

from offtarget.kernels import delta_rule, logprobs, lora, nucleus, packed, removal

pytest.importorskip("triton")
from offtarget.kernels import nucleus_triton, removal_triton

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


@each_dtype
@pytest.mark.parametrize("top_p", [1e-3, 0.95, 1.0])
@pytest.mark.parametrize(("size", "mean"), [(7, -30), (9_000, 0)])
def test_the_nucleus_needs_no_sort(size, mean, top_p, dtype):
    # Rounding makes ties, which must all be kept or all be dropped.
    logits = (3 * random(6, size, dtype=dtype)).round() + mean
    uniforms = torch.tensor([1 - 1e-16, 0, 0.2, 0.5, 0.77, 0.99], dtype=torch.float64).to(DEVICE)
    inputs = uniforms, torch.tensor([-1, -1, 3, -1, -1, -1]).to(DEVICE), 0.7, top_p
    ours, plain = (each.choose(logits, *inputs) for each in (nucleus_triton, nucleus))
    assert torch.equal(ours[0][1:], plain[0][1:]) and ours[0][2] == 3
    torch.testing.assert_close(ours[1][1:], plain[1][1:], atol=1e-4, rtol=1e-5)
    assert ours[1][0].isfinite()
    token, logprob = nucleus_triton.choose(logits[:1] * torch.nan, *inputs)
    assert 0 <= token[0] < size and logprob.isnan()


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


@each_dtype
def test_projections_with_loras_in_values_and_gradients(dtype):
    inputs, shapes = random(9, 24, dtype=dtype).requires_grad_(), [(40, 4, 1.0), (7, 2, 0.5)]
    parts = [
        lora.Adapted(random(n, 24, dtype=dtype), random(rank, 24), random(n, rank), scale)
        for n, rank, scale in shapes
    ]
    leaves = [inputs, *(half.requires_grad_() for part in parts for half in part[1:3])]
    ours, probe = torch.cat(lora.project(inputs, parts), 1).float(), random(9, 47)
    plain = inputs.float() @ torch.cat([w + scale * up @ down for w, down, up, scale in parts]).T
    assert close(ours, plain, TOLERANCES[dtype])
    gradients = [torch.autograd.grad(out, leaves, probe) for out in (ours, plain)]
    assert all(close(*pair, TOLERANCES[dtype]) for pair in zip(*gradients, strict=True))


def token_by_token(query, key, value, decay, rate, texts):
    query, key = (each.float().repeat_interleave(2, 1)[:, :, None] for each in (query, key))
    outputs, states = [], []
    for tokens in torch.arange(len(query)).split(texts.lengths):
        state = query.new_zeros(value.shape[1], key.shape[-1], value.shape[-1])
        for t in tokens.tolist():
            state = state * decay[t, :, None, None].exp()
            missing = value[t, :, None] - key[t] @ state
            state = state + rate[t, :, None, None] * key[t].mT * missing
            outputs.append((query[t] @ state)[:, 0] * key.shape[-1] ** -0.5)
        states.append(state)
    return torch.stack(outputs), torch.stack(states)


@each_dtype
def test_the_chunked_delta_rule_equals_the_recurrence_and_replays(dtype):
    key_heads, size = (16, 128) if dtype == torch.bfloat16 else (2, 8)
    texts, heads = delta_rule.Texts.of([130, 1, 64, 5], DEVICE), 2 * key_heads
    query, key = torch.nn.functional.normalize(random(2, 200, key_heads, size, dtype=dtype), dim=-1)
    gates = -random(200, heads).exp() / 20, random(200, heads).sigmoid()
    inputs = [
        x.clone().requires_grad_()
        for x in (query, key, random(200, heads, size, dtype=dtype), *gates)
    ]
    (ours, states), (again, _) = (delta_rule.chunked(*inputs, texts) for _ in range(2))
    (plain, plain_states), probe = token_by_token(*inputs, texts), random(200, heads, size)
    assert close(ours, plain, TOLERANCES[dtype]) and close(states, plain_states, TOLERANCES[dtype])
    first, second, exact = (
        torch.autograd.grad(out.float(), inputs, probe) for out in (ours, again, plain)
    )
    assert all(close(*pair, 2 * TOLERANCES[dtype]) for pair in zip(first, exact, strict=True))
    assert all(map(torch.equal, first, second))
