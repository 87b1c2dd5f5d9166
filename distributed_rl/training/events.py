"""What the pools tell the coordinator. No pool calls another."""

import dataclasses
from typing import Any, NamedTuple

from distributed_rl.agent.learner import LearnerReport
from distributed_rl.agent.worker import WorkerReport
from distributed_rl.training.fleet import Actor
from distributed_rl.training.rate_limiter import Reservation


class Rollout(NamedTuple):
    """What one call of a worker brings: a segment from each of its environments."""

    reservation: Reservation
    worker: int
    report: WorkerReport
    segments: Any


@dataclasses.dataclass(eq=False)
class Draw:
    """The batches for one call of every rank."""

    reservation: Reservation
    parts: dict[Actor, Any] = dataclasses.field(default_factory=dict)
    """What each shard actor gave. Empty if the learners hold replay, and draw for themselves."""

    def of_rank(self, rank: int, ranks: int) -> dict[Actor, Any]:
        return {shard: part for shard, part in self.parts.items() if shard.index % ranks == rank}


class Played(NamedTuple):
    rollout: Rollout


class Stored(NamedTuple):
    rollout: Rollout


class Drawn(NamedTuple):
    draw: Draw


class Trained(NamedTuple):
    draw: Draw
    report: LearnerReport
    errors: list[Any]
    """By rank, the TD errors of each of its parts."""


class Cancelled(NamedTuple):
    reservation: Reservation


class WeightsLost(NamedTuple):
    pass


class LearnersReady(NamedTuple):
    ranks: list[Actor]


class LearnersLost(NamedTuple):
    ranks: list[Actor]


class ReplayReady(NamedTuple):
    """Every shard is there, with all that could be restored to it."""

    steps: int


class Saved(NamedTuple):
    """A checkpoint was written, or as much of it as the disk would take."""


Event = (
    Played | Stored | Drawn | Trained | Cancelled | WeightsLost
    | LearnersReady | LearnersLost | ReplayReady | Saved
)  # fmt: skip
