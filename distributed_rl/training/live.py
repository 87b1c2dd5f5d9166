"""A display that is redrawn in place: on a terminal, or in a notebook's cell."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.spinner import Spinner


def is_in_notebook() -> bool:
    return Console().is_jupyter


@contextlib.contextmanager
def live_display() -> Iterator[Callable[[RenderableType], None] | None]:
    """Yields the function that redraws it; None where output goes to a file or a pipe."""
    if is_in_notebook():
        from IPython.display import display

        cell = display(Padding("starting", 0), display_id=True)
        yield lambda content: cell.update(Padding(content, 0))
    elif sys.stderr.isatty():
        spinner = Spinner("dots", "starting")
        with Live(spinner, console=Console(stderr=True), redirect_stdout=False) as live:
            try:
                yield live.update
            finally:
                live.transient = live.renderable is spinner
    else:
        yield None
