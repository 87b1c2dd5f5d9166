"""Everything that hears of a run's rows and checkpoints."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from distributed_rl.runs import checkpoint
from distributed_rl.runs.checkpoint import Checkpoint
from distributed_rl.runs.folder import Row
from distributed_rl.runs.mirror import Mirror
from distributed_rl.runs.tracking import Tracker
from distributed_rl.training.resume import Start


class Outputs:
    def __init__(
        self, start: Start, tracker: Tracker, mirror: Mirror | None, on_row: Callable[[Row], None]
    ) -> None:
        self._folder, self._tracker, self._mirror = start.folder, tracker, mirror
        self._on_row = on_row

    def log(self, row: Row) -> None:
        self._folder.append(row)
        self._tracker.log(row)
        self._on_row(row)

    def wants_checkpoint(self, step: int) -> bool:
        return False

    def saved(self, path: Path, saved: Checkpoint) -> None:
        if self._mirror:
            self._mirror.push()

    def finish_evaluation(self) -> None:
        pass


@contextlib.contextmanager
def open_outputs(start: Start, on_row: Callable[[Row], None]) -> Iterator[Outputs]:
    config, folder = start.config, start.folder
    with contextlib.ExitStack() as stack:
        mirror = Mirror(folder, config.mirror) if config.mirror else None
        if mirror:
            stack.callback(mirror.close)
        tracker = stack.enter_context(Tracker(folder, config, folder.rows(), "train"))
        yield Outputs(start, tracker, mirror, on_row)
        for path in checkpoint.all_in(folder.path)[-1:]:
            tracker.log_checkpoint(path, "final")
