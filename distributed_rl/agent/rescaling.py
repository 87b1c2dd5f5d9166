"""Invertible value rescaling (Pohlen et al. 2018), with R2D2's ε (Kapturowski et al. 2019)."""

from torch import Tensor

EPSILON = 1e-3


def squash(value: Tensor) -> Tensor:
    """h(x) = sign(x) (√(|x| + 1) − 1) + ε x"""
    return value / ((value.abs() + 1).sqrt() + 1) + EPSILON * value


def unsquash(squashed: Tensor) -> Tensor:
    """The inverse of h, arranged so that float32 never subtracts two nearly equal numbers."""
    # With u = √(|x| + 1) − 1, |h| = ε u² + (1 + 2ε) u and |x| = u (u + 2).
    slope = 1 + 2 * EPSILON
    signed_u = 2 * squashed / (slope + (slope**2 + 4 * EPSILON * squashed.abs()).sqrt())
    return signed_u * (signed_u.abs() + 2)
