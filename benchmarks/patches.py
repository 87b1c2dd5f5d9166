"""The learner's update over distinct patches, beside the same update on dense layers.

python -m benchmarks.patches [PRESET ...] [--games=pong,qbert] [--setting=value ...]

Replay holds random play, or with --init_from a checkpoint's. The last row is of noise.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.ceilings import CPU, player
from benchmarks.processes import hardware
from distributed_rl.agent.learner import Learner
from distributed_rl.cli.flags import add_settings, given_settings
from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import describe
from distributed_rl.replay.shard import Shard
from distributed_rl.runs import checkpoint
from distributed_rl.runs.lookup import find_checkpoint

ENVS = 4
STEPS = 6000
TURNS, TURN_SECONDS = 7, 0.15


def compare(config: Config, noise: bool) -> list[float]:
    """Milliseconds an update, dense and over patches. They take turns, so drift hits both."""
    spec = describe(config.games, config.env)
    weights = (
        checkpoint.read(find_checkpoint(config.init_from)).network if config.init_from else None
    )
    shard = Shard(config, spec, STEPS, CPU)
    torch.set_num_threads(1)
    play = player(config, spec, 0.01 if weights else 1.0, weights=weights)
    while shard.status().inserted_steps < STEPS:
        segments = play()
        if noise:
            segments.frames[:] = np.random.randint(256, size=segments.frames.shape, dtype=np.uint8)
        shard.add(segments)

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    learner = Learner(config, spec, CPU, shard)
    learner.train(2)
    times: dict[Callable, list[float]] = {lambda pixels: pixels: [], learner.online.prepare: []}
    for _ in range(TURNS):
        for prepare, milliseconds in times.items():
            learner.online.prepare = prepare
            began, updates = time.perf_counter(), learner.updates
            while (elapsed := time.perf_counter() - began) < TURN_SECONDS:
                learner.train(1)
            milliseconds.append(1e3 * elapsed / (learner.updates - updates))
    return [statistics.median(milliseconds) for milliseconds in times.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*")
    add_settings(parser, Config)
    flags = parser.parse_intermixed_args()
    config = load(Config, [{"workers.envs": ENVS}, *flags.presets, given_settings(flags, Config)])
    torch.set_flush_denormal(True)
    print(f"{hardware()}\n{'ms an update':16}{'dense':>8}{'patches':>9}")
    for game, noise in [*((game, False) for game in config.games), (config.games[0], True)]:
        dense, patches = compare(config.model_copy(update={"games": [game]}), noise)
        name = "noise" if noise else game
        print(f"{name:16}{dense:8.1f}{patches:9.1f}{dense / patches:7.2f}×", flush=True)


if __name__ == "__main__":
    main()
