"""A ring of segments, on any device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.replay.batch import Batch, Rows, as_tensor
from distributed_rl.replay.packing import PackedRows, pack, unpack
from distributed_rl.replay.priorities import UNIT, Priorities
from distributed_rl.replay.segments import (
    ACTION_MASK,
    BLANK,
    MIN_PRIORITY,
    Segments,
    frames_per_segment,
)

_BYTES_OBJECT_OVERHEAD = 56  # a packed frame's header, its pointer and the allocator's share


class ShardStatus(NamedTuple):
    steps: int = 0
    inserted_steps: int = 0
    """Over the shard's life, evicted ones too."""
    segments: int = 0
    mass: float = 0.0
    """The sum of priority ** exponent."""
    age: float = 0.0
    """The mean age of a draw, in slots written to this shard since."""
    bytes: int = 0


def bytes_per_step(config: Config, spec: Spec, frame_bytes: float) -> float:
    """A shard's memory for each step of capacity, if a stored frame takes `frame_bytes`."""
    frames = frames_per_segment(config, spec)
    segment = frames * frame_bytes + spec.actions * (1 if spec.atari else frames) + 24
    if config.network.has_memory:
        states = config.segment_steps / config.replay.sequence_period
        segment += frames * (2 * spec.stack + 9) + states * 8 * config.network.hidden_units(
            spec.pixels
        )
    return segment / config.segment_steps + 4 * spec.stack + 16


class Shard:
    """Holds `capacity` slots, rounded up to whole segments, and evicts the oldest segment first.

    With `packed`, images stay compressed in host memory and in the batches drawn.
    """

    def __init__(
        self, config: Config, spec: Spec, capacity: int, device: torch.device, packed: bool = False
    ) -> None:
        self._config = config
        self._spec = spec
        self._device = device
        self._slots = config.segment_steps
        self._width = frames_per_segment(config, spec)
        self._length = math.ceil(capacity / self._slots)
        shape = (self._length, self._slots)

        # One frame more than the ring needs: the blank one, at the end.
        self._blank = self._length * self._width
        self._frames: np.ndarray | Tensor
        if packed and spec.pixels:
            self._frames = np.full(self._blank + 1, b"", object)
            self._frames[-1:] = pack(np.zeros((1, *spec.frame_shape), spec.dtype), spec)
        else:
            dtype = getattr(torch, spec.dtype.name)
            self._frames = torch.empty(
                self._blank + 1, *spec.frame_shape, dtype=dtype, device=device
            )
            self._frames[-1] = 0
        self._columns = {
            "stacks": torch.zeros(*shape, 2, spec.stack, dtype=torch.int16, device=device),
            "action": torch.zeros(shape, dtype=torch.int32, device=device),
            "reward": torch.zeros(shape, device=device),
            "discount": torch.zeros(shape, device=device),
        }
        # An Atari game's legal actions never change. Any other may have a mask at each frame.
        name, each = ("legal", ()) if spec.atari else (ACTION_MASK, (self._width,))
        self._columns[name] = torch.zeros(
            self._length, *each, spec.actions, dtype=torch.bool, device=device
        )
        # The how-manieth segment each one is. It tells a late priority from a current one.
        self._serial = torch.zeros(self._length, dtype=torch.int64, device=device)
        self.priorities = Priorities(*shape, config.replay.priority_exponent, device)
        self._numbers = np.zeros(self._length, np.int64)
        self._steps = np.zeros(self._length, np.int64)
        self._written = self._inserted_steps = self._packed_bytes = 0

    def add(self, segments: Segments, numbers: Sequence[int] | None = None) -> ShardStatus:
        """`numbers` are what the segments are saved under."""
        self._inserted_steps += segments.steps
        segments = segments.take(slice(-self._length, None))
        serial = self._written + np.arange(len(segments.priority))
        self._written += len(serial)
        position = serial % self._length
        self._numbers[position] = serial if numbers is None else numbers[-self._length :]
        self._steps[position] = np.count_nonzero(segments.priority, axis=1)
        self._write_frames(self._frame_rows(position), segments.frames)
        segment = as_tensor(position, self._device)
        for name, column in self._columns.items():
            values = getattr(segments, name) if hasattr(segments, name) else segments.facts[name]
            column[segment] = as_tensor(values, self._device)
        self._serial[segment] = as_tensor(serial, self._device)
        self.priorities.write(segment, as_tensor(segments.priority, self._device))
        return self.status()

    def sample(self, count: int, share: float = 1.0, shuffled: bool = False) -> Rows:
        """Draws a `Batch` of `count` transitions, as a shard that gets `share` of all draws."""
        segment, slot, probability = self.priorities.draw(count, shuffled)
        stacks = self._columns["stacks"][segment, slot]
        if self._spec.atari:
            legal = next_legal = self._columns["legal"][segment]
        else:
            newest = stacks[:, :, -1].long()
            legal, next_legal = self._columns[ACTION_MASK][segment, newest.T]
        return Batch(
            observation=self._read_frames(segment[:, None], stacks[:, 0]),
            action=self._columns["action"][segment, slot].long(),
            reward=self._columns["reward"][segment, slot],
            discount=self._columns["discount"][segment, slot],
            next_observation=self._read_frames(segment[:, None], stacks[:, 1]),
            legal=legal,
            next_legal=next_legal,
            probability=probability * share,
            key=self._serial[segment] * self._slots + slot,
        )

    def set_errors(self, key: Tensor, error: Tensor) -> None:
        """New priorities for transitions that are still here. It does not wait for the device."""
        if self.priorities.exponent:
            self.priorities.update(*self._place(key), error.abs() + MIN_PRIORITY)

    def set_late_errors(self, errors: tuple[np.ndarray, np.ndarray]) -> ShardStatus:
        """Like `set_errors`, but drops those whose transition has been evicted since."""
        key, error = errors
        current = key // self._slots >= self._written - self._length
        if current.any():
            self.set_errors(*(as_tensor(part[current], self._device) for part in (key, error)))
        return self.status()

    def numbered_priorities(self) -> tuple[np.ndarray, np.ndarray]:
        """The number of each segment, and its priorities as in `Segments`."""
        count = min(self._written, self._length)
        segment = torch.arange(count, device=self._device)
        return self._numbers[:count].copy(), self.priorities.read(segment).cpu().numpy()

    def status(self) -> ShardStatus:
        mass = self.priorities.segment_mass.double()
        total = float(mass.sum())
        mean_serial = float(mass @ self._serial.double()) / (total or 1)
        segments = min(self._written, self._length)
        is_packed = isinstance(self._frames, np.ndarray)
        frame_bytes = _BYTES_OBJECT_OVERHEAD if is_packed else self._spec.frame_bytes
        per_step = bytes_per_step(self._config, self._spec, frame_bytes)
        return ShardStatus(
            steps=int(self._steps.sum()),
            inserted_steps=self._inserted_steps,
            segments=segments,
            mass=total / UNIT,
            age=(self._written - mean_serial) * self._slots,
            bytes=round(segments * self._slots * per_step) + self._packed_bytes,
        )

    def _place(self, key: Tensor) -> tuple[Tensor, Tensor]:
        """Its segment and slot."""
        return key // self._slots % self._length, key % self._slots

    def _frame_rows(self, position: np.ndarray) -> np.ndarray:
        return position[:, None] * self._width + np.arange(self._width)

    def _write_frames(self, rows: np.ndarray, frames: np.ndarray) -> None:
        if isinstance(self._frames, Tensor):
            source = as_tensor(unpack(frames, self._spec), self._device).flatten(0, 1)
            self._frames.index_copy_(0, as_tensor(rows.ravel(), self._device), source)
        else:
            self._packed_bytes -= sum(map(len, self._frames[rows].flat))
            self._frames[rows] = pack(frames, self._spec)
            self._packed_bytes += sum(map(len, self._frames[rows].flat))

    def _read_frames(self, segment: Tensor, stacks: Tensor) -> PackedRows | Tensor:
        rows = torch.where(stacks == BLANK, self._blank, segment * self._width + stacks)
        if isinstance(self._frames, Tensor):
            return self._frames.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        return PackedRows.of(self._frames[rows.numpy()], self._spec)
