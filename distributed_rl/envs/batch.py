"""The interface that every batch of environments has."""

from typing import NamedTuple, Protocol

import numpy as np


class Tick(NamedTuple):
    """What each environment of a batch shows after one call. Every field is [envs, ...]."""

    frame: np.ndarray
    reward: np.ndarray
    """The raw change in score."""
    terminated: np.ndarray
    truncated: np.ndarray
    life_lost: np.ndarray


class EnvBatch(Protocol):
    """Several environments of one game, stepped together.

    The first `recv` gives the first frames; after it, `send` and `recv` alternate. An environment
    whose episode ends shows its last frame, then ignores the next action and shows the first frame
    of a new episode. That call is not a step.
    """

    legal: np.ndarray
    """Which of the network's outputs are moves in this game: bool [actions]."""

    def send(self, actions: np.ndarray) -> None:
        """Starts a step with the given network outputs, [envs]."""

    def recv(self) -> Tick:
        """Waits for the step to finish."""


def first_tick(frames: np.ndarray) -> Tick:
    no = np.zeros(len(frames), bool)
    return Tick(frames, np.zeros(len(frames)), no, no, no)
