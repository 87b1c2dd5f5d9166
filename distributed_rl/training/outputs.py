"""Everything that hears of a run's rows and checkpoints."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from distributed_rl.runs.checkpoint import Checkpoint
from distributed_rl.runs.folder import Row
from distributed_rl.training.resume import Start


class Outputs:
    def __init__(self, start: Start, on_row: Callable[[Row], None]) -> None:
        self._folder, self._on_row = start.folder, on_row

    def log(self, row: Row) -> None:
        self._folder.append(row)
        self._on_row(row)

    def wants_checkpoint(self, step: int) -> bool:
        return False

    def saved(self, path: Path, saved: Checkpoint) -> None:
        pass

    def finish_evaluation(self) -> None:
        pass


@contextlib.contextmanager
def open_outputs(start: Start, on_row: Callable[[Row], None]) -> Iterator[Outputs]:
    yield Outputs(start, on_row)
