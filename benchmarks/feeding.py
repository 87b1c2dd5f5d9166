"""How fast the learner's host side turns shard actors' draws into batches on its device.

python -m benchmarks.feeding [--games pong seaquest] [--cores=4]

As `apex` does it: calls of 16 batches of 512, from four shards. No update is made.
"""

import argparse
import json
import os
import pickle
import time

import torch

from benchmarks.ceilings import CPU, player, rate
from benchmarks.processes import CORES, hardware
from distributed_rl.agent.graph import wait_for_gpu
from distributed_rl.agent.learner import MAX_BATCHES_IN_DRAW
from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import describe
from distributed_rl.replay.batch import to_numpy
from distributed_rl.replay.feeder import Feeder
from distributed_rl.replay.shard import Shard

SHARDS = 4


def measure(game: str, seconds: float) -> dict[str, float]:
    config = load(Config, ["apex", {"games": game, "workers.envs": 8}])
    spec, samples = describe(config.games, config.env), MAX_BATCHES_IN_DRAW * 512
    shard, play = Shard(config, spec, 10**5, CPU, packed=True), player(config, spec, 1.0, True)
    for _ in range(3):
        shard.add(play())
    buffers: list = []  # as Ray passes arrays: beside the pickle, with no copy
    parts = [to_numpy(shard.sample(samples // SHARDS, shuffled=True)) for _ in range(SHARDS)]
    sent = pickle.dumps(parts, 5, buffer_callback=buffers.append)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    feeder, done = Feeder(512, device, ahead=True), []

    def feed() -> int:
        done.extend(len(batch.key) for batch in feeder.deal(pickle.loads(sent, buffers=buffers))[0])
        if device != CPU:
            wait_for_gpu()
        return samples

    feed(), done.clear()
    before = time.process_time()
    fed = rate(feed, seconds)
    of_a_core = sum(done) / (time.process_time() - before)
    drawn = rate(lambda: len(shard.sample(samples // SHARDS, shuffled=True).key), seconds / 4)
    return {"samples/s": fed, "for each core": of_a_core, "drawn by one shard": drawn}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=["pong", "seaquest"])
    parser.add_argument("--cores", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=2)
    flags = parser.parse_args()
    os.sched_setaffinity(0, CORES[: flags.cores])
    torch.set_num_threads(1)
    games = {game: measure(game, flags.seconds) for game in flags.games}
    print(json.dumps({"hardware": hardware(), "cores": len(CORES[: flags.cores]), **games}))


if __name__ == "__main__":
    main()
