"""Starts a private local Ray, or joins a cluster.

Left to itself, Ray listens on every interface and asks the cloud metadata addresses where it is
running. A local Ray started here does neither.
"""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from distributed_rl import ray_private
from distributed_rl.errors import InputError, RunError
from distributed_rl.ray_private import ray
from distributed_rl.reaper import reaper

LOCAL_ENVIRONMENT = ray_private.LOCAL_ENVIRONMENT | {
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
LOOPBACK = "127.0.0.1,localhost,::1"
# A socket's path may have 103 bytes on macOS, and Ray adds up to 68 to its temporary folder's.
MAX_TEMP_PATH_BYTES = 35
MIN_TEMP_FREE_BYTES = 16e6
SPARE_TEMP_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
ENDING_SECONDS = 0.25  # what a task takes to end after its last result, on a busy machine
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


def is_local(address: str | None) -> bool:
    """Whether `connect(address)` would start a Ray of its own."""
    return (
        not ray.is_initialized()
        and (address or os.environ.get("RAY_ADDRESS") or "local") == "local"
    )


def local_cpus() -> int:
    """Cores that this process may use. Ray knows of container quotas, but not of affinity."""
    quota = ray_private.cpu_quota()
    return max(1, min(quota, len(os.sched_getaffinity(0))) if sys.platform == "linux" else quota)


@contextlib.contextmanager
def connect(address: str | None = None) -> Iterator[None]:
    """Ray for the length of the block. One that the caller had started is used and left alone."""
    if ray.is_initialized():
        yield
        return
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_bypassing_proxies())
        try:
            with warnings.catch_warnings(), ray_private.without_error_listener():
                warnings.simplefilter("ignore", FutureWarning)
                if is_local(address):
                    _start_local(stack)
                else:
                    _join(address or os.environ["RAY_ADDRESS"])
            if callable(on_sigterm):
                _restore_sigterm(on_sigterm)
            yield
        finally:
            ray.shutdown()
            _restore_sigterm(on_sigterm)


def cancel(tasks: Sequence[Any], force: bool = False) -> None:
    """Cancels those of the tasks that are not ending by themselves.

    Ray aborts the whole process if a cancel arrives just as its task ends, and the moment after
    a task's error is when both are likely.
    """
    if tasks:
        for task in ray.wait(list(tasks), num_returns=len(tasks), timeout=ENDING_SECONDS)[1]:
            ray.cancel(task, force=force)


@contextlib.contextmanager
def _bypassing_proxies() -> Iterator[None]:
    """Ray's exporters of metrics would ask a proxy for loopback. Only gRPC reads this variable."""
    before = os.environ.get("no_grpc_proxy")  # noqa: SIM112
    exempt = before or os.environ.get("no_proxy")
    os.environ.update(no_grpc_proxy=f"{exempt},{LOOPBACK}" if exempt else LOOPBACK)
    try:
        yield
    finally:
        os.environ.pop("no_grpc_proxy", None)
        if before is not None:
            os.environ.update(no_grpc_proxy=before)


def _restore_sigterm(handler: Any) -> None:
    """Ray puts its own in place, which exits."""
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def ensure_token() -> None:
    """Makes the token file that Ray would make, without Ray's announcement."""
    if os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
        return
    path = Path.home() / ".ray" / "auth_token"
    with contextlib.suppress(OSError):  # as a rule, because there is one
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:  # for the owner alone
            print(secrets.token_hex(32), end="", file=file, flush=True)
            os.link(file.name, path)


def _start_local(stack: contextlib.ExitStack) -> None:
    """What it puts on `stack` must last until Ray has shut down."""
    ensure_token()
    stack.enter_context(ray_private.asking_for_token())
    temp_folder = stack.enter_context(_temp_folder())
    is_linux = sys.platform == "linux"
    end_with_us = stack.enter_context(reaper()) if is_linux else None

    def popen(*arguments: Any, **options: Any) -> subprocess.Popen[Any]:
        # In sessions of their own, Ray's processes outlive a signal sent to our group (as `timeout`
        # or a closed terminal sends it) long enough for a last checkpoint.
        process = subprocess.Popen(*arguments, **options, start_new_session=is_linux)
        if end_with_us:
            end_with_us(process.pid)
        return process

    with (
        mock.patch.dict(os.environ, LOCAL_ENVIRONMENT, RAY_TMPDIR=temp_folder),
        ray_private.on_loopback(),
        ray_private.without_api_server(),
        ray_private.without_monitors(),
        ray_private.starting_processes_by(popen),
    ):
        ray.init(address="local", num_cpus=local_cpus(), include_dashboard=False, **_QUIET)


@contextlib.contextmanager
def _temp_folder() -> Iterator[str]:
    """A folder with room for Ray's logs, by a path that is short enough for its sockets."""
    wanted = str(Path(ray_private.temp_folder()).absolute())
    with contextlib.suppress(OSError):
        Path(wanted).mkdir(parents=True, exist_ok=True)
    spares = [folder for folder in SPARE_TEMP_FOLDERS if _has_room(folder)]
    if _has_room(wanted) and len(os.fsencode(wanted)) <= MAX_TEMP_PATH_BYTES:
        yield wanted
    elif not spares:
        raise RunError(f"Ray needs a temporary folder with room and a short path, not {wanted}")
    elif not _has_room(wanted):
        yield spares[0]
    else:  # by a link, so that the logs stay where the user or the scheduler wants them
        with tempfile.TemporaryDirectory(prefix="drl-", dir=spares[0]) as short:
            link = Path(short, "tmp")
            link.symlink_to(wanted)
            yield str(link)


def _has_room(folder: str) -> bool:
    return os.access(folder, os.W_OK) and shutil.disk_usage(folder).free >= MIN_TEMP_FREE_BYTES


def _join(address: str) -> None:
    if "://" in address:
        raise InputError(
            f"address={address}: give the head's host:port, or use `drl submit` for a job server"
        )
    try:
        if address != "auto":  # Ray itself would retry a wrong address for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, **_QUIET)
    except (OSError, ValueError, OverflowError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"cannot join a Ray cluster at {address}: {error}") from None
    except RuntimeError as error:
        mismatch = ray_private.mismatch(error)
        if not mismatch:
            raise
        raise InputError(f"cannot join the Ray cluster at {address}: {mismatch}") from None
