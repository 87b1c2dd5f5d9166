"""Every GPU check and figure, most important first.

python -m benchmarks.gpu [--minutes=10] [--out=runs/gpu] [--only PATTERN ...]

The figures go to results.json in --out, beside each stage's whole log. A stage has a time limit,
and starts only if that much of --minutes is left. Run it again, and it does what is missing or has
failed; learning runs go on from where they were. --rehearse runs tiny stages, on any machine.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.processes import ALLOCATOR, ROOT, hardware
from distributed_rl.runs.folder import RunFolder

GAMES = ("breakout", "boxing", "qbert", "space_invaders")
STRONG_GAMES = ("breakout", "phoenix", "name_this_game")
QUIET = ("--wandb.mode=disabled", "--eval.period_steps=null")
GRACE_SECONDS = 15  # for a run that is out of time to write its checkpoint


class Stage(NamedTuple):
    minutes: float
    arguments: tuple[str, ...]
    """Of `python -m`."""


def stages(out: Path, rehearse: bool) -> dict[str, Stage]:
    def speed(minutes: float, *flags: str) -> Stage:
        return Stage(minutes, ("benchmarks.throughput", "--json", "--games=pong", *flags))

    def learning(minutes: float, name: str, preset: str, *flags: str) -> dict[str, Stage]:
        run = (preset, "debug", *flags, "--total_steps=600") if rehearse else (preset, *flags)
        command = ("distributed_rl", "train", *run, *QUIET, "--json", f"--run_dir={out / name}")
        return {name: Stage(minutes, command)}

    alone = ("--seconds=6", "--no_ceilings", "--peers")
    plan = {
        "tests": Stage(3, ("pytest", "-m", "gpu", "tests/agent", "tests/replay")),
        "speed": speed(5, "--seconds=6", *(("--peers", "sb3") if rehearse else ())),
    }
    for seed in range(1 if rehearse else 3):
        to_18 = ("--total_steps=2e6", "--stop_at_return=18", f"--seed={seed}")
        plan |= learning(2.5, f"pong-{seed}", "pong", *to_18)
    plan["feeding"] = Stage(0.5, ("benchmarks.feeding",))
    plan["speed-dqn"] = speed(1, "--preset=dqn", *alone)
    plan["speed-shard-actors"] = speed(1, "--preset=dqn", "--replay.placement=actors", *alone)
    if not rehearse:  # one update of strong takes a CPU seconds
        plan["speed-strong"] = speed(1, "--preset=strong", "--samples_per_step=4", *alone)
    for preset, games, minutes in ("dqn", GAMES, 6), ("strong", STRONG_GAMES, 9):
        for game in games[: 1 if rehearse else None]:
            flags = (f"--games={game}", "--total_steps=5e6")
            plan |= learning(minutes, f"{preset}-{game}", preset, *flags)
    return plan


def run(stage: Stage, log_path: Path) -> dict[str, Any]:
    """Its figures, as far as it gave any, and an `error` unless it ended well."""
    command, error = [sys.executable, "-m", *stage.arguments], None
    with log_path.open("a") as log:
        earlier = log.tell()
        options = {"cwd": ROOT, "env": os.environ | ALLOCATOR, "start_new_session": True}
        process = subprocess.Popen(command, stdout=log, stderr=log, **options)
        try:
            process.wait(60 * stage.minutes)
        except subprocess.TimeoutExpired:
            error = f"it did not end in {stage.minutes:g} minutes"
        finally:
            _end(process)
    figures = _figures(log_path.read_bytes()[earlier:].decode(errors="replace"))
    if error or process.returncode:
        figures["error"] = error or f"exit status {process.returncode}"
    return figures


def _end(process: subprocess.Popen) -> None:
    """With all that it started."""
    for ending in signal.SIGTERM, signal.SIGKILL:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, ending)
            process.wait(GRACE_SECONDS)


def _figures(log: str) -> dict[str, Any]:
    if not (starts := [found.start() for found in re.finditer("^{", log, re.MULTILINE)]):
        return {"last_line": log.strip().rpartition("\n")[2]}
    try:
        figures, _ = json.JSONDecoder().raw_decode(log, starts[-1])
    except ValueError:
        return {}
    if "run_dir" in figures and (rows := RunFolder(figures["run_dir"]).rows()):
        # Dopamine's curves give the mean training return over the last million frames.
        late = [row for row in rows if row["frames"] > rows[-1]["frames"] - 1e6]
        scores = [row["charts/episodic_return"] for row in late if "charts/episodic_return" in row]
        figures["return_in_last_million_frames"] = float(np.mean(scores)) if scores else None
        figures["seconds"] = rows[-1]["wall_time"]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--only", nargs="+", default=[".*"], help="Patterns of stages' names.")
    parser.add_argument("--rehearse", action="store_true")
    flags = parser.parse_args()
    if not (torch.cuda.is_available() or flags.rehearse):
        sys.exit("There is no GPU that torch can use; --rehearse tries the script without one.")
    deadline = time.monotonic() + 60 * flags.minutes
    out = flags.out.resolve() / ("rehearsal" if flags.rehearse else "")
    out.mkdir(parents=True, exist_ok=True)
    results = out / "results.json"
    done = json.loads(results.read_text()) if results.exists() else {}
    has_failed = False
    for name, stage in stages(out, flags.rehearse).items():
        is_done = name in done and "error" not in done[name]
        if is_done or not any(re.fullmatch(pattern, name) for pattern in flags.only):
            continue
        if time.monotonic() + 60 * stage.minutes > deadline and not flags.rehearse:
            print(f"{name}: left for the next run")
            continue
        done[name] = run(stage, out / f"{name}.log") | {"hardware": hardware()}
        has_failed |= "error" in done[name]
        print(f"{name}: {json.dumps(done[name])}", flush=True)
        results.write_text(json.dumps(done, indent=1))
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
