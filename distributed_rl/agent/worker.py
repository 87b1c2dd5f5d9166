"""The worker: many environments, batched ε-greedy inference, and segments out."""

import itertools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from distributed_rl.agent.exploration import epsilon_greedy
from distributed_rl.agent.inference import Inference
from distributed_rl.agent.memory import Past
from distributed_rl.agent.network import Weights, compute_dtype
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec, open_vector_env
from distributed_rl.envs.vector import Tick
from distributed_rl.replay.packing import pack
from distributed_rl.replay.segments import ACTION_MASK, Segments, SegmentWriter
from distributed_rl.replay.sequences import STATE, SequenceWriter


class TrainingEpisode(NamedTuple):
    game: str
    score: float
    """Raw, over all lives."""
    steps: int
    epsilon: float
    info: dict[str, float] | None = None
    """The numbers in the `info` of its last step."""


class WorkerReport(NamedTuple):
    steps: int
    segments: int
    episodes: list[TrainingEpisode]
    mean_epsilon: float
    weights_version: int
    inference_seconds: float
    errors: Sequence[str] = ()
    """One for each time that an environment failed, and was made anew."""
    why_eager: str | None = None
    """On a GPU: why inference is no CUDA graph, though it was to be."""


class Unfinished(NamedTuple):
    """In place of a report, from a worker whose segments are not yet full."""

    steps: int
    """Played towards them, resets included."""


class _EnvGroup:
    """Environments that share one call of the network."""

    def __init__(
        self,
        config: Config,
        spec: Spec,
        games: Sequence[str],
        seeds: np.ndarray,
        threads: int,
        overlap: bool,
    ) -> None:
        self._games = games
        self._protocol = config.env
        self._clip = config.env.clips(spec.atari)
        self._batches = []
        for game, same in itertools.groupby(range(len(games)), games.__getitem__):
            rows = list(same)
            batch = open_vector_env(game, config.env, spec, seeds[rows], threads, overlap)
            self._batches.append((rows, batch))
        self.legal = np.array([batch.legal for rows, batch in self._batches for _ in rows])
        self.writer: SegmentWriter
        self.past: Past | None = None
        """For a network with memory: what led to the latest observations."""
        if config.network.has_memory:
            self.writer = SequenceWriter(config, spec, self.legal)
            self.past = Past.none(config, spec, len(games))
        else:
            n_step = config.learner.n_step
            gamma = config.learner.gamma
            self.writer = SegmentWriter(spec, self.legal, config.segment_steps, n_step, gamma)
        self._score = np.zeros(len(games))
        self._action = np.zeros(len(games), np.int32)
        self._steps = np.full(len(games), -1)  # an episode's first frame is no step

    def observe(
        self, epsilon: np.ndarray, episodes: list[TrainingEpisode], errors: list[str]
    ) -> np.ndarray:
        """Waits for the environments and returns their observations. Adds to the two lists."""
        tick = Tick.join([batch.recv() for _, batch in self._batches])
        if tick.error is not None and tick.error.astype(bool).any():
            failed = tick.error.nonzero()[0]
            errors += [f"{self._games[env]} raised {tick.error[env]}" for env in failed.tolist()]
            self.writer.abandon(failed[self._steps[failed] >= 0])
            self._score[failed] = 0
            self._steps[failed] = -1
        last = tick.terminated | tick.truncated
        self._score += tick.reward
        self._steps += 1
        first = self._steps == 0
        for env in last.nonzero()[0]:
            score = float(self._score[env])
            steps = int(self._steps[env])
            info = None if tick.info is None else tick.info[env]
            episodes.append(
                TrainingEpisode(self._games[env], score, steps, float(epsilon[env]), info)
            )
            self._score[env] = 0
            self._steps[env] = -1
        reward = np.sign(tick.reward) if self._clip else tick.reward
        terminal = tick.terminated | (tick.life_lost & self._protocol.terminal_on_life_loss)
        facts = {
            "first": first,
            "previous_action": self._action,
            "raw_reward": tick.reward.astype(np.float32),
            "terminated": tick.terminated,
            "truncated": tick.truncated,
            "life_lost": tick.life_lost,
        }
        if tick.legal is not None:
            self.legal = facts[ACTION_MASK] = tick.legal
        if self.past:
            facts[STATE] = self.past.state
            self.past = Past(first, self._action, facts["raw_reward"], self.past.state)
        return self.writer.observe(tick.frame, reward, terminal, last, **facts)

    def act(self, action: np.ndarray, q: np.ndarray) -> None:
        for rows, batch in self._batches:
            batch.send(action[rows[0] : rows[-1] + 1])
        self._action[:] = action
        self.writer.act(action, q)


class Worker:
    def __init__(
        self,
        config: Config,
        spec: Spec,
        games: Sequence[str],
        seed: np.random.SeedSequence,
        device: torch.device,
        threads: int = 1,
        packed: bool = False,
        overlap: bool = False,
    ) -> None:
        """One environment for each entry of `games`. With `packed`, images leave compressed.
        With `overlap`, Gymnasium environments step side by side."""
        self._spec = spec
        self._packed = packed
        self._first_priority = config.replay.first_priority
        self._rng = np.random.default_rng(seed)
        dtype = compute_dtype(config, spec, device)
        self._infer = Inference(config, spec, device, dtype, exploring=True)
        self._version = -1
        self._left_over: Segments | None = None
        self._episodes: list[TrainingEpisode] = []
        self._errors: list[str] = []
        self._inference_seconds = 0.0
        seeds = self._rng.choice(2**31 - 1, len(games), replace=False)
        # With two groups, one steps while the other's actions are chosen. On a single core there
        # is nothing to overlap, and one larger batch is faster.
        in_two = spec.atari and len(games) > 1 and (threads > 1 or device.type == "cuda")
        pool = threads if in_two else 0
        self._groups = [
            (
                rows,
                _EnvGroup(config, spec, [games[row] for row in rows], seeds[rows], pool, overlap),
            )
            for rows in np.array_split(np.arange(len(games)), 2 if in_two else 1)
        ]

    def collect(
        self, epsilon: np.ndarray, max_steps: int, version: int, weights: Weights | None
    ) -> tuple[WorkerReport, Segments]:
        """Plays one segment in each environment, with its own ε, after loading any new weights."""
        self.load(version, weights)
        self.play(epsilon)
        segments = self._cut(max_steps)
        report = WorkerReport(
            segments.steps,
            len(segments.priority),
            self._episodes,
            float(epsilon.mean()),
            self._version,
            self._inference_seconds,
            self._errors,
            self._infer.why_eager,
        )
        self._episodes = []
        self._errors = []
        self._inference_seconds = 0.0
        return report, segments

    def load(self, version: int, weights: Weights | None) -> None:
        if weights is not None:
            self._infer.load(weights)
            self._version = version

    def play(self, epsilon: np.ndarray, seconds: float = math.inf) -> Unfinished | None:
        """Until there are segments to collect, or else until a tick ends after `seconds`."""
        deadline = time.perf_counter() + seconds
        writer = self._groups[0][1].writer
        while self._left_over is None and not writer.full:
            for rows, group in self._groups:
                observation = group.observe(epsilon[rows], self._episodes, self._errors)
                started = time.perf_counter()
                q = self._infer(observation, group.legal, group.past)
                self._inference_seconds += time.perf_counter() - started
                group.act(epsilon_greedy(q, group.legal, epsilon[rows], self._rng), q)
            if time.perf_counter() > deadline and not writer.full:
                return Unfinished(writer.waiting_ticks * len(epsilon))
        return None

    def _cut(self, max_steps: int) -> Segments:
        """Steps beyond `max_steps` are left over for the next call, which then plays none."""
        left_over = self._left_over
        cuts = [left_over] if left_over else [group.writer.cut() for _, group in self._groups]
        segments = Segments.join(cuts) if cuts[1:] else cuts[0]
        is_step = segments.priority != 0
        is_step &= is_step.cumsum().reshape(is_step.shape) <= max_steps
        rest = segments._replace(priority=np.where(is_step, 0, segments.priority))
        rows = np.flatnonzero(rest.priority.any(1))
        self._left_over = rest.take(rows) if len(rows) else None
        first = segments.priority if self._first_priority == "worker" else np.float32(np.inf)
        segments = segments._replace(priority=np.where(is_step, first, 0))
        used = np.flatnonzero(is_step.any(1))
        if len(used) < len(is_step):
            segments = segments.take(used)
        if self._packed:
            segments = segments._replace(frames=pack(segments.frames, self._spec))
        return segments
