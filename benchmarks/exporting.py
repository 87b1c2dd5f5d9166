"""Time of `drl export` and `load_replay`, on a small and a ten times larger input.

python -m benchmarks.exporting
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.processes import hardware
from distributed_rl import load_replay
from distributed_rl.agent.network import QNetwork, to_arrays
from distributed_rl.agent.worker import Worker
from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import describe
from distributed_rl.runs.checkpoint import Counters
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.storage import Snapshot, Storage

ENVS = 8
CASES = {"CartPole-v1": (128, 405, 100_000), "pong": (512, 5120, 10_000)}
"""By game: the hidden units of a network and of one ten times its size, and the steps of replay."""


def make_run(path: Path, game: str, hidden: int, steps: int) -> Path:
    """An untrained network. Its replay is one rollout of random play, over and over."""
    settings: dict[str, Any] = {"games": game, "network.hidden": hidden}
    config = load(Config, [settings, {"replay.capacity": steps, "replay.min_steps": 0}])
    spec = describe(config.games, config.env)
    weights = to_arrays(QNetwork(config, spec).state_dict())
    seed, device = np.random.SeedSequence(0), torch.device("cpu")
    worker = Worker(config, spec, config.games * ENVS, seed, device, packed=True)
    _, segments = worker.collect(np.ones(ENVS), steps, 0, weights)
    RunFolder(path).write_config(config)
    storage = Storage(path, config, spec, config.games)
    count = steps // segments.steps * ENVS
    for first in range(0, count, ENVS):
        storage.append_replay(segments, range(first, first + ENVS), oldest=0)
    storage.hold_replay(list(range(count)))
    storage.keep(Snapshot(0, weights, {}), Counters(steps))
    return path


def command_seconds(*arguments: str) -> str:
    def cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    began, cpu_began = time.perf_counter(), cpu_seconds()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return f"{time.perf_counter() - began:.2f} s ({cpu_seconds() - cpu_began:.2f} s of CPU)"


def replay_seconds(run: Path) -> str:
    began, cpu_began = time.perf_counter(), time.process_time()
    steps = sum(len(batch.reward) for batch in load_replay(run))
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu_began
    return f"{steps:,} steps in {seconds:.2f} s ({cpu:.2f} s of CPU)"


def main() -> None:
    print(hardware())
    print("import torch, alone:", command_seconds("-c", "import torch"))
    with tempfile.TemporaryDirectory() as folder:
        for game, (small, large, steps) in CASES.items():
            for hidden, size in (small, steps), (large, 10 * steps):
                run = make_run(Path(folder, f"{game}-{size}"), game, hidden, size)
                model = Path(folder, "policy.onnx")
                took = command_seconds(
                    "-m", "distributed_rl", "export", str(run), f"--onnx={model}"
                )
                print(f"{game}, drl export: {model.stat().st_size / 1e6:.2f} MB in {took}")
                print(f"{game}, load_replay: {replay_seconds(run)}", flush=True)


if __name__ == "__main__":
    main()
