"""What a set of games looks like to a network, and how to open one of them."""

import dataclasses
import math
from collections.abc import Sequence

import gymnasium
import numpy as np

from distributed_rl import games
from distributed_rl.config.env import EnvConfig
from distributed_rl.envs import gym
from distributed_rl.envs.atari import JOYSTICK_MOVES, AtariBatch
from distributed_rl.envs.batch import EnvBatch
from distributed_rl.envs.single import AtariGame, Game, GymGame, SerialBatch
from distributed_rl.errors import InputError


@dataclasses.dataclass(frozen=True)
class Spec:
    """An observation is [stack, *frame_shape], oldest first, zeros before an episode's start."""

    frame_shape: tuple[int, ...]
    """[channels, height, width] of uint8 pixels, or [features] of float32."""
    stack: int
    actions: int
    atari: bool

    def __str__(self) -> str:
        kind = "Atari frames" if self.atari else "frames" if self.pixels else "vectors"
        return f"{self.stack} × {kind} of {list(self.frame_shape)} and {self.actions} actions"

    @property
    def pixels(self) -> bool:
        return len(self.frame_shape) == 3

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self.pixels else np.float32)

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.frame_shape) * self.dtype.itemsize


def describe(names: Sequence[str], protocol: EnvConfig) -> Spec:
    """The spec of one network for all these games. Refuses games that cannot share one."""
    specs = [_describe_one(game, protocol) for game in names]
    for game, spec in zip(names, specs, strict=True):
        if (spec.frame_shape, spec.atari) != (specs[0].frame_shape, specs[0].atari):
            raise InputError(
                f"{names[0]} and {game} cannot share a network: their observations are "
                f"{specs[0].frame_shape} and {spec.frame_shape}"
            )
    return max(specs, key=lambda spec: spec.actions)


def _describe_one(game: str, protocol: EnvConfig) -> Spec:
    games.check(game)
    if games.is_atari(game):
        shape = (1 if protocol.grayscale else 3, protocol.screen_size, protocol.screen_size)
        return Spec(shape, protocol.frame_stack, JOYSTICK_MOVES, atari=True)
    with gym.make(game, protocol.max_frames) as env:
        assert isinstance(env.action_space, gymnasium.spaces.Discrete)
        frame = gym.frame_encoder(env.observation_space)(env.observation_space.sample())
        actions = int(env.action_space.n)
    return Spec(frame.shape, protocol.frame_stack if frame.ndim == 3 else 1, actions, atari=False)


def open_batch(
    game: str, protocol: EnvConfig, spec: Spec, seeds: np.ndarray, threads: int = 0
) -> EnvBatch:
    """One environment of `game` for each seed, each below 2**31.

    With `threads`, Atari games step in the background, on ale-py's pool, which has no modes.
    """
    if threads and spec.atari and not games.split(game)[1]:
        return AtariBatch(game, protocol, seeds, threads)
    return SerialBatch([open_game(game, protocol, spec, int(seed)) for seed in seeds])


def open_game(game: str, protocol: EnvConfig, spec: Spec, seed: int, filming: bool = False) -> Game:
    if spec.atari:
        return AtariGame(game, protocol, seed, filming)
    return GymGame(game, protocol, seed, spec.actions, filming)


def check_playable(game: str, protocol: EnvConfig, spec: Spec) -> None:
    """Refuses a game that a network built for `spec` cannot play."""
    own = _describe_one(game, protocol)
    if (own.frame_shape, own.atari) != (spec.frame_shape, spec.atari) or own.actions > spec.actions:
        raise InputError(f"the checkpoint cannot play {game}: it has {spec}, not {own}")


def registrations(names: Sequence[str]) -> dict[str, gymnasium.envs.registration.EnvSpec]:
    """Registry entries for other processes, which never ran the script that registered them."""
    return {game: gymnasium.registry[game] for game in names if game in gymnasium.registry}
