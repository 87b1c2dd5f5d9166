"""What W&B costs a run.

python benchmarks/tracking.py             the CPU time that tracking takes, in all its processes
python benchmarks/tracking.py --pairs=3   steps/s on Pong with and without it, turn and turn about
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.tracking import Tracker

CONFIG = Config(wandb={"mode": "offline"})
PONG = load(Config, ["pong"])
SETTLE_SECONDS = 5


def cpu_seconds() -> float:
    everyone = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in everyone)


def measure_cpu(scratch: Path, seconds: float) -> None:
    row = {f"charts/metric_{number}": 0.1 * number for number in range(32)}
    rows = round(seconds / CONFIG.log_period_seconds)
    began, in_call = cpu_seconds(), 0.0
    with Tracker(RunFolder(scratch), CONFIG, [], "train") as tracker:
        tracker.log(row | {"global_step": 0})
        time.sleep(SETTLE_SECONDS)
        started = cpu_seconds()
        for step in range(1, rows + 1):
            before = time.perf_counter()
            tracker.log(row | {"global_step": step})
            in_call += time.perf_counter() - before
            time.sleep(CONFIG.log_period_seconds)
        share, ending = (cpu_seconds() - started) / seconds, time.perf_counter()
    print(f"start: {started - began:.2f} s of CPU; end: {time.perf_counter() - ending:.2f} s")
    print(f"running: {share:.2%} of one core; the driver's call: {1e6 * in_call / rows:.0f} µs")


def steps_per_second(path: Path, mode: str, seconds: float) -> float:
    """From the first row after warm-up, so that the client's start is counted."""
    flags = {"wandb.mode": mode, "run_dir": path, "max_minutes": seconds / 60}
    flags |= {"replay.min_steps": 1000, "log_period_seconds": 5, "checkpoint.save_replay": False}
    command = [sys.executable, "-m", "distributed_rl", "train", "pong"]
    subprocess.run(
        [*command, *(f"--{k}={v}" for k, v in flags.items())], check=True, stdout=subprocess.DEVNULL
    )
    first, *_, last = [row for row in RunFolder(path).rows() if row["updates"]]
    steps_per_update = PONG.learner.batch_size / PONG.replay.samples_per_step
    updates = last["updates"] - first["updates"]  # steps arrive in bursts, and updates smoothly
    return steps_per_update * updates / (last["wall_time"] - first["wall_time"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=45)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not arguments.pairs:
            return measure_cpu(Path(scratch), arguments.seconds)
        rates: dict[str, list[float]] = {"disabled": [], "offline": []}
        for pair in range(arguments.pairs):
            for mode, each in rates.items():
                each.append(
                    steps_per_second(Path(scratch, f"{mode}{pair}"), mode, arguments.seconds)
                )
    cost = 1 - statistics.mean(rates["offline"]) / statistics.mean(rates["disabled"])
    print(json.dumps(rates), f"cost: {cost:.1%}")


if __name__ == "__main__":
    main()
