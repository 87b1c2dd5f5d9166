"""The interface that every batch of environments has."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

Step = tuple[np.ndarray, float, bool, bool]
"""Of one environment: the frame, the raw change in score, terminated and truncated."""


class Tick(NamedTuple):
    """What each environment of a batch shows after one call. Every field is [envs, ...]."""

    frame: np.ndarray
    reward: np.ndarray
    """The raw change in score."""
    terminated: np.ndarray
    truncated: np.ndarray
    life_lost: np.ndarray
    # Only Gymnasium environments have the rest.
    legal: np.ndarray | None = None
    """[envs, actions]: the outputs that may be played at this frame."""
    info: np.ndarray | None = None
    """Where an episode has ended, a dictionary of the numbers in its `info`."""
    error: np.ndarray | None = None
    """None, or what the environment raised. Its episode is then lost, and a new one has begun."""

    @staticmethod
    def join(ticks: Sequence["Tick"]) -> "Tick":
        fields = (each for each in zip(*ticks, strict=True) if each[0] is not None)
        return Tick(*map(np.concatenate, fields)) if ticks[1:] else ticks[0]


class VectorEnv(Protocol):
    """Several environments of one game, stepped together.

    The first `recv` gives the first frames; after it, `send` and `recv` alternate. An environment
    whose episode ends shows its last frame, then ignores the next action and shows the first frame
    of a new episode. That call is not a step.
    """

    legal: np.ndarray
    """Which of the network's outputs are actions in this game: bool [actions]."""

    def send(self, actions: np.ndarray) -> None:
        """Starts a step with the given network outputs, [envs]."""

    def recv(self) -> Tick:
        """Waits for the step to finish."""


def first_tick(frames: np.ndarray) -> Tick:
    no = np.zeros(len(frames), bool)
    return Tick(frames, np.zeros(len(frames)), no, no, no)
