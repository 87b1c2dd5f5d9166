"""Times evaluation against the emulator alone on the same cores, and profiles one task.

python benchmarks/evaluation.py CHECKPOINT [--games=pong] [--episodes=64] [--max_frames=108000]
"""

import argparse
import shutil
import tempfile
import time

import numpy as np
import torch

from distributed_rl import evaluate, games, ray_session
from distributed_rl.config.env import EnvConfig
from distributed_rl.config.evaluation import BATCH_SIZE, EPSILON
from distributed_rl.envs.atari import AtariVector
from distributed_rl.envs.spec import open_game
from distributed_rl.evaluation.play import Episode, Rules, play
from distributed_rl.evaluation.policy import Greedy
from distributed_rl.ray_session import ray
from distributed_rl.runs import checkpoint
from distributed_rl.runs.lookup import find_checkpoint

EMULATOR_STEPS = 8000  # on each core


def emulator_steps(names: list[str]) -> tuple[int, float]:
    """ale-py's own vector emulator on one core, with random moves. Loading ROMs is not timed."""
    rng, steps, seconds = np.random.default_rng(0), 0, 0.0
    envs = max(1, 16 // len(names))
    for game in names:
        batch = AtariVector(game, EnvConfig(), np.arange(envs), threads=1)
        batch.recv()
        moves = rng.choice(
            np.flatnonzero(batch.legal), (EMULATOR_STEPS // len(names) // envs, envs)
        )
        began = time.perf_counter()
        for row in moves:
            batch.send(row)
            batch.recv()
        steps, seconds = steps + moves.size, seconds + time.perf_counter() - began
    return steps, seconds


def profile(saved: checkpoint.Checkpoint, names: list[str]) -> dict[str, float]:
    """Microseconds a step in one task with a full batch, and milliseconds to load a ROM."""
    torch.set_num_threads(1)
    greedy, inference, steps, began = Greedy(saved), 0.0, 0, 0.0

    def timed(observation: np.ndarray, legal: np.ndarray) -> np.ndarray:
        nonlocal inference, steps, began
        start = time.perf_counter()
        q = greedy(observation, legal)
        began = began or start
        inference, steps = inference + time.perf_counter() - start, steps + len(q)
        return q

    protocol = saved.config.env.model_copy(update={"max_frames": 800})
    episodes = [Episode(names[seed % len(names)], seed) for seed in range(BATCH_SIZE)]
    list(play(episodes, Rules(protocol, saved.spec, EPSILON), timed))
    played = time.perf_counter()
    open_game(names[0], protocol, saved.spec, 0)
    return {
        "inference, µs a step": 1e6 * inference / steps,
        "emulator and all else, µs a step": 1e6 * (played - began - inference) / steps,
        "loading a ROM, ms an episode": 1e3 * (time.perf_counter() - played),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--games", default="pong")
    parser.add_argument("--episodes", type=int, default=64)
    parser.add_argument("--max_frames", type=int, default=108_000)
    arguments = parser.parse_args()
    names = games.expand(arguments.games.split(","))
    settings = {"random": False, "wandb": {"mode": "disabled"}}
    with ray_session.connect(), tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(
            find_checkpoint(arguments.checkpoint), f"{scratch}/copy"
        )  # with no records
        cores = int(ray.cluster_resources()["CPU"])
        task = ray.remote(num_cpus=1)(emulator_steps)
        parts = ray.get([task.remote(names[core::cores] or names) for core in range(cores)])
        alone = sum(steps / seconds for steps, seconds in parts)
        # Each process imports torch and loads the compiled loops once. That is not timed.
        warm_up = {"games": names[0], "episodes": 4 * cores, "env": {"max_frames": 4}}
        evaluate(copy, **warm_up, **settings)
        timed = {"episodes": arguments.episodes, "env": {"max_frames": arguments.max_frames}}
        result = evaluate(copy, games=names, **timed, **settings)
    steps = sum(sum(each["lengths"]) for each in result["games"].values())
    rate = steps / result["seconds"]
    print(f"{len(names)} games on {cores} cores: {steps:,} steps in {result['seconds']:.1f} s")
    print(f"evaluation {rate:,.0f} steps/s, emulator alone {alone:,.0f}: {rate / alone:.0%}")
    for name, value in profile(
        checkpoint.read(find_checkpoint(arguments.checkpoint)), names
    ).items():
        print(f"{name}: {value:.0f}")


if __name__ == "__main__":
    main()
