"""The driver's loop: hands out work, logs, checkpoints, and decides when the run is over."""

import logging
import math
import time
from collections.abc import Callable

import numpy as np
import ray

from distributed_rl.agent.learner import LearnerReport
from distributed_rl.envs.spec import Spec
from distributed_rl.errors import InputError, RunError
from distributed_rl.runs import checkpoint, saved_replay
from distributed_rl.runs.folder import Row
from distributed_rl.training.capacity import Capacity
from distributed_rl.training.fleet import Fleet
from distributed_rl.training.layout import Layout
from distributed_rl.training.learners import Learners
from distributed_rl.training.metrics import Metrics, has_reached
from distributed_rl.training.outputs import Outputs
from distributed_rl.training.pace import Pace
from distributed_rl.training.resume import Start
from distributed_rl.training.saving import DivergedError, Saver
from distributed_rl.training.shards import Shards
from distributed_rl.training.workers import Workers

logger = logging.getLogger(__name__)


class Coordinator:
    def __init__(
        self, start: Start, spec: Spec, layout: Layout, fleet: Fleet, outputs: Outputs
    ) -> None:
        self._config, self._counters = config, counters = start.config, start.counters
        self._run, self._fleet, self._outputs = start.folder.path, fleet, outputs
        self._metrics = Metrics(config, spec, counters)
        self._saver = Saver(start, spec, fleet, outputs.saved)
        self._pace = Pace(config, counters, passed_step=max(0, counters.steps - 1))
        self._shards = Shards(config, spec, layout, fleet, self._pace)
        parts = (config, spec, layout, fleet, self._pace, self._shards)
        self._learners = Learners(*parts, self._saver.saved_state, self._learner_reported)
        self._workers = Workers(*parts, self._learners, self._metrics.worker_reported)
        self._capacity = Capacity(config, spec, layout, fleet, self._workers, self._learners)

    def run(self, began: float, interrupted: Callable[[], str | None]) -> str:
        """Trains until there is a reason to stop, saves, and returns the reason.

        `began` is when this invocation started, on the monotonic clock.
        """
        self._clock_zero = began - self._counters.seconds
        deadline = began + 60 * (self._config.max_minutes or math.inf)

        def outside_reason() -> str | None:
            return interrupted() or ("max_minutes" if time.monotonic() >= deadline else None)

        try:
            while not (self._shards.complete and self._learners.ready):
                if reason := interrupted():
                    return reason
                self._capacity.check()
                self._poll()
            self._load_replay()
            self._fleet.busy_seconds.clear()  # the first row is of training, not of start-up
            self._metrics.since = time.monotonic()
            reason = self._train(outside_reason)
            self._stop(is_over=not reason.startswith("SIG"), interrupted=interrupted)
            return interrupted() or reason
        finally:
            self._saver.close()

    def _train(self, outside_reason: Callable[[], str | None]) -> str:
        try:
            while not (reason := outside_reason() or self._finished()):
                self._capacity.check()
                self._dispatch()
                self._poll()
        except (InputError, RunError) as error:
            if self._learners.ready and not isinstance(error, DivergedError):
                # The learner is sound, so keep what it has learned.
                self._stop(is_over=False, interrupted=outside_reason)
            raise
        return reason

    def _poll(self) -> None:
        self._fleet.poll()
        self._counters.seconds = time.monotonic() - self._clock_zero
        self._saver.poll()

    def _dispatch(self) -> None:
        config, now = self._config, time.monotonic()
        self._workers.dispatch()
        self._learners.publish()
        self._learners.dispatch(self._workers.busy_threads)
        # The last row waits for the last updates, so that no step has two rows.
        is_last = self._counters.steps >= config.total_steps
        if now - self._metrics.since >= config.log_period_seconds and not is_last:
            self._log()
        is_time = now - self._saver.saved_at >= 60 * config.checkpoint.period_minutes
        if (is_time or self._is_at_milestone()) and not is_last:
            self._save()
        if self._is_at_milestone() and not self._has_unsaved_work() and not is_last:
            self._pace.passed_step = self._counters.steps
            self._outputs.reached(checkpoint.path_for(self._run, self._counters.steps))

    def _is_at_milestone(self) -> bool:
        """Whether its steps have all been played, and all their updates made."""
        pace = self._pace
        owing = self._shards.warm and pace.updates_allowed() > 0
        is_settled = not (owing or pace.claimed_updates or pace.travelling_steps)
        return self._counters.steps >= pace.milestone and is_settled

    def _finished(self) -> str | None:
        config, recent = self._config, self._counters.recent_returns
        if self._counters.steps >= config.total_steps:
            return "total_steps" if self._is_at_milestone() else None
        return "stop_at_return" if has_reached(config.stop_at_return, recent) else None

    def _stop(self, is_over: bool, interrupted: Callable[[], str | None]) -> None:
        """Lets what is under way land, then saves a checkpoint and replay that agree."""
        self._workers.abandon()
        deadline = time.monotonic() + 2 * self._config.cluster.call_timeout_seconds
        while self._pace.travelling_steps or self._learners.training or self._has_unsaved_work():
            if time.monotonic() > deadline:
                raise RunError("the learner did not answer for a last checkpoint")
            if not (self._pace.travelling_steps or self._learners.training):
                self._save()
            self._poll()
        self._saver.poll(wait=True)
        row = self._row()
        try:
            if self._config.checkpoint.save_replay and self._counters.steps:
                path = saved_replay.path_for(self._run, self._counters.steps)
                saved_replay.write(path, self._shards.export())
        finally:
            self._outputs.finish(row, is_over, interrupted)

    def _has_unsaved_work(self) -> bool:
        return self._saver.saved_progress != (self._counters.steps, self._counters.updates)

    def _save(self) -> None:
        if self._learners.ready and not self._saver.busy and self._has_unsaved_work():
            self._saver.save(self._learners.ranks[0])

    def _log(self) -> None:
        if row := self._row():
            self._outputs.log(row)

    def _row(self) -> Row | None:
        if not self._metrics.has_news:
            return None
        shards, workers = self._shards.status.values(), len(self._workers.versions)
        return self._metrics.row(shards, workers, self._fleet.busy_seconds)

    def _learner_reported(self, report: LearnerReport, updates: int) -> None:
        if not np.isfinite(report).all():
            raise DivergedError(
                f"the loss is not finite ({report.loss}) at step {self._counters.steps}"
            )
        self._metrics.learner_reported(report, updates)

    def _load_replay(self) -> None:
        if not self._counters.steps:
            return
        path = saved_replay.path_for(self._run, self._counters.steps)
        try:
            for piece in saved_replay.read(path) if path.exists() else ():
                self._shards.add(ray.put(piece), piece.steps, is_new=False)
                while self._pace.travelling_steps > 4 * piece.steps:
                    self._poll()
        except checkpoint.DamagedError as error:
            logger.warning("%s", error)
        while self._pace.travelling_steps:
            self._poll()
        if self._shards.warm:
            steps = sum(status.steps for status in self._shards.status.values())
            logger.info("Loaded %s steps of saved replay.", f"{steps:,}")
        else:
            self._counters.owed_steps = 0
            logger.info(
                "%s replay was saved with this checkpoint: refilling with the current policy, "
                "to replay.min_steps, before any update.",
                "Too little" if path.exists() else "No",
            )
