"""Decides which calls go out next: freely, within the replay ratio, or in lockstep."""

import collections
from collections.abc import Callable

from distributed_rl.config.training import Config
from distributed_rl.training.events import Draw
from distributed_rl.training.fleet import Actor
from distributed_rl.training.layout import LEARNER_COST, Layout
from distributed_rl.training.learner_pool import BusyThreads, LearnerPool
from distributed_rl.training.rate_limiter import RateLimiter
from distributed_rl.training.shard_pool import ShardPool
from distributed_rl.training.worker_pool import WorkerPool

MAX_UNSAVED_ROUNDS = 4  # rollouts that wait for the disk hold their memory
SPARE_UNSAVED_ROLLOUTS = 12


class Dispatcher:
    def __init__(
        self,
        config: Config,
        layout: Layout,
        limiter: RateLimiter,
        workers: WorkerPool,
        shards: ShardPool,
        learners: LearnerPool,
    ) -> None:
        self._config = config
        self._layout = layout
        self._limiter = limiter
        self._workers = workers
        self._shards = shards
        self._learners = learners
        self._milestone = self._milestone_after(max(0, limiter.steps - 1))

    def dispatch(self) -> None:
        if self._config.deterministic:
            self._dispatch_in_lockstep()
        else:
            self._dispatch_freely()

    def is_at_milestone(self) -> bool:
        """Whether the next milestone has been played up to, and all updates made that can be."""
        if self._limiter.steps < self._milestone or not self._shards.ready:
            return False
        return not (self._limiter.updates_due and self._can_learn())

    def pass_milestone(self) -> None:
        self._milestone = self._milestone_after(self._limiter.steps)

    def _dispatch_freely(self) -> None:
        workers = self._workers
        shards = self._shards
        learners = self._learners
        if shards.ready:
            shards.store()
        while workers.idle and self._can_play():
            will_learn = self._can_learn() or not shards.ready  # without more steps, that is
            is_ahead = self._limiter.is_ahead(workers.round_steps, will_learn)
            if is_ahead or not self._play(workers.idle[0]):
                break
        learners.publish(self._limiter.updates)
        self._learn(lambda: workers.busy_threads)

    def _dispatch_in_lockstep(self) -> None:
        """All workers play a round while the learners make the updates due for the last one.

        Nothing starts until all that it depends on has arrived, so the order of replies, and how
        long they take, decide nothing.
        """
        workers = self._workers
        shards = self._shards
        learners = self._learners
        is_whole = shards.ready and learners.ready and len(workers.versions) == len(workers.plans)
        if not is_whole or shards.is_changing or learners.is_publishing:
            return
        is_learning = self._limiter.updates_due and self._can_learn()
        if shards.waiting and not is_learning and not any(workers.busy_threads.values()):
            learners.publish(self._limiter.updates)
            shards.store()
            return
        if not learners.weights:
            learners.publish(self._limiter.updates)
            return
        is_everyone_idle = len(workers.idle) == len(workers.plans)
        if is_everyone_idle and not shards.waiting and self._can_play():
            for worker in sorted(workers.idle, key=lambda worker: worker.index):
                self._play(worker)
        self._learn(self._expected_busy_threads)

    def _expected_busy_threads(self) -> BusyThreads:
        """In lockstep: the workers have their cores for the updates that a round should take."""
        limiter = self._limiter
        workers = self._workers
        node = self._learners.ranks[0].node
        busy: collections.Counter[str | None] = collections.Counter()
        for worker in workers.versions:
            busy[worker.node] += workers.plans[worker.index].threads
        spare = max(1, self._learners.cores(node) - busy[node])
        share = spare / (busy.total() * LEARNER_COST * self._config.replay.samples_per_step)
        steps_left = (limiter.updates_due - limiter.reserved_updates) * limiter.steps_per_update
        return busy if steps_left > (1 - share) * workers.round_steps else {}

    def _can_play(self) -> bool:
        most = MAX_UNSAVED_ROUNDS * len(self._workers.plans) + SPARE_UNSAVED_ROLLOUTS
        return bool(self._learners.weights) and self._shards.calls["append_replay"] <= most

    def _can_learn(self) -> bool:
        """While replay refills, updates that were due wait, unless nothing more will be played."""
        is_warm = not self._limiter.warm_up_steps or self._limiter.steps >= self._milestone
        return is_warm and self._shards.can_draw

    def _play(self, worker: Actor) -> bool:
        reservation = self._limiter.reserve_steps(
            self._workers.steps_in_call(worker), self._milestone
        )
        if reservation:
            self._workers.play(
                worker, reservation, self._limiter.steps, self._learners.take_weights()
            )
        return bool(reservation)

    def _learn(self, busy: Callable[[], BusyThreads]) -> None:
        """Starts the learners' next call, and has any shard actors draw for the one after it."""
        shards = self._shards
        learners = self._learners
        if not (learners.ready and self._can_learn()):
            return
        if learners.waiting and learners.has_room:
            learners.train(learners.waiting, busy())
        while not (learners.waiting or shards.drawing):
            if not (self._layout.shard_actors or learners.has_room):
                break
            reservation = self._limiter.reserve_updates(learners.updates_per_call(busy()))
            if not (reservation):
                break
            if self._layout.shard_actors:
                shards.draw(reservation)
            else:
                learners.train(Draw(reservation), busy())

    def _milestone_after(self, step: int) -> int:
        """The next step whose weights are wanted. Play stops there until they have been saved."""
        config = self._config
        periods = (config.eval.period_steps, config.checkpoint.period_steps)
        multiples = [(step // period + 1) * period for period in periods if period]
        return min([config.total_steps, *multiples])
