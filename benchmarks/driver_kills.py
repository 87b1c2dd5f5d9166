"""Kills the driver with SIGKILL at random moments, and resumes the run each time.

python -m benchmarks.driver_kills --kills=10
"""

import argparse
import json
import random
import signal
import tempfile
import time
from pathlib import Path

from benchmarks.local_cluster import CARTPOLE, Driver, LocalCluster, local_cluster
from distributed_rl.runs import checkpoint

# Checkpoints follow one another without a pause, so that kills land inside writes too.
SETTINGS = ("--workers.count=1", "--checkpoint.period_minutes=0.0001")


def driver_kills(cluster: LocalCluster, run_dir: Path, kills: int, seed: int) -> dict:
    """The first kill comes after a checkpoint. Later ones may come during start-up."""
    rng = random.Random(seed)
    left_at, partial, start_seconds = [], 0, 0.0
    for kill in range(kills):
        began, before = time.monotonic(), _saved_step(run_dir)
        with cluster.train(run_dir, *CARTPOLE, *SETTINGS) as driver:
            if kill and rng.random() < 0.3:
                time.sleep(rng.uniform(0, start_seconds))
            else:
                _check_resumed(driver, before)
                start_seconds = time.monotonic() - began
                time.sleep(rng.uniform(0, 2))
            if driver.stop(signal.SIGKILL) != -signal.SIGKILL:
                raise RuntimeError(f"the run had ended by itself:\n{driver.log}")
        partial += any(run_dir.glob("checkpoints/.step-*"))
        left_at.append(_saved_step(run_dir))

    total = left_at[-1] + 5000
    with cluster.train(run_dir, f"--total_steps={total}") as driver:
        status = driver.process.wait(240)
    steps = [row["global_step"] for row in driver.folder.rows()]
    return {
        "checkpoint_after_each_kill": left_at,
        "kills_with_a_partial_folder_left": partial,
        "exit_status": status,
        "reached_total_steps": _saved_step(run_dir) == steps[-1] == total,
        "one_history": steps == sorted(set(steps)),
        "replay_was_refilled": "refilling" in driver.log,
    }


def _saved_step(run_dir: Path) -> int:
    """Reads every checkpoint against its hashes: none may be damaged."""
    saved = [checkpoint.read(path, training_state=True) for path in checkpoint.all_in(run_dir)]
    return saved[-1].counters.steps if saved else 0


def _check_resumed(driver: Driver, step: int) -> None:
    driver.until(lambda: (f"Resuming at step {step:,} " if step else "a new run") in driver.log)
    driver.until(lambda: driver.row["global_step"] > step + 2000)
    driver.until_learning()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = vars(parser.parse_args())
    with local_cluster(2, 2) as cluster, tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(driver_kills(cluster, Path(scratch, "run"), **options), indent=1))
