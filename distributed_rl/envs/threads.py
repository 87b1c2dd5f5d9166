"""Calls several environments in turn or, if they spend their time waiting, side by side."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


class Threads:
    """Environment i is only ever called on thread i: a connection may be bound to its thread.

    A thread that waits holds neither the GIL nor a core.
    """

    def __init__(self, count: int, overlap: bool) -> None:
        self._threads = [ThreadPoolExecutor(1, "env") for _ in range(count if overlap else 0)]

    def start(
        self, function: Callable[..., Result], *columns: Iterable[Any]
    ) -> Callable[[], list[Result]]:
        """As `map`, with row i on thread i. Returns what waits for the results."""
        if not self._threads:
            results = list(map(function, *columns))
            return lambda: results
        rows = zip(self._threads, *columns, strict=True)
        futures = [thread.submit(function, *row) for thread, *row in rows]
        return lambda: [future.result() for future in futures]
