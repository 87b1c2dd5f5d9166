"""What each part can do alone: the emulator, one worker, and the learner.

python -m benchmarks.ceilings emulator|worker|learner [PRESET ...] [--setting=value ...]
"""

import argparse
import json
import os
import time
from collections.abc import Callable

import gymnasium
import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv

from distributed_rl.agent.learner import Learner
from distributed_rl.agent.network import Weights
from distributed_rl.agent.worker import Worker
from distributed_rl.cli.flags import add_settings, given_settings
from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec, describe
from distributed_rl.replay.segments import Segments
from distributed_rl.replay.sequences import shard_for

ENVS = 32  # as in a run's workers
EMULATORS = 16  # more would only crowd the caches
CPU = torch.device("cpu")


def rate(work: Callable[[], int], seconds: float) -> float:
    """Units a second, after a warm-up call. `work` returns the units that it did."""
    work()
    done, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        done += work()
    return done / elapsed


def player(
    config: Config, spec: Spec, epsilon: float, packed: bool = False, weights: Weights | None = None
) -> Callable[[], Segments]:
    """A function that plays one round of a worker with these weights, or untrained ones."""
    envs, weights = config.workers.envs or ENVS, weights or Learner(config, spec, CPU).weights()
    games = config.games[:1] * envs
    worker = Worker(config, spec, games, np.random.SeedSequence(0), CPU, packed=packed)
    return lambda: worker.collect(np.full(envs, epsilon), 2**62, 0, weights)[1]


def emulator(config: Config, spec: Spec) -> Callable[[], int]:
    """The library's own vector environment on one thread, with random moves."""
    game = config.games[0]
    if spec.atari:
        envs = AtariVectorEnv(game, EMULATORS, num_threads=1, repeat_action_probability=0.25)
    else:
        envs = gymnasium.make_vec(game, EMULATORS, "sync")
    envs.reset(seed=0)
    moves = np.random.default_rng(0).integers(envs.single_action_space.n, size=(64, EMULATORS))
    return lambda: sum(len(envs.step(row)[0]) for row in moves)


def worker(config: Config, spec: Spec) -> Callable[[], int]:
    """Steps, with inference for each one, new weights every round, and cutting segments."""
    torch.set_num_threads(1)
    play = player(config, spec, epsilon=1.0)  # the emulator's moves; the network runs all the same
    return lambda: play().steps


def learner(config: Config, spec: Spec) -> Callable[[], int]:
    """Samples, drawn from a full shard on the learner's device."""
    torch.set_num_threads(len(os.sched_getaffinity(0)) if spec.pixels else 1)
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = True
    cuda = torch.cuda.is_available() and config.learner.device != "cpu"
    device = torch.device("cuda" if cuda else "cpu")
    shard, segments = shard_for(config, spec, 20_000, device), player(config, spec, 1.0)()
    while shard.add(segments).inserted_steps < 20_000:
        pass
    alone, updates = Learner(config, spec, device, shard), 100 if cuda else 5

    def work() -> int:
        alone.train(updates)
        return updates * config.learner.batch_size

    return work


def main() -> None:
    parts = {part.__name__: part for part in (emulator, worker, learner)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("presets", nargs="*")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--core", type=int, help="Run on this core alone.")
    add_settings(parser, Config)
    flags = parser.parse_intermixed_args()
    if flags.core is not None:
        os.sched_setaffinity(0, {flags.core})
    config = load(Config, [*flags.presets, given_settings(flags, Config)])
    work = parts[flags.part](config, describe(config.games, config.env))
    print(json.dumps({"per_second": rate(work, flags.seconds)}))


if __name__ == "__main__":
    main()
