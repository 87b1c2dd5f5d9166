"""Standard output and error that outlast their reader: `| head`, or a terminal that was closed."""

import contextlib
import errno
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from distributed_rl.errors import RunError

READER_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET)


class _Guarded:
    """A stream whose writes never raise."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None
        """Why something is missing that a reader would have wanted, as on a full disk."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._guard():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._guard():
            self._stream.flush()

    def finish(self) -> None:
        """Leaves nothing in the buffer for Python to fail on as it exits."""
        self.flush()
        try:
            self._stream.flush()
        except OSError:
            self._discard_output()

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in READER_GONE:
                self._discard_output()
            else:
                self.error = error

    def _discard_output(self) -> None:
        """At the descriptor, so that it holds for libraries and child processes too."""
        with Path(os.devnull).open("wb") as null:
            os.dup2(null.fileno(), self._stream.fileno())


@contextlib.contextmanager
def guarded(name: str) -> Iterator[None]:
    """Guards `sys.stdout` or `sys.stderr`. Results that a full disk cut short raise at the end."""
    before = getattr(sys, name)  # None if the shell closed it, as `2>&-` does
    if isinstance(before, io.TextIOWrapper):  # we print ε, and read printed settings back as UTF-8
        before.reconfigure(encoding="utf-8", errors=before.errors)
    stream = _Guarded(before or Path(os.devnull).open("w"))  # noqa: SIM115
    setattr(sys, name, stream)
    try:
        yield
    finally:
        stream.finish()
        setattr(sys, name, before)
    if stream.error and name == "stdout":
        raise RunError(f"cannot write to standard output: {stream.error.strerror}")
