"""A checkpoint as a function from observations to actions. It runs on a CPU, without Ray."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space, iterate

from distributed_rl.agent.inference import Inference
from distributed_rl.envs.gym import frame_encoder
from distributed_rl.envs.single import GymGame
from distributed_rl.envs.spec import open_game
from distributed_rl.errors import InputError
from distributed_rl.evaluation.checkpoints import locate, select_game
from distributed_rl.runs import checkpoint as checkpoints
from distributed_rl.runs.checkpoint import Checkpoint

NEAR_TIE = 1e-4
"""Relative to the Q-values: far above what the size of a batch does to float32 rounding."""


class Greedy:
    """Q-values whose best move does not depend on what else is in the batch."""

    def __init__(self, saved: Checkpoint) -> None:
        cpu = torch.device("cpu")
        self._infer = Inference(saved.config, saved.spec, cpu, torch.float32, exploring=False)
        self._infer.load(saved.network)

    def __call__(self, observation: np.ndarray, legal: np.ndarray) -> np.ndarray:
        """[batch, actions], with −∞ where `legal` is false."""
        q = self._infer(observation, legal)
        if len(q) > 1:
            # Sums are ordered by batch size, so a near tie is settled as it would be alone.
            best = q.max(1, keepdims=True)
            rivals = (q >= best - NEAR_TIE * np.maximum(np.abs(best), 0.1)).sum(1)
            for row in np.flatnonzero(rivals > 1):
                q[row] = self._infer(observation[row : row + 1], legal[row : row + 1])[0]
        return q


class _View(NamedTuple):
    """How one game's observations and actions look from a Gymnasium loop."""

    space: Space
    encode: Callable[[Any], np.ndarray]
    legal: np.ndarray
    outputs: list[int]
    first_action: int


class Policy:
    """Call it on one observation for an action, or on a batch for an array of them.

    Pictures come stacked, as from `FrameStackObservation(env, 4, padding_type="zero")`.
    """

    def __init__(self, saved: Checkpoint, game: str | None = None) -> None:
        self.config, self.trained_on = saved.config, saved.trained_on
        self.game = game or (saved.config.games[0] if len(saved.config.games) == 1 else None)
        self._saved, self._greedy = saved, Greedy(saved)
        self._views: dict[str | None, _View] = {}
        if game:
            self._view(game)

    def __call__(self, observation: Any, game: str | None = None) -> Any:
        """The greedy action, numbered as the game's Gymnasium environment numbers it."""
        action = self.q_values(observation, game).argmax(-1)
        action = action + self._view(game or self.game).first_action
        return action if action.ndim else int(action)

    def q_values(self, observation: Any, game: str | None = None) -> np.ndarray:
        """One for each of the game's actions: [actions], or [batch, actions]."""
        view, spec = self._view(game or self.game), self._saved.spec
        space = view.space
        if space.shape is None:  # a Dict or a Tuple
            is_one = _is_one(space, observation)
        else:
            observation = np.asarray(observation)
            is_one = observation.shape == space.shape
            fits = is_one or (observation.ndim > 0 and observation.shape[1:] == space.shape)
            if not fits or (spec.pixels and observation.dtype != np.uint8):
                raise InputError(
                    f"expected a {space.dtype} observation of shape {space.shape}, or a batch of "
                    f"them, not {observation.dtype} of shape {observation.shape}"
                )
        batch = [observation] if is_one else iterate(batch_space(space), observation)
        stacks = np.array(
            [[view.encode(frame) for frame in (each if spec.pixels else [each])] for each in batch]
        )
        q = self._greedy(stacks, np.tile(view.legal, (len(stacks), 1)))[:, view.outputs]
        return q[0] if is_one else q

    def __reduce__(self) -> tuple:
        return Policy, (self._saved, self.game)

    def _view(self, name: str | None) -> _View:
        if name not in self._views:
            self._views[name] = self._open(name)
        return self._views[name]

    def _open(self, name: str | None) -> _View:
        if name is None:
            raise InputError("this checkpoint plays several games; say which, with game=...")
        spec = self._saved.spec
        env = open_game(select_game(name, self._saved), self.config.env, spec, seed=0)
        if isinstance(env, GymGame):
            space, first_action = env.env.observation_space, env.first_action
        else:
            channels, *sides = spec.frame_shape
            shape = sides if channels == 1 else [*sides, channels]
            space, first_action = spaces.Box(0, 255, shape, np.uint8), 0
        env.close()
        stacked = batch_space(space, spec.stack) if spec.pixels else space
        return _View(stacked, frame_encoder(space), env.legal, list(env.names), first_action)


def _is_one(space: Space, observation: Any) -> bool:
    """Whether it is one observation and not a batch, going by its first part."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        first: Any = next(iter(space.spaces)) if isinstance(space, spaces.Dict) else 0
        return _is_one(space[first], observation[first])
    return np.ndim(observation) == len(space.shape or ())


def load_policy(checkpoint: str | Path, game: str | None = None) -> Policy:
    """The greedy policy of a checkpoint, or of a run folder's latest.

    `game` decides which actions there are. It is needed only if the run trained on several games,
    or to play another.
    """
    return Policy(checkpoints.read(locate(checkpoint)), game)
