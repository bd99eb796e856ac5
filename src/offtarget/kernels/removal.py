"""Take a subspace out of activations."""

from torch import Tensor

LARGEST_KERNEL_RANK = 8


def remove(
    hidden: Tensor, basis: Tensor, strength: float | Tensor, centre: Tensor | None = None
) -> Tensor:
    """`h - strength * (h . q - centre) q` for each orthonormal column `q`, in fp32 and cast back.

    hidden: [..., width]; basis: [width, rank]; centre: [rank]. Differentiable in all three.
    """
    full = hidden.float()
    result = full
    # Products and sums in place of a matrix product, which a global switch could turn into TF32.
    for index, direction in enumerate(basis.float().unbind(1)):
        along = (full * direction).sum(-1, keepdim=True)
        result = (
            result - strength * (along if centre is None else along - centre[index]) * direction
        )
    return result.to(hidden.dtype)


def remove_masked(
    hidden: Tensor, mask: Tensor, basis: Tensor, strength: float, centre: Tensor | None = None
) -> Tensor:
    """`remove` where `mask` [...] is true. It never waits for the device."""
    plain = basis.requires_grad or basis.shape[1] > LARGEST_KERNEL_RANK or centre is not None
    if hidden.is_cuda and not plain:
        from offtarget.kernels import removal_triton

        return removal_triton.remove_masked(hidden, mask, basis, strength)
    return remove(hidden, basis, strength, centre).where(mask[..., None], hidden)
