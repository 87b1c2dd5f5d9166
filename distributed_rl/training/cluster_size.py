"""Follows the cluster's size: notices new nodes, asks for more, and ends a run that finds none."""

import logging
import math

from distributed_rl.config.training import Config
from distributed_rl.errors import InputError, RunError
from distributed_rl.training.fleet import Fleet
from distributed_rl.training.layout import Layout
from distributed_rl.training.supervisor import BUILD_SECONDS, Supervisor

logger = logging.getLogger(__name__)

PERIOD_SECONDS = 2
WAITING_WINDOW_SECONDS = 30  # over which the learner's waiting is measured
MAX_STARVED_SHARE = 0.2  # of the learner's time; beyond it, more workers are worth having


class ClusterSize:
    def __init__(
        self, config: Config, layout: Layout, fleet: Fleet, supervisor: Supervisor
    ) -> None:
        """Refuses a run that the cluster can never grow to fit."""
        self._config = config
        self._fleet = fleet
        self._supervisor = supervisor
        self._need = {
            "CPU": round(sum(worker.cpus for worker in layout.workers), 2),
            "GPU": config.learner.count * layout.cuda,
        }
        self._limits = fleet.growth_limits()
        if self._limits and any(self._limits.get(k, 0) < need for k, need in self._need.items()):
            raise InputError(self._shortage("can grow to", self._limits))
        self._nodes = supervisor.nodes
        self._ever_complete = self._has_autoscaler = False
        self._most_placed = 0
        self._last_hope = self._next_check = 0.0
        self._measured_at = self._window_seconds = self._starved_seconds = 0.0
        self._was_starved = False

    def check(self) -> bool:
        """Whether the nodes have changed. Raises if actors have waited too long for room."""
        if self._supervisor.now < self._next_check:
            return False
        self._next_check = self._supervisor.now + PERIOD_SECONDS
        self._supervisor.survey()
        has_changed = self._supervisor.nodes != self._nodes
        if has_changed:
            self._nodes = self._supervisor.nodes
            self._last_hope = self._supervisor.now
        self._check_room()
        return has_changed

    def more_workers(self, is_starved: bool | None) -> int | None:
        """How many workers to have, if more. Those that wait for a core make an autoscaler add one.

        `is_starved`: from now to the next call the learner waits, and all workers play. None while
        that shows nothing, as in the warm-up or while any worker has yet to start.
        """
        seconds = self._supervisor.now - self._measured_at
        self._measured_at = self._supervisor.now
        self._window_seconds += seconds
        self._starved_seconds += seconds * self._was_starved
        self._was_starved = bool(is_starved)
        if is_starved is not None and self._window_seconds < WAITING_WINDOW_SECONDS:
            return None
        starved = 0 if is_starved is None else self._starved_seconds / self._window_seconds
        self._window_seconds = self._starved_seconds = 0.0
        if starved <= MAX_STARVED_SHARE:
            return None
        have = len(self._supervisor.of_kind("worker"))
        enough = math.ceil(have / max(0.5, 1 - starved))  # at most twice as many in one go
        wanted = min(enough, self._config.cluster.autoscale_workers or 0)
        if wanted <= have:
            return None
        logger.info(
            "The learner waits %.0f%% of its time: asking for %d workers.", 100 * starved, wanted
        )
        return wanted

    def _check_room(self) -> None:
        config = self._config
        actors = self._supervisor.pools
        now = self._supervisor.now
        placed = [actor.kind for actor in actors if actor.state != "waiting"]
        is_complete = len(placed) == len(actors)
        self._ever_complete |= is_complete
        only_workers_wait = all(a.kind == "worker" for a in actors if a.state == "waiting")
        if not (is_complete or self._has_autoscaler):
            self._has_autoscaler = bool(self._limits) or self._fleet.is_adding_nodes()
        # Fewer workers will do where we chose their number, or more nodes may come, or some left.
        flexible = not config.workers.count or self._has_autoscaler or self._ever_complete
        can_train = (
            only_workers_wait and "worker" in placed and flexible and not config.deterministic
        )
        if is_complete or can_train or len(placed) > self._most_placed:
            self._last_hope = now
            self._most_placed = len(placed)
            return
        waited = now - self._last_hope
        timeout = config.cluster.start_timeout_seconds
        if waited <= timeout or (waited < BUILD_SECONDS and self._fleet.is_starting_actors()):
            return  # a slow disk is no lack of room
        have = {"CPU": sum(n.cpus for n in self._nodes), "GPU": sum(n.gpus for n in self._nodes)}
        message = (
            f"{self._shortage('has', have)}; {placed.count('worker')} of "
            f"{len(self._supervisor.of_kind('worker'))} workers and {placed.count('learner')} "
            f"learner(s) found room in cluster.start_timeout_seconds={timeout:g}"
        )
        raise RunError(message) if self._ever_complete else InputError(message)

    def _shortage(self, verb: str, have: dict) -> str:
        return (
            f"the run needs {self._need['CPU']:g} CPUs and {self._need['GPU']:g} GPUs, and the "
            f"cluster {verb} {have.get('CPU', 0):g} CPUs and {have.get('GPU', 0):g} GPUs"
        )
