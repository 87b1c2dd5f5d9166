"""Sampled transitions, as tensors on a device or as arrays between processes."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch


class Batch(NamedTuple):
    """Every field is [batch, ...]."""

    observation: Any
    action: Any
    reward: Any
    discount: Any
    next_observation: Any
    legal: Any
    """[batch, actions]: those that may be played at `observation`."""
    next_legal: Any
    probability: Any
    """The probability that one draw, over all shards, gives this transition."""
    key: Any
    """Names the transition to its shard, and is never used again for another."""


Rows = Any
"""A `Batch` or, for an agent with memory, `Sequences`."""


def to_numpy(batch: Rows) -> Rows:
    return batch._make(f.cpu().numpy() if torch.is_tensor(f) else f for f in batch)


def take(batch: Rows, rows: np.ndarray | slice) -> Rows:
    return batch._make(field[rows] for field in batch)


def split(batch: Rows, size: int) -> list[Rows]:
    """Tensors, as batches of `size`."""
    return list(map(batch._make, zip(*(field.split(size) for field in batch), strict=True)))


def split_draws(
    count: int, masses: Sequence[float], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """How many of `count` draws each shard gets, and its share: in proportion to its mass."""
    shares = np.array(masses, float) / sum(masses)
    return rng.multinomial(count, shares), shares


def as_tensor(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Without a copy on the CPU. Arrays from Ray are read-only, and we only read them."""
    if array.flags.writeable:
        return torch.from_numpy(array).to(device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array).to(device)
