"""A run's metrics for TensorBoard.

The event file is a copy of metrics.jsonl, and each invocation writes it anew. So it gains the rows
from before it was asked for, and loses those that a resume has abandoned.
"""

import importlib
import io
import logging
import time

from distributed_rl.config.training import Config
from distributed_rl.errors import InputError
from distributed_rl.runs.folder import Row, RunFolder

FOLDER = "tensorboard"
PREFIX = "events.out.tfevents."
STEP_KEYS = ("global_step", "eval/step")

logger = logging.getLogger(__name__)


def check_tensorboard(config: Config) -> None:
    if not config.tensorboard:
        return
    try:
        importlib.import_module("tensorboard")
    except ImportError:
        raise InputError(
            "tensorboard=true needs TensorBoard: pip install 'distributed-rl[tensorboard]'"
        ) from None


def write_events(config: Config, folder: RunFolder) -> "EventFile | None":
    """Writes the rows so far, if the run asks for that. The file then takes those that follow."""
    return EventFile(folder) if config.tensorboard else None


class EventFile:
    """Whoever makes one holds the folder's lock. What the disk refuses waits in memory."""

    def __init__(self, folder: RunFolder) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._path = folder.path / FOLDER / f"{PREFIX}{time.time():.6f}"  # they are read by name
        self._event = event_pb2.Event
        self._unwritten = io.BytesIO()
        self._records = RecordWriter(self._unwritten)
        self._last_steps: dict[str, int] = {}
        self._is_new = True
        self._is_behind = False
        rows = folder.rows()
        self._began = time.time() - (rows[-1].get("wall_time", 0) if rows else 0)
        # A TensorBoard that is already running forgets the earlier file when it reads a start.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        for fields in {"file_version": "brain.Event:2"}, {"session_log": start}:
            self._records.write(self._event(wall_time=self._began, **fields).SerializeToString())
        for row in rows:
            self._add(row)
        self.flush()

    def log(self, row: Row) -> None:
        self._add(row)
        self.flush()

    def flush(self) -> None:
        """Warns once for each spell in which that fails."""
        try:
            self._write()
        except OSError as error:
            if not self._is_behind:
                logger.warning("Going on without TensorBoard for now: %s.", error.strerror)
            self._is_behind = True
        else:
            self._is_behind = False

    def _add(self, row: Row) -> None:
        """A score goes at the step of its checkpoint, and not at that of the row that brings it."""
        wall_time = self._began + row.get("wall_time", 0)
        events = {}
        for tag, value in row.items():
            key = "eval/step" if tag.startswith("eval/") and "eval/step" in row else "global_step"
            step = int(row[key])
            is_scalar = isinstance(value, int | float) and tag not in STEP_KEYS
            if is_scalar and step > self._last_steps.get(tag, -1):
                self._last_steps[tag] = step
                if step not in events:
                    events[step] = self._event(wall_time=wall_time, step=step)
                events[step].summary.value.add(tag=tag, simple_value=value)
        for event in events.values():
            self._records.write(event.SerializeToString())

    def _write(self) -> None:
        """A write that was cut short goes on from where it stopped, so every record ends whole."""
        self._path.parent.mkdir(exist_ok=True)
        if self._is_new:
            for earlier in self._path.parent.glob(f"{PREFIX}*"):
                # A TensorBoard that is reading one would stall if it vanished, and a mirror would
                # keep its copy. So it is emptied now, and deleted the next time.
                if earlier.stat().st_size:
                    earlier.write_bytes(b"")
                else:
                    earlier.unlink()
            self._is_new = False
        data = self._unwritten.getvalue()
        try:
            with self._path.open("ab", buffering=0) as file:
                while data:
                    data = data[file.write(data) :]
        finally:
            self._unwritten.seek(0)
            self._unwritten.truncate()
            self._unwritten.write(data)
