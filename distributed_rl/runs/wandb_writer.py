"""The process that holds the W&B client. It reads a `Tracker`'s calls, one JSON line each.

What it prints is shown to the user. If the driver is killed, the input ends and the run is closed
with every row in it.
"""

import contextlib
import importlib.metadata
import json
import shlex
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import wandb

from distributed_rl.runs import artifacts, files, wandb_parts
from distributed_rl.runs.folder import Row
from distributed_rl.runs.tracking import CONNECT_SECONDS

PACKAGES = ("distributed-rl", "torch", "ray", "ale-py", "gymnasium", "numpy", "wandb")
STEP_METRICS = ("global_step", "eval/step", "episode")
# The return again, so that W&B draws it against these axes without any set-up.
COPIES = {"by_frames/episodic_return": "frames", "by_time/episodic_return": "wall_time"}
FLUSHED_SECONDS = 30  # the client flushes its run file every 15 s
# Before 0.31, `wandb sync` lets each offline part replace those before it, so each needs all rows.
RESUMES_OFFLINE = tuple(map(int, wandb.__version__.split(".")[:2])) >= (0, 31)


class Writer:
    def open(
        self,
        folder: str,
        identity: dict[str, Any],
        job: str,
        mode: str,
        config: dict[str, Any],
        history: list[Row] | None,
        command: list[str],
    ) -> None:
        sys.argv = command  # W&B records it
        self._folder = Path(folder)
        self._is_training = history is not None
        self._mark = self._folder / "wandb" / "logged_step"
        self._defined = set(STEP_METRICS)
        if self._is_training:
            wandb_parts.mend(self._folder / "wandb", identity["id"])
        self._run = _connect(self._folder, identity, job, mode, config)
        self._run.config.update(_provenance(self._run), allow_val_change=True)

        step = -1
        if not self._run.offline:
            step = self._run.summary.get("global_step", -1)
        elif RESUMES_OFFLINE:
            with contextlib.suppress(OSError, ValueError):
                step = int(self._mark.read_text())
        # W&B may be ahead of a history that was rewound to a checkpoint.
        self._step = min(step, history[-1]["global_step"] if history else -1)
        self._earlier = (self._step, time.monotonic())
        self._remember(self._step)
        for row in history or ():
            if row["global_step"] > step:
                self.log(row)

    def log(self, row: Row) -> None:
        self._step = row.get("global_step", self._step)
        if "algorithm" in row:  # a baseline: one line for each algorithm, against episodes
            label = row.pop("algorithm")
            row = {k if k == "episode" else f"{k}/{label}": value for k, value in row.items()}
        elif "charts/episodic_return" in row:
            row |= {k: row["charts/episodic_return"] for k, axis in COPIES.items() if axis in row}
        if "eval/step" in row and "eval/games" not in row:
            row["eval/games"] = _table_of_means(row)
        row |= {k: wandb.Table(v[0], v[1:]) for k, v in row.items() if isinstance(v, list)}
        for key in row.keys() - self._defined:
            axis = "eval/step" if key.startswith("eval/") else COPIES.get(key, "global_step")
            if "*" not in key:  # as a user's own key may have, and W&B takes it for a pattern
                self._run.define_metric(key, "episode" if "episode" in row else axis)
            self._defined.add(key)
        self._run.log(row)  # with no `step`: W&B would drop the rows that a resume plays again

        step, since = self._earlier
        if time.monotonic() - since > FLUSHED_SECONDS:
            self._remember(step)
            self._earlier = (self._step, time.monotonic())

    def video(self, path: str) -> None:
        media = wandb.Video(path, format="gif" if path.lower().endswith(".gif") else "mp4")
        self._run.log({f"videos/{Path(path).stem}": media})

    def checkpoint(self, path: str, alias: str) -> None:
        artifact = artifacts.pack(Path(path), self._folder, self._run.id)
        self._run.log_artifact(artifact, aliases=[alias])

    def finish(self, exit_code: int) -> None:
        offline = self._run.offline
        sync = _sync_command(self._folder)
        try:
            self._run.finish(exit_code)
        except Exception:  # a timeout, as a rule
            traceback.print_exc()
            part = shlex.quote(self._run.settings.sync_dir)
            _say(f"W&B has not taken everything. To finish: wandb sync --include-online {part}")
            return
        self._remember(self._step)
        if offline:
            _say(f"To upload to W&B: {sync}")

    def _remember(self, step: int) -> None:
        """Notes how far the run files reach. After a crash it errs low: a repeat, not a gap."""
        if self._is_training:
            with contextlib.suppress(OSError):  # on a full disk, the earlier mark stands
                files.write_text(self._mark, str(step))


def _connect(
    folder: Path, identity: dict[str, Any], job: str, mode: str, config: dict[str, Any]
) -> wandb.Run:
    """Online if that is wanted and works; else offline."""
    settings = wandb.Settings(
        console="off",
        silent=True,
        symlink=False,
        program=sys.argv[0],
        init_timeout=CONNECT_SECONDS,
        finish_timeout=config["wandb.finish_timeout_seconds"],
        finish_timeout_raises=True,
    )
    if isinstance(config.get("init_from"), str):  # W&B would fetch it, and cannot when offline
        config["init_from"] = config["init_from"].removeprefix(artifacts.SCHEME)
    options = {"dir": folder, "job_type": job, "config": config, "resume": "allow", **identity}
    reason = "as asked"
    if mode == "auto":
        mode = wandb.setup().settings.mode  # `wandb offline` sets it
    if mode == "online":
        try:
            artifacts.require_login()
            run = wandb.init(mode="online", settings=settings, **options)
            _say(f"W&B: {run.url}")
            return run
        except Exception as error:
            reason = artifacts.explain(error)
            wandb.teardown()
    run = wandb.init(mode="offline", settings=settings, **options)
    _say(f"W&B is offline ({reason}), writing to {folder / 'wandb'}.")
    return run


def _table_of_means(row: Row) -> list[list]:
    table = [
        [key.split("/", 2)[2], key.startswith("eval/held_out/"), mean]
        for key, mean in row.items()
        if key.startswith(("eval/returns/", "eval/held_out/"))
    ]
    return [["game", "held_out", "mean"], *table]


def _sync_command(folder: Path) -> str:
    return f"wandb sync {shlex.quote(str(folder / 'wandb'))}/offline-run-*"


def _provenance(run: wandb.Run) -> dict[str, Any]:
    found = {"git_commit": run.settings.git_commit, "versions.python": sys.version.split()[0]}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[f"versions.{name}"] = importlib.metadata.version(name)
    return found


def _say(message: str) -> None:
    with contextlib.suppress(OSError):  # the driver may be dead
        print(message, flush=True)


def main() -> None:
    writer = Writer()
    failed = set()
    writer.open(**json.loads(sys.stdin.readline()))
    for line in sys.stdin:
        if not line.endswith("\n"):
            break
        kind, arguments = json.loads(line)
        try:
            getattr(writer, kind)(**arguments)
        except Exception as error:
            if kind not in failed:
                traceback.print_exc()
                _say(f"W&B failed ({kind}): {artifacts.explain(error)}")
            failed.add(kind)
        if kind == "finish":
            return
    writer.finish(exit_code=1)


if __name__ == "__main__":
    main()
