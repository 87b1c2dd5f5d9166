"""Spreads episodes over Ray tasks, and gathers their outcomes without blocking."""

import collections
import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium

from distributed_rl.envs.spec import registrations
from distributed_rl.errors import InputError, RunError
from distributed_rl.evaluation.play import Episode, Outcome, Rules, play
from distributed_rl.ray_session import ray
from distributed_rl.runs.checkpoint import Checkpoint

LOWEST_PRIORITY = 19


class Tasks:
    """Every policy plays every episode. A policy is a checkpoint, or None for random play."""

    def __init__(
        self,
        policies: Sequence[tuple[Checkpoint | None, Rules]],
        episodes: Sequence[Episode],
        batch_size: int,
        cores: int,
        background: bool = False,
    ) -> None:
        """In the `background`, `cores` tasks reserve nothing, and yield the CPU to the rest."""
        self.outcomes: list[dict[Episode, Outcome]] = [{} for _ in policies]
        self._running: dict[Any, int] = {}
        self._waiting: collections.deque[tuple[int, tuple]] = collections.deque()
        self._limit = 2 * cores
        # A process cannot raise its priority again, so a background one serves a single task.
        remote = ray.remote(num_cpus=0, max_calls=1) if background else ray.remote(num_cpus=1)
        self._task: Any = remote(_play_share)
        known = registrations([episode.game for episode in episodes])
        count = min(cores, len(episodes))
        if not background:
            count = max(count, math.ceil(len(episodes) / batch_size))
        for index, (saved, rules) in enumerate(policies):
            stored = saved and ray.put(dataclasses.replace(saved, training_state=None))
            for part in range(count):
                # Neighbours are of one game and last about as long, which keeps batches full.
                share = episodes[
                    part * len(episodes) // count : (part + 1) * len(episodes) // count
                ]
                self._waiting.append((index, (stored, rules, share, batch_size, known, background)))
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
            self.outcomes[self._running[stream]][episode] = outcome
            count += 1
        return count

    def close(self) -> None:
        self._waiting.clear()
        while self._running:
            ray.cancel(self._running.popitem()[0], force=True)

    def _submit(self) -> None:
        while self._waiting and len(self._running) < self._limit:
            index, arguments = self._waiting.popleft()
            self._running[self._task.remote(*arguments)] = index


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
