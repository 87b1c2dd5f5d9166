"""Shows a sweep's runs while it goes, in the table of `drl status`."""

import collections
import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.text import Text

from distributed_rl.runs import status
from distributed_rl.runs.status import RunStatus
from distributed_rl.training.live import live_display

REDRAW_SECONDS = 1
PRINT_SECONDS = 60  # where the table cannot be redrawn in place
MAX_LINES = 20
MOST_WANTED = ("running", "failed", "stopped", "finished", "waiting")

Survey = Callable[[], list[RunStatus]]


@contextlib.contextmanager
def show_sweep() -> Iterator[Callable[[Survey], None]]:
    """Yields a function to call often. It calls its argument only when a table is due."""
    due = time.monotonic()
    latest: Survey = list
    with live_display() as redraw:

        def draw() -> None:
            if redraw:
                redraw(Text(_table(latest()), no_wrap=True))
            else:
                print(_table(latest()), file=sys.stderr, flush=True)

        def show(survey: Survey) -> None:
            nonlocal due, latest
            latest = survey
            if time.monotonic() >= due:
                draw()
                due = time.monotonic() + (REDRAW_SECONDS if redraw else PRINT_SECONDS)

        yield show
        draw()


def _table(runs: list[RunStatus]) -> str:
    shown = runs
    if len(runs) > MAX_LINES:
        shown = sorted(runs, key=lambda run: MOST_WANTED.index(run.state))[:MAX_LINES]
    counts = status.as_counts(collections.Counter(run.state for run in runs))
    return f"{status.as_table(shown)}\nRuns: {counts}."
