"""The pool of learners: feeds them, fetches their weights, and starts them again together."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from distributed_rl.agent.learner import MAX_BATCHES_IN_DRAW, LearnerReport
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.runs.storage import Snapshot
from distributed_rl.training.events import (
    Cancelled,
    Draw,
    Event,
    LearnersLost,
    LearnersReady,
    Trained,
)
from distributed_rl.training.fleet import Actor, Fault, Reply
from distributed_rl.training.layout import (
    Layout,
    allowance,
    useful_threads,
)
from distributed_rl.training.supervisor import LOST, Supervisor

CALL_SECONDS = 0.1  # long enough to hide the call's cost, short enough to keep workers going
SHARED_CALL_SECONDS = 0.02  # beside a busy worker, so as to take its core back soon after it ends
LOCKSTEP_SHARED_UPDATES = 2  # the same aim, where a call's size may not depend on the clock

logger = logging.getLogger(__name__)

BusyThreads = Mapping[str | None, int]


class LearnerPool:
    def __init__(self, config: Config, spec: Spec, layout: Layout, supervisor: Supervisor) -> None:
        self._config = config
        self._spec = spec
        self._layout = layout
        self._supervisor = supervisor
        self._most_threads = 1 if layout.cuda else useful_threads(config, spec)
        # A second call waits in line, unless it must first be told which cores are free.
        knows_threads = self._most_threads == 1 or config.deterministic
        is_fed_in_turn = layout.shard_actors and (config.deterministic or not layout.cuda)
        self._most_calls = 2 if knows_threads and not is_fed_in_turn else 1
        self._updates_per_second = 1.0
        self._snapshot = Snapshot(0)
        self.ranks: list[Actor] = []
        self.ready = False
        self.waiting: Draw | None = None
        self.training: dict[Draw, dict[int, Reply]] = {}
        """Each call under way, and the ranks that have answered it."""
        self.weights: tuple[int, Any] | None = None
        """The newest for the workers, with their version: the updates made before them."""
        self.is_publishing = self._weights_taken = False

    @property
    def has_room(self) -> bool:
        return self.ready and len(self.training) < self._most_calls

    def start(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        nodes = self._supervisor.nodes
        gpus = self._layout.learner_gpus
        # A learner asks Ray for no CPU, so waiting workers can never keep a new one out.
        self.ranks = []
        for rank in range(self._config.learner.count):
            node = None if gpus else nodes[rank % len(nodes)].id
            self.ranks.append(self._supervisor.spawn(self, "learner", rank, gpus=gpus, node=node))

    def publish(self, updates: int) -> None:
        """Fetches new weights, once a worker has taken the last and they have moved on."""
        period = self._config.workers.weights_period_updates
        if self.weights and (not self._weights_taken or updates - self.weights[0] < period):
            return
        if self.ready and not self.is_publishing:
            self.is_publishing = True
            self._supervisor.call(self, self.ranks[0], "weights")

    def take_weights(self) -> tuple[int, Any]:
        assert self.weights is not None
        self._weights_taken = True
        return self.weights

    def forget_weights(self) -> None:
        self.weights = None

    def updates_per_call(self, busy: BusyThreads) -> int:
        can_share = self._most_threads > 1
        if self._config.deterministic:
            return LOCKSTEP_SHARED_UPDATES if can_share else MAX_BATCHES_IN_DRAW
        is_shared = can_share and busy.get(self.ranks[0].node)
        seconds = SHARED_CALL_SECONDS if is_shared else CALL_SECONDS / self._most_calls
        updates = math.ceil(self._updates_per_second * seconds)
        return min(updates, MAX_BATCHES_IN_DRAW) if self._layout.shard_actors else updates

    def cores(self, node: str | None) -> float:
        """That this run may use on the node."""
        allowed = allowance(self._config, self._supervisor.nodes)
        return next((each.cpus for each in allowed if each.id == node), 1)

    def offer(self, draw: Draw) -> None:
        self.waiting = draw

    def train(self, draw: Draw, busy: BusyThreads) -> None:
        self.waiting = None
        self.training[draw] = {}
        for learner in self.ranks:
            parts = draw.of_rank(learner.index, len(self.ranks)).values()
            work = ("train_on", *parts) if parts else ("train", draw.reservation.updates)
            threads = self._threads(learner, busy)
            self._supervisor.call(self, learner, work[0], threads, *work[1:], note=draw)

    def handle(self, reply: Reply) -> list[Event]:
        learner = reply.call.actor
        method = reply.call.method
        if learner not in self.ranks:
            return []  # of an earlier life
        if method == LOST:
            return self._lost()
        if method in ("train", "train_on"):
            return self._trained(reply)
        if reply.fault:
            return []  # its loss comes next

        if method == "weights":
            self.weights = (reply.result, reply.payload)
            self.is_publishing = self._weights_taken = False
        elif method == "locate" and all(rank.state == "placed" for rank in self.ranks):
            if len(self.ranks) > 1:
                self._supervisor.call(self, self.ranks[0], "listen")
            else:
                self._build(meeting_point=None)
        elif method == "listen":
            self._build(reply.result)
        elif method == "build" and all(rank.state == "ready" for rank in self.ranks):
            self.ready = True
            return [LearnersReady(self.ranks)]
        return []

    def _trained(self, reply: Reply) -> list[Event]:
        learner = reply.call.actor
        draw = reply.call.note
        if reply.fault and learner.state == "ready":  # a batch went down with its shard's node
            if len(self.ranks) == 1:
                del self.training[draw]
                return [Cancelled(draw.reservation)]
            self._supervisor.lose(learner, Fault("died", "lost a batch that the others wait for"))
        if reply.fault:
            return []
        why = reply.result.why_eager
        if why:
            logger.warning("The update of %s runs eagerly, several times slower: %s.", learner, why)
        self.training[draw][learner.index] = reply
        if len(self.training[draw]) < len(self.ranks):
            return []
        answers = self.training.pop(draw)
        replies = [answers[rank] for rank in range(len(self.ranks))]
        self._updates_per_second = draw.reservation.updates / max(reply.seconds, 1e-6)
        report = LearnerReport.mean([each.result for each in replies])
        return [Trained(draw, report, [each.payload for each in replies])]

    def _lost(self) -> list[Event]:
        """The ranks only work together, so all go."""
        for learner in self.ranks:
            self._supervisor.kill(learner)
        draws = [*self.training, *([self.waiting] if self.waiting else [])]
        events: list[Event] = [*(Cancelled(d.reservation) for d in draws), LearnersLost(self.ranks)]
        self.ranks = []
        self.training = {}
        self.waiting = self.weights = None
        self.ready = self.is_publishing = False
        return events

    def _build(self, meeting_point: tuple[str, int] | None) -> None:
        for learner in self.ranks:
            arguments = (self._config, self._spec, self._layout, learner.seed, learner.index)
            self._supervisor.call(self, learner, "build", *arguments, meeting_point, self._snapshot)

    def _threads(self, learner: Actor, busy: BusyThreads) -> int:
        """The cores that no worker is using. One thread too many slows all the others down."""
        if self._most_threads == 1:
            return 1
        spare = self.cores(learner.node) - busy.get(learner.node, 0)
        threads = spare / sum(other.node == learner.node for other in self.ranks)
        return int(max(1, min(threads, self._most_threads)))
