"""Follows the cluster's size: more workers as it grows, and a deadline if it stays too small."""

import time

from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.errors import InputError, RunError
from distributed_rl.training import nodes
from distributed_rl.training.fleet import BUILD_SECONDS, Fleet
from distributed_rl.training.layout import Layout, allowance, plan_workers
from distributed_rl.training.learners import Learners
from distributed_rl.training.workers import Workers

PERIOD_SECONDS = 2


class Capacity:
    def __init__(
        self,
        config: Config,
        spec: Spec,
        layout: Layout,
        fleet: Fleet,
        workers: Workers,
        learners: Learners,
    ) -> None:
        self._config, self._spec, self._layout = config, spec, layout
        self._fleet, self._workers, self._learners = fleet, workers, learners
        self._need = {
            "CPU": round(sum(worker.cpus for worker in layout.workers), 2),
            "GPU": config.learner.count * layout.cuda,
        }
        self._limits = nodes.autoscaler_limits()
        if self._limits and any(self._limits.get(k, 0) < need for k, need in self._need.items()):
            raise InputError(self._shortage("can grow to", self._limits))
        workers.grow(layout.workers)  # only now, since waiting workers make a cluster grow
        self._nodes = nodes.survey()
        self._learners.cores = {node.id: node.cpus for node in allowance(config, self._nodes)}
        self._ever_complete = False
        self._most_placed = 0
        self._last_hope = self._next_check = time.monotonic()

    def check(self) -> None:
        now = time.monotonic()
        if now < self._next_check:
            return
        self._next_check = now + PERIOD_SECONDS
        if (live := nodes.survey()) != self._nodes:
            self._nodes, self._last_hope = live, now
            self._resize(allowance(self._config, live))

        placed = [actor.kind for actor in self._fleet.actors if actor.node]
        self._ever_complete |= len(placed) == len(self._fleet.actors)
        can_train = "worker" in placed and placed.count("learner") == self._config.learner.count
        # Fewer workers will do where we chose their number, or more nodes may come, or some left.
        flexible = not self._config.workers.count or self._limits or self._ever_complete
        if (can_train and flexible) or len(placed) > self._most_placed:
            self._last_hope, self._most_placed = now, len(placed)
        elif now - self._last_hope > (timeout := self._config.cluster.start_timeout_seconds):
            if now - self._last_hope < BUILD_SECONDS and nodes.actors_are_starting():
                return  # a slow disk is no lack of room
            have = {"CPU": sum(n.cpus for n in live), "GPU": sum(n.gpus for n in live)}
            message = (
                f"{self._shortage('has', have)}; {placed.count('worker')} of "
                f"{len(self._workers.plans)} workers and {placed.count('learner')} learner(s) "
                f"found room in cluster.start_timeout_seconds={timeout:g}"
            )
            raise RunError(message) if self._ever_complete else InputError(message)

    def _resize(self, allowed: list[nodes.Node]) -> None:
        self._learners.cores = {node.id: node.cpus for node in allowed}
        cuda, capacity = self._layout.cuda, self._layout.shard_capacity
        self._workers.grow(plan_workers(self._config, self._spec, allowed, cuda, capacity, False))

    def _shortage(self, verb: str, have: dict) -> str:
        return (
            f"the run needs {self._need['CPU']:g} CPUs and {self._need['GPU']:g} GPUs, and the "
            f"cluster {verb} {have.get('CPU', 0):g} CPUs and {have.get('GPU', 0):g} GPUs"
        )
