"""Spreads episodes over Ray tasks, and hands on their outcomes without blocking."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

from distributed_rl.errors import InputError, RunError
from distributed_rl.evaluation.play import Episode, Outcome, Rules, play
from distributed_rl.games import registrations
from distributed_rl.ray_session import ray
from distributed_rl.runs import checkpoint
from distributed_rl.runs.checkpoint import Checkpoint

LOWEST_PRIORITY = 19


class Job(NamedTuple):
    policy: Path | None
    """A checkpoint, or None for random play."""
    rules: Rules
    episodes: dict[Episode, Callable[[Outcome], None]]
    """Each with what is to be done with its outcome."""


class Tasks:
    def __init__(
        self, jobs: Sequence[Job], batch_size: int, cores: int, background: bool = False
    ) -> None:
        """In the `background`, `cores` tasks reserve nothing, and yield the CPU to the rest."""
        self._running: dict[Any, Job] = {}
        self._limit = cores
        # A process cannot raise its priority again, so a background one serves a single task.
        remote = ray.remote(num_cpus=0, max_calls=1) if background else ray.remote(num_cpus=1)
        self._task: Any = remote(_play_share)
        self._waiting = self._shares(jobs, batch_size, cores, background)
        self._submit()

    @property
    def done(self) -> bool:
        return not self._running

    def poll(self, seconds: float = 0) -> int:
        """Takes in what has arrived, waiting that long for the first. Returns how many episodes."""
        count = 0
        while self._running and (ready := ray.wait(list(self._running), timeout=seconds)[0]):
            stream, seconds = ready[0], 0
            try:
                episode, outcome = ray.get(next(stream))  # type: ignore[arg-type]
            except StopIteration:
                del self._running[stream]
                self._submit()
                continue
            except ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None), InputError):
                    raise cause from None
                raise RunError(f"an evaluation task failed: {error}") from error
            self._running[stream].episodes[episode](outcome)
            count += 1
        return count

    def close(self) -> None:
        while self._running:
            ray.cancel(self._running.popitem()[0], force=True)

    def _submit(self) -> None:
        for job, arguments in itertools.islice(self._waiting, self._limit - len(self._running)):
            self._running[self._task.remote(*arguments)] = job

    @staticmethod
    def _shares(
        jobs: Sequence[Job], batch_size: int, cores: int, background: bool
    ) -> Iterator[tuple[Job, tuple]]:
        """The arguments of each task. Weights are read only when their turn comes."""
        players = sum(job.policy is not None for job in jobs)
        for job in jobs:
            episodes = list(job.episodes)
            saved = ray.put(checkpoint.read(job.policy)) if job.policy else None
            known = registrations([episode.game for episode in episodes])
            count = min(math.ceil(cores / max(players, 1)), len(episodes))
            if not background:
                count = max(count, math.ceil(len(episodes) / batch_size))
            for part in range(count):
                # Neighbours are of one game and last about as long, which keeps batches full.
                start, end = (len(episodes) * edge // count for edge in (part, part + 1))
                yield job, (saved, job.rules, episodes[start:end], batch_size, known, background)


def _play_share(
    saved: Checkpoint | None,
    rules: Rules,
    episodes: Sequence[Episode],
    batch_size: int,
    known: dict[str, Any],
    background: bool,
) -> Iterator[tuple[Episode, Outcome]]:
    if background:
        os.nice(LOWEST_PRIORITY)
    gymnasium.registry.update(known)
    greedy = None
    if saved is not None:
        import torch

        from distributed_rl.evaluation.policy import Greedy

        torch.set_num_threads(1)
        greedy = Greedy(saved)
    for first in range(0, len(episodes), batch_size):
        yield from play(episodes[first : first + batch_size], rules, greedy)
