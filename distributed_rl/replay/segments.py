"""Cuts play into segments. All episode logic is here, so that sampling is a pure gather."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.replay.returns import n_step_returns

BLANK = -1
"""In `Segments.stacks`, a frame from before the episode's start: all zeros."""
MIN_PRIORITY = 1e-6
"""Added to each TD error, so that every step can be drawn."""
ACTION_MASK = "action_mask"
"""The fact that says which actions are legal at each frame. Atari games have none."""


def frames_per_segment(config: Config, spec: Spec) -> int:
    return spec.stack - 1 + config.burn_in_steps + config.segment_steps + config.learner.n_step


class Segments(NamedTuple):
    """Runs of consecutive slots, one environment each, that need nothing outside themselves."""

    frames: np.ndarray
    """[segments, stack - 1 + any burn-in + slots + n_step, *frame_shape]; packed, of bytes."""
    stacks: np.ndarray
    """[segments, slots, 2, stack]: the frames of the observation, and of the one n steps on."""
    action: np.ndarray
    reward: np.ndarray
    """[segments, slots]: the discounted sum of up to n rewards."""
    discount: np.ndarray
    """[segments, slots]: the weight of the later observation's value; 0 at a true end."""
    priority: np.ndarray
    """[segments, slots]: 0 if the slot is no step (a reset), infinity for "the largest so far"."""
    legal: np.ndarray
    """[segments, actions]: the game's actions. A mask may allow fewer at any one frame."""
    facts: dict[str, np.ndarray]
    """What happened, as it was: arrays of [segments, ...], by name. The fields above are derived
    from them. Those given to `SegmentWriter.observe` have an entry for each of `frames`."""

    @staticmethod
    def join(parts: Sequence["Segments"]) -> "Segments":
        """It has the facts that all of them have."""
        names = [name for name in parts[0].facts if all(name in part.facts for part in parts)]
        facts = {name: np.concatenate([part.facts[name] for part in parts]) for name in names}
        if any(ACTION_MASK in part.facts for part in parts):
            facts[ACTION_MASK] = np.concatenate([part.action_mask for part in parts])
        columns = [part.columns() for part in parts]
        joined = {name: np.concatenate([each[name] for each in columns]) for name in columns[0]}
        return Segments(**joined, facts=facts)

    def take(self, rows: np.ndarray | slice) -> "Segments":
        columns = {name: column[rows] for name, column in self.columns().items()}
        return Segments(**columns, facts={name: fact[rows] for name, fact in self.facts.items()})

    def columns(self) -> dict[str, np.ndarray]:
        """Every field but `facts`."""
        return {name: value for name, value in self._asdict().items() if name != "facts"}

    @property
    def action_mask(self) -> np.ndarray:
        """[segments, frames, actions]"""
        if ACTION_MASK in self.facts:
            return self.facts[ACTION_MASK]
        return np.repeat(self.legal[:, None], self.frames.shape[1], axis=1)

    @property
    def steps(self) -> int:
        return int(np.count_nonzero(self.priority))


class SegmentWriter:
    """The recent past of a batch of environments. Call `observe`, then `act`, for each tick."""

    def __init__(
        self, spec: Spec, legal: np.ndarray, slots: int, n_step: int, gamma: float, burn_in: int = 0
    ) -> None:
        self._legal = legal
        self._slots = slots
        self._n_step = n_step
        self._gamma = gamma
        self._stacked = spec.stack - 1
        self._before = spec.stack - 1 + burn_in
        shape = (len(legal), self._before + slots + n_step)
        self._frames = np.zeros((*shape, *spec.frame_shape), spec.dtype)
        self._ticks = np.zeros(
            shape,
            [
                ("age", np.int64),  # ticks since the episode's first frame
                ("reward", np.float64),  # received on the way to this frame
                ("terminal", bool),  # nothing after this frame counts towards earlier steps
                ("last", bool),  # the episode's last frame, where the action is ignored
                ("action", np.int32),
                ("q_taken", np.float32),
                ("q_best", np.float32),
            ],
        )
        self._facts: dict[str, np.ndarray] = {}
        self._now = self._before
        self._next_age = np.zeros(len(legal), np.int64)

    @property
    def full(self) -> bool:
        return self._now == self._ticks.shape[1]

    @property
    def waiting_ticks(self) -> int:
        """Those that are in no segment's slots yet."""
        return self._now - self._before

    def abandon(self, envs: np.ndarray) -> None:
        """Their last action had no outcome, so its frame is where the episode was cut off."""
        self._ticks["last"][envs, self._now - 1] = True
        self._next_age[envs] = 0
        if "truncated" in self._facts:
            ended = self._facts["terminated"][envs, self._now - 1]
            self._facts["truncated"][envs, self._now - 1] |= ~ended

    def observe(
        self,
        frame: np.ndarray,
        reward: np.ndarray,
        terminal: np.ndarray,
        last: np.ndarray,
        **facts: np.ndarray,
    ) -> np.ndarray:
        """Records a tick and returns the observations to act on, [envs, stack, *frame_shape].

        Each of `facts` is [envs, ...], and is kept beside the frame.
        """
        age = self._next_age
        self._next_age = np.where(last, 0, age + 1)
        tick = self._ticks[:, self._now]
        tick["age"] = age
        tick["reward"] = reward
        tick["terminal"] = terminal
        tick["last"] = last
        self._frames[:, self._now] = frame
        for name, value in facts.items():
            if name not in self._facts:
                self._facts[name] = np.zeros(self._ticks.shape + value.shape[1:], value.dtype)
            self._facts[name][:, self._now] = value
        observation = self._frames[:, self._now - self._stacked : self._now + 1].copy()
        observation[self._is_blank(age)] = 0
        return observation

    def act(self, action: np.ndarray, q: np.ndarray) -> None:
        """Records the actions, [envs], and the Q-values that led to them, [envs, actions]."""
        tick = self._ticks[:, self._now]
        tick["action"] = action
        tick["q_best"] = q.max(1)
        tick["q_taken"] = q[np.arange(len(q)), action]
        self._now += 1

    def cut(self) -> Segments:
        """Once `full`: one segment for each environment, with TD errors as priorities."""
        ticks = self._ticks
        frames = self._frames
        start = self._before + np.arange(self._slots)
        first = ticks[:, start]
        reward, discount, end = n_step_returns(
            ticks["reward"], ticks["terminal"], ticks["last"], start, self._n_step, self._gamma
        )
        env = np.arange(len(ticks))[:, None]
        error = reward + discount * ticks["q_best"][env, end] - first["q_taken"]
        newest = np.stack([np.broadcast_to(start, end.shape), end], axis=-1)
        stacks = self._stacks_ending_at(newest)

        facts = self._facts
        self._now -= self._slots
        self._frames, self._ticks = self._carried_over(frames), self._carried_over(ticks)
        self._facts = {name: self._carried_over(fact) for name, fact in facts.items()}
        return Segments(
            frames,
            stacks,
            np.ascontiguousarray(first["action"]),
            reward.astype(np.float32),
            discount.astype(np.float32),
            np.where(first["last"], 0, np.abs(error) + MIN_PRIORITY).astype(np.float32),
            self._legal,
            facts,
        )

    def _stacks_ending_at(self, newest: np.ndarray) -> np.ndarray:
        """[envs, ...] of frames to [envs, ..., stack]."""
        ages = np.take_along_axis(self._ticks["age"], newest.reshape(len(newest), -1), 1)
        stacks = newest[..., None] + np.arange(-self._stacked, 1)
        stacks[self._is_blank(ages.reshape(newest.shape))] = BLANK
        return stacks.astype(np.int16)

    def _carried_over(self, past: np.ndarray) -> np.ndarray:
        """A new array that starts with the ticks that the next segment shares with this one."""
        fresh = np.empty_like(past)
        fresh[:, : self._now] = past[:, self._slots :]
        return fresh

    def _is_blank(self, age: np.ndarray) -> np.ndarray:
        """Which places of a stack lie before the episode's start, [*age.shape, stack]."""
        return np.arange(self._stacked, -1, -1) > age[..., None]
