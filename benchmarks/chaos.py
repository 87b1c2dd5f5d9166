"""Kills workers, shards, the learner and whole nodes at random while CartPole is learned.

python -m benchmarks.chaos --kills=20
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.local_cluster import CARTPOLE, Driver, LocalCluster, local_cluster

KINDS = ("worker", "shard", "learner")
SETTINGS = ("--workers.count=2", "--replay.placement=actors", "--replay.shards=2")


def chaos(cluster: LocalCluster, run_dir: Path, kills: int, goal: float, seed: int) -> dict:
    """Each kind of victim is drawn once in every four kills. A lost node is replaced."""
    rng = random.Random(seed)
    victims = [kind for _ in range(0, kills, 4) for kind in rng.sample([*KINDS, "node"], 4)][:kills]
    killed = dict.fromkeys(KINDS, 0)
    arguments = (*CARTPOLE, *SETTINGS, "--checkpoint.period_minutes=0.05", f"--seed={seed}")
    with cluster.train(run_dir, *arguments) as driver:
        _wait_for_recovery(cluster, driver, killed)
        for victim in victims:
            _play(driver, "global_step", rng.randrange(3000))
            if victim == "node":
                node = rng.choice(cluster.nodes.list_all_nodes()[1:])
                for kind in KINDS:
                    killed[kind] += len(cluster.actors(kind, node))
                cluster.kill_node(node)
                cluster.add_node(2)
            else:
                killed[victim] += 1
                rng.choice(cluster.actors(victim)).kill()
            _wait_for_recovery(cluster, driver, killed)
        last_kill = driver.row["global_step"]
        _play(driver, "episodes", 50)  # the mean is then of games that ended after the last kill
        driver.until(lambda: driver.row["charts/recent_return"] >= goal, seconds=1200)
        solved = driver.row
        status = driver.stop()
    return {
        "kills": {victim: victims.count(victim) for victim in sorted(set(victims))},
        "actors_killed": killed,
        "restarts_counted": {kind: driver.row[f"restarts/{kind}"] for kind in KINDS},
        "restarts_logged": driver.log.count("replacing it"),
        "last_kill_at_step": last_kill,
        "goal_at_step": solved["global_step"],
        "recent_return": solved["charts/recent_return"],
        "exit_status": status,
    }


def _play(driver: Driver, metric: str, more: int) -> None:
    target = driver.row[metric] + more
    driver.until(lambda: driver.row[metric] >= target)


def _wait_for_recovery(cluster: LocalCluster, driver: Driver, killed: dict[str, int]) -> None:
    restarts: dict[str, Any] = {f"restarts_{kind}": count for kind, count in killed.items()}
    driver.until_learning(workers_count=2, **restarts)
    driver.until(lambda: len(cluster.actors("shard")) == 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--goal", type=float, default=475, help="Mean score of 50 episodes.")
    parser.add_argument("--seed", type=int, default=0)
    options = vars(parser.parse_args())
    with local_cluster(2, 2) as cluster, tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(chaos(cluster, Path(scratch, "run"), **options), indent=1))
