"""Each Triton kernel against its reference: on the GPU if there is one, and else interpreted."""

import functools

import pytest
import torch
from helpers import close

from offtarget.kernels import delta_rule, logprobs, lora, nucleus, packed, pointwise, removal

pytest.importorskip("triton")
from offtarget.kernels import nucleus_triton, packed_triton, pointwise_triton, removal_triton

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

    ours = logprobs.token_logprobs(head, hidden, tokens, 0.7, True, keep_logits=size == 50)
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


@pytest.mark.parametrize(
    ("heads", "key_heads", "size"),
    [
        (3, 1, 16),
        *(pytest.param(*each, marks=on_gpu) for each in [(9, 3, 64), (32, 8, 128), (16, 4, 256)]),
    ],
)
def test_tiled_attention_equals_the_square_mask_and_replays(heads, key_heads, size, monkeypatch):
    monkeypatch.setattr(packed_triton, "_LONGEST_SWEEP", 100)
    counts, dtype = (heads, key_heads, key_heads), list(TOLERANCES)[-1]
    inputs = [random(297, count, size, dtype=dtype).requires_grad_() for count in counts]
    ours, again = (packed_triton.Tiled(GROUPS, DEVICE)(*inputs, 0.1).float() for _ in range(2))
    plain = packed.Masked.of(GROUPS, DEVICE, torch.float32)(*(x.float() for x in inputs), 0.1)
    assert close(ours, plain, TOLERANCES[dtype])
    probe = random(297, heads, size)
    first, second, exact = (torch.autograd.grad(x, inputs, probe) for x in (ours, again, plain))
    assert all(close(*pair, TOLERANCES[dtype]) for pair in zip(first, exact, strict=True))
    assert all(map(torch.equal, first, second))


def test_a_wide_projection_keeps_what_bf16_would_round_away():
    inputs, weight = random(9, 64).requires_grad_(), random(40, 64, dtype=torch.bfloat16)
    leaves = (
        inputs,
        weight.requires_grad_(),
        *(random(*s).requires_grad_() for s in [(4, 64), (40, 4)]),
    )
    ours = lora.project_wide(inputs, weight, lora.Adapted(*leaves[1:], 0.5))
    plain, probe = inputs @ (weight + 0.5 * leaves[3] @ leaves[2]).T, random(9, 40)
    assert close(ours, plain, 2e-5)
    gradients = [torch.autograd.grad(out, leaves, probe) for out in (ours, plain)]
    assert all(close(*pair, 1e-2) for pair in zip(*gradients, strict=True))


@each_dtype
def test_projections_with_loras_in_values_and_gradients(dtype):
    inputs, shapes = random(9, 24, dtype=dtype).requires_grad_(), [(40, 4, 1.0), (7, 2, 0.5)]
    loras = [
        lora.Adapted(random(n, 24, dtype=dtype), random(rank, 24), random(n, rank), scale)
        for n, rank, scale in shapes
    ]
    leaves = [inputs, *(half.requires_grad_() for each in loras for half in each[1:3])]
    weights, downs, ups, scales = zip(*loras, strict=True)
    stacked = lora.Stacked(
        torch.cat(weights),
        torch.cat(downs).detach().to(dtype),
        torch.block_diag(*map(torch.mul, ups, scales)).detach().to(dtype),
        list(map(lora.Part, loras, [slice(40), slice(40, 47)], [slice(4), slice(4, 6)])),
    )
    ours, probe = lora.project(inputs, stacked).float(), random(9, 47)
    plain = inputs.float() @ torch.cat([w + scale * up @ down for w, down, up, scale in loras]).T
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
    key_heads, size = (16, 128) if DEVICE.type == "cuda" else (2, 8)
    # On a GPU fp32 is multiplied in TF32, and its gradient in bf16.
    tolerance = max(TOLERANCES[dtype], 3e-3 * (DEVICE.type == "cuda"))
    texts, heads = delta_rule.Texts.of([130, 1, 64, 5], DEVICE), 2 * key_heads
    query, key = torch.nn.functional.normalize(random(2, 200, key_heads, size, dtype=dtype), dim=-1)
    gates = -random(200, heads).exp() / 20, random(200, heads).sigmoid()
    inputs = [
        x.clone().requires_grad_()
        for x in (query, key, random(200, heads, size, dtype=dtype), *gates)
    ]
    (ours, states), (again, _) = (delta_rule.chunked(*inputs, texts) for _ in range(2))
    (plain, plain_states), probe = token_by_token(*inputs, texts), random(200, heads, size)
    assert close(ours, plain, tolerance) and close(states, plain_states, tolerance)
    first, second, exact = (
        torch.autograd.grad(out.float(), inputs, probe) for out in (ours, again, plain)
    )
    assert all(
        close(*pair, 2 * max(TOLERANCES.values())) for pair in zip(first, exact, strict=True)
    )
    assert all(map(torch.equal, first, second))


@each_dtype
@pytest.mark.parametrize(
    ("heads", "size", "pairs", "normed"),
    [(3, 16, 2, True), (3, 64, 32, False), (8, 128, 64, True), (4, 256, 32, True)],
)
def test_the_rotation_in_values_and_gradients(heads, size, pairs, normed, dtype):
    inputs = random(7, heads, 2 * size, dtype=dtype)[..., :size].requires_grad_()
    constants = random(7, size), random(7, size), random(size) if normed else None, 0.1, pairs
    ours, plain = (each.rotate(inputs, *constants) for each in (pointwise_triton, pointwise))
    assert close(ours, plain, TOLERANCES[dtype])
    probe = random(7, heads, size, dtype=dtype)
    gradients = [torch.autograd.grad(out, inputs, probe)[0] for out in (ours, plain)]
    assert close(*gradients, TOLERANCES[dtype])


def part(tokens, *shape, dtype):
    """The first half of the last axis, as a projection's parts are cut from a joined one."""
    return random(tokens, *shape[:-1], 2 * shape[-1], dtype=dtype)[
        ..., : shape[-1]
    ].requires_grad_()


def arguments_of(name, tokens, width, heads, size, dtype):
    rows = functools.partial(part, tokens, dtype=dtype)
    positions, taps = (
        torch.arange(tokens).to(DEVICE) % 7,
        random(4, 2 * heads * size).chunk(2, 1)[1],
    )
    return {
        "add_and_norm": (part(tokens, width, dtype=torch.float32), rows(width), random(width), 0.1),
        "swiglu": (rows(2 * width),),
        "gated": (rows(heads, size), rows(heads, size)),
        "normed_and_gated": (rows(heads, size), rows(heads, size), random(size), 0.1),
        "convolved": (rows(heads * size), positions, taps, size, False),
        "convolved to unit": (rows(heads * size), positions, taps, size, True),
    }[name]


@each_dtype
@pytest.mark.parametrize(
    "sizes", [(19, 150, 3, 8), pytest.param((165, 2560, 16, 128), marks=on_gpu)], ids=str
)
@pytest.mark.parametrize(
    "name",
    ["add_and_norm", "swiglu", "gated", "normed_and_gated", "convolved", "convolved to unit"],
)
def test_a_pointwise_kernel_in_values_and_gradients(name, sizes, dtype):
    arguments, outputs = arguments_of(name, *sizes, dtype), []
    for module in (pointwise_triton, pointwise):
        out = getattr(module, name.split()[0])(*arguments)
        outputs.append(torch.cat(out, 1) if isinstance(out, tuple) else out.float())
    assert close(*outputs, TOLERANCES[dtype])
    leaves = [each for each in arguments if getattr(each, "requires_grad", False)]
    probe = random(*outputs[0].shape)
    gradients = [torch.autograd.grad(out, leaves, probe) for out in outputs]
    assert all(close(*pair, TOLERANCES[dtype]) for pair in zip(*gradients, strict=True))
