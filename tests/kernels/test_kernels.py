import pytest
import torch
from helpers import WIDTH, close, make_removal
from hypothesis import given
from hypothesis import strategies as st

from offtarget.kernels import logprobs
from offtarget.kernels.removal import remove


@given(rank=st.integers(1, 8), strength=st.floats(-2, 2), seed=st.integers(0, 99))
def test_removal_is_the_projection_in_values_and_gradients(rank, strength, seed):
    torch.manual_seed(seed)
    hidden, probe = torch.randn(5, WIDTH, requires_grad=True), torch.randn(5, WIDTH)
    basis = make_removal(rank).basis.requires_grad_()
    ours, plain = remove(hidden, basis, strength), hidden - strength * hidden @ basis @ basis.T
    torch.testing.assert_close(ours, plain)
    gradients = [torch.autograd.grad(out, [hidden, basis], probe) for out in (ours, plain)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_removal_works_in_fp32_and_casts_back():
    hidden, basis = torch.randn(5, WIDTH).bfloat16(), make_removal().basis
    assert torch.equal(remove(hidden, basis, 1.0), remove(hidden.float(), basis, 1.0).bfloat16())
    assert torch.equal(remove(hidden, basis, 0.0), hidden)


@pytest.mark.parametrize("rows", [3, 4, 11])
def test_chunks_equal_full_logits_in_values_and_gradients(rows, monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_ROWS", 4)
    torch.manual_seed(0)
    head, targets = torch.nn.Linear(WIDTH, 50), torch.randint(50, [rows])
    hidden, other = torch.randn(rows, WIDTH, requires_grad=True), torch.randn(rows, WIDTH)
    categorical = torch.distributions.Categorical
    for ours, plain in (
        (
            logprobs.token_logprobs(head, hidden, targets, 0.7),
            categorical(logits=head(hidden) / 0.7).log_prob(targets),
        ),
        (
            logprobs.token_kl(head, other, hidden),
            torch.distributions.kl_divergence(
                categorical(logits=head(other)), categorical(logits=head(hidden))
            ),
        ),
    ):
        assert close(ours, plain)
        gradients = [torch.autograd.grad(out.sum(), [hidden, head.weight]) for out in (ours, plain)]
        assert all(map(close, *gradients))
