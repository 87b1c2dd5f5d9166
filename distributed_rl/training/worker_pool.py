"""The pool of workers: keeps each one supplied with its ε and fresh weights."""

import collections
import logging
from typing import Any, NamedTuple

import numpy as np

from distributed_rl.agent import exploration
from distributed_rl.agent.worker import Unfinished
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.games import registrations
from distributed_rl.training.events import Cancelled, Event, Played, Rollout, WeightsLost
from distributed_rl.training.fleet import Actor, Reply
from distributed_rl.training.layout import Layout, WorkerPlan, allowance
from distributed_rl.training.rate_limiter import Reservation
from distributed_rl.training.supervisor import LOST, Supervisor

logger = logging.getLogger(__name__)


class _Order(NamedTuple):
    reservation: Reservation
    epsilon: np.ndarray
    version: int


class WorkerPool:
    def __init__(self, config: Config, spec: Spec, layout: Layout, supervisor: Supervisor) -> None:
        self._config = config
        self._spec = spec
        self._supervisor = supervisor
        self._packed = layout.shard_actors > 0
        self.plans: list[WorkerPlan] = []
        self.versions: dict[Actor, int] = {}
        """Each worker that is ready, and the weights that it has."""
        self.idle: collections.deque[Actor] = collections.deque()
        self.round_steps = 0
        """In one call of every worker that is ready."""
        self.busy_threads: collections.Counter[str | None] = collections.Counter()
        """By node."""
        self.unfinished_steps: dict[Actor, int] = {}
        """Played by slow workers, towards segments that are not yet full."""

    def grow(self, plans: list[WorkerPlan]) -> None:
        """Starts those of `plans` that come after the workers we have."""
        room = self._room()
        for plan in plans[len(self.plans) :]:
            self.plans.append(plan)
            self._spawn(len(self.plans) - 1, room)
        self._ladder = exploration.ladder(self._config.exploration, [p.games for p in self.plans])

    def steps_in_call(self, worker: Actor) -> int:
        return len(self.plans[worker.index].games) * self._config.segment_steps

    def play(
        self, worker: Actor, reservation: Reservation, step: int, weights: tuple[int, Any]
    ) -> None:
        """Sends an idle worker off, with the ε of `step`."""
        self.idle.remove(worker)
        self.busy_threads[worker.node] += self.plans[worker.index].threads
        version, arrays = weights
        news = None if self.versions[worker] == version else arrays
        self._collect(worker, _Order(reservation, self._epsilon(worker.index, step), version), news)

    def handle(self, reply: Reply) -> list[Event]:
        worker = reply.call.actor
        method = reply.call.method
        plan = self.plans[worker.index]
        if method == "collect":
            return self._collected(reply)
        if method == LOST:
            if self.versions.pop(worker, None) is not None:
                self.round_steps -= self.steps_in_call(worker)
            if worker in self.idle:
                self.idle.remove(worker)
            self._spawn(worker.index, self._room())
        elif method == "locate" and not reply.fault:
            arguments = (self._config, self._spec, plan, worker.seed, self._packed)
            self._supervisor.call(self, worker, "build", *arguments, registrations(plan.games))
        elif method == "build" and not reply.fault:
            self.versions[worker] = -1
            self.round_steps += self.steps_in_call(worker)
            self.idle.append(worker)
        return []

    def _collect(self, worker: Actor, order: _Order, weights: Any) -> None:
        arguments = (order.epsilon, order.reservation.steps, order.version, weights)
        self._supervisor.call(self, worker, "collect", *arguments, note=order)

    def _collected(self, reply: Reply) -> list[Event]:
        worker = reply.call.actor
        reservation = reply.call.note.reservation
        if isinstance(reply.result, Unfinished):
            self.unfinished_steps[worker] = reply.result.steps
            self._collect(worker, reply.call.note, None)
            return []
        self.unfinished_steps.pop(worker, None)
        self.busy_threads[worker.node] -= self.plans[worker.index].threads
        if reply.fault and reply.fault.kind != "call":
            return [Cancelled(reservation)]
        self.idle.append(worker)
        if reply.fault:
            return [Cancelled(reservation), WeightsLost()]
        if worker.index == 0 and self.versions[worker] < 0 and (why := reply.result.why_eager):
            logger.warning(
                "Workers choose actions eagerly, which takes more of their time: %s.", why
            )
        self.versions[worker] = reply.result.weights_version
        self._supervisor.environments_failed(reply.result.errors)
        return [Played(Rollout(reservation, worker.index, reply.result, reply.payload))]

    def _epsilon(self, index: int, step: int) -> np.ndarray:
        settings = self._config.exploration
        if settings.kind == "ladder":
            return self._ladder[index]
        return np.full(len(self.plans[index].games), exploration.annealed(settings, step))

    def _room(self) -> dict[str | None, float]:
        """The cores that our workers have not taken, with the learners' nodes last."""
        taken = {learner.node for learner in self._supervisor.of_kind("learner")}
        nodes = allowance(self._config, self._supervisor.nodes)[::-1]  # those with GPUs last
        nodes.sort(key=lambda node: node.id in taken)
        room: dict[str | None, float] = {node.id: node.cpus for node in nodes}
        for worker in self._supervisor.of_kind("worker"):
            if worker.node in room:
                room[worker.node] -= worker.cpus
        return room

    def _spawn(self, index: int, room: dict[str | None, float]) -> None:
        plan = self.plans[index]
        # Ray does not know which cores the learners use, and would spread workers over those too.
        fitting = (node for node, cores in room.items() if cores >= plan.cpus and not plan.gpus)
        node = next(fitting, None)
        if node:
            room[node] -= plan.cpus
        self._supervisor.spawn(self, "worker", index, plan.cpus, plan.gpus, node)
