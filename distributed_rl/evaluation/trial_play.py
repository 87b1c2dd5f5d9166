"""A few steps of random play, as a user's own loop sees them. An export is checked on these."""

import contextlib
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from distributed_rl.config.env import EnvConfig
from distributed_rl.envs.game_view import GameView, stack_axis
from distributed_rl.envs.gym import GymGame
from distributed_rl.envs.observations import MASK_KEY, Path, value_at
from distributed_rl.envs.spec import Game, Spec, open_game
from distributed_rl.errors import blamed_on


class TrialSteps(NamedTuple):
    """Every array is [steps, ...]."""

    observation: dict[Path, np.ndarray]
    action_mask: np.ndarray | None
    """If the environment gives masks beside its observations: as it gives them, but flat."""


class _Witness(gymnasium.Wrapper):
    """Keeps the latest observation and `info` as they were before any encoding."""

    def reset(self, **arguments: Any) -> Any:
        self.observation, self.info = self.env.reset(**arguments)
        return self.observation, self.info

    def step(self, action: Any) -> Any:
        self.observation, *rest, self.info = self.env.step(action)
        return self.observation, *rest, self.info


def play_trial(
    game: str, protocol: EnvConfig, spec: Spec, view: GameView, steps: int
) -> TrialSteps:
    spaces = view.array_spaces()
    axis = stack_axis(protocol, spec)
    rng = np.random.default_rng(0)
    seen: dict[Path, list[np.ndarray]] = {path: [] for path in spaces}
    masks: list[np.ndarray | None] = []
    with (
        blamed_on(f"cannot play {game} to check the model"),
        contextlib.closing(open_game(game, protocol, spec, seed=0)) as env,
    ):
        if isinstance(env, GymGame):
            env.env = _Witness(env.env)
        is_over = True
        while len(masks) < steps:
            if is_over:
                frame = env.reset()
                is_over = False
                stacks = {
                    path: np.zeros((spec.stack, *(space.shape or ())), space.dtype)
                    for path, space in spaces.items()
                }
            else:
                frame, _, *endings = env.step(int(rng.choice(np.flatnonzero(env.legal))))
                is_over = any(endings)
            if is_over:  # nothing is chosen there, and its mask may be empty
                continue
            observation, mask = _as_given(env, frame, view)
            masks.append(mask)
            for path, stack in stacks.items():
                stack[:-1] = stack[1:]
                stack[-1] = np.reshape(value_at(observation, path), stack.shape[1:])
                seen[path].append(stack.copy() if axis else stack[0].copy())
    return TrialSteps({path: np.array(rows) for path, rows in seen.items()}, _joined(masks))


def _as_given(env: Game, frame: np.ndarray, view: GameView) -> tuple[Any, Any]:
    """The latest observation, and any mask that is not a part of it."""
    if not isinstance(env, GymGame):
        return view.encoder.split(frame[None])[0][0], None
    witness = env.env
    assert isinstance(witness, _Witness)
    if view.encoder.has_mask:
        return witness.observation, None
    mask = (witness.info or {}).get(MASK_KEY)
    if mask is None and witness.has_wrapper_attr("action_masks"):
        mask = witness.get_wrapper_attr("action_masks")()
    return witness.observation, None if mask is None else np.concatenate(list(mask), axis=None)


def _joined(masks: list[np.ndarray | None]) -> np.ndarray | None:
    given = [mask for mask in masks if mask is not None]
    if not given:
        return None
    return np.array([np.ones_like(given[0]) if mask is None else mask for mask in masks], bool)
