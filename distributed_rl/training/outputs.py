"""Everything that hears of a run's rows and checkpoints."""

import contextlib
from collections.abc import Callable, Iterator

from distributed_rl.evaluation.periodic import PeriodicEvaluation
from distributed_rl.runs import checkpoint
from distributed_rl.runs.event_file import write_events
from distributed_rl.runs.folder import AXES, Row
from distributed_rl.runs.mirror import Mirror
from distributed_rl.runs.tracking import Tracker
from distributed_rl.training.resume import Start


class Outputs:
    def __init__(
        self, start: Start, tracker: Tracker, mirror: Mirror | None, on_row: Callable[[Row], None]
    ) -> None:
        self._folder = start.folder
        self._tracker = tracker
        self._mirror = mirror
        self._on_row = on_row
        self._keep = start.config.checkpoint.keep
        self._evaluation = PeriodicEvaluation(start.config, start.folder, start.counters.steps)
        self._events = write_events(start.config, start.folder)

    def log(self, row: Row) -> None:
        self._write(row, self._evaluation.poll())

    def saved(self) -> None:
        # Only now: a crash abandons the rows since this checkpoint, and their scores with them.
        checkpoint.prune(self._folder.path, self._keep, spared=set(self._evaluation.waiting))
        if self._mirror:
            self._mirror.push()

    def reached(self, step: int) -> None:
        """The step's checkpoint has every update that is due for its steps."""
        self._evaluation.offer(checkpoint.path_for(self._folder.path, step))

    def finish(self, row: Row | None, is_over: bool, interrupted: Callable[[], object]) -> None:
        """Logs the last row. A run that `is_over`, and not just stopped, is first evaluated."""
        scores: list[Row] = []
        try:
            if is_over:
                for path in checkpoint.all_in(self._folder.path)[-1:]:
                    self._evaluation.offer(path, is_last=True)
                scores = self._evaluation.finish(interrupted)
        finally:
            if row or scores:
                self._write(row or _axes(self._folder.last_row()), scores)

    def close(self) -> None:
        self._evaluation.close()
        if self._events:
            self._events.flush()
        self.saved()  # one may have been written as the run failed

    def _write(self, row: Row, scores: list[Row]) -> None:
        """The last of the scores joins the row. Any before it get rows of their own."""
        *earlier, last = scores or [{}]
        for whole in *(_axes(row) | each for each in earlier), row | last:
            self._folder.append(whole)
            self._tracker.log(whole)
            if self._events:
                self._events.log(whole)
            self._on_row(whole)


def _axes(row: Row) -> Row:
    return {axis: row.get(axis, 0) for axis in AXES}


@contextlib.contextmanager
def open_outputs(start: Start, on_row: Callable[[Row], None]) -> Iterator[Outputs]:
    config = start.config
    folder = start.folder
    with contextlib.ExitStack() as stack:
        mirror = Mirror(folder, config.mirror) if config.mirror else None
        if mirror:
            stack.callback(mirror.close)
        tracker = stack.enter_context(Tracker(folder, config, folder.rows(), "train"))
        yield stack.enter_context(contextlib.closing(Outputs(start, tracker, mirror, on_row)))
        if (folder.path / checkpoint.BEST).is_dir():
            tracker.log_checkpoint(folder.path / checkpoint.BEST, "best")
        for path in checkpoint.all_in(folder.path)[-1:]:
            tracker.log_checkpoint(path, "final")
