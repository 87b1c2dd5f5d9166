"""A process that outlives the driver just long enough to end what is left of its local Ray.

The kernel ends the driver's own children when it is killed, but not theirs. Ray's workers take
their parent for dead only once process 1 has adopted them, and a subreaper adopts them first.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path


@contextlib.contextmanager
def reaper() -> Iterator[Callable[[int], None]]:
    """Yields a function that takes a session's id. However the block ends, those sessions do."""
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,  # a signal to the driver's group must not take it along
    )

    def tell(line: object) -> None:
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(f"{line}\n".encode())

    with process:
        try:
            yield tell
        finally:
            tell("")  # a child that the driver forked would keep the pipe open


def _kill_members(sessions: set[int]) -> None:
    """Looks again after each round, since a process may start another just before it dies."""
    killed: set[int] = set()
    while members := set(_members(sessions)) - killed:
        for pid in members:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed |= members


def _members(sessions: set[int]) -> Iterator[int]:
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(entry.name)) in sessions:
                yield int(entry.name)


def main() -> None:
    """Reads session ids up to an empty line, or to the end of input that a dead driver leaves."""
    sessions = set()
    while line := sys.stdin.readline().strip():
        sessions.add(int(line))
    _kill_members(sessions)


if __name__ == "__main__":
    main()
