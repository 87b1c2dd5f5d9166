"""One shard actor beside the peers' buffers as Ray actors, and the bytes that a step takes.

python -m benchmarks.replay [--capacities 100000 1000000] [--seconds=3]

As in peers/buffers.py: rollouts of 512 Pong steps go in; prioritized batches of 256 come out as
whole stacks in another process, their priorities go back, and two calls are in flight.
"""

import argparse
import collections
import json
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.ceilings import CPU, player, rate
from benchmarks.processes import hardware, ours, peer, result
from distributed_rl import ray_session
from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import describe
from distributed_rl.ray_session import ray
from distributed_rl.replay.feeder import Feeder
from distributed_rl.replay.shard import Shard
from distributed_rl.training import actors
from distributed_rl.training.ray_fleet import ENVIRONMENT

BATCH_SIZE = 256


def pipelined(call: Callable[[], Any], receive: Callable[[Any], int]) -> Callable[[], int]:
    pending = collections.deque([call()])

    def work() -> int:
        pending.append(call())
        return receive(ray.get(pending.popleft()))

    return work


def time_shard(capacity: int, seconds: float) -> dict[str, Any]:
    config, rng = Config(), np.random.default_rng(0)
    spec = describe(config.games, config.env)
    play = player(config, spec, epsilon=1.0, packed=True)
    rollout = [play() for _ in range(3)][-1]
    shard = ray.remote(actors.ShardActor).options(runtime_env={"env_vars": ENVIRONMENT}).remote()
    shard.call.remote("build", config, spec, capacity, np.random.SeedSequence(0))
    stored = ray.put(rollout)
    ray.get([shard.call.remote("add", stored) for _ in range(capacity // rollout.steps + 1)])
    writes, feeder = [], Feeder(BATCH_SIZE, CPU)

    def receive(batch: Any) -> int:
        [stacks], _ = feeder.deal([batch])
        assert stacks.next_observation.shape == (BATCH_SIZE, 4, 1, 84, 84)
        errors = (batch.key, rng.uniform(0.01, 1, BATCH_SIZE).astype(np.float32))
        writes.append(shard.call.remote("set_errors", [errors], 0))
        return BATCH_SIZE

    def draw() -> Any:
        return shard.call_with_payload.remote("sample", BATCH_SIZE, 1.0)[1]

    inserts = rate(
        pipelined(lambda: shard.call.remote("add", rollout), lambda _: rollout.steps), seconds
    )
    samples = rate(pipelined(draw, receive), seconds)
    ray.get(writes)
    return {
        "name": "distributed-rl",
        "insert_steps_per_second": inserts,
        "samples_per_second": samples,
    }


def bytes_per_step(game: str, preset: str, rounds: int = 12) -> tuple[float, float]:
    """Sent by a worker that plays at random, and held by a shard actor."""
    config = load(Config, [preset, {"games": game}])
    spec = describe(config.games, config.env)
    play, shard = player(config, spec, 1.0, packed=True), Shard(config, spec, 10**5, CPU, True)
    rollouts = [play() for _ in range(rounds * 32 // config.segment_steps)]
    status = [shard.add(rollout) for rollout in rollouts][-1]
    return sum(
        len(pickle.dumps(rollout)) for rollout in rollouts
    ) / status.steps, status.bytes / status.steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capacities", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--peers", nargs="*", default=["torchrl", "rllib"])
    parser.add_argument("--games", nargs="*", default=["pong", "seaquest"])
    parser.add_argument("--capacity", type=int, help="Time our shard alone, and print JSON.")
    flags = parser.parse_args()
    torch.set_num_threads(1)
    if flags.capacity:
        with ray_session.connect():
            return print(json.dumps(time_shard(flags.capacity, flags.seconds)))
    print(f"{hardware()}\n{'':16}{'capacity':>10}{'inserts/s':>11}{'samples/s':>11}")
    for capacity in flags.capacities:
        work = (f"--capacity={capacity}", f"--seconds={flags.seconds}")
        runs = [result(ours("benchmarks.replay", *work))]
        runs += [result(peer("buffers.py", f"--library={name}", *work)) for name in flags.peers]
        for run in runs:
            inserts, samples = run["insert_steps_per_second"], run["samples_per_second"]
            print(f"{run['name']:16}{capacity:10,}{inserts:11,.0f}{samples:11,.0f}")
    for game in flags.games:
        for preset in "dqn", "apex":
            sent, held = bytes_per_step(game, preset)
            print(f"{game}, {preset}: {sent:,.0f} bytes a step sent, {held:,.0f} held")


if __name__ == "__main__":
    main()
