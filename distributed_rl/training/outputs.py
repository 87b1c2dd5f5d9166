"""Everything that hears of a run's rows and checkpoints."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from distributed_rl.evaluation.checkpoints import BEST
from distributed_rl.evaluation.periodic import PeriodicEvaluation
from distributed_rl.runs import checkpoint, files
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
        self._evaluation = PeriodicEvaluation(start.config, start.folder, start.counters.steps)
        self._scores: Row = {}

    def log(self, row: Row) -> None:
        """An evaluation rides on the next row, so that `global_step` always rises."""
        row, self._scores = row | (self._scores or self._evaluation.poll()), {}
        self._folder.append(row)
        self._tracker.log(row)
        self._on_row(row)

    def wants_checkpoint(self, step: int) -> bool:
        return self._evaluation.due(step)

    def saved(self, path: Path, saved: Checkpoint) -> None:
        if self._evaluation.due(saved.counters.steps):
            self._evaluation.start(saved)
        if self._mirror:
            self._mirror.push()

    def finish_evaluation(self, wait: bool = True) -> None:
        self._scores |= self._evaluation.finish(wait)

    def close(self) -> None:
        self.finish_evaluation(wait=False)
        rows = self._folder.rows() if self._scores else []
        if free := [row for row in rows if "eval/step" not in row]:  # there was no next row
            free[-1] |= self._scores
            files.write_text(self._folder.metrics_file, "".join(f"{json.dumps(r)}\n" for r in rows))
            self._tracker.log(self._scores)


@contextlib.contextmanager
def open_outputs(start: Start, on_row: Callable[[Row], None]) -> Iterator[Outputs]:
    config, folder = start.config, start.folder
    with contextlib.ExitStack() as stack:
        mirror = Mirror(folder, config.mirror) if config.mirror else None
        if mirror:
            stack.callback(mirror.close)
        tracker = stack.enter_context(Tracker(folder, config, folder.rows(), "train"))
        yield stack.enter_context(contextlib.closing(Outputs(start, tracker, mirror, on_row)))
        if (folder.path / BEST).is_dir():
            tracker.log_checkpoint(folder.path / BEST, "best")
        for path in checkpoint.all_in(folder.path)[-1:]:
            tracker.log_checkpoint(path, "final")
