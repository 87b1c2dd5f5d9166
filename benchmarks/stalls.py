"""Freezes a shard, then the learner, during Pong, and watches memory while the rest wait.

python -m benchmarks.stalls --seconds=90
"""

import argparse
import contextlib
import json
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.local_cluster import Driver, LocalCluster, local_cluster
from distributed_rl.training.checkpointer import SNAPSHOT_SECONDS

SETTINGS = (
    *("apex", "--games=pong", "--workers.count=1", "--workers.envs=4", "--replay.shards=2"),
    *("--replay.capacity=50000", "--replay.min_steps=400", "--replay.segment_steps=32"),
    *("--learner.batch_size=32", "--cluster.call_timeout_seconds=3600", "--cluster.cpus=1"),
    "--checkpoint.period_minutes=60",
)
SETTLED_SECONDS = 1.5  # without a new row, after which the calls that were under way have landed


def stalls(cluster: LocalCluster, run_dir: Path, seconds: float) -> dict:
    results = {}
    with cluster.train(run_dir, *SETTINGS) as driver:
        driver.until_learning()
        for kind in "shard", "learner":
            victim = cluster.actors(kind)[0]
            victim.suspend()
            before = driver.row["global_step"]
            try:
                _wait_until_still(driver)
                time.sleep(SNAPSHOT_SECONDS)  # a last snapshot of the learner takes memory, once
                first = _memory(cluster)
                time.sleep(seconds)
                last = _memory(cluster)
                played = driver.row["global_step"] - before
            finally:
                victim.resume()
            driver.until_learning()
            memory = {name: [first[name], last[name]] for name in first}
            results[kind] = {"steps_played": played, **memory}
    return results


def _wait_until_still(driver: Driver) -> None:
    """Gives up after a while: workers that never wait show in the results."""
    for _ in range(10):
        step = driver.row["global_step"]
        time.sleep(SETTLED_SECONDS)
        if driver.row["global_step"] == step:
            return


def _memory(cluster: LocalCluster) -> dict[str, float]:
    """Asks the system, since Ray's own report would wait for the frozen process."""
    used = 0
    for process in psutil.Process().children(recursive=True):  # the driver, and all of Ray
        with contextlib.suppress(psutil.NoSuchProcess):
            used += process.memory_info().rss  # with the object store's pages that it has used
    spilled = cluster.home.glob("ray/session_latest/ray_spilled_objects*/*")
    return {"memory_mb": round(used / 1e6, 1), "spilled_files": len(list(spilled))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=90, help="The length of each stall.")
    seconds = parser.parse_args().seconds
    with local_cluster(2, 2) as cluster, tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(stalls(cluster, Path(scratch, "run"), seconds), indent=1))
