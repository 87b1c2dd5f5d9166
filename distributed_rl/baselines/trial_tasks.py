"""Spreads trials over Ray tasks, a batch to each. A trial's result depends on its seed alone."""

import contextlib
import logging
import os
import pickle
import time
from collections.abc import Iterator

import gymnasium
from threadpoolctl import threadpool_limits

from distributed_rl.baselines.experiment import Experiment
from distributed_rl.baselines.settings import Variant
from distributed_rl.baselines.trial import Outcome, OutOfTime, Trial
from distributed_rl.errors import InputError, RunError

Job = tuple[Variant, int]
TASKS_PER_CPU = 4
LOCAL_SECONDS = 8.0  # below this, starting Ray costs more than it saves

logger = logging.getLogger(__name__)


def run_jobs(experiment: Experiment, jobs: list[Job]) -> Iterator[Outcome]:
    """The outcomes, in order. Work starts here, and moves to Ray once it proves long enough."""
    config, done = experiment.config, 0
    may_stay = config.ray == "auto" and not (config.address or os.environ.get("RAY_ADDRESS"))
    with threadpool_limits(1):  # with more threads, BLAS would round differently than in a task
        if config.ray == "never" or not jobs or (may_stay and len(jobs) == 1):
            yield from (Trial(experiment, *job).run() for job in jobs)
            return
        with contextlib.suppress(OutOfTime):  # compiles the loop once, for the tasks too
            Trial(experiment, *max(jobs, key=lambda job: job[0].algorithm.samples)).run(deadline=0)
        start = time.monotonic() + 0.5
        with contextlib.suppress(OutOfTime):
            while may_stay and done < len(jobs):
                deadline = start + LOCAL_SECONDS * (done + 1) / len(jobs)
                yield Trial(experiment, *jobs[done]).run(deadline)
                done += 1
    if jobs[done:]:
        yield from _run_on_ray(experiment, jobs[done:])


def _run_on_ray(experiment: Experiment, jobs: list[Job]) -> Iterator[Outcome]:
    from distributed_rl.ray_session import connect, ray

    with connect(experiment.config.address):
        cpus = int(ray.cluster_resources().get("CPU", 0))
        if not cpus:
            raise InputError("baseline tasks need 1 CPU each, and the Ray cluster has none")
        size = -(-len(jobs) // (TASKS_PER_CPU * cpus))
        batches = [jobs[first : first + size] for first in range(0, len(jobs), size)]
        logger.info("%d runs as %d Ray tasks on %d CPUs", len(jobs), len(batches), cpus)
        # As bytes, because Ray would make its arrays read-only, and numba compile anew for those.
        packed = ray.put(ray.cloudpickle.dumps(experiment))
        task = ray.remote(num_cpus=1)(run_batch)
        pending = [task.remote(packed, batch) for batch in batches]
        try:
            while pending:
                yield from ray.get(pending[0])
                del pending[0]
        except ray.exceptions.RayTaskError as error:
            raise error.cause if isinstance(error.cause, InputError) else error from None
        except ray.exceptions.RayError as error:
            raise RunError(f"a baseline task was lost: {error}") from error
        finally:
            for call in pending:
                ray.cancel(call)


def run_batch(packed: bytes, jobs: list[Job]) -> list[Outcome]:
    experiment = pickle.loads(packed)
    if experiment.registration:  # this process never ran the script that registered it
        gymnasium.registry[experiment.config.env] = experiment.registration
    with threadpool_limits(1):
        return [Trial(experiment, *job).run() for job in jobs]
