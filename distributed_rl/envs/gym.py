"""One Gymnasium environment, with its arguments and wrappers, checked at every step."""

import math
import numbers
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from distributed_rl import games
from distributed_rl.config.env import EnvConfig
from distributed_rl.envs.actions import Actions
from distributed_rl.envs.observations import MASK_KEY, Encoder
from distributed_rl.envs.vector import Step
from distributed_rl.errors import BadDataError, InputError, blamed_on

MAX_INFO_KEYS = 100
_NUMBERS = (float, int)


def make(game: str, protocol: EnvConfig, **options: Any) -> gymnasium.Env:
    """Cut off after `env.max_frames` steps, unless it has a time limit of its own."""
    registration = games.registration(game)
    arguments = protocol.arguments  # copies, which it may change
    given = f" with env.kwargs={protocol.kwargs!s:.200}" if protocol.kwargs else ""
    with blamed_on(f"cannot make {game}{given}"):
        options = {"disable_env_checker": True} | arguments["kwargs"] | options
        env = gymnasium.make(registration, **options)
    for wrapper in arguments["wrappers"]:
        [(name, own)] = [(wrapper, {})] if isinstance(wrapper, str) else wrapper.items()
        with blamed_on(f"env.wrappers: cannot wrap {game} in {name}"):
            env = pkgutil.resolve_name(name)(env, **own)
            if not isinstance(env, gymnasium.Env):
                raise TypeError(f"it gives a {type(env).__name__}, not an environment")
    return limited(env, protocol.max_frames)


def limited(env: gymnasium.Env, max_steps: int) -> gymnasium.Env:
    has_limit = is_wrapped_in(env, gymnasium.wrappers.TimeLimit)
    return env if has_limit else gymnasium.wrappers.TimeLimit(env, max_steps)


def is_wrapped_in(env: gymnasium.Env, wrapper: type) -> bool:
    if not isinstance(env, gymnasium.Wrapper):
        return False
    return isinstance(env, wrapper) or is_wrapped_in(env.env, wrapper)


class GymGame:
    """A Gymnasium environment with the methods of an `AtariGame`.

    A reward, an observation or a mask that nothing can be learned from raises `BadDataError`.
    """

    def __init__(
        self,
        game: str,
        protocol: EnvConfig,
        seed: int,
        outputs: int = 0,
        in_parts: bool = True,
        filming: bool = False,
    ) -> None:
        """`outputs` is the network's, where other games have more actions than this one."""
        self.name = game
        self.env = make(game, protocol, **{"render_mode": "rgb_array"} if filming else {})
        try:
            self.actions = Actions(self.env.action_space)
            self.encoder = Encoder(self.env.observation_space, in_parts)
        except (InputError, AttributeError) as error:
            self.env.close()
            raise InputError(f"cannot play {game}: {error}") from None
        self.names = dict(enumerate(map(str, self.actions.choices)))
        self.every_action = np.arange(outputs or len(self.actions)) < len(self.actions)
        self.legal = self.every_action
        """The outputs that may be played now. The array is replaced, and never changed."""
        self.mask_source: str | None = None
        """Where the last mask came from."""
        self.info: dict[str, float] = {}
        """The numbers in the `info` of the last episode's last step."""
        has_method = self.env.has_wrapper_attr("action_masks")
        self._action_masks = self.env.get_wrapper_attr("action_masks") if has_method else None
        self._seed: int | None = seed
        self._steps = 0

    def reset(self) -> np.ndarray:
        seed = self._seed
        self._seed = None
        self._steps = 0
        observation, info = self.env.reset(seed=seed)
        try:
            frame = self.encoder(observation)
            self._read_mask(observation, info, is_over=False)
        except InputError as error:
            raise self._bad_data(error) from None
        return frame

    def step(self, action: int) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(self.actions[action])
        self._steps += 1
        terminated = bool(terminated)
        truncated = bool(truncated)
        try:
            frame = self.encoder(observation)
            reward = _reward(reward)
            if terminated:  # nothing is played or bootstrapped from here
                self.legal = self.every_action
            else:
                terminated = not self._read_mask(observation, info, is_over=truncated)
        except InputError as error:
            raise self._bad_data(error) from None
        if terminated or truncated:
            self.info = dict(sorted(_numbers(info, ""))[:MAX_INFO_KEYS]) if info else {}
        return frame, reward, terminated, truncated

    def image(self) -> np.ndarray:
        return np.asarray(self.env.render())

    def close(self) -> None:
        self.env.close()

    def _read_mask(self, observation: Any, info: Any, is_over: bool) -> bool:
        """Sets `legal`. Returns whether there is a legal action, as only an ending may lack."""
        self.legal = self.every_action
        if self.encoder.has_mask:
            self.mask_source = f'observation["{MASK_KEY}"]'
            mask = observation[MASK_KEY]
        elif info and info.get(MASK_KEY) is not None:
            self.mask_source = f'info["{MASK_KEY}"]'
            mask = info[MASK_KEY]
        elif self._action_masks is not None:
            self.mask_source, mask = "action_masks()", self._action_masks()
        else:
            return True
        legal = self.actions.legal(mask)
        if len(legal) < len(self.legal):
            legal = np.pad(legal, (0, len(self.legal) - len(legal)))
        if np.count_nonzero(legal):
            self.legal = legal
        elif not is_over:
            raise InputError(f"no legal action in {self.mask_source}, though the episode goes on")
        return self.legal is legal

    def _bad_data(self, error: InputError) -> BadDataError:
        return BadDataError(f"at step {self._steps:,} of an episode, {self.name} gave {error}")


def _reward(given: Any) -> float:
    try:
        reward = float(given if isinstance(given, _NUMBERS) else np.asarray(given).item())
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"a reward that is not one number: {given!r:.80}") from None
    if not abs(reward) < 1e38:  # replay holds float32
        raise InputError(f"a reward of {reward}")
    return reward


def _numbers(info: Any, prefix: str) -> Iterator[tuple[str, float]]:
    """The finite numbers in it. Those of an inner dictionary are named `outer/inner`."""
    for key, value in info.items() if isinstance(info, Mapping) else ():
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, numbers.Real) and math.isfinite(value):
            yield f"{prefix}{key}", float(value)
        elif prefix.count("/") < 2:
            yield from _numbers(value, f"{prefix}{key}/")
