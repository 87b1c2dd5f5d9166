"""Writes checkpoints on a thread of the driver, so that training does not wait for the disk."""

import copy
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import ray

from distributed_rl.envs.spec import Spec
from distributed_rl.errors import RunError
from distributed_rl.runs import checkpoint
from distributed_rl.runs.checkpoint import Checkpoint
from distributed_rl.training.fleet import Actor, Fleet
from distributed_rl.training.resume import Start, latest_whole_checkpoint


class DivergedError(RunError):
    """The learner's state is no longer worth saving."""


class Saver:
    """One checkpoint at a time. `on_saved` is called from `poll`, once it is on the disk."""

    def __init__(
        self, start: Start, spec: Spec, fleet: Fleet, on_saved: Callable[[], None]
    ) -> None:
        self._start, self._spec, self._fleet, self._on_saved = start, spec, fleet, on_saved
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[checkpoint.Counters] | None = None
        self.busy = False
        self.saved_at = time.monotonic()
        self.saved_progress = (start.counters.steps, start.counters.updates)

    def saved_state(self) -> tuple[checkpoint.Arrays, checkpoint.Arrays | None] | None:
        """What a new learner starts from."""
        self.poll(wait=True)
        saved = latest_whole_checkpoint(self._start.folder)
        if saved is not None:
            return saved.network, saved.training_state
        return None if self._start.weights is None else (self._start.weights, None)

    def save(self, learner: Actor) -> None:
        def fetched(updates: int, state: ray.ObjectRef) -> None:
            counters = copy.deepcopy(self._start.counters)
            counters.updates = updates
            self._writing = self._thread.submit(self._write, counters, state)

        def lost() -> None:
            self.busy = False

        self.busy = True
        self._fleet.call(learner, "state", then=fetched, otherwise=lost, payload=True)

    def poll(self, wait: bool = False) -> None:
        """Raises what the write raised, such as the error of a full disk."""
        if self._writing is None or not (wait or self._writing.done()):
            return
        writing, self._writing, self.busy = self._writing, None, False
        try:
            counters = writing.result()
        except (ray.exceptions.ObjectLostError, ray.exceptions.GetTimeoutError):
            return  # its node was lost meanwhile; the checkpoint is still due
        self.saved_at = time.monotonic()
        self.saved_progress = (counters.steps, counters.updates)
        self._on_saved()

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, counters: checkpoint.Counters, state: ray.ObjectRef) -> checkpoint.Counters:
        config, run = self._start.config, self._start.folder.path
        network, training_state = ray.get(state, timeout=config.cluster.call_timeout_seconds)
        if not all(np.isfinite(array).all() for array in network.values()):
            raise DivergedError(f"the weights are not finite at step {counters.steps}")
        saved = Checkpoint(
            config, self._spec, counters, self._start.trained_on, network, training_state
        )
        checkpoint.write(checkpoint.path_for(run, counters.steps), saved)
        return counters
