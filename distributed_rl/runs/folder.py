"""The run folder: its settings, its history of metrics, and the lock on both."""

import contextlib
import fcntl
import json
import logging
import math
import os
import re
import secrets
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import pydantic_core

from distributed_rl.config import migration
from distributed_rl.config.fields import Section
from distributed_rl.config.loading import to_yaml
from distributed_rl.errors import NO_ROOM, InputError
from distributed_rl.runs import files

Row = dict[str, Any]
AXES = ("global_step", "frames", "updates", "episodes", "wall_time")
LOCK_WAIT_SECONDS = 0.5  # `drl status` holds the lock for an instant, to see whether it is free
RECENT_ROWS = 8
RECENT_BYTES = 2**16

logger = logging.getLogger(__name__)


class RunFolder:
    """Anyone may read one at any time; only the holder of `lock()` writes.

    A write that the disk refuses is kept, and tried again with each later one and at the unlock.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config_file = self.path / "config.yaml"
        self.metrics_file = self.path / "metrics.jsonl"
        self._unwritten_config: str | None = None
        self._unwritten_rewind: int | None = None
        self._unwritten_rows: list[bytes] = []
        self._is_behind = False
        self._named_lines: set[bytes] = set()

    @classmethod
    def fresh(cls, label: str) -> "RunFolder":
        """A name under runs/ that no other run has."""
        label = re.sub(r"[^\w-]+", "_", label)[:40]
        return cls(f"runs/{label}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")

    def holds_run(self) -> bool:
        return self.config_file.is_file()

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Makes the folder if need be. Refuses one in use, or one with other things in it."""
        with contextlib.ExitStack() as locks:
            try:
                made = [path for path in (self.path, *self.path.parents) if not path.exists()]
                self.path.mkdir(parents=True, exist_ok=True)
                if not self.holds_run() and any(self.path.glob("[!.]*")):
                    raise InputError(f"{self.path} is not empty and holds no run; choose another")
                self._acquire(locks)
            except (filelock.Timeout, BlockingIOError):
                raise InputError(f"another process is writing to {self.path}") from None
            except OSError as error:
                reason = error.strerror
                raise InputError(f"cannot use {self.path} as a run folder: {reason}") from None
            for parent in self.path, *self.path.glob("[!.]*/"):
                files.recover(parent)
            for cut_short in self.path.glob("checkpoints/.step-*.partial"):
                files.remove(cut_short)
            try:
                yield
            finally:
                self._write_last()
                if made and not any(self.path.glob("[!.]*")):  # refused before it began
                    self._leave_no_trace(made)

    def write_config(self, settings: Section) -> None:
        self._unwritten_config = migration.version_line() + to_yaml(settings)
        self._catch_up()

    def append(self, row: Mapping[str, Any]) -> None:
        self._unwritten_rows.append(json.dumps(row).encode())
        self._catch_up()

    def rewind(self, step: int) -> None:
        """Moves rows after `step`, which a resume is about to play again, to abandoned.jsonl.

        Lines that are damaged go to damaged.jsonl.
        """
        if self._unwritten_rewind is not None:
            step = min(step, self._unwritten_rewind)
        self._unwritten_rewind = step
        self._catch_up()

    def rows(self) -> list[Row]:
        return list(self.stream_rows())

    def stream_rows(self, required: Collection[str] = ("global_step",)) -> Iterator[Row]:
        """The history, without damaged lines or a last one that is still being written."""
        last_step = math.inf if self._unwritten_rewind is None else self._unwritten_rewind
        for number, line in self._lines():
            row = self._parse(number, line, required) if line.endswith(b"\n") else None
            if row and row["global_step"] <= last_step:
                yield row
        yield from map(json.loads, self._unwritten_rows)

    def last_row(self) -> Row:
        """Empty if there is none."""
        return (self.rows() or [{}])[-1]

    def recent_rows(self) -> list[Row]:
        """The last few, however long the history is."""
        rows = []
        with contextlib.suppress(OSError), self.metrics_file.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - RECENT_BYTES))
            for line in file.readlines()[-RECENT_ROWS:]:
                with contextlib.suppress(ValueError):  # the first may be cut, the last unfinished
                    rows.append(_as_row(line, ["global_step"]))
        return rows

    def _acquire(self, locks: contextlib.ExitStack) -> None:
        """Takes two locks: a file's works on network disks, and the folder's needs no room."""
        descriptor = os.open(self.path, os.O_RDONLY)
        locks.callback(os.close, descriptor)
        try:
            _lock_soon(descriptor)
        except BlockingIOError:
            raise
        except OSError:
            has_folder_lock = False
        else:
            has_folder_lock = True
        try:
            locks.enter_context(filelock.FileLock(self.path / ".lock", timeout=LOCK_WAIT_SECONDS))
        except OSError as error:
            if not (has_folder_lock and error.errno in NO_ROOM):
                raise

    def _leave_no_trace(self, made: list[Path]) -> None:
        with contextlib.suppress(OSError):
            (self.path / ".lock").unlink(missing_ok=True)
            for path in made:
                path.rmdir()

    def _catch_up(self) -> None:
        """Writes what is still unwritten. Warns once for each spell in which that fails."""
        try:
            self._write_unwritten()
        except OSError as error:
            if not self._is_behind:
                logger.warning(
                    "Cannot write to %s: %s. Its settings and metrics wait in memory.",
                    self.path,
                    error.strerror,
                )
            self._is_behind = True
        else:
            if self._is_behind:
                logger.info("The settings and metrics in %s are up to date again.", self.path)
            self._is_behind = False

    def _write_last(self) -> None:
        self._catch_up()
        count = len(self._unwritten_rows)
        if count:
            logger.warning("%d row(s) never reached %s.", count, self.metrics_file)

    def _write_unwritten(self) -> None:
        if self._unwritten_config is not None:
            try:
                files.write_text(self.config_file, self._unwritten_config)
            except OSError:
                self.config_file.open("a").close()  # even empty, it marks the folder as a run's
                raise
            self._unwritten_config = None
        if self._unwritten_rewind is not None:
            self._set_aside(self._unwritten_rewind)
            self._unwritten_rewind = None
        files.append_lines(self.metrics_file, self._unwritten_rows)
        self._unwritten_rows.clear()

    def _set_aside(self, step: int) -> None:
        kept: list[bytes] = []
        abandoned: list[bytes] = []
        damaged: list[bytes] = []
        for number, line in self._lines():
            row = self._parse(number, line, ["global_step"])
            if row is None:
                damaged.append(line)
            elif row["global_step"] > step:
                abandoned.append(line)
            else:
                kept.append(line.removesuffix(b"\n") + b"\n")
        if not (abandoned or damaged):
            return
        with files.atomic(self.metrics_file) as scratch:
            scratch.write_bytes(b"".join(kept))
            _add_once(self.path / "abandoned.jsonl", abandoned)
            _add_once(self.path / "damaged.jsonl", damaged)
        if damaged:
            logger.warning("Moved %d line(s) to %s.", len(damaged), self.path / "damaged.jsonl")

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        with contextlib.suppress(FileNotFoundError), self.metrics_file.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.isspace():
                    yield number, line

    def _parse(self, number: int, line: bytes, required: Collection[str]) -> Row | None:
        """None for a damaged line, which is named once."""
        try:
            return _as_row(line, required)
        except ValueError as error:
            if line not in self._named_lines:
                logger.warning("%s, line %d is damaged: %s.", self.metrics_file, number, error)
            self._named_lines.add(line)
            return None


def _lock_soon(descriptor: int) -> None:
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.01)
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _as_row(line: bytes, required: Collection[str]) -> Row:
    try:
        row = pydantic_core.from_json(line, cache_strings="keys")  # a sweep has millions
    except ValueError:
        row = None
    if not isinstance(row, dict):
        raise ValueError("it is not a JSON object")
    for axis in *AXES, "eval/step":
        if axis in row or axis in required:
            value = row.get(axis, math.nan)
            if type(value) not in (int, float) or not 0 <= value < math.inf:
                raise ValueError(f"it has no number for {axis}")
    return row


def _add_once(path: Path, lines: list[bytes]) -> None:
    """An earlier try may have got this far, and no further."""
    there = set(path.read_bytes().split(b"\n")) if lines and path.exists() else set()
    files.append_lines(path, [line for line in lines if line.removesuffix(b"\n") not in there])
