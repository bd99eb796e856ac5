"""Take a subspace out of activations."""

from torch import Tensor

LARGEST_KERNEL_RANK = 8


def remove(hidden: Tensor, basis: Tensor, strength: float | Tensor) -> Tensor:
    """`h - strength * (h . q) q` for each orthonormal column `q`, in fp32 and cast back.

    hidden: [..., width]; basis: [width, rank]. Differentiable in both.
    """
    full = hidden.float()
    result = full
    # Products and sums in place of a matrix product, which a global switch could turn into TF32.
    for direction in basis.float().unbind(1):
        result = result - strength * (full * direction).sum(-1, keepdim=True) * direction
    return result.to(hidden.dtype)


def remove_masked(hidden: Tensor, mask: Tensor, basis: Tensor, strength: float) -> Tensor:
    """`remove` where `mask` [...] is true. It never waits for the device."""
    if hidden.is_cuda and not basis.requires_grad and basis.shape[1] <= LARGEST_KERNEL_RANK:
        from offtarget.kernels import removal_triton

        return removal_triton.remove_masked(hidden, mask, basis, strength)
    return remove(hidden, basis, strength).where(mask[..., None], hidden)
