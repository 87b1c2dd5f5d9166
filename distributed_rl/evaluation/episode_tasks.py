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
from distributed_rl.ray_session import cancel, ray
from distributed_rl.runs import checkpoint
from distributed_rl.runs.checkpoint import Checkpoint

LOWEST_PRIORITY = 19
TASKS_PER_GPU = 16
MIN_FREE_GPU_BYTES = 2e9  # or a task leaves the GPU to whoever is using it


class Job(NamedTuple):
    policy: Path | None
    """A checkpoint, or None for random play."""
    rules: Rules
    episodes: dict[Episode, Callable[[Outcome], None]]
    """Each with what is to be done with its outcome."""


class Tasks:
    def __init__(
        self,
        jobs: Sequence[Job],
        batch_size: int,
        cores: int,
        background: bool = False,
        on_gpu: bool = False,
    ) -> None:
        """In the `background`, `cores` tasks reserve nothing, and yield the CPU to the rest.

        With `on_gpu`, networks for images run on any GPUs that Ray has free.
        """
        self._gpu_slots, self._gpu_share = _gpu_room() if on_gpu else (0, 0.0)
        self._on_gpu: set[Any] = set()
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
            stream = ready[0]
            seconds = 0
            try:
                episode, outcome = ray.get(next(stream))  # type: ignore[arg-type]
            except StopIteration:
                del self._running[stream]
                self._on_gpu.discard(stream)
                self._submit()
                continue
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", None)
                if isinstance(cause, InputError):
                    raise cause from None
                raise RunError(f"an evaluation task failed: {error}") from error
            self._running[stream].episodes[episode](outcome)
            count += 1
        return count

    def close(self) -> None:
        cancel([stream.completed() for stream in self._running], force=True)
        self._running.clear()

    def _submit(self) -> None:
        for job, arguments in itertools.islice(self._waiting, self._limit - len(self._running)):
            on_gpu = job.policy and job.rules.spec.pixels and len(self._on_gpu) < self._gpu_slots
            task = self._task.options(num_gpus=self._gpu_share) if on_gpu else self._task
            stream = task.remote(*arguments)
            self._running[stream] = job
            if on_gpu:
                self._on_gpu.add(stream)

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


def _gpu_room() -> tuple[int, float]:
    """How many tasks can use a GPU at once, and what each asks for."""
    free = ray.available_resources().get("GPU", 0)
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cores = sum(node.get("CPU", 0) for node in nodes if node.get("GPU"))
    slots = int(min(cores, math.ceil(free) * TASKS_PER_GPU))
    # Rounded down to Ray's precision. Ray fills a GPU before it takes the next.
    share = math.floor(1e4 * min(free / max(slots, 1), 1)) / 1e4
    return (slots, share) if share else (0, 0)


def _device() -> str:
    """For this task. The CPU takes the same actions, so trouble with the GPU only costs time."""
    import torch

    from distributed_rl.gpu_check import check_gpu

    if not ray.get_gpu_ids() or check_gpu().free_memory < MIN_FREE_GPU_BYTES:
        return "cpu"
    torch.backends.cudnn.allow_tf32 = False  # it rounds by more than what counts as a near tie
    return "cuda"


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
        greedy = Greedy(saved, torch.device(_device()))
    for first in range(0, len(episodes), batch_size):
        yield from play(episodes[first : first + batch_size], rules, greedy)
