"""Runs `drl train` on a cluster's head as a Ray job, and follows its log."""

import asyncio
import contextlib
import importlib.metadata
import logging
import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import aiohttp
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient

from distributed_rl.config import fitting, loading
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import describe
from distributed_rl.errors import InputError, RunError
from distributed_rl.ray_session import ray
from distributed_rl.runs import mirror
from distributed_rl.runs.unused import chosen, unused

logger = logging.getLogger(__name__)

MAX_UPLOAD_BYTES = 100 * 2**20  # the job server's own limit
STOP_SECONDS = 600  # `ray job stop` would allow 3 for the last checkpoint, replay and the mirror
PING_SECONDS = 10
SILENT_SECONDS = 60


def submit(
    sources: Sequence[loading.Source],
    address: str,
    on_log: Callable[[str], None],
    include: Sequence[str] = (),
    flags: Sequence[str] = (),
) -> int:
    """Returns the job's exit status. `include` names further files that an environment needs."""
    given = loading.stack(Config, sources)
    # Among flags, the head could not tell a preset's idle settings from the user's.
    for key in _check(given).keys() - chosen(sources):
        given.pop(key, None)
    uploads = dict(_own_modules()) | dict(_included(include))
    if sum(file.stat().st_size for file in uploads.values()) > MAX_UPLOAD_BYTES:
        raise InputError(f"the files to upload are over the limit of {MAX_UPLOAD_BYTES:,} bytes")
    # Ray deletes the folder that a job starts in, so relative paths go under the head's home.
    # No address: the job has its cluster's in RAY_ADDRESS, whatever a resumed run had stored.
    command = ["drl", "train", *loading.to_flags(given | {"address": None}), *flags]
    client = _connect(address)
    job = _start(client, f"cd && exec {shlex.join(command)}", uploads)

    where = f"--address={shlex.quote(address)} {job}"
    goes_on = f"Follow it with `ray job logs -f {where}`; end it with `ray job stop {where}`."
    logger.info("Submitted %s. %s", job, goes_on)
    try:
        return _exit_status(asyncio.run(_follow(client, address, job, on_log)))
    except KeyboardInterrupt:
        logger.info("The job goes on. %s", goes_on)
        raise
    except (OSError, RuntimeError, aiohttp.ClientError) as error:
        raise RunError(f"lost sight of the job: {error}. {goes_on}") from None


def _check(given: Mapping[str, Any]) -> dict[str, str]:
    """Refuses here what the head would refuse, and imports the user's own code.

    Returns the `unused` settings.
    """
    is_whole = not (given.get("fork") or given.get("init_from"))
    try:
        config = fitting.unfitted(given)
    except InputError:
        if is_whole and not (given.get("run_dir") or given.get("mirror")):
            raise
        # They may yet fit the stored settings of a run to be resumed, which only the head has.
        needed = given.keys() & {
            "games",
            "held_out",
            "mirror",
            "network.trunk",
            "learner.objective",
        }
        needed |= set(filter(loading.is_untyped, given))
        config = loading.build(Config, {key: given[key] for key in needed})
        is_whole = False
    if config.mirror:
        mirror.check_url(config.mirror)
    spec = describe(config.games, config.env)
    for game in config.held_out:
        describe([game], config.env)
    if config.network.own_trunk or config.learner.objective:
        from distributed_rl.agent.network import check_network  # which imports torch
        from distributed_rl.agent.user_objective import try_objective

        check_network(config, spec)
        try_objective(config, spec)
    # Stored settings, which only the head has, may give an idle setting its effect.
    return unused(config, spec) if is_whole else {}


def _own_modules() -> Iterator[tuple[Path, Path]]:
    """The source files imported from the current folder or PYTHONPATH, by their place in it."""
    roots = {Path(root).resolve() for root in ["", *os.getenv("PYTHONPATH", "").split(os.pathsep)]}
    # What pip has installed there, such as Ray, would hide the cluster's own behind a part of it.
    packages = importlib.metadata.distributions(path=list(map(str, roots)))
    installed = {
        Path(file) for each in packages if each.read_text("RECORD") for file in each.files or ()
    }
    for name, module in list(sys.modules.items()):
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        if file.suffix == ".py" and file.is_absolute() and not name.startswith("distributed_rl"):
            place = Path(*file.parts[-1 - name.count(".") - (file.stem == "__init__") :])
            if name == "__main__" or place in installed:
                continue
            if any((r / place).resolve() == file.resolve() for r in roots):
                yield place, file


def _included(names: Sequence[str]) -> Iterator[tuple[Path, Path]]:
    for name in names:
        place = Path(os.path.relpath(name))
        if ".." in place.parts or not place.is_file():
            raise InputError(f"include={name} is not a file under the current folder")
        yield place, place


def _connect(address: str) -> JobSubmissionClient:
    if not address.startswith(("http://", "https://")) or "@" in address:
        raise InputError("address must be a job server's URL, such as http://127.0.0.1:8265")
    try:
        # Ray would let RAY_ADDRESS overrule the address that it is given.
        with mock.patch.dict(os.environ, RAY_API_SERVER_ADDRESS=address):
            return JobSubmissionClient(address)
    except ray.exceptions.AuthenticationError:
        raise InputError(
            f"{address} needs its cluster's token, in RAY_AUTH_TOKEN or ~/.ray/auth_token"
        ) from None
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"no Ray job server answers at {address}: {error}") from None


def _start(client: JobSubmissionClient, entrypoint: str, uploads: Mapping[Path, Path]) -> str:
    environment: dict[str, Any] = {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS)}}
    with tempfile.TemporaryDirectory() as staging:
        for place, file in uploads.items():
            (staging / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, staging / place)
        if uploads:
            logger.info("Uploading %s.", ", ".join(sorted(map(str, uploads))))
            environment["working_dir"] = staging  # which Ray puts on every process's import path
        try:
            return client.submit_job(entrypoint=entrypoint, runtime_env=environment)
        except (OSError, RuntimeError) as error:
            raise RunError(f"the job server did not take the job: {error}") from None


async def _follow(
    client: JobSubmissionClient, address: str, job: str, on_log: Callable[[str], None]
) -> JobDetails:
    async def tail() -> None:
        async for text in client.tail_job_logs(job):
            on_log(text)

    tasks = [asyncio.create_task(tail()), asyncio.create_task(_ping(address))]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()
    details = client.get_job_info(job)
    if not details.status.is_terminal():
        raise ConnectionError("the job server closed its log")
    return details


async def _ping(address: str) -> None:
    """Raises once the server has gone silent. A head that vanishes leaves its log open for ever."""
    answered = time.monotonic()
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(PING_SECONDS)) as session:
        while time.monotonic() - answered < SILENT_SECONDS:
            await asyncio.sleep(PING_SECONDS)
            with contextlib.suppress(OSError, aiohttp.ClientError):
                async with session.get(f"{address.rstrip('/')}/api/version"):  # even a refusal
                    answered = time.monotonic()
    raise ConnectionError(f"the job server has not answered for {SILENT_SECONDS} s")


def _exit_status(job: JobDetails) -> int:
    if job.driver_exit_code is not None:
        return job.driver_exit_code if job.driver_exit_code >= 0 else 128 - job.driver_exit_code
    logger.warning("The job is %s: %s", job.status.value, job.message)
    return 143 if job.status == JobStatus.STOPPED else 1
