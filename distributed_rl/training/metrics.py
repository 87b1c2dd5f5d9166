"""Turns the actors' reports into rows of metrics. docs/tracking.md explains each one."""

import collections
from collections.abc import Collection

import numpy as np

from distributed_rl.agent.learner import LearnerReport
from distributed_rl.agent.optimizer import scheduled_lr
from distributed_rl.agent.worker import WorkerReport
from distributed_rl.config.training import Config
from distributed_rl.envs.gym import MAX_INFO_KEYS
from distributed_rl.envs.spec import Spec
from distributed_rl.replay.shard import ShardStatus
from distributed_rl.runs.checkpoint import Counters
from distributed_rl.runs.folder import Row

RECENT_EPISODES = 50
LADDER_BANDS = 8
RESTARTED = ("worker", "shard", "learner", "env")


def has_reached(threshold: float | None, recent_returns: list[float]) -> bool:
    """Whether `stop_at_return` ends the run."""
    is_full = len(recent_returns) == RECENT_EPISODES
    return threshold is not None and is_full and bool(np.mean(recent_returns) >= threshold)


class Metrics:
    """Each row covers the time since the row before it."""

    def __init__(self, config: Config, spec: Spec, start: Counters, now: float) -> None:
        self._config = config
        self._frames_per_step = config.env.frame_skip if spec.atari else 1
        ladder = config.exploration
        self._bands = ladder.ladder_base ** np.linspace(1, 1 + ladder.ladder_exponent, LADDER_BANDS)
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._counts: dict[str, float] = collections.defaultdict(float)
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._info_keys: set[str] = set()
        self._steps = self._updates = 0
        self.episodes = start.episodes
        self.recent_returns = list(start.recent_returns)
        self.since = now

    @property
    def has_news(self) -> bool:
        return self._steps > 0

    def restart_clock(self, now: float) -> None:
        self.since = now
        self._seconds.clear()

    def timed(self, method: str, seconds: float) -> None:
        self._seconds[method] += seconds

    def worker_reported(self, report: WorkerReport, updates: int) -> None:
        """`updates` is how many the learner has made by now."""
        self._steps += report.steps
        self.timed("inference", report.inference_seconds)
        self._mean("charts/epsilon", report.mean_epsilon)
        self._mean("workers/policy_lag_updates", max(0, updates - report.weights_version))
        for episode in report.episodes:
            self._mean("charts/episodic_return", episode.score)
            self._mean("charts/episodic_length", episode.steps)
            self._mean(f"returns/{episode.game}", episode.score)
            for key, value in (episode.info or {}).items():
                if key in self._info_keys or len(self._info_keys) < MAX_INFO_KEYS:
                    self._info_keys.add(key)
                    self._mean(f"info/{key}", value)
            if self._config.exploration.kind == "ladder":
                band = self._bands[np.abs(self._bands - episode.epsilon).argmin()]
                self._mean(f"returns_by_epsilon/{band:.2g}", episode.score)
        self.episodes += len(report.episodes)
        self.recent_returns += [episode.score for episode in report.episodes]
        del self.recent_returns[:-RECENT_EPISODES]

    def learner_reported(self, report: LearnerReport, updates: int) -> None:
        self._updates += updates
        self._mean("losses/td_loss", report.loss, updates)
        self._mean("losses/q_values", report.q, updates)
        self._mean("losses/grad_norm", report.grad_norm, updates)
        for name, value in report.metrics.items():
            self._mean(f"objective/{name}", value, updates)

    def row(
        self, counters: Counters, shards: Collection[ShardStatus], workers: int, now: float
    ) -> Row:
        """Takes and clears what has been reported."""
        seconds = max(now - self.since, 1e-9)
        steps = self._steps
        updates = self._updates
        row: Row = {
            "global_step": counters.steps,
            "frames": counters.steps * self._frames_per_step,
            "updates": counters.updates,
            "episodes": counters.episodes,
            "wall_time": round(counters.seconds, 3),
            "charts/SPS": steps / seconds,
            "charts/updates_per_second": updates / seconds,
            **{key: total / self._counts[key] for key, total in self._sums.items()},
            **_replay_metrics(shards),
            "replay/samples_per_step": updates * self._config.learner.batch_size / max(steps, 1),
            "workers/count": workers,
            **self._time_metrics(seconds, workers, len(shards)),
            **{f"restarts/{kind}": counters.restarts.get(kind, 0) for kind in RESTARTED},
        }
        if updates:
            due = self._config.step_of_update(counters.updates - 1)
            row["charts/learning_rate"] = scheduled_lr(self._config.learner, due)
        if counters.recent_returns:
            row["charts/recent_return"] = float(np.mean(counters.recent_returns))
        self._steps = self._updates = 0
        self._sums.clear()
        self._counts.clear()
        self.restart_clock(now)
        return {
            k: float(f"{v:.7g}") if isinstance(v, float) else v
            for k, v in row.items()
            if np.isfinite(v)
        }

    def _time_metrics(self, seconds: float, workers: int, shards: int) -> Row:
        """The share of the time that the average actor of each kind was at work."""

        def spent(*methods: str) -> float:
            return sum(self._seconds[method] for method in methods) / seconds

        return {
            "time/workers": spent("collect") / max(workers, 1),
            "time/inference": spent("inference") / max(workers, 1),
            "time/replay": spent("add", "sample", "set_errors") / max(shards, 1),
            "time/learner": spent("train", "train_on") / self._config.learner.count,
        }

    def _mean(self, key: str, value: float, weight: float = 1) -> None:
        self._sums[key] += value * weight
        self._counts[key] += weight


def _replay_metrics(shards: Collection[ShardStatus]) -> Row:
    steps = sum(s.steps for s in shards)
    mass = sum(s.mass for s in shards)
    return {
        "replay/size": steps,
        "replay/bytes": sum(s.bytes for s in shards),
        "replay/mean_priority": mass / max(steps, 1),
        "replay/age_steps": len(shards) * sum(s.age * s.mass for s in shards) / (mass or 1),
    }
