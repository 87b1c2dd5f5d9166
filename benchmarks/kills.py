"""Kills the worker, the learner and the driver of one run in turn, and counts what each kill cost.

python -m benchmarks.kills --kills=20 --total_steps=500000 [pong] [--setting=value ...]

The run has its default settings, apart from frequent rows of metrics and no W&B.
"""

import argparse
import contextlib
import json
import random
import re
import signal
import tempfile
from pathlib import Path

import psutil

from benchmarks.local_cluster import Driver
from distributed_rl.runs import checkpoint

VICTIMS = ("worker", "learner", "driver")
FIRST, LAST = 0.03, 0.97  # the part of the run in which the kills fall


def run_with_kills(run_dir: Path, arguments: list[str], total_steps: int, kills: int, seed: int):
    """Yields a record of each kill, and then one of the run."""
    rng = random.Random(seed)
    victims = [kind for _ in range(kills) for kind in rng.sample(VICTIMS, 3)][:kills]
    edges = [total_steps * (FIRST + (LAST - FIRST) * n / kills) for n in range(kills + 1)]
    arguments = [*arguments, f"--total_steps={total_steps}"]
    driver = Driver(run_dir, *arguments)
    try:
        for victim, low, high in zip(victims, edges, edges[1:], strict=False):
            step = rng.uniform(low, high)
            driver.until(lambda driver=driver, step=step: driver.row["global_step"] >= step)
            driver.until_learning()
            row = driver.row
            if victim == "driver":
                lost = kill_driver(driver)
                driver = Driver(run_dir, *arguments)
                driver.until(lambda driver=driver: "Layout" in driver.log)
            else:
                lost = kill_actor(driver, victim)
            driver.until_learning()
            refilled = "refilling" in driver.log
            yield {"victim": victim, "at_step": row["global_step"], **lost, "refilled": refilled}
        status = driver.process.wait()
    finally:
        driver.stop(signal.SIGKILL)
    keys = ("global_step", "updates", "charts/recent_return", "eval/episodic_return")
    yield {"exit_status": status, **{key: driver.row[key] for key in keys}}


def kill_driver(driver: Driver) -> dict:
    driver.stop(signal.SIGKILL)
    record = checkpoint.latest_record(driver.folder.path)
    saved, row = record.counters if record else checkpoint.Counters(), driver.row
    return {
        "steps_lost": max(0, row["global_step"] - saved.steps),
        "updates_lost": max(0, row["updates"] - saved.updates),
        "seconds_lost": max(0, round(row["wall_time"] - saved.seconds)),
    }


def kill_actor(driver: Driver, kind: str) -> dict:
    """A worker's steps count only once they are in replay, so none that counted go with it."""
    before, known = driver.row, len(driver.log)
    for child in psutil.Process(driver.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "".join(child.cmdline()).startswith(f"ray::{kind.title()}"):
                child.kill()
    driver.until(lambda: driver.row[f"restarts/{kind}"] > before[f"restarts/{kind}"])
    said = re.search(r"the ([\d,]+) made since then", driver.log[known:])
    return {
        "steps_lost": max(0, before["replay/size"] - driver.row["replay/size"]),
        "updates_lost": int(said[1].replace(",", "")) if said else 0,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--total_steps", type=int, default=500_000)
    parser.add_argument("--kill_seed", type=int, default=0)
    parser.add_argument("--run_dir", type=Path, help="Unset: a temporary folder.")
    flags, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = flags.run_dir or Path(scratch, "run")
        for each in run_with_kills(folder, others, flags.total_steps, flags.kills, flags.kill_seed):
            print(json.dumps(each), flush=True)
