"""The driver's side of the workers: keeps each one playing, with its ε and fresh weights."""

import collections
from collections.abc import Callable

import numpy as np
import ray

from distributed_rl.agent import exploration
from distributed_rl.agent.worker import WorkerReport
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec, registrations
from distributed_rl.training import actors, nodes
from distributed_rl.training.fleet import Actor, Fleet
from distributed_rl.training.layout import Layout, WorkerPlan
from distributed_rl.training.learners import Learners
from distributed_rl.training.pace import Pace
from distributed_rl.training.shards import Shards


class Workers:
    def __init__(
        self,
        config: Config,
        spec: Spec,
        layout: Layout,
        fleet: Fleet,
        pace: Pace,
        shards: Shards,
        learners: Learners,
        on_report: Callable[[WorkerReport], None],
    ) -> None:
        self._config, self._spec, self._packed = config, spec, layout.shard_actors > 0
        self._fleet, self._pace, self._shards, self._learners = fleet, pace, shards, learners
        self._on_report = on_report
        self.plans: list[WorkerPlan] = []
        self.versions: dict[Actor, int] = {}
        """The weights that each ready worker has."""
        self.busy_threads: collections.Counter[str | None] = collections.Counter()
        """By node."""
        self._idle: collections.deque[Actor] = collections.deque()
        self._round_steps = 0

    def grow(self, plans: list[WorkerPlan]) -> None:
        """Starts those of `plans` that come after the workers we have."""
        room = self._room()
        for plan in plans[len(self.plans) :]:
            self.plans.append(plan)
            self._spawn(len(self.plans) - 1, room)
        self._ladder = exploration.ladder(self._config.exploration, [p.games for p in self.plans])

    def dispatch(self) -> None:
        """Sends idle workers off to play, as far as the replay ratio allows."""
        if not (self._shards.complete or self._shards.warm):
            return  # steps played while a lost shard holds up learning would earn no updates
        while self._idle and self._learners.weights is not None:
            allowed = self._pace.steps_allowed(self._round_steps, self._shards.warm)
            if not allowed:
                return
            if (worker := self._idle.popleft()).alive:
                self._collect(worker, min(allowed, self._steps_in_call(worker)))

    def abandon(self) -> None:
        """Ends the workers, with whatever they are playing."""
        for worker in self._fleet.of_kind("worker"):
            self._fleet.kill(worker)

    def _collect(self, worker: Actor, steps: int) -> None:
        plan = self.plans[worker.index]
        version, weights = self._learners.take_weights()
        self._pace.playing_steps += steps
        self.busy_threads[worker.node] += plan.threads

        def release() -> None:
            self._pace.playing_steps -= steps
            self.busy_threads[worker.node] -= plan.threads
            self._idle.append(worker)

        def collected(report: WorkerReport, segments: ray.ObjectRef) -> None:
            release()
            self.versions[worker] = report.weights_version
            self._pace.counters.steps += report.steps
            self._shards.add(segments, report.steps)
            self._on_report(report)

        def lost() -> None:
            release()
            if worker.alive:  # then it was the weights that were lost
                self._learners.weights = None

        news = None if self.versions[worker] == version else weights
        arguments = (self._epsilon(worker.index), steps, version, news)
        self._fleet.call(
            worker, "collect", *arguments, then=collected, otherwise=lost, payload=True
        )

    def _epsilon(self, index: int) -> np.ndarray:
        settings = self._config.exploration
        if settings.kind == "ladder":
            return self._ladder[index]
        epsilon = exploration.annealed(settings, self._pace.counters.steps)
        return np.full(len(self.plans[index].games), epsilon)

    def _steps_in_call(self, worker: Actor) -> int:
        return len(self.plans[worker.index].games) * self._config.segment_steps

    def _room(self) -> dict[str, float]:
        """The cores that our workers have not taken, with the learners' nodes last."""
        room = {node.id: node.cpus for node in reversed(nodes.survey())}
        for worker in self._fleet.of_kind("worker"):
            if (node := worker.node or worker.wanted_node) in room:
                room[node] -= self.plans[worker.index].cpus
        return room

    def _spawn(self, index: int, room: dict[str, float]) -> None:
        plan = self.plans[index]
        # Ray does not know which cores the learners use, and would spread workers over those too.
        fitting = (node for node, cores in room.items() if cores >= plan.cpus and not plan.gpus)
        if node := next(fitting, None):
            room[node] -= plan.cpus

        def build(worker: Actor) -> None:
            arguments = (self._config, self._spec, plan, worker.seed, self._packed)
            known = registrations(plan.games)
            self._fleet.call(worker, "build", *arguments, known, then=lambda _: ready(worker))

        def ready(worker: Actor) -> None:
            self.versions[worker] = -1
            self._round_steps += self._steps_in_call(worker)
            self._idle.append(worker)

        def replace(worker: Actor) -> None:
            if self.versions.pop(worker, None) is not None:
                self._round_steps -= self._steps_in_call(worker)
            self._spawn(index, self._room())

        self._fleet.spawn(actors.Worker, index, build, replace, plan.cpus, plan.gpus, node)
