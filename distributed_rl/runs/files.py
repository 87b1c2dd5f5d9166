"""Files that outlast a kill or a full disk: a write happens whole or not at all."""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic_core

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch path at which to make a file or a flat folder, then moves it to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    remove(scratch)
    try:
        yield scratch
        for written in [*scratch.glob("*"), scratch] if scratch.is_dir() else [scratch]:
            _sync(written)
        if path.is_dir():
            remove(path)
        scratch.replace(path)
        _sync(path.parent)
    finally:
        remove(scratch)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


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
        doomed = path.with_name(f".{path.name}.deleted")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
