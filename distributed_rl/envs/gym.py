"""Any Gymnasium environment with discrete actions."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from distributed_rl.config.env import MIN_IMAGE_SIDE
from distributed_rl.errors import InputError


def make(game: str, max_steps: int, **options: Any) -> gymnasium.Env:
    """One environment, cut off after `max_steps` unless it has a time limit of its own."""
    try:
        env = gymnasium.make(game, disable_env_checker=True, **options)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"cannot make {game}: {error}") from error
    if not isinstance(env.action_space, spaces.Discrete):
        kind = "continuous" if isinstance(env.action_space, spaces.Box) else "not one of a set"
        raise InputError(f"{game} needs discrete actions, but its are {kind}: {env.action_space}")
    if env.spec is None or env.spec.max_episode_steps is None:
        env = gymnasium.wrappers.TimeLimit(env, max_steps)
    return env


def frame_encoder(space: gymnasium.Space) -> Callable[[Any], np.ndarray]:
    """Turns an observation into a frame: uint8 [channels, height, width], or a float32 vector."""
    if isinstance(space, spaces.Box) and space.dtype == np.uint8:
        shape = space.shape
        if len(shape) == 2 and min(shape) >= MIN_IMAGE_SIDE:
            return lambda picture: np.asarray(picture, np.uint8)[None]
        if len(shape) == 3 and min(shape[1:]) >= MIN_IMAGE_SIDE:
            return lambda picture: np.asarray(picture, np.uint8)
        if len(shape) == 3 and min(shape[:2]) >= MIN_IMAGE_SIDE:
            return lambda picture: np.moveaxis(np.asarray(picture, np.uint8), -1, 0)
        scale = np.maximum(space.high.ravel(), 1).astype(np.float32)
        return lambda values: np.asarray(values, np.float32).ravel() / scale
    if isinstance(space, spaces.Box):
        return lambda values: np.asarray(values, np.float32).ravel()
    if not space.is_np_flattenable:
        raise InputError(f"observations of {space} have no fixed size")
    return lambda observation: np.asarray(spaces.flatten(space, observation), np.float32)
