"""How many cores other processes leave to this one.

Threads that share an operation wait for each other at its end. If one of them has to queue for a
core, an update takes 20 times as long as it would on a single thread.
"""

import os
import time

import psutil

WINDOW_SECONDS = 1
BUSY_SHARE = 0.7  # of a core, for it to count as taken: more than our own worker's bursts use


class FreeCores:
    def __init__(self) -> None:
        self._cores = sorted(os.sched_getaffinity(0))
        self._count = len(self._cores)
        self._since, self._others = time.monotonic(), self._seconds_of_others()

    def count(self) -> int:
        """Going by the last second or so; at least 1."""
        elapsed = time.monotonic() - self._since
        if elapsed >= WINDOW_SECONDS:
            others = self._seconds_of_others()
            taken = int((others - self._others) / elapsed + 1 - BUSY_SHARE)
            self._count = max(1, len(self._cores) - taken)
            self._since = time.monotonic()
            self._others = others
        return self._count

    def _seconds_of_others(self) -> float:
        times = psutil.cpu_times(percpu=True)
        busy = sum(
            t.user + t.nice + t.system for core, t in enumerate(times) if core in self._cores
        )
        return busy - time.process_time()
