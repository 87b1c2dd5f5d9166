"""What a set of games looks like to a network, and how to open one of them."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import gymnasium
import numpy as np

from distributed_rl import games
from distributed_rl.config.env import EnvConfig
from distributed_rl.envs import gym
from distributed_rl.envs.atari import JOYSTICK_ACTIONS, AtariVector
from distributed_rl.envs.gym import GymGame
from distributed_rl.envs.gym_vector import GymVectorEnv
from distributed_rl.envs.observations import Part
from distributed_rl.envs.single import AtariGame, SerialVectorEnv
from distributed_rl.envs.vector import VectorEnv
from distributed_rl.errors import InputError

Game = AtariGame | GymGame

_remembered: ContextVar[dict | None] = ContextVar("specs", default=None)


@dataclasses.dataclass(frozen=True)
class Spec:
    """An observation is [stack, *frame_shape], oldest first, zeros before an episode's start."""

    frame_shape: tuple[int, ...]
    """[channels, height, width] of uint8 pixels, [features] of float32, or the bytes of `parts`."""
    stack: int
    actions: int
    atari: bool
    parts: tuple[Part, ...] = ()
    """Empty for a frame that is one plain image or vector."""
    discrete: bool = dataclasses.field(default=False, compare=False)
    """Whether a frame is one `Discrete` state. To a network, that is a vector like any other."""

    def __str__(self) -> str:
        kind = "Atari frames" if self.atari else "frames" if self.pixels else "vectors"
        frame = f"({', '.join(map(str, self.parts))})"
        frame = frame if self.parts else f"{kind} of {list(self.frame_shape)}"
        return f"{self.stack} × {frame} and {self.actions} actions"

    @property
    def pixels(self) -> bool:
        """Whether it has an image."""
        return len(self.frame_shape) == 3 or any(part.kind == "image" for part in self.parts)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self.pixels or self.parts else np.float32)

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.frame_shape) * self.dtype.itemsize

    def sees_as(self, other: "Spec") -> bool:
        return (self.frame_shape, self.atari, self.parts) == (
            other.frame_shape,
            other.atari,
            other.parts,
        )


@contextlib.contextmanager
def describing_once() -> Iterator[None]:
    """In the block, `describe` makes each environment once: a simulator may be slow to start.

    No longer than that, since in a notebook its code may change under the same name.
    """
    outer = _remembered.get()
    token = _remembered.set({} if outer is None else outer)
    try:
        yield
    finally:
        _remembered.reset(token)


def describe(names: Sequence[str], protocol: EnvConfig, like: Spec | None = None) -> Spec:
    """The spec of one network for all these games. Refuses games that cannot share one.

    A checkpoint's network goes on seeing as it was trained to, stacked and flattened `like` that.
    """
    known = _remembered.get()
    specs = []
    known = {} if known is None else known
    for game in names:
        key = (game, protocol.model_dump_json(), like)
        if key not in known:
            known[key] = _describe_one(game, protocol, like)
        specs.append(known[key])
    for game, spec in zip(names, specs, strict=True):
        if not spec.sees_as(specs[0]):
            raise InputError(
                f"{names[0]} and {game} cannot share a network: they have {specs[0]}, and {spec}"
            )
    return max(specs, key=lambda spec: spec.actions)


def _describe_one(game: str, protocol: EnvConfig, like: Spec | None) -> Spec:
    games.check(game)
    if games.is_atari(game):
        if protocol.kwargs or protocol.wrappers:
            raise InputError(f"env.kwargs and env.wrappers are not for Atari games, such as {game}")
        screen = (1 if protocol.grayscale else 3, protocol.screen_size, protocol.screen_size)
        return Spec(screen, protocol.image_stack, JOYSTICK_ACTIONS, atari=True)
    in_parts = like is None or bool(like.parts)
    with contextlib.closing(GymGame(game, protocol, seed=0, in_parts=in_parts)) as env:
        shape = env.encoder.frame_shape
        is_one_image = len(shape) == 3 and shape[0] in (1, 3)  # other channels are often a stack
        is_stacked = gym.is_wrapped_in(env.env, gymnasium.wrappers.FrameStackObservation)
        stack = protocol.image_stack if is_one_image and not is_stacked else protocol.frame_stack
        return Spec(
            shape,
            like.stack if like else stack or 1,
            len(env.actions),
            atari=False,
            parts=env.encoder.parts,
            discrete=isinstance(env.env.observation_space, gymnasium.spaces.Discrete),
        )


def open_vector_env(
    game: str,
    protocol: EnvConfig,
    spec: Spec,
    seeds: np.ndarray,
    threads: int = 0,
    overlap: bool = False,
) -> VectorEnv:
    """One environment of `game` for each seed, each below 2**31.

    With `threads`, Atari games step in the background, on ale-py's pool, which has no modes.
    With `overlap`, other environments do, on a thread each.
    """
    if not spec.atari:
        opener = functools.partial(open_gym_game, game, protocol, spec)
        return GymVectorEnv(opener, seeds.tolist(), overlap)
    if threads and not games.split(game)[1]:
        return AtariVector(game, protocol, seeds, threads)
    return SerialVectorEnv([AtariGame(game, protocol, int(seed)) for seed in seeds])


def open_game(game: str, protocol: EnvConfig, spec: Spec, seed: int, filming: bool = False) -> Game:
    if spec.atari:
        return AtariGame(game, protocol, seed, filming)
    return open_gym_game(game, protocol, spec, seed, filming)


def open_gym_game(
    game: str, protocol: EnvConfig, spec: Spec, seed: int, filming: bool = False
) -> GymGame:
    return GymGame(game, protocol, seed, spec.actions, bool(spec.parts), filming)


def check_playable(game: str, protocol: EnvConfig, spec: Spec) -> None:
    """Refuses a game that a network built for `spec` cannot play."""
    own = _describe_one(game, protocol, like=spec)
    if not own.sees_as(spec) or own.actions > spec.actions:
        raise InputError(f"the checkpoint cannot play {game}: it has {spec}, not {own}")
