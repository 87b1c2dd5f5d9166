"""Replay for an agent with memory (Kapturowski et al. 2019), in the same segments.

A segment's slots hold several sequences, which overlap and share their frames. Each step belongs to
the last sequence that starts at or before it, and carries that sequence's priority. A draw picks a
step, as for any agent, and takes its whole sequence.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.replay.segments import ACTION_MASK, MIN_PRIORITY, Segments, SegmentWriter
from distributed_rl.replay.shard import Shard

STATE = "state"
"""The fact that holds the LSTM's state before each sequence's burn-in."""
LARGEST_ERROR_SHARE = 0.9  # η


class Sequences(NamedTuple):
    """Every field is [sequences, ...]. A sequence may run over the end of an episode."""

    observation: Any
    """[sequences, burn-in + steps + n_step, ...], as are the next four."""
    legal: Any
    first: Any
    previous_action: Any
    previous_reward: Any
    state: Any
    action: Any
    """[sequences, steps], as are the next four."""
    reward: Any
    discount: Any
    later: Any
    """The observation to bootstrap from, counted from the end of the burn-in."""
    is_step: Any
    """False where an episode has ended, and the next observation is of another."""
    probability: Any
    key: Any


def mixed_priority(errors: Tensor, is_step: Tensor) -> Tensor:
    """η · max |δ| + (1 − η) · mean |δ| along the last axis. `errors` is 0 outside `is_step`."""
    mean = errors.sum(-1) / is_step.sum(-1).clamp(min=1)
    return mean.lerp(errors.amax(-1), LARGEST_ERROR_SHARE)


def _starts(config: Config) -> np.ndarray:
    """The slot at which each of a segment's sequences starts, after its burn-in."""
    last = config.segment_steps - config.replay.sequence_steps
    return np.arange(0, last + 1, config.replay.sequence_period)


def _owners(config: Config) -> np.ndarray:
    """The sequence that each slot belongs to."""
    return np.searchsorted(_starts(config), np.arange(config.segment_steps), side="right") - 1


class SequenceWriter(SegmentWriter):
    """Give `observe` the fact `state`: the LSTM's, before it reads the frame."""

    def __init__(self, config: Config, spec: Spec, legal: np.ndarray) -> None:
        learner = config.learner
        burn_in = config.replay.burn_in_steps
        super().__init__(spec, legal, config.segment_steps, learner.n_step, learner.gamma, burn_in)
        self._config = config
        self._stack = spec.stack

    def cut(self) -> Segments:
        ages = self._ticks["age"]
        stack = self._stacks_ending_at(np.broadcast_to(np.arange(ages.shape[1]), ages.shape))
        segments = super().cut()
        starts = _starts(self._config)
        state = segments.facts[STATE][:, self._stack - 1 + starts]
        steps = np.arange(self._config.replay.sequence_steps)
        errors = torch.from_numpy(segments.priority[:, starts[:, None] + steps])
        priority = mixed_priority(errors, errors != 0).numpy()[:, _owners(self._config)]
        return segments._replace(
            priority=np.where(segments.priority != 0, priority, 0),
            facts=segments.facts | {STATE: state, "stack": stack, "first": ages == 0},
        )


class SequenceShard(Shard):
    def __init__(
        self, config: Config, spec: Spec, capacity: int, device: torch.device, packed: bool = False
    ) -> None:
        super().__init__(config, spec, capacity, device, packed)
        self._starts = torch.from_numpy(_starts(config)).to(device)
        self._owners = torch.from_numpy(_owners(config)).to(device)
        self._offsets = torch.arange(config.replay.sequence_steps, device=device)
        self._frame_offsets = spec.stack - 1 + torch.arange(config.sequence_frames, device=device)
        for name, shape, dtype in (
            ("stack", (self._width, spec.stack), torch.int16),
            ("first", (self._width,), torch.bool),
            ("previous_action", (self._width,), torch.int32),
            ("raw_reward", (self._width,), torch.float32),
            (
                STATE,
                (len(self._starts), 2, config.network.hidden_units(spec.pixels)),
                torch.float32,
            ),
        ):
            self._columns[name] = torch.zeros(self._length, *shape, dtype=dtype, device=device)

    def sample(self, count: int, share: float = 1.0, shuffled: bool = False) -> Sequences:
        """Draws `count` sequences."""
        drawn, slot, probability = self.priorities.draw(count, shuffled)
        columns = self._columns
        segment = drawn[:, None]
        sequence = self._owners[slot]
        start = self._starts[sequence][:, None]
        slots = start + self._offsets
        frames = start + self._frame_offsets
        if self._spec.atari:
            legal = columns["legal"][segment.expand_as(frames)]
        else:
            legal = columns[ACTION_MASK][segment, frames]
        first_frame = frames[:, self._config.replay.burn_in_steps, None]
        return Sequences(
            observation=self._read_frames(segment[..., None], columns["stack"][segment, frames]),
            legal=legal,
            first=columns["first"][segment, frames],
            previous_action=columns["previous_action"][segment, frames],
            previous_reward=columns["raw_reward"][segment, frames],
            state=columns[STATE][drawn, sequence],
            action=columns["action"][segment, slots].long(),
            reward=columns["reward"][segment, slots],
            discount=columns["discount"][segment, slots],
            later=columns["stacks"][segment, slots, 1, -1] - first_frame,
            is_step=self.priorities.mass[segment, slots] != 0,
            probability=probability * share,
            key=self._serial[drawn] * self._slots + slot,
        )

    def set_errors(self, key: Tensor, error: Tensor) -> None:
        """Each is its sequence's, mixed, and goes to all the steps that belong to that."""
        if self.priorities.exponent:
            segment, drawn = self._place(key[:, None])
            sequence = self._owners[drawn]
            slots = self._starts[sequence] + self._offsets
            is_own = (self._owners[slots] == sequence) & (self.priorities.mass[segment, slots] != 0)
            slots = torch.where(is_own, slots, drawn)  # shapes may not depend on the data
            self.priorities.update(segment, slots, error[:, None] + MIN_PRIORITY)


def shard_for(
    config: Config, spec: Spec, capacity: int, device: torch.device, packed: bool = False
) -> Shard:
    kind = SequenceShard if config.network.has_memory else Shard
    return kind(config, spec, capacity, device, packed)
