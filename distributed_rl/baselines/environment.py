"""Opens an environment, and reads its observations as coordinates."""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from distributed_rl import games
from distributed_rl.baselines import problems  # noqa: F401  (registers them)
from distributed_rl.baselines.baseline_config import MAX_EPISODE_STEPS, BaselineConfig
from distributed_rl.config.env import EnvConfig
from distributed_rl.envs import gym
from distributed_rl.errors import InputError

DEFAULT_EPISODE_STEPS = 1000
MAX_STATES = 1_000_000
Coordinates = tuple[float, ...]


def open_env(config: BaselineConfig) -> gymnasium.Env:
    """The environment, under a time limit. An Atari game shows its RAM, under DQN's protocol."""
    games.check(config.env)
    name = config.env
    options = config.env_options
    default_steps = DEFAULT_EPISODE_STEPS
    if games.is_atari(name):
        rom, variant = games.split(name)
        protocol = EnvConfig()
        default_steps = protocol.max_frames // protocol.frame_skip
        options = {
            "obs_type": "ram",
            "frameskip": protocol.frame_skip,
            "repeat_action_probability": protocol.sticky_actions,
            "max_num_frames_per_episode": protocol.max_frames,
            **variant,
            **options,
        }
        name = f"ALE/{rom.title().replace('_', '')}-v5"
        from distributed_rl.envs import atari  # noqa: F401  (registers the games, and quiets them)
    try:
        env = gymnasium.make(
            games.registration(name),
            max_episode_steps=config.max_episode_steps,
            disable_env_checker=True,
            **options,
        )
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"cannot make {name}: {error}") from error
    except Exception as error:
        if not config.env_options:
            raise
        raise InputError(f"{config.env} refused {config.env_kwargs}: {error!r:.200}") from error
    space = env.action_space
    if not isinstance(space, gymnasium.spaces.Discrete):
        kind = "continuous" if isinstance(space, gymnasium.spaces.Box) else "not one of a set"
        raise InputError(f"{name} needs discrete actions, but its are {kind}: {space}")
    return gym.limited(env, default_steps)


def wrappers(env: gymnasium.Env) -> Iterator[gymnasium.Wrapper]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def time_limit(env: gymnasium.Env) -> int:
    limits = [each for each in wrappers(env) if isinstance(each, gymnasium.wrappers.TimeLimit)]
    return int(min([MAX_EPISODE_STEPS, *(limit._max_episode_steps for limit in limits)]))


class RandomStep(NamedTuple):
    observation: Any
    action: int  # counted from 0
    reward: float
    next_observation: Any
    terminated: bool


def random_play(env: Any, steps: int) -> Iterator[RandomStep]:
    """Steps of a uniformly random policy, the same ones each time."""
    first_action = int(env.action_space.start)
    is_over = False
    observation, _ = env.reset(seed=0)
    for action in np.random.default_rng(0).integers(env.action_space.n, size=steps).tolist():
        if is_over:
            observation, _ = env.reset()
        next_observation, reward, terminated, truncated, _ = env.step(first_action + action)
        yield RandomStep(observation, action, reward, next_observation, terminated)
        observation = next_observation
        is_over = terminated or truncated


class _Axes(NamedTuple):
    low: list[float]
    high: list[float]
    whole: bool
    read: Callable[[Any], Coordinates]


def _axes(space: Any) -> _Axes:
    def flat(values: Any) -> Any:
        return tuple(np.asarray(values).ravel().tolist())

    if isinstance(space, spaces.Discrete):
        return _Axes([space.start], [space.start + space.n - 1], True, lambda value: (int(value),))
    if isinstance(space, spaces.MultiDiscrete):
        return _Axes(flat(space.start), flat(space.start + space.nvec - 1), True, flat)
    if isinstance(space, spaces.MultiBinary):
        size = math.prod(space.shape)
        return _Axes([0] * size, [1] * size, True, flat)
    if isinstance(space, spaces.Box):
        return _Axes(flat(space.low), flat(space.high), space.low.dtype.kind != "f", flat)
    if not isinstance(space, spaces.Tuple | spaces.Dict):
        raise InputError(f"observations of {space} are not numbers of a fixed size")
    members: Any = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    parts = {key: _axes(member) for key, member in members}
    return _Axes(
        [low for part in parts.values() for low in part.low],
        [high for part in parts.values() for high in part.high],
        all(part.whole for part in parts.values()),
        lambda value: tuple(chain(*[part.read(value[key]) for key, part in parts.items()])),
    )


def _shape(low: np.ndarray, high: np.ndarray) -> tuple[int, ...]:
    sizes = high - low + 1
    are_few = np.log(sizes).sum() <= np.log(MAX_STATES + 0.5)  # their product could overflow
    return tuple(sizes.astype(int).tolist()) if are_few else ()


class Observations:
    """The range of each coordinate and, where there are few enough, a number for each point."""

    def __init__(self, space: gymnasium.Space) -> None:
        axes = _axes(space)
        self.low = np.array(axes.low, float)
        self.high = np.array(axes.high, float)
        self.whole = axes.whole
        self.read = axes.read
        self.shape = _shape(self.low, self.high) if axes.whole else ()
        """How many values each coordinate has. Empty unless the observations can be numbered."""
        self._numbers: dict[Any, int] = {}

    def points(self) -> np.ndarray:
        """[count, dimensions], in the order of their numbers."""
        return np.indices(self.shape).reshape(len(self.shape), -1).T + self.low

    def number(self, observation: Any) -> int:
        try:
            return self._numbers[observation]
        except KeyError:
            return self._numbers.setdefault(observation, self._place(self.read(observation)))
        except TypeError:  # an array cannot be a key, but its coordinates can
            point = self.read(observation)
            if point not in self._numbers:
                self._numbers[point] = self._place(point)
            return self._numbers[point]

    def _place(self, point: Coordinates) -> int:
        try:
            return int(np.ravel_multi_index(tuple((point - self.low).astype(int)), self.shape))
        except ValueError:
            raise InputError(f"the observation {point} is outside observation_space") from None
