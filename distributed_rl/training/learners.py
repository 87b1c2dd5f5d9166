"""The driver's side of the learners: feeds them, fetches their weights, and restarts them."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import ray

from distributed_rl.agent.learner import MAX_BATCHES_IN_DRAW, LearnerReport
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.replay.batch import split_draws
from distributed_rl.training import actors, nodes
from distributed_rl.training.fleet import Actor, Fleet
from distributed_rl.training.layout import LEARNER_GPU_SHARE, Layout, gpu_share, useful_threads
from distributed_rl.training.pace import Pace
from distributed_rl.training.shards import Shards

CALL_SECONDS = 0.1  # long enough to hide the call's cost, short enough to keep workers going
SHARED_CALL_SECONDS = 0.02  # beside a busy worker, so as to take its core back soon after it ends


@dataclasses.dataclass(eq=False)
class _Draw:
    """The batches for one call of every rank."""

    updates: int
    parts: list[list[tuple[Actor, ray.ObjectRef]]]
    """For each rank, what each of its shards gave."""
    missing: int = 0


class Learners:
    def __init__(
        self,
        config: Config,
        spec: Spec,
        layout: Layout,
        fleet: Fleet,
        pace: Pace,
        shards: Shards,
        saved_state: Callable[[], Any],
        on_report: Callable[[LearnerReport, int], None],
    ) -> None:
        """`saved_state` gives a new learner's arguments for `Learner.load`, or None."""
        self._config, self._spec, self._layout = config, spec, layout
        self._fleet, self._pace, self._shards = fleet, pace, shards
        self._saved_state, self._on_report = saved_state, on_report
        self._rng = np.random.default_rng([config.seed, pace.counters.steps])
        self.weights: tuple[int, ray.ObjectRef] | None = None
        """The newest for the workers, with their version: the updates made before them."""
        self._weights_taken = self._fetching_weights = self.training = False
        self._draw: _Draw | None = None
        self._updates_per_second = 1.0
        self._most_threads = 1 if layout.cuda else useful_threads(config, spec)
        self.cores: dict[str | None, float] = {}
        """That this run may use on each node."""
        self.ranks: list[Actor] = []
        self._spawn()

    @property
    def ready(self) -> bool:
        return all(learner.built for learner in self.ranks)

    def take_weights(self) -> tuple[int, ray.ObjectRef]:
        assert self.weights is not None
        self._weights_taken = True
        return self.weights

    def publish(self) -> None:
        """Fetches new weights, once a worker has taken the last and they have moved on."""
        if self.weights is not None:
            age = self._pace.counters.updates - self.weights[0]
            if not self._weights_taken or age < self._config.workers.weights_period_updates:
                return
        if self._fetching_weights or not self.ready:
            return

        def done(version: int | None = None, weights: ray.ObjectRef | None = None) -> None:
            self._fetching_weights = False
            if version is not None and weights is not None:
                self.weights, self._weights_taken = (version, weights), False

        self._fetching_weights = True
        self._fleet.call(self.ranks[0], "weights", then=done, otherwise=done, payload=True)

    def dispatch(self, busy_threads: Mapping[str | None, int]) -> None:
        """Starts the next call if the learners are idle, and has the shards draw the one after."""
        if not self.ready:
            return
        if self._draw is None and not self.training:
            self._start_draw(busy_threads)
        if self._draw is not None and not self._draw.missing and not self.training:
            draw, self._draw = self._draw, None
            self._train(draw, busy_threads)
        if self._draw is None and self._layout.shard_actors:
            self._start_draw(busy_threads)

    def _start_draw(self, busy_threads: Mapping[str | None, int]) -> None:
        updates = min(self._pace.updates_allowed(), self._updates_per_call(busy_threads))
        if updates <= 0 or not self._shards.warm:
            return
        self._pace.claimed_updates += updates
        self._draw = draw = _Draw(updates, [[] for _ in self.ranks])
        if not self._layout.shard_actors:
            return

        def drawn(rank: int, shard: Actor, _: None, part: ray.ObjectRef) -> None:
            draw.parts[rank].append((shard, part))
            draw.missing -= 1

        def lost() -> None:
            if self._draw is draw:
                self._draw = None
                self._pace.claimed_updates -= updates

        count = updates * self._config.learner.batch_size // len(self.ranks)
        for rank in range(len(self.ranks)):
            masses = self._shards.masses(rank)
            counts, shares = split_draws(count, list(masses.values()), self._rng)
            for shard, size, share in zip(masses, counts.tolist(), shares.tolist(), strict=True):
                if size:
                    draw.missing += 1
                    then = functools.partial(drawn, rank, shard)
                    self._fleet.call(
                        shard, "sample", size, share, then=then, otherwise=lost, payload=True
                    )

    def _train(self, draw: _Draw, busy_threads: Mapping[str | None, int]) -> None:
        self.training = True
        ranks, started = self.ranks, time.monotonic()
        reports: list[LearnerReport] = []
        failed = False

        def trained(rank: int, report: LearnerReport, errors: ray.ObjectRef | None = None) -> None:
            if errors is not None and self._config.replay.priority_exponent:
                for part, (shard, _) in enumerate(draw.parts[rank]):
                    self._shards.set_errors(shard, errors, part)
            reports.append(report)
            if len(reports) == len(ranks):
                self.training = False
                self._pace.record_updates(draw.updates)
                self._updates_per_second = draw.updates / (time.monotonic() - started)
                self._on_report(LearnerReport(*np.mean(reports, axis=0).tolist()), draw.updates)

        def lost(learner: Actor) -> None:
            nonlocal failed
            if not failed:
                failed, self.training = True, False
                self._pace.claimed_updates -= draw.updates
            if learner.alive and all(other.alive for other in ranks) and len(ranks) > 1:
                self._fleet.lose(learner, "lost its batch, which the other ranks wait for")

        for learner, parts in zip(ranks, draw.parts, strict=True):
            work: list[Any] = [part for _, part in parts] or [draw.updates]
            self._fleet.call(
                learner,
                "train_on" if parts else "train",
                self._threads(learner, busy_threads),
                *work,
                then=functools.partial(trained, learner.index),
                otherwise=functools.partial(lost, learner),
                payload=bool(parts),
            )

    def _updates_per_call(self, busy_threads: Mapping[str | None, int]) -> int:
        is_shared = self._most_threads > 1 and busy_threads[self.ranks[0].node]
        seconds = SHARED_CALL_SECONDS if is_shared else CALL_SECONDS
        updates = math.ceil(self._updates_per_second * seconds)
        return min(updates, MAX_BATCHES_IN_DRAW) if self._layout.shard_actors else updates

    def _threads(self, learner: Actor, busy_threads: Mapping[str | None, int]) -> int:
        """The cores that no worker is using. One thread too many slows all the others down."""
        spare = self.cores.get(learner.node, 1) - busy_threads[learner.node]
        threads = int(spare / sum(other.node == learner.node for other in self.ranks))
        return int(max(1, min(threads, self._most_threads)))

    def _spawn(self) -> None:
        live = nodes.survey()
        gpus = LEARNER_GPU_SHARE * gpu_share(self._config) if self._layout.cuda else 0
        # A learner asks Ray for no CPU, so waiting workers can never keep a new one out.
        self.ranks = [
            self._fleet.spawn(
                actors.Learner,
                rank,
                self._placed,
                self._replace,
                gpus=gpus,
                node=None if gpus else live[rank % len(live)].id,
            )
            for rank in range(self._config.learner.count)
        ]

    def _placed(self, _: Actor) -> None:
        if len(self.ranks) == 1:
            self._build(None)
        elif all(learner.node for learner in self.ranks):
            self._fleet.call(self.ranks[0], "listen", then=self._build)

    def _build(self, meeting_point: tuple[str, int] | None) -> None:
        state = ray.put(self._saved_state())
        for learner in self.ranks:
            self._fleet.call(
                learner,
                "build",
                *(self._config, self._spec, self._layout, learner.seed),
                *(learner.index, meeting_point, self._pace.counters.updates, state),
                then=functools.partial(self._built, learner),
            )

    def _built(self, learner: Actor, _: None) -> None:
        if not self._layout.shard_actors:
            self._shards.join(learner)

    def _replace(self, _: Actor) -> None:
        """The ranks only work together, so all start again from the last checkpoint."""
        for learner in self.ranks:
            self._fleet.kill(learner)
            self._shards.leave(learner)
        if self._draw is not None:
            self._pace.claimed_updates -= self._draw.updates
        self._draw = self.weights = None
        self._spawn()
