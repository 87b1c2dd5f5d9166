"""Writes a run's checkpoints and replay. The driver calls it on one thread, in order."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.replay.segments import Segments
from distributed_rl.runs import checkpoint
from distributed_rl.runs.checkpoint import Arrays, Checkpoint, Counters
from distributed_rl.runs.saved_replay import Numbered, Priorities, SavedReplay


class Snapshot(NamedTuple):
    """A learner's state. Without `network`, it starts from the weights that the seed gives."""

    updates: int
    network: Arrays | None = None
    training_state: Arrays | None = None


class Storage:
    def __init__(
        self,
        run: Path,
        config: Config,
        spec: Spec,
        trained_on: list[str],
        earlier_arguments: Sequence[dict] = (),
    ) -> None:
        self._earlier_arguments = earlier_arguments
        self._run = run
        self._config = config
        self._spec = spec
        self._trained_on = trained_on
        self.replay = SavedReplay(
            run, spec, math.ceil(config.replay.capacity / config.segment_steps)
        )

    def append_replay(self, segments: Segments, numbers: Sequence[int], oldest: int) -> None:
        self.replay.append(segments, numbers, oldest)

    def hold_replay(self, numbers: list[int]) -> None:
        self.replay.hold(numbers)

    def read_replay(self, numbers: Sequence[int]) -> Numbered | None:
        return self.replay.read(numbers)

    def keep(
        self, snapshot: Snapshot, counters: Counters | None, *priorities: Priorities
    ) -> tuple[Snapshot | None, str | None]:
        """Returns the snapshot, now on this machine, unless its weights are not finite. With
        `counters` it also writes a checkpoint, and returns what went wrong with that, if anything.
        """
        assert snapshot.network is not None
        if not all(np.isfinite(array).all() for array in snapshot.network.values()):
            return None, None
        if counters is None:
            return snapshot, None
        saved = Checkpoint(
            self._config,
            self._spec,
            counters,
            self._trained_on,
            snapshot.network,
            snapshot.training_state,
            self._earlier_arguments,
        )
        try:
            self._write(saved, priorities)
        except OSError as error:
            return snapshot, error.strerror or str(error)
        return snapshot, None

    def _write(self, saved: Checkpoint, priorities: Sequence[Priorities]) -> None:
        """Replay goes first, so that a checkpoint has its own as soon as it exists."""
        step = saved.counters.steps
        with_replay = self._config.checkpoint.save_replay
        try:
            if with_replay:
                self.replay.record(step, priorities)
        except OSError:
            self.replay.make_room()
            raise
        finally:  # the weights may fit on a disk that replay does not
            checkpoint.write(checkpoint.path_for(self._run, step), saved)
        if with_replay:
            self.replay.tidy(step)
