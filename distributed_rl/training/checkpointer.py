"""Keeps a recent snapshot of the learner in the driver's memory, and checkpoints on the disk."""

import dataclasses
import logging
from typing import Any

from distributed_rl.config.training import Config
from distributed_rl.errors import DivergedError
from distributed_rl.runs.checkpoint import Counters
from distributed_rl.runs.storage import Snapshot
from distributed_rl.training.events import Event, Saved
from distributed_rl.training.fleet import Actor, Reply
from distributed_rl.training.supervisor import Supervisor

logger = logging.getLogger(__name__)

SNAPSHOT_SECONDS = 5
MAX_SNAPSHOT_SHARE = 0.01  # of the learner's time; a very large network gets fewer snapshots
RETRY_SECONDS = 5


@dataclasses.dataclass(eq=False)
class _Save:
    learner: Actor | None
    counters: Counters | None = None
    """Only for a checkpoint."""
    priorities: list[Any] = dataclasses.field(default_factory=list)
    snapshot: Any = None
    awaited: int = 0


class Checkpointer:
    """One save at a time. Training goes on while it is written."""

    def __init__(
        self, config: Config, supervisor: Supervisor, start: Counters, snapshot: Snapshot
    ) -> None:
        self._period = 60 * config.checkpoint.period_minutes
        self._supervisor = supervisor
        self._with_replay = config.checkpoint.save_replay
        self.snapshot = snapshot
        """What a new learner starts from."""
        self.saved = (start.steps, start.updates)
        self.error: str | None = None
        """Why the last checkpoint could not be written."""
        self.busy = False
        self._checkpoint_at = self._period
        self._snapshot_at = self._began = 0.0

    def wants_checkpoint(self, at_once: bool) -> bool:
        is_time = (at_once and not self.error) or self._supervisor.now >= self._checkpoint_at
        return is_time and not self.busy

    def wants_snapshot(self, updates: int) -> bool:
        is_stale = updates != self.snapshot.updates or not self.snapshot.training_state
        return is_stale and not self.busy and self._supervisor.now >= self._snapshot_at

    def take_snapshot(self, learner: Actor) -> None:
        self._begin(_Save(learner), [])

    def take_checkpoint(
        self, counters: Counters, learner: Actor | None, hosts: list[Actor], numbers: list[int]
    ) -> None:
        """No call may be under way that would change `counters`. With no learner, the snapshot
        stands in, and segments whose shard has no host keep the priorities last saved."""
        self._began = self._supervisor.now
        self._supervisor.call(self, self._supervisor.storage, "hold_replay", numbers)
        self._begin(_Save(learner, counters), hosts if self._with_replay else [])

    def handle(self, reply: Reply) -> list[Event]:
        save = reply.call.note
        method = reply.call.method
        if method == "hold_replay":
            return []
        if method == "keep":
            return self._kept(save, reply)
        save.awaited -= 1
        if method == "snapshot" and not reply.fault:
            save.snapshot = reply.payload
            pause = max(SNAPSHOT_SECONDS, reply.seconds / MAX_SNAPSHOT_SHARE)
            self._snapshot_at = self._supervisor.now + pause
        elif not reply.fault:
            save.priorities.append(reply.payload)
        self._keep_if_complete(save)
        return []

    def _begin(self, save: _Save, hosts: list[Actor]) -> None:
        self.busy = True
        calls = [(host, "priorities") for host in hosts]
        if save.learner:
            calls.append((save.learner, "snapshot"))
        else:
            save.snapshot = self.snapshot
        save.awaited = len(calls)
        for actor, method in calls:
            self._supervisor.call(self, actor, method, note=save)
        self._keep_if_complete(save)

    def _keep_if_complete(self, save: _Save) -> None:
        if save.awaited:
            return
        if save.snapshot is None:  # the learner was lost; the save is still due
            self.busy = False
            return
        arguments = (save.snapshot, save.counters, *save.priorities)
        self._supervisor.call(self, self._supervisor.storage, "keep", *arguments, note=save)

    def _kept(self, save: _Save, reply: Reply) -> list[Event]:
        self.busy = False
        if reply.fault:  # a node was lost meanwhile; the save is still due
            return []
        snapshot, error = reply.result
        if snapshot is None:
            raise DivergedError("the weights are not finite")
        if save.learner and save.learner.state == "ready":  # else a new one has gone another way
            if snapshot.updates > self.snapshot.updates:
                self._supervisor.learning_progressed()
            self.snapshot = snapshot
        if save.counters is None:
            return []
        if error and error != self.error:
            logger.warning("Cannot save the run: %s. Trying again until it works.", error)
        elif self.error and not error:
            logger.info("The run is saved again, at step %s.", f"{save.counters.steps:,}")
        self.error = error
        if error:
            self._checkpoint_at = self._supervisor.now + RETRY_SECONDS
        else:
            self.saved = (save.counters.steps, save.counters.updates)
            self._checkpoint_at = self._began + self._period
        return [Saved()]
