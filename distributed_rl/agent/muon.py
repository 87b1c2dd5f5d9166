"""Muon (Jordan et al. 2024): momentum whose singular values are evened out.

Two Atari screens are nearly the same, so a few directions hold most of a layer's gradient. Adam
scales each weight alone and leaves that so. Muon learns the faint directions, such as where a ball
is, as fast as the strong ones.

`torch.optim.Muon` takes no convolutions, reads its learning rate on the host, and computes in
bfloat16 even where that is emulated.
"""

import torch
from torch import Tensor

MOMENTUM = 0.95
QUINTIC = (3.4445, -4.7750, 2.0315)  # x → ax + bx³ + cx⁵ raises small values, and none past 1.2
ITERATIONS = 3  # the usual 5 cost more, and learned no faster
ADAM_RMS = 0.2  # the size of Adam's usual step, so that both take one `lr` (Liu et al. 2025)


def direction(gradient: Tensor, momentum: Tensor, dtype: torch.dtype) -> Tensor:
    """The step for a weight of [outputs, ...], to be scaled by −lr. It changes both arguments."""
    momentum.lerp_(gradient, 1 - MOMENTUM)
    ahead = gradient.lerp_(momentum, MOMENTUM)  # Nesterov's
    matrix = orthogonalized(ahead.flatten(1).to(dtype))
    return matrix.mul_(ADAM_RMS * max(matrix.shape) ** 0.5).view(gradient.shape)


def orthogonalized(matrix: Tensor) -> Tensor:
    """Moves the matrix UΣVᵀ towards UVᵀ, by Newton-Schulz iteration."""
    rows, columns = matrix.shape
    if rows > columns:
        return orthogonalized(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    if matrix.dtype == torch.float32 and columns >= 2 * rows:
        # The iterations multiply a wide matrix by small square ones, which are cheaper to multiply
        # together first. In bfloat16 that would round the faint directions away.
        gram = matrix @ matrix.T
        factor = _iterate(gram, torch.eye(rows, device=matrix.device))
        for _ in range(ITERATIONS - 1):
            factor = _iterate(factor @ gram @ factor.T, factor)
        return factor @ matrix
    for _ in range(ITERATIONS):
        matrix = _iterate(matrix @ matrix.T, matrix)
    return matrix


def _iterate(gram: Tensor, matrix: Tensor) -> Tensor:
    """(a + b · gram + c · gram²) · matrix"""
    a, b, c = QUINTIC
    polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
    return torch.addmm(matrix, polynomial, matrix, beta=a)
