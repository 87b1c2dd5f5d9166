"""Turns the signals that ask a process to stop into a question that its loop can ask."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

REPEAT_SECONDS = 1.0  # one Ctrl-C can arrive twice: from the terminal, and from `make`


@contextlib.contextmanager
def signals() -> Iterator[Callable[[], str | None]]:
    """Yields a function that names the signal received, if any. A second Ctrl-C stops at once."""
    first_name: str | None = None
    first_time = 0.0

    def handle(number: int, _: object) -> None:
        nonlocal first_name, first_time
        if first_name is None:
            first_name = signal.Signals(number).name
            first_time = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > first_time + REPEAT_SECONDS:
            raise KeyboardInterrupt

    before = {number: signal.signal(number, handle) for number in _stopping_signals()}
    try:
        yield lambda: first_name
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _stopping_signals() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return []
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # as `nohup` leaves it
        return [signal.SIGINT, signal.SIGTERM]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
