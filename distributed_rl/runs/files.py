"""Files that outlast a kill or a full disk: a write happens whole or not at all."""

import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pydantic_core

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch path at which to make a file or a flat folder, then moves it to `path`.

    A folder takes two renames to replace. If a kill comes between them, `recover` makes the second.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = _hidden(path, "partial")
    _tidy(path)
    try:
        yield scratch
        for written in [*scratch.glob("*"), scratch] if scratch.is_dir() else [scratch]:
            _sync(written)
        if path.is_dir():
            path.rename(_hidden(path, "replaced"))
            _roll_forward(path)
        else:
            scratch.replace(path)
        _sync(path.parent)
    finally:
        _tidy(path)


def recover(parent: Path) -> None:
    """Finishes any replacement of a folder in `parent` that a kill cut short. Anyone may call."""
    with contextlib.suppress(OSError):
        for replaced in parent.glob(".*.replaced"):
            _roll_forward(parent / replaced.stem.removeprefix("."))


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def append_lines(path: Path, lines: Iterable[bytes]) -> None:
    """Adds them all or none, starting on a line of their own. For a file with one writer."""
    data = b"".join(line.removesuffix(b"\n") + b"\n" for line in lines)
    if not data:
        return
    with path.open("a+b", buffering=0) as file:
        size = file.tell()
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            data = b"\n" + data
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(size)
            raise


def check_room(folder: Path, size: int) -> None:
    """Raises unless that many bytes can be written. A disk's free space does not show a quota."""
    with tempfile.TemporaryFile(dir=folder, prefix=".") as file:
        file.write(bytes(size))


def read_json_lines(path: Path) -> Iterator[Any]:
    """Streams a file that may be missing, damaged, or still being written."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                yield pydantic_core.from_json(line, cache_strings="keys")  # a sweep has millions
            except ValueError:
                if line.endswith(b"\n") and line.strip():  # else it is still being written
                    logger.warning("Skipped the damaged line %d of %s.", number, path)


def remove(path: Path) -> None:
    """Deletes a file or folder if it is there. A folder loses its name first, not its files."""
    if path.is_dir():
        doomed = _hidden(path, "deleted")
        for leftover in doomed, _hidden(path, "replaced"):
            shutil.rmtree(leftover, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))
    else:
        path.unlink(missing_ok=True)


def _hidden(path: Path, state: str) -> Path:
    return path.with_name(f".{path.name}.{state}")


def _roll_forward(path: Path) -> None:
    """The old folder steps aside only for a scratch that is whole, so that one takes its place."""
    if _hidden(path, "replaced").exists() and not path.exists():
        try:
            _hidden(path, "partial").rename(path)
        except FileNotFoundError:  # another process was quicker
            return


def _tidy(path: Path) -> None:
    """In this order, so that no unfinished scratch ever lies beside a replaced folder."""
    _roll_forward(path)
    remove(_hidden(path, "replaced"))
    remove(_hidden(path, "partial"))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
