"""Shows how a run is doing: redrawn in place where that is possible, and else as plain lines."""

import collections
import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Group
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table

from distributed_rl.config.training import Config
from distributed_rl.runs import status
from distributed_rl.runs.folder import Row
from distributed_rl.training.live import live_display

BOTTLENECKS = {
    "workers": "playing sets the pace, so more workers would help",
    "learner": "learning sets the pace",
    "replay": "replay sets the pace, so more shards would help",
}


class _Summary:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._began = time.monotonic()
        self._rows: collections.deque[Row] = collections.deque(maxlen=status.ROWS_FOR_SPEED)
        self.latest: Row = {}
        """The last value of each metric. A row has only those of its own period."""

    def add(self, row: Row) -> None:
        self._rows.append(row)
        self.latest |= row

    def cells(self) -> dict[str, str]:
        config = self._config
        latest = self.latest
        steps_left = config.total_steps - latest["global_step"]
        until_deadline = None
        if config.max_minutes:
            until_deadline = self._began + 60 * config.max_minutes - time.monotonic()
        left = status.seconds_left(steps_left, status.recent_speed(self._rows), until_deadline)
        return {
            "steps": f"{latest['global_step']:,}/{config.total_steps:,}",
            "steps/s": self._number("charts/SPS", ",.0f"),
            "return": self._number("charts/recent_return", ".1f"),
            "eval": self._number("eval/episodic_return", ".1f"),
            "ε": self._number("charts/epsilon", ".2g"),
            "loss": self._number("losses/td_loss", ".3g"),
            "replay": self._number("replay/size", ","),
            "left": status.as_duration(left),
        }

    def bottleneck(self) -> str:
        if "losses/td_loss" not in self.latest:
            return "filling replay before the first update"
        return BOTTLENECKS[max(BOTTLENECKS, key=lambda part: self.latest[f"time/{part}"])]

    def _number(self, key: str, style: str) -> str:
        return format(self.latest[key], style) if key in self.latest else "-"


@contextlib.contextmanager
def show_progress(config: Config) -> Iterator[Callable[[Row], None]]:
    summary = _Summary(config)
    with live_display() as redraw:

        def show(row: Row) -> None:
            summary.add(row)
            cells = summary.cells()
            if redraw is None:
                parts = [f"{name} {value}" for name, value in cells.items()]
                print(*parts, summary.bottleneck(), sep=" | ", file=sys.stderr, flush=True)
                return
            table = Table(*cells, box=None, pad_edge=False)
            table.add_row(*cells.values())
            bar = Padding(ProgressBar(config.total_steps, row["global_step"]), 0)  # its own line
            redraw(Group(bar, table, summary.bottleneck().capitalize() + "."))

        yield show
