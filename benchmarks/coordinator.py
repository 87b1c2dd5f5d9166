"""The coordinator's own limit: the driver's cost for a rollout, with environments that do nothing.

python -m benchmarks.coordinator --seconds=10
"""

import argparse
import json
import os
import signal
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium
import numpy as np

from benchmarks.local_cluster import LocalCluster, local_cluster
from distributed_rl.agent.learner import MAX_BATCHES_IN_DRAW
from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.training.layout import MAX_DEFAULT_SHARDS
from distributed_rl.training.ray_fleet import RayFleet
from distributed_rl.training.train import train

TARGET_FRAMES_PER_SECOND = 1e6
APEX_ENVS = 32  # what a CPU worker gets unless told otherwise


class Idle(gymnasium.Env):
    """Its frames are large enough that a rollout goes through the object store, as Atari's does."""

    observation_space = gymnasium.spaces.Box(0, 1, (1024,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple:
        return np.ones(1024, np.float32), {}

    def step(self, action: int) -> tuple:
        return np.ones(1024, np.float32), 0.0, False, False, {}


gymnasium.register("Idle-v0", Idle, max_episode_steps=1000)


def measure(
    cluster: LocalCluster, run_dir: Path, workers: int, seconds: float, save_replay: bool = True
) -> dict:
    """A rollout is one step here. Learning is on, at one update for every four rollouts."""
    calls = {"all": 0, "collect": 0}
    marks: list[np.ndarray] = []
    send = RayFleet.send

    def counted(fleet: RayFleet, call: Any, arguments: tuple) -> None:
        calls["all"] += call.actor.kind != "storage"
        calls["collect"] += call.method == "collect"
        send(fleet, call, arguments)

    def on_row(row: dict) -> None:
        is_steady = row["updates"] and row.get("workers/count") == workers
        if is_steady and not (marks and marks[-1][0] - marks[0][0] >= seconds):
            clocks = (time.monotonic(), time.process_time(), time.thread_time())
            marks.append(np.array([*clocks, *calls.values()]))
            if marks[-1][0] - marks[0][0] >= seconds:
                os.kill(os.getpid(), signal.SIGTERM)

    settings = {
        "games": "Idle-v0",
        "network.hidden": 4,
        "learner": {"batch_size": 4, "n_step": 1},
        "workers": {"count": workers, "envs": 1},
        "replay": {"segment_steps": 1, "capacity": 2000, "min_steps": 100, "samples_per_step": 1},
        "replay.shards": 2,
        "checkpoint.save_replay": save_replay,
        "wandb.mode": "disabled",
        "log_period_seconds": 0.5,
    }
    with mock.patch.object(RayFleet, "send", counted):
        train("apex", settings, address=cluster.nodes.address, run_dir=run_dir, on_row=on_row)
    wall, cpu, main_thread, all_calls, rollouts = (marks[-1] - marks[0]).tolist()
    return {
        "rollouts_per_second": rollouts / wall,
        "calls_per_second": all_calls / wall,
        "driver_cores": cpu / wall,
        "driver_cpu_ms_per_rollout": 1000 * cpu / rollouts,
        "driver_cpu_ms_per_call": 1000 * cpu / all_calls,
        "main_thread_ms_per_call": 1000 * main_thread / all_calls,
    }


def project(measured: dict) -> dict:
    """On paper: the `apex` preset's calls, against one core of driver. All its threads count."""
    apex = load(Config, ["apex"])
    steps = APEX_ENVS * apex.segment_steps
    updates = steps * apex.replay.samples_per_step / apex.learner.batch_size
    # Play and store; for each draw, sample and set priorities on every shard, and train; publish.
    calls = 2 + updates / MAX_BATCHES_IN_DRAW * (2 * MAX_DEFAULT_SHARDS + 1)
    calls += updates / apex.workers.weights_period_updates
    frames_per_call = steps * apex.env.frame_skip / calls
    return {
        "calls_per_rollout": calls,
        "calls_per_second_for_target": TARGET_FRAMES_PER_SECOND / frames_per_call,
        "frames_per_second_by_cpu": frames_per_call * 1000 / measured["driver_cpu_ms_per_call"],
        "frames_per_second_by_wall": frames_per_call * measured["calls_per_second"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--unsaved", action="store_true", help="Do not save replay.")
    options = parser.parse_args()
    with local_cluster(options.workers) as cluster, tempfile.TemporaryDirectory() as scratch:
        saved = not options.unsaved
        measured = measure(cluster, Path(scratch), options.workers, options.seconds, saved)
    print(json.dumps({"measured": measured, "projected": project(measured)}, indent=1))
