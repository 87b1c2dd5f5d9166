"""What a run or a sweep tells other processes of itself, and how they ask it to stop.

It all goes through files in its folder, so it works from any machine or container that sees them.
"""

import contextlib
import fcntl
import json
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from distributed_rl.errors import InputError, one_line
from distributed_rl.runs import files
from distributed_rl.signals import signals

logger = logging.getLogger(__name__)

STATUS_FILE = ".status.json"
SWEEP_FILE = ".sweep.json"
STOP_FILE = ".stop"
STOP_POLL_SECONDS = 0.2


class StatusFile:
    """For the holder of a run folder's lock. A file that says `running` while nobody holds the
    lock is that of a run that was killed."""

    def __init__(self, run: Path, total_steps: int, max_minutes: float | None) -> None:
        self._path = run / STATUS_FILE
        deadline = time.time() + 60 * max_minutes if max_minutes else None
        self._limits = {"total_steps": total_steps, "deadline": deadline}
        self._before = read_json(self._path)
        self.has_begun = False
        """Until it has, an error leaves the folder's status as it was."""

    def __enter__(self) -> "StatusFile":
        forget_stop_request(self._path.parent)
        self._write(self._limits | {"state": "running"})
        return self

    def end(self, stopped_by: str) -> None:
        state = "stopped" if stopped_by.startswith("SIG") else "finished"
        was_asked = state == "stopped" and self._path.with_name(STOP_FILE).exists()
        reason = "drl stop" if was_asked else stopped_by
        self._write(self._limits | {"state": state, "reason": reason})

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            return
        if not self.has_begun:
            self._write(self._before)
        elif isinstance(error, KeyboardInterrupt):
            self.end("SIGINT")
        else:
            reason = str(error).partition("\n")[0][:500] or one_line(error)
            self._write(self._limits | {"state": "failed", "reason": reason})

    def _write(self, status: dict[str, Any]) -> None:
        """On a full disk no status is better than an old one: the checkpoints then tell."""
        with contextlib.suppress(OSError):
            try:
                files.write_text(self._path, json.dumps(status))
            except OSError:
                status = {}
            if not status:
                self._path.unlink(missing_ok=True)


@contextlib.contextmanager
def running_sweep(folder: Path, runs: Sequence[Path]) -> Iterator[None]:
    """Several sweeps may share a folder, so each holds a lock of its own."""
    lock = folder / f".sweep-{secrets.token_hex(4)}.lock"
    try:
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        files.write_text(folder / SWEEP_FILE, json.dumps({"runs": [run.name for run in runs]}))
        file = lock.open("w")
    except OSError as error:
        raise InputError(f"cannot use {folder} for the sweep: {error.strerror}") from None
    forget_stop_request(folder)
    try:
        with file:
            with contextlib.suppress(OSError):  # a disk with no locks only hides it from status
                fcntl.flock(file, fcntl.LOCK_EX)
            yield
    finally:
        lock.unlink(missing_ok=True)


def note_failure(run: Path, reason: str) -> None:
    """In its sweep's file, since a run that fails at its start leaves no folder."""
    file = run.parent / SWEEP_FILE
    sweep = read_json(file)
    sweep["failed"] = sweep.get("failed", {}) | {run.name: reason}
    with contextlib.suppress(OSError):
        files.write_text(file, json.dumps(sweep))


def is_run_alive(run: Path) -> bool:
    return _is_locked(run / ".lock") or _is_locked(run)


def is_sweep_alive(folder: Path) -> bool:
    return any(_is_locked(lock) for lock in folder.glob(".sweep-*.lock"))


def request_stop(folder: Path) -> None:
    try:
        (folder / STOP_FILE).touch()
    except OSError as error:
        raise InputError(f"cannot write to {folder}, to stop it: {error.strerror}") from None


@contextlib.contextmanager
def stop_requests(folder: Path) -> Iterator[Callable[[], str | None]]:
    """Like `signals`, with `drl stop` as one more way to press Ctrl-C."""
    is_requested = False
    next_look = 0.0

    def interrupted() -> str | None:
        nonlocal is_requested, next_look
        if not is_requested and time.monotonic() >= next_look:
            next_look = time.monotonic() + STOP_POLL_SECONDS
            is_requested = (folder / STOP_FILE).exists()
            if is_requested:
                logger.info("Stopping, as `drl stop` asks.")
        return signalled() or ("SIGINT" if is_requested else None)

    with signals() as signalled:
        yield interrupted


def read_json(path: Path) -> dict[str, Any]:
    """Empty if it is missing or damaged."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def forget_stop_request(folder: Path) -> None:
    with contextlib.suppress(OSError):
        (folder / STOP_FILE).unlink()


def _is_locked(path: Path) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False
