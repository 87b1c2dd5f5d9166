"""The driver's view of replay: which actors hold it, how full each is, and what goes where."""

import collections
import functools
import itertools
import logging
from collections.abc import Iterator

import ray

from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.replay.segments import Segments
from distributed_rl.replay.shard import ShardStatus, frames_per_segment
from distributed_rl.training import actors, nodes
from distributed_rl.training.fleet import Actor, Fleet
from distributed_rl.training.layout import Layout
from distributed_rl.training.pace import Pace

logger = logging.getLogger(__name__)

PIECE_BYTES = 2**26  # of unpacked frames in one piece of saved replay


class Shards:
    """The holders are shard actors or, with replay on the learners' devices, the learners."""

    def __init__(
        self, config: Config, spec: Spec, layout: Layout, fleet: Fleet, pace: Pace
    ) -> None:
        self._config, self._spec, self._layout = config, spec, layout
        self._fleet, self._pace = fleet, pace
        self.status: dict[Actor, ShardStatus] = {}
        """Of every holder that is ready."""
        self._waiting: collections.deque[tuple[ray.ObjectRef, int, bool]] = collections.deque()
        self._turns = itertools.count()
        for index in range(layout.shard_actors):
            self._spawn(index)

    @property
    def complete(self) -> bool:
        return len(self.status) == (self._layout.shard_actors or self._config.learner.count)

    @property
    def warm(self) -> bool:
        """Whether updates may be made: enough steps are in, and some for every learner."""
        ranks = range(self._config.learner.count)
        return self._surplus() >= 0 and all(self.masses(rank) for rank in ranks)

    def masses(self, rank: int) -> dict[Actor, float]:
        """The shards that one learner can draw from."""
        return {
            holder: status.mass
            for holder, status in self.status.items()
            if holder.index % self._config.learner.count == rank and status.mass
        }

    def join(self, holder: Actor) -> None:
        self.status[holder] = ShardStatus()
        self._send_waiting()

    def leave(self, holder: Actor) -> None:
        self.status.pop(holder, None)
        if self._surplus() < 0:
            self._pace.counters.owed_steps = 0  # or the refill would end in a burst of updates

    def add(self, segments: ray.ObjectRef, steps: int, is_new: bool = True) -> None:
        """Sends segments, by reference, to the next shard in turn. New ones earn updates."""
        self._pace.travelling_steps += steps
        self._waiting.append((segments, steps, is_new))
        self._send_waiting()

    def set_errors(self, holder: Actor, errors: ray.ObjectRef, part: int) -> None:
        update = functools.partial(self.status.__setitem__, holder)
        self._fleet.call(holder, "set_errors", errors, part, then=update)

    def export(self) -> Iterator[Segments]:
        """All of replay in pieces, old ones first. It blocks, so it is for the end of a run."""
        segment_bytes = frames_per_segment(self._config, self._spec) * self._spec.frame_bytes
        size = max(1, min(PIECE_BYTES // segment_bytes, 256))
        # Small pieces, too, of a small replay, so that they spread over any number of shards.
        size = min(size, max(1, sum(status.segments for status in self.status.values()) // 32))
        for start in range(0, max((s.segments for s in self.status.values()), default=0), size):
            calls = {
                holder: holder.handle.call.remote("export", start, size)
                for holder, status in self.status.items()
                if start < status.segments
            }
            for holder, call in calls.items():
                try:
                    yield ray.get(call, timeout=self._config.cluster.call_timeout_seconds)[1]
                except ray.exceptions.RayError as error:
                    name = type(error).__name__
                    logger.warning("%s was lost (%s); saving the rest of replay", holder, name)
                    del self.status[holder]

    def _surplus(self) -> int:
        inserted = sum(status.inserted_steps for status in self.status.values())
        return inserted - self._config.replay.min_steps

    def _send_waiting(self) -> None:
        while self._waiting and self.status:
            holder = list(self.status)[next(self._turns) % len(self.status)]
            self._send(holder, *self._waiting.popleft())

    def _send(self, holder: Actor, segments: ray.ObjectRef, steps: int, is_new: bool) -> None:
        def gone() -> None:
            self._pace.travelling_steps -= steps

        def added(status: ShardStatus) -> None:
            gone()
            self.status[holder] = status
            # While a learner waits for its only shard to be replaced, nothing is earned.
            if is_new and (self.warm or self.complete):
                self._pace.counters.owed_steps += max(0, min(steps, self._surplus()))

        self._fleet.call(holder, "add", segments, then=added, otherwise=gone)

    def _spawn(self, index: int) -> None:
        def build(shard: Actor) -> None:
            arguments = (self._config, self._spec, self._layout.shard_capacity, shard.seed)
            self._fleet.call(shard, "build", *arguments, then=lambda _: self.join(shard))

        def replace(shard: Actor) -> None:
            self.leave(shard)
            self._spawn(index)

        taken = [shard.node or shard.wanted_node for shard in self._fleet.of_kind("shard")]
        emptiest = min((node.id for node in nodes.survey()), key=taken.count)
        self._fleet.spawn(actors.Shard, index, build, replace, node=emptiest)
