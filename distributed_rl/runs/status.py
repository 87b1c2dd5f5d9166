"""`status` and `stop`: how the runs in some folders are doing, and ending them.

A thousand runs must take a second, so this reads only the ends of files, and checks no settings.
"""

import collections
import contextlib
import dataclasses
import datetime
import logging
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from distributed_rl.errors import InputError
from distributed_rl.runs import activity
from distributed_rl.runs.folder import Row, RunFolder

logger = logging.getLogger(__name__)

MAX_DEPTH = 6  # of folders below the one that was named; a run's transfer/ takes four
ROWS_FOR_SPEED = 5  # workers report in bursts, so one row is a poor guide
KILLED = "its process was killed; `drl train --run_dir=FOLDER` resumes it"
COLUMNS = ("run", "state", "steps", "return", "steps/s", "left", "why")

State = Literal["running", "stopped", "finished", "failed", "waiting"]


@dataclasses.dataclass
class RunStatus:
    run_dir: str
    state: State
    """`waiting` is for a sweep's own table, which also has the runs that it has yet to start."""
    reason: str | None = None
    """What ended it: a limit, a signal, or the error."""
    steps: int = 0
    total_steps: int | None = None
    recent_return: float | None = None
    steps_per_second: float | None = None
    seconds_left: float | None = None


@dataclasses.dataclass
class SweepStatus:
    run_dir: str
    state: State
    runs: dict[str, int]
    """How many of its runs are in each state."""


def status(*folders: str | Path) -> dict[str, list[dict[str, Any]]]:
    """Does what `drl status` does, and returns the document that its `--json` prints."""
    runs, sweeps = survey(folders)
    return {"runs": [vars(run) for run in runs], "sweeps": [vars(sweep) for sweep in sweeps]}


def stop(*folders: str | Path) -> list[str]:
    """Ends the runs and sweeps in the folders as Ctrl-C does, and waits for their checkpoints.

    Returns the folders of those that were running.
    """
    if not folders:
        raise InputError("name the run, or the sweep, to stop")
    runs, sweeps = _find(folders)
    alive = list(filter(activity.is_sweep_alive, sweeps))
    for run in filter(activity.is_run_alive, runs):
        if _is_baseline(run):
            raise InputError(f"{run} is a baseline, which has no checkpoint: end it with Ctrl-C")
        alive.append(run)
    waiting = list(alive)
    while waiting:
        for folder in waiting:  # again, since a run that is just starting forgets old requests
            activity.request_stop(folder)
        time.sleep(activity.STOP_POLL_SECONDS)
        for folder in waiting.copy():
            if not (activity.is_run_alive(folder) or activity.is_sweep_alive(folder)):
                activity.forget_stop_request(folder)
                waiting.remove(folder)
    return [str(folder) for folder in alive]


def survey(folders: Sequence[str | Path]) -> tuple[list[RunStatus], list[SweepStatus]]:
    """Those in the folders or, with none, under runs/."""
    if not folders and not Path("runs").exists():
        return [], []
    runs, sweeps = _find(folders or ["runs"])
    by_path = {run: status_of(run) for run in runs}
    for sweep in sweeps:
        failed = activity.read_json(sweep / activity.SWEEP_FILE).get("failed", {})
        for name, reason in failed.items():
            by_path.setdefault(sweep / name, RunStatus(str(sweep / name), "failed", reason))
    return list(by_path.values()), [_sweep_status(sweep, by_path) for sweep in sweeps]


def status_of(run: Path) -> RunStatus:
    # A run writes its last status before it lets go of the lock, so look at the lock on both sides.
    was_alive = activity.is_run_alive(run)
    told = activity.read_json(run / activity.STATUS_FILE)
    if told.get("state") == "running" and not was_alive:
        was_alive = activity.is_run_alive(run)
    rows = RunFolder(run).recent_rows()
    known = told or _from_stored(run)
    found = RunStatus(str(run), known.get("state", "stopped"), known.get("reason"))
    found.total_steps = known.get("total_steps")
    found.steps = rows[-1]["global_step"] if rows else known.get("steps", 0)
    returns = [row["charts/recent_return"] for row in rows if "charts/recent_return" in row]
    found.recent_return = returns[-1] if returns else None
    found.steps_per_second = recent_speed(rows)
    if was_alive and (not told or found.state == "running"):
        found.state = "running"
        found.reason = None
        until_deadline = known["deadline"] - time.time() if known.get("deadline") else None
        if found.total_steps:
            steps_left = found.total_steps - found.steps
            found.seconds_left = seconds_left(steps_left, found.steps_per_second, until_deadline)
    elif found.state == "running":
        found.state = "failed"
        found.reason = KILLED
    return found


def recent_speed(rows: Sequence[Row]) -> float | None:
    """In steps a second. The warm-up is much faster, so it counts only until learning begins."""
    rows = [row for row in rows if "charts/SPS" in row]
    rows = ([row for row in rows if row.get("updates")] or rows)[-ROWS_FOR_SPEED:]
    return sum(row["charts/SPS"] for row in rows) / len(rows) if rows else None


def seconds_left(steps: int, speed: float | None, until_deadline: float | None) -> float | None:
    limits = [steps / speed if speed else None, until_deadline]
    return min((max(0, seconds) for seconds in limits if seconds is not None), default=None)


def as_duration(seconds: float | None) -> str:
    return "-" if seconds is None else str(datetime.timedelta(seconds=round(min(seconds, 1e9))))


def as_table(runs: Iterable[RunStatus]) -> str:
    table = [COLUMNS, *map(_cells, runs)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    template = "  ".join(
        f"{{:{side}{width}}}" for side, width in zip("<<>>>><", widths, strict=True)
    )
    return "\n".join(template.format(*cells).rstrip() for cells in table)


def as_counts(states: dict[str, int]) -> str:
    return ", ".join(f"{count} {state}" for state, count in states.items())


def printable(text: str) -> str:
    """A folder's name, or an environment's error, must not steer the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def _cells(run: RunStatus) -> tuple[str, ...]:
    return (
        printable(run.run_dir),
        run.state,
        f"{run.steps:,}/{run.total_steps:,}" if run.total_steps else f"{run.steps:,}",
        "-" if run.recent_return is None else f"{run.recent_return:,.1f}",
        "-" if run.steps_per_second is None else f"{run.steps_per_second:,.0f}",
        as_duration(run.seconds_left),
        printable(run.reason or ""),
    )


def _from_stored(run: Path) -> dict[str, Any]:
    """For a folder with no status file: a baseline, a mirror, or a run of release 0.1.0."""
    if _is_baseline(run):
        return {"state": "finished" if (run / "results.json").exists() else "stopped"}
    saved = run.glob("checkpoints/step-*/checkpoint.json")
    with contextlib.suppress(ValueError, KeyError, TypeError):
        latest = max(saved, key=lambda file: int(file.parent.name.removeprefix("step-")))
        record = activity.read_json(latest)
        steps = record["counters"]["steps"]
        total = record["config"]["total_steps"]
        state = "finished" if steps >= total else "stopped"
        return {"state": state, "steps": steps, "total_steps": total}
    return {}


def _is_baseline(run: Path) -> bool:
    try:
        return b"\nalgorithms:" in b"\n" + RunFolder(run).config_file.read_bytes()
    except OSError:
        return False


def _sweep_status(folder: Path, runs: dict[Path, RunStatus]) -> SweepStatus:
    planned = activity.read_json(folder / activity.SWEEP_FILE).get("runs", [])
    states = [runs[folder / name].state if folder / name in runs else "waiting" for name in planned]
    state: State = "finished"
    if activity.is_sweep_alive(folder):
        state = "running"
    elif "failed" in states:
        state = "failed"
    elif set(states) != {"finished"}:
        state = "stopped"
    return SweepStatus(str(folder), state, dict(collections.Counter(states)))


def _find(folders: Iterable[str | Path]) -> tuple[list[Path], list[Path]]:
    """The run folders, and the folders of sweeps."""
    runs: dict[Path, None] = {}
    sweeps: dict[Path, None] = {}

    def search(folder: Path, depth: int) -> None:
        try:
            entries = {entry.name: entry for entry in os.scandir(folder)}
        except OSError:
            return
        if activity.SWEEP_FILE in entries:
            sweeps[folder] = None
        if "config.yaml" in entries or activity.STATUS_FILE in entries:
            runs[folder] = None
            entries = {name: entry for name, entry in entries.items() if name == "transfer"}
        for name in sorted(entries) if depth < MAX_DEPTH else ():
            if not name.startswith(".") and entries[name].is_dir():
                search(folder / name, depth + 1)

    for folder in (Path(each).expanduser() for each in folders):
        if not folder.is_dir():
            problem = "is not a folder" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {problem}")
        search(folder, depth=0)
    return list(runs), list(sweeps)
