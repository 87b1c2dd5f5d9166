"""Sends a run to Weights & Biases without ever waiting for it.

The client lives in a child process, `wandb_writer.py`. Whatever it does there (import for a
second, retry, raise, hang), the driver only ever queues a line of JSON.
"""

import contextlib
import json
import logging
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, Self

from distributed_rl.config.loading import flatten
from distributed_rl.config.trackers import WandbConfig
from distributed_rl.runs import files
from distributed_rl.runs.folder import Row, RunFolder

IDENTITY_FILE = "wandb.json"
CONNECT_SECONDS = 10
ROOM_BYTES = 256_000  # with less, the client's own writes would soon fail
SPARE_SECONDS = 30  # for the writer to start and catch up, on top of its own timeouts

logger = logging.getLogger(__name__)


class Settings(Protocol):
    @property
    def wandb(self) -> WandbConfig: ...

    def model_dump(self, *, mode: Any) -> dict[str, Any]: ...


class Tracker:
    """One W&B run, for the length of a `with` block.

    A training run passes `history`, its rows so far: it then continues the folder's W&B run, and
    sends whichever of those rows W&B lacks. Any other `job` starts a new W&B run.

    While the disk is full, calls wait in memory. The client does not get over a failed write, so a
    training run's is ended then, and a new one takes over as it would after a resume.
    """

    def __init__(
        self,
        folder: RunFolder,
        config: Settings,
        history: Sequence[Row] | None = None,
        job: str = "baseline",
        name: str | None = None,
    ) -> None:
        self._name = name
        self._folder = folder
        self._config = config
        self._job = job
        self._history = None if history is None else list(history)
        self._mode: str = config.wandb.mode
        if self._mode == "auto":
            self._mode = os.environ.get("WANDB_MODE") or "auto"
        self._writer: subprocess.Popen[str] | None = None
        self._waiting: list[tuple[str, dict[str, Any]]] = []
        self._is_paused = False
        self._queue = ThreadPoolExecutor(1, "wandb")

    def __enter__(self) -> Self:
        return self

    def log(self, row: Row) -> None:
        """A value that is a list is a table: its header, and then its rows."""
        self._send("log", can_wait=row.get("updates") == 0, row=dict(row))

    def log_video(self, path: Path) -> None:
        self._send("video", path=path.absolute())

    def log_checkpoint(self, path: Path, alias: str) -> None:
        self._send("checkpoint", path=path, alias=alias)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._writer or self._waiting:
            self._send("finish", exit_code=int(error_type is not None))
        if self._writer is None:
            return
        try:
            self._writer.wait(
                CONNECT_SECONDS + self._config.wandb.finish_timeout_seconds + SPARE_SECONDS
            )
        except subprocess.TimeoutExpired:
            logger.warning("W&B did not finish in time. metrics.jsonl has every row.")
        finally:
            self._end_writer()
            self._queue.shutdown(cancel_futures=True)

    def _send(self, kind: str, can_wait: bool = False, **arguments: Any) -> None:
        """The writer starts with the first call that cannot wait: start-up needs the cores."""
        if self._mode == "disabled":
            return
        self._waiting.append((kind, arguments))
        if self._writer is None and can_wait:
            return
        try:
            if self._writer is None or self._history is not None:
                files.check_room(self._folder.path, ROOM_BYTES)
            writer = self._writer or self._start()
        except OSError as error:
            self._pause(error)
            return
        self._is_paused = False
        for call in self._waiting:
            self._queue.submit(_write, writer, json.dumps(call, default=str))
        if self._history is not None:
            self._history += [sent["row"] for name, sent in self._waiting if name == "log"]
        self._waiting.clear()

    def _pause(self, error: OSError) -> None:
        if not self._is_paused:
            logger.warning("Going on without W&B for now: %s.", error.strerror)
        self._is_paused = True
        self._end_writer()

    def _end_writer(self) -> None:
        if self._writer is None:
            return
        self._writer.kill()
        self._listener.join()
        with contextlib.suppress(OSError):
            self._writer.__exit__(None, None, None)
        self._writer = None

    def _start(self) -> subprocess.Popen[str]:
        home = self._folder.path / "wandb"
        home.mkdir(exist_ok=True)
        opening = {
            "folder": self._folder.path,
            "identity": self._identity(),
            "job": self._job,
            "mode": self._mode,
            "config": flatten(self._config.model_dump(mode="json")),
            "history": self._history,
            "command": sys.argv,
        }
        environment = {
            "WANDB_ERROR_REPORTING": "false",
            **{key: value for key, value in os.environ.items() if key != "WANDB_SERVICE"},
            "WANDB_DATA_DIR": str(home),
            "WANDB_CACHE_DIR": str(home),
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        with (home / "writer.log").open("a") as log:
            self._writer = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.wandb_writer"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the driver, which has rows still to send
            )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        self._queue.submit(_write, self._writer, json.dumps(opening, default=str))
        return self._writer

    def _identity(self) -> dict[str, Any]:
        """What names the run in W&B. The folder keeps it, for resumes and later evaluations."""
        settings = self._config.wandb
        file = self._folder.path / IDENTITY_FILE
        name = self._folder.path.name
        new_id = secrets.token_hex(4)
        identity = {
            "id": new_id,
            "name": name,
            "project": settings.project,
            "entity": settings.entity,
            "group": settings.group or f"{name[:100]}-{new_id}",
        }
        if "WANDB_SWEEP_ID" in os.environ and self._job != "eval":  # `wandb agent` chose these
            identity["id"] = os.environ.get("WANDB_RUN_ID", new_id)
            identity["project"] = os.environ.get("WANDB_PROJECT", settings.project)
            identity["entity"] = os.environ.get("WANDB_ENTITY")
        if self._job != "baseline":
            with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
                identity |= json.loads(file.read_bytes())
        if self._job == "eval":
            return identity | {"id": new_id, "name": f"{self._name or identity['name']}-eval"}
        files.write_text(file, json.dumps(identity, indent=1))
        return identity

    def _listen(self) -> None:
        assert self._writer and self._writer.stdout
        for line in self._writer.stdout:
            logger.info("%s", line.rstrip())
        if self._writer.wait() and not self._is_paused:
            logger.warning("W&B has stopped; see %s.", self._folder.path / "wandb" / "writer.log")


def _write(writer: subprocess.Popen[str], line: str) -> None:
    print(line, file=writer.stdin, flush=True)  # if it has died, `_listen` says so


def log_evaluation(
    run_folder: RunFolder | Path,
    config: Settings,
    rows: Sequence[Row],
    videos: Sequence[Path] = (),
    name: str | None = None,
) -> None:
    """Adds an evaluation to the run's W&B group, as a W&B run of its own."""
    folder = run_folder if isinstance(run_folder, RunFolder) else RunFolder(run_folder)
    with Tracker(folder, config, job="eval", name=name) as tracker:
        for row in rows:
            tracker.log(row)
        for video in videos:
            tracker.log_video(video)
