"""Shows a run's rows: live on a terminal, and as plain lines elsewhere."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table

from distributed_rl.config.training import Config
from distributed_rl.runs.folder import Row

SMOOTHING = 0.2  # workers report in bursts, so one row's rate is a poor guide to the time left


@contextlib.contextmanager
def progress(config: Config) -> Iterator[Callable[[Row], None]]:
    began, rate = time.monotonic(), 0.0
    latest: Row = {}

    def summarise(row: Row) -> dict[str, str]:
        nonlocal rate
        latest.update(row)
        rate += (row["charts/SPS"] - rate) * (SMOOTHING if rate and row["updates"] else 1)
        left = (config.total_steps - row["global_step"]) / rate
        if config.max_minutes:
            left = min(left, began + 60 * config.max_minutes - time.monotonic())
        return {
            "steps": f"{row['global_step']:,}/{config.total_steps:,}",
            "steps/s": f"{row['charts/SPS']:,.0f}",
            "return": _number(latest, "charts/recent_return", ".1f"),
            "loss": _number(latest, "losses/td_loss", ".3g"),
            "replay": f"{min(1, row['replay/size'] / config.replay.capacity):.0%}",
            "waiting": _waiting(row),
            "left": str(datetime.timedelta(seconds=round(min(max(left, 0), 1e9)))),
        }

    def print_line(row: Row) -> None:
        cells = (f"{name} {value}" for name, value in summarise(row).items())
        print(" | ".join(cells), file=sys.stderr, flush=True)

    def draw(row: Row) -> None:
        cells = summarise(row)
        table = Table(*cells, box=None, pad_edge=False)
        table.add_row(*cells.values())
        bar = Padding(ProgressBar(config.total_steps, row["global_step"]), 0)  # its own line
        live.update(Group(bar, table))

    def of_training(show: Callable[[Row], None]) -> Callable[[Row], None]:
        return lambda row: show(row) if "charts/SPS" in row else None

    if not sys.stderr.isatty():
        yield of_training(print_line)
        return
    spinner = Spinner("dots", "starting")
    with Live(spinner, console=Console(stderr=True), redirect_stdout=False) as live:
        try:
            yield of_training(draw)
        finally:
            live.transient = not latest


def _number(row: Row, key: str, style: str) -> str:
    return format(row[key], style) if key in row else "-"


def _waiting(row: Row) -> str:
    if "losses/td_loss" not in row:
        return "learner on warm-up"
    busiest = max(("workers", "learner", "replay"), key=lambda part: row[f"time/{part}"])
    return {"workers": "learner on workers", "learner": "workers on learner"}.get(
        busiest, "all on replay"
    )
