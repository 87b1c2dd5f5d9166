"""Spreads trials over Ray tasks, a batch to each. A trial's result depends on its seed alone."""

import contextlib
import logging
import math
import os
import pickle
import time
from collections.abc import Iterator

import gymnasium
from threadpoolctl import threadpool_limits

from distributed_rl.baselines.baseline_config import Variant
from distributed_rl.baselines.trial import OutOfTime, Trial, TrialResult
from distributed_rl.baselines.trial_setup import TrialSetup
from distributed_rl.errors import InputError, RunError

TrialJob = tuple[Variant, int]
TASKS_PER_CPU = 4
LOCAL_SECONDS = 8.0  # below this, starting Ray costs more than it saves

logger = logging.getLogger(__name__)


def run_jobs(setup: TrialSetup, jobs: list[TrialJob]) -> Iterator[TrialResult]:
    """The results, in order. Work starts here, and moves to Ray once it proves long enough."""
    config = setup.config
    done = 0
    may_stay = config.ray == "auto" and not (config.address or os.environ.get("RAY_ADDRESS"))
    with threadpool_limits(1):  # with more threads, BLAS would round differently than in a task
        if config.ray == "never" or not jobs or (may_stay and len(jobs) == 1):
            yield from (Trial(setup, *job).run() for job in jobs)
            return
        sampling = [(variant, seed) for variant, seed in jobs if variant.algorithm.samples]
        with contextlib.suppress(OutOfTime):  # compiles the loop once, for the tasks too
            Trial(setup, *(sampling or jobs)[0]).run(deadline=0)
        start = time.monotonic() + 0.5
        with contextlib.suppress(OutOfTime):
            while may_stay and done < len(jobs):
                deadline = start + LOCAL_SECONDS * (done + 1) / len(jobs)
                yield Trial(setup, *jobs[done]).run(deadline)
                done += 1
    if jobs[done:]:
        yield from _run_on_ray(setup, jobs[done:])


def _run_on_ray(setup: TrialSetup, jobs: list[TrialJob]) -> Iterator[TrialResult]:
    from distributed_rl.ray_session import cancel, connect, ray

    with connect(setup.config.address):
        cpus = int(ray.cluster_resources().get("CPU", 0))
        if not cpus:
            raise InputError("baseline tasks need 1 CPU each, and the Ray cluster has none")
        size = math.ceil(len(jobs) / (TASKS_PER_CPU * cpus))
        batches = [jobs[first : first + size] for first in range(0, len(jobs), size)]
        logger.info("%d runs as %d Ray tasks on %d CPUs", len(jobs), len(batches), cpus)
        # As bytes, because Ray would make its arrays read-only, and numba compile anew for those.
        packed = ray.put(ray.cloudpickle.dumps(setup))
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
            cancel(pending)


def run_batch(packed: bytes, jobs: list[TrialJob]) -> list[TrialResult]:
    setup = pickle.loads(packed)
    if setup.registration:  # this process never ran the script that registered it
        gymnasium.registry[setup.config.env] = setup.registration
    with threadpool_limits(1):
        return [Trial(setup, *job).run() for job in jobs]
