"""The pool of shards: what goes to which, what is drawn from which, and refilling a new one."""

import collections
import itertools
import logging
import math
import operator

import numpy as np

from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.replay.batch import split_draws
from distributed_rl.replay.segments import frames_per_segment
from distributed_rl.replay.shard import ShardStatus
from distributed_rl.runs.saved_replay import Contents
from distributed_rl.training.events import (
    Cancelled,
    Draw,
    Drawn,
    Event,
    ReplayReady,
    Rollout,
    Stored,
    Trained,
)
from distributed_rl.training.fleet import Actor, Reply
from distributed_rl.training.layout import Layout
from distributed_rl.training.rate_limiter import Reservation
from distributed_rl.training.supervisor import LOST, Supervisor

logger = logging.getLogger(__name__)

READ_BYTES = 2**26  # of unpacked frames, in one turn of reading for all the shards
MAX_READS = 2  # under way at once: one is read while the other is stored
_WORKER = operator.attrgetter("worker")


class ShardPool:
    """A shard's host is a shard actor or, with replay on the learners' devices, a learner.

    Each segment gets a number, under which it is saved. A new host gets back those of the old one.
    """

    def __init__(
        self, config: Config, spec: Spec, layout: Layout, supervisor: Supervisor, saved: Contents
    ) -> None:
        self._config = config
        self._spec = spec
        self._layout = layout
        self._supervisor = supervisor
        count = layout.shard_actors or config.learner.count
        length = math.ceil(layout.shard_capacity / config.segment_steps)
        self._numbers = [collections.deque(saved.numbers[i::count], length) for i in range(count)]
        self._next_number = saved.next_number
        segment_bytes = frames_per_segment(config, spec) * spec.frame_bytes
        self._read_size = max(1, min(READ_BYTES // segment_bytes, 1024) // count)
        self._rng = np.random.default_rng([config.seed, self._next_number])
        self._turns = itertools.cycle(range(count))

        self.hosts: dict[int, Actor] = {}
        self.status: dict[int, ShardStatus] = {}
        self.ready = False
        self.waiting: list[Rollout] = []
        self.unreported: list[Rollout] = []
        self.drawing: Draw | None = None
        self.calls: collections.Counter[str] = collections.Counter()
        """Those that await a reply, by method."""
        self._to_restore: dict[Actor, list[int]] = {}
        self._successors: dict[Actor, Actor] = {}
        """Each shard actor that starts on an emptier node, and the one that it is to relieve."""

    def start(self) -> None:
        for index in range(self._layout.shard_actors):
            self._spawn(index)

    @property
    def is_changing(self) -> bool:
        return bool(self.calls["add"] or self.calls["set_errors"])

    @property
    def can_draw(self) -> bool:
        """Whether every learner has something to draw from."""
        ranks = self._config.learner.count
        fed = {index % ranks for index, status in self.status.items() if status.mass}
        return self.ready and len(fed) == ranks

    def numbers(self) -> list[int]:
        """Of all the segments in replay, oldest first."""
        return sorted(itertools.chain(*self._numbers))

    def join(self, hosts: list[Actor]) -> list[Event]:
        for host in hosts:
            self.hosts[host.index] = host
            self.status[host.index] = ShardStatus()
            if self._numbers[host.index]:
                self._to_restore[host] = list(self._numbers[host.index])
        return self._restore()

    def leave(self, hosts: list[Actor]) -> None:
        self.ready = False
        for host in hosts:
            self.hosts.pop(host.index, None)
            self.status.pop(host.index, None)
            self._to_restore.pop(host, None)

    def spread(self) -> list[Event]:
        """Evens the shard actors out over the nodes. To be called just after a checkpoint, so that
        the run folder has all of their segments and priorities.

        A successor starts at one call and takes over at a later one, so that learning waits only
        while it is filled.
        """
        if not (self.ready and self._layout.shard_actors and self._config.checkpoint.save_replay):
            return []
        counts = collections.Counter(host.node for host in self.hosts.values())
        moved = []
        for new in [new for new in self._successors if new.state == "ready"]:
            old = self._successors.pop(new)
            if old.state == "dead" or counts[old.node] <= counts[new.node] + 1:
                self._supervisor.kill(new)
                continue
            logger.info("Moving %s to a node with fewer shards.", old)
            counts.update({old.node: -1, new.node: 1})
            self._supervisor.kill(old)
            self.leave([old])
            moved.append(new)
        if not (moved or self._successors):
            self._start_successors(counts)
        return self.join(moved)

    def offer(self, rollout: Rollout) -> None:
        self.waiting.append(rollout)

    def store(self) -> None:
        """Sends each waiting rollout, by reference, to the next shard in turn."""
        for rollout in sorted(self.waiting, key=_WORKER):
            numbers = range(self._next_number, self._next_number + rollout.report.segments)
            self._next_number = numbers.stop
            host = self.hosts[next(self._turns)]
            self._call(host, "add", rollout.segments, numbers, note=(rollout, numbers))
        self.waiting = []

    def draw(self, reservation: Reservation) -> None:
        """Splits each rank's batches over its shard actors, in proportion to their priorities."""
        ranks = self._config.learner.count
        count = reservation.updates * self._config.draws_per_learner
        self.drawing = draw = Draw(reservation)
        for rank in range(ranks):
            indices = range(rank, len(self.hosts), ranks)
            sizes, shares = split_draws(count, [self.status[i].mass for i in indices], self._rng)
            for index, size, share in zip(indices, sizes.tolist(), shares.tolist(), strict=True):
                if size:
                    draw.parts[self.hosts[index]] = None
                    self._call(self.hosts[index], "sample", size, share, note=draw)

    def set_errors(self, trained: Trained) -> None:
        if not self._config.replay.priority_exponent:
            return
        for rank, errors in enumerate(trained.errors):
            for part, host in enumerate(trained.draw.of_rank(rank, len(trained.errors))):
                self._call(host, "set_errors", errors, part)

    def handle(self, reply: Reply) -> list[Event]:
        host = reply.call.actor
        method = reply.call.method
        if method not in (LOST, "locate", "build"):
            self.calls[method] -= 1
        if method in ("add", "restore", "set_errors") and not reply.fault:
            self.status[host.index] = reply.result

        if method == "add":
            return [*self._added(reply), *self._report_stored()]
        if method == "sample":
            return self._sampled(reply)
        if method == "read_replay" and reply.result:
            self._call(reply.call.note, "restore", *reply.result)
        if method in ("read_replay", "restore"):
            return self._restore()
        if method == LOST and host in self._successors:
            del self._successors[host]
        elif method == LOST:
            self.leave([host])
            self._spawn(host.index)
        elif method == "locate" and not reply.fault:
            arguments = (self._config, self._spec, self._layout.shard_capacity, host.seed)
            self._supervisor.call(self, host, "build", *arguments)
        elif method == "build" and not reply.fault and host not in self._successors:
            return self.join([host])
        return []

    def _added(self, reply: Reply) -> list[Event]:
        rollout, numbers = reply.call.note
        if reply.fault and reply.fault.kind == "call":
            return [Cancelled(rollout.reservation)]
        if reply.fault:  # the rollout itself is unharmed
            self.waiting.append(rollout)
            return []
        self._numbers[reply.call.actor.index].extend(numbers)
        if self._config.checkpoint.save_replay and numbers:
            arguments = (rollout.segments, numbers, min(each[0] for each in self._numbers if each))
            self._call(self._supervisor.storage, "append_replay", *arguments)
        self.unreported.append(rollout)
        return []

    def _report_stored(self) -> list[Event]:
        """In lockstep a round is reported whole, so that its episodes count in a fixed order."""
        if self._config.deterministic and self.calls["add"]:
            return []
        stored = self.unreported
        self.unreported = []
        return [Stored(rollout) for rollout in sorted(stored, key=_WORKER)]

    def _sampled(self, reply: Reply) -> list[Event]:
        draw: Draw = reply.call.note
        if draw != self.drawing:
            return []
        draw.parts[reply.call.actor] = reply.payload
        if not reply.fault and None in draw.parts.values():
            return []
        self.drawing = None
        return [Cancelled(draw.reservation) if reply.fault else Drawn(draw)]

    def _restore(self) -> list[Event]:
        """Reads on, oldest first. Says when there is no more to read."""
        while self._to_restore and self.calls["read_replay"] + self.calls["restore"] < MAX_READS:
            host = min(self._to_restore, key=lambda host: self._to_restore[host][0])
            numbers = self._to_restore.pop(host)
            rest = numbers[self._read_size :]
            if rest:
                self._to_restore[host] = rest
            self._call(
                self._supervisor.storage, "read_replay", numbers[: self._read_size], note=host
            )
        is_reading = self.calls["read_replay"] or self.calls["restore"]
        if self.ready or is_reading or len(self.hosts) < len(self._numbers):
            return []
        self.ready = True
        inserted = sum(status.inserted_steps for status in self.status.values())
        uncounted = sum(rollout.report.steps for rollout in self.unreported)
        return [ReplayReady(max(0, inserted - uncounted))]

    def _call(self, actor: Actor, method: str, *arguments: object, note: object = None) -> None:
        self.calls[method] += 1
        self._supervisor.call(self, actor, method, *arguments, note=note)

    def _spawn(self, index: int) -> None:
        taken = [shard.node for shard in self._supervisor.of_kind("shard")]
        emptiest = min((node.id for node in self._supervisor.nodes), key=taken.count)
        self._supervisor.spawn(self, "shard", index, node=emptiest)

    def _start_successors(self, counts: collections.Counter[str | None]) -> None:
        shard_bytes = self._layout.replay_bytes / self._layout.shard_actors
        staying = list(self.hosts.values())
        while staying:
            old = max(staying, key=lambda host: counts[host.node])
            roomy = (
                n.id for n in self._supervisor.nodes if n.memory >= (counts[n.id] + 1) * shard_bytes
            )
            node = min(roomy, key=counts.__getitem__, default=old.node)
            if counts[old.node] <= counts[node] + 1:
                return
            staying.remove(old)
            counts.update({old.node: -1, node: 1})
            self._successors[self._supervisor.spawn(self, "shard", old.index, node=node)] = old
