"""The driver's loop: routes the pools' events, saves and logs, and decides when the run is over."""

import contextlib
import logging
import math
from collections.abc import Callable

from distributed_rl.envs.spec import Spec
from distributed_rl.errors import DivergedError, InputError, RunError
from distributed_rl.runs.checkpoint import Counters
from distributed_rl.runs.folder import Row
from distributed_rl.runs.saved_replay import Contents
from distributed_rl.training import events
from distributed_rl.training.checkpointer import Checkpointer
from distributed_rl.training.cluster_size import ClusterSize
from distributed_rl.training.dispatcher import Dispatcher
from distributed_rl.training.fleet import Actor, Fleet
from distributed_rl.training.layout import Layout, allowance, plan_workers
from distributed_rl.training.learner_pool import LearnerPool
from distributed_rl.training.metrics import Metrics, has_reached
from distributed_rl.training.outputs import Outputs
from distributed_rl.training.rate_limiter import RateLimiter
from distributed_rl.training.resume import Start
from distributed_rl.training.shard_pool import ShardPool
from distributed_rl.training.supervisor import Supervisor
from distributed_rl.training.worker_pool import WorkerPool

logger = logging.getLogger(__name__)


class Coordinator:
    def __init__(
        self,
        start: Start,
        replay: Contents,
        spec: Spec,
        layout: Layout,
        fleet: Fleet,
        outputs: Outputs,
        began: float,
    ) -> None:
        """`began` is when this invocation started, on the fleet's clock."""
        config = start.config
        counters = start.counters
        self._config = config
        self._start = counters
        self._spec = spec
        self._layout = layout
        self._fleet = fleet
        self._outputs = outputs
        self._began = self._last_word = began
        self._supervisor = supervisor = Supervisor(config, fleet, counters, layout.worker_seconds)
        self._cluster = ClusterSize(config, layout, fleet, supervisor)
        self._limiter = RateLimiter(config, counters)
        self._metrics = Metrics(config, spec, counters, fleet.now())
        self._workers = WorkerPool(config, spec, layout, supervisor)
        self._shards = ShardPool(config, spec, layout, supervisor, replay)
        self._learners = LearnerPool(config, spec, layout, supervisor)
        self._checkpointer = Checkpointer(config, supervisor, counters, start.snapshot)
        self._spread_after = self._checkpointer.saved
        pools = (self._workers, self._shards, self._learners)
        self._dispatcher = Dispatcher(config, layout, self._limiter, *pools)

    def run(self, interrupted: Callable[[], str | None]) -> str:
        """Trains until there is a reason to stop, saves, and returns the reason."""
        self._shards.start()
        self._learners.start(self._checkpointer.snapshot)
        self._workers.grow(self._layout.workers)
        try:
            while not (reason := interrupted() or self._reason_to_stop()):
                self._follow_cluster()
                self._log()
                if not self._save():
                    self._dispatcher.dispatch()
                self._ask_for_workers()
                self._poll()
        except (InputError, RunError) as error:
            if not isinstance(error, DivergedError):
                with contextlib.suppress(RunError):  # the first cause is the one to show
                    self._stop()
                    self._outputs.finish(self._row(), False, interrupted)
            raise
        self._stop()
        problem = None if interrupted() else self._why_it_is_no_success(reason)
        self._outputs.finish(self._row(), not (problem or interrupted()), interrupted)
        if problem:
            raise RunError(problem)
        return interrupted() or reason

    def counters(self) -> Counters:
        return Counters(
            steps=self._limiter.steps,
            updates=self._limiter.updates,
            pending_steps=self._limiter.pending_steps,
            episodes=self._metrics.episodes,
            recent_returns=list(self._metrics.recent_returns),
            restarts=dict(self._supervisor.restarts),
            seconds=self._start.seconds + self._fleet.now() - self._began,
        )

    def _follow_cluster(self) -> None:
        has_changed = self._cluster.check()
        if self._config.deterministic:
            return
        if has_changed:
            self._grow(self._config.workers.count)
        if self._checkpointer.saved != self._spread_after:
            self._spread_after = self._checkpointer.saved
            for event in self._shards.spread():
                self._route(event)

    def _ask_for_workers(self) -> None:
        limiter = self._limiter
        workers = self._workers
        is_steady = len(workers.versions) == len(workers.plans) and not limiter.warm_up_steps
        is_starved = not (limiter.updates_due or workers.idle)
        count = self._cluster.more_workers(is_starved if is_steady else None)
        if count:
            self._grow(count)

    def _grow(self, count: int | None) -> None:
        """To `count` workers, or to as many as the nodes have room for."""
        workers = self._config.workers.model_copy(update={"count": count})
        config = self._config.model_copy(update={"workers": workers})
        layout = self._layout
        nodes = allowance(config, self._supervisor.nodes)
        sizes = (layout.cuda, layout.shard_capacity, False, layout.cost)
        self._workers.grow(plan_workers(config, self._spec, nodes, *sizes))

    # Routing events.

    def _poll(self) -> None:
        for reply in self._supervisor.poll():
            self._metrics.timed(reply.call.method, reply.seconds)
            for event in reply.call.caller.handle(reply):
                self._route(event)

    def _route(self, event: events.Event) -> None:
        limiter = self._limiter
        shards = self._shards
        match event:
            case events.Played(rollout):
                shards.offer(rollout)
            case events.Stored(rollout):
                limiter.commit(rollout.reservation, rollout.report.steps)
                self._metrics.worker_reported(rollout.report, limiter.updates)
                self._supervisor.worker_progressed(rollout.worker)
                if limiter.steps <= self._config.replay.min_steps:
                    self._supervisor.learning_progressed()
            case events.Drawn(draw):
                self._learners.offer(draw)
            case events.Trained(draw, report):
                if not math.isfinite(report.loss + report.grad_norm):
                    raise DivergedError(f"the loss is not finite at step {limiter.steps}")
                limiter.commit(draw.reservation)
                self._metrics.learner_reported(report, draw.reservation.updates)
                shards.set_errors(event)
            case events.Cancelled(reservation):
                limiter.cancel(reservation)
            case events.WeightsLost():
                self._learners.forget_weights()
            case events.LearnersReady(ranks):
                for joined in () if self._layout.shard_actors else shards.join(ranks):
                    self._route(joined)
            case events.LearnersLost(ranks):
                self._restart_learners(ranks)
            case events.ReplayReady(steps):
                self._replay_is_ready(steps)
            case events.Saved():
                self._outputs.saved()

    def _restart_learners(self, lost: list[Actor]) -> None:
        snapshot = self._checkpointer.snapshot
        logger.warning(
            "Learning goes on from update %s; the %s made since then will be made again.",
            f"{snapshot.updates:,}",
            f"{max(0, self._limiter.updates - snapshot.updates):,}",
        )
        self._limiter.roll_back(snapshot.updates)
        if not self._layout.shard_actors:
            self._shards.leave(lost)
        self._learners.start(snapshot)

    def _replay_is_ready(self, steps: int) -> None:
        self._limiter.replay_holds(steps)
        if self._limiter.steps == self._start.steps:
            self._metrics.restart_clock(self._fleet.now())  # rows are of training, not of start-up
        if steps:
            logger.info("Going on with %s steps of saved replay.", f"{steps:,}")
        if self._limiter.warm_up_steps and steps < self._limiter.steps:
            logger.warning(
                "%s replay was saved: refilling with the current policy, to replay.min_steps, "
                "before any update.",
                "Too little" if steps else "No",
            )

    # Saving and logging.

    def _save(self) -> bool:
        """Starts any save that is due. Returns whether one is waiting for calls to end."""
        checkpointer = self._checkpointer
        limiter = self._limiter
        is_at_milestone = self._dispatcher.is_at_milestone()
        if self._has_unsaved_work() and checkpointer.wants_checkpoint(at_once=is_at_milestone):
            if self._learners.training or self._shards.calls["add"]:
                return True
            self._take_checkpoint()
        elif self._learners.ready and checkpointer.wants_snapshot(limiter.updates):
            checkpointer.take_snapshot(self._learners.ranks[0])
        elif is_at_milestone and not checkpointer.busy:
            if self._has_unsaved_work():  # the disk has just refused it
                logger.warning("The weights of step %s are not kept.", f"{limiter.steps:,}")
            else:
                self._outputs.reached(limiter.steps)
            self._dispatcher.pass_milestone()
        return False

    def _has_unsaved_work(self) -> bool:
        has_weights = self._learners.ready or self._checkpointer.snapshot.training_state
        progress = (self._limiter.steps, self._limiter.updates)
        return bool(has_weights) and progress != self._checkpointer.saved

    def _take_checkpoint(self) -> None:
        learner = self._learners.ranks[0] if self._learners.ready else None
        hosts = list(self._shards.hosts.values())
        self._checkpointer.take_checkpoint(self.counters(), learner, hosts, self._shards.numbers())

    def _log(self) -> None:
        is_time = self._fleet.now() - self._metrics.since >= self._config.log_period_seconds
        # The last row waits for the last updates, so that no step has two rows. While replay is
        # being read back, a row would show it as lost.
        is_playing = self._shards.ready and self._limiter.steps < self._config.total_steps
        if is_time and is_playing and (row := self._row()):
            self._outputs.log(row)
        elif self._workers.unfinished_steps and not self._spec.atari:
            self._log_slow_play()

    def _log_slow_play(self) -> None:
        """A step counts once it is in replay, and a slow environment's take long to get there."""
        silence = self._fleet.now() - max(self._last_word, self._metrics.since)
        if silence >= self._config.log_period_seconds:
            self._last_word = self._fleet.now()
            steps = sum(self._workers.unfinished_steps.values())
            logger.info("%s steps played towards the next segments.", f"{steps:,}")

    def _row(self) -> Row | None:
        if not self._metrics.has_news:
            return None
        shards = self._shards.status.values()
        workers = len(self._workers.versions)
        return self._metrics.row(self.counters(), shards, workers, self._fleet.now())

    # Ending.

    def _reason_to_stop(self) -> str | None:
        config = self._config
        limiter = self._limiter
        if limiter.steps >= config.total_steps and self._dispatcher.is_at_milestone():
            # Until its last updates are saved, a learner that is lost must be replaced.
            is_safe = not self._has_unsaved_work() or self._checkpointer.error
            return "total_steps" if is_safe else None
        if self._fleet.now() - self._began >= 60 * (config.max_minutes or math.inf):
            return "max_minutes"
        if limiter.updates and has_reached(config.stop_at_return, self._metrics.recent_returns):
            return "stop_at_return"
        return None

    def _why_it_is_no_success(self, reason: str) -> str | None:
        """Exit status 0 must mean that the run learned."""
        limiter = self._limiter
        failure = self._supervisor.standing_failure()
        if reason == "total_steps" and limiter.updates_due:
            problem = f"{limiter.updates_due:,} updates are still due"
        elif not limiter.updates or (failure and limiter.updates <= self._start.updates):
            problem = "no update has been made"
        else:
            return None
        cause = f": {failure}" if failure else f". Raise {reason} and run it again."
        return f"the run reached {reason}, but {problem}{cause}"

    def _stop(self) -> None:
        """Lets what is under way land, and saves it. No actor is replaced any more."""
        shards = self._shards
        checkpointer = self._checkpointer
        self._supervisor.stop()
        deadline = self._supervisor.now + self._config.cluster.call_timeout_seconds
        while True:
            if shards.ready:
                shards.store()
            is_still = not (self._learners.training or shards.calls["add"] or checkpointer.busy)
            if is_still and not self._has_unsaved_work():
                break
            if is_still and checkpointer.error and self._supervisor.now > deadline:
                raise RunError(f"cannot save the run: {checkpointer.error}")
            if is_still and checkpointer.wants_checkpoint(at_once=True):
                self._take_checkpoint()
            self._poll()
