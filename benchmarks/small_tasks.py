"""Gymnasium's small tasks with no settings, beside Stable-Baselines3 with its zoo's for each.

python -m benchmarks.small_tasks [--seeds 0 1 2 3 4] [--peer_seeds 0] [--games CartPole-v1 ...]

A time is of the whole command, from its start to the end of 30 episodes of evaluation.
LunarLander needs `pip install 'gymnasium[box2d]'`, here and among the peers.
"""

import argparse
import json
import tempfile
import time

from benchmarks.processes import hardware, ours, peer, result
from distributed_rl.runs.folder import RunFolder

STEPS = {
    "CartPole-v1": 50_000,
    "Acrobot-v1": 100_000,
    "MountainCar-v0": 150_000,
    "LunarLander-v3": 200_000,
}


def our_score(game: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        run = (f"--games={game}", f"--total_steps={STEPS[game]}", f"--seed={seed}")
        rest = ("--eval.episodes=30", "--wandb.mode=disabled", f"--run_dir={folder}", "--json")
        result(ours("distributed_rl", "train", *run, *rest))
        return RunFolder(folder).last_row()["eval/episodic_return"]


def peer_score(game: str, seed: int) -> float:
    return result(peer("sb3_zoo.py", game, f"--seed={seed}"))["score"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--seeds", nargs="*", type=int, default=range(5))
    parser.add_argument("--peer_seeds", nargs="*", type=int, default=[0])
    flags = parser.parse_args()
    print(hardware())
    contestants = {
        "distributed-rl": (our_score, flags.seeds),
        "Stable-Baselines3": (peer_score, flags.peer_seeds),
    }
    for game in flags.games:
        for name, (score_of, seeds) in contestants.items():
            for seed in seeds:
                began = time.perf_counter()
                row = {"game": game, "name": name, "seed": seed, "score": score_of(game, seed)}
                seconds = round(time.perf_counter() - began, 1)
                print(json.dumps(row | {"seconds": seconds}), flush=True)
