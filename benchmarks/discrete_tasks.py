"""Tasks with discrete observations and no settings, beside `drl baseline`'s exact optimum.

python -m benchmarks.discrete_tasks [--seeds 0 1 2] [--games FrozenLake-v1 ...]

A score is the greedy policy's expected return, computed from the task's table of transitions.
Other flags go to `drl train`.
"""

import argparse
import json
import tempfile

import gymnasium
import numpy as np

from benchmarks.processes import hardware, ours, result
from distributed_rl import baseline, load_policy
from distributed_rl.baselines.model import read_model
from distributed_rl.baselines.planning import expected_return

GAMES = ("CliffWalking-v1", "FrozenLake-v1")
STEPS = 100_000


def greedy_return(run: str, game: str, time_limit: int) -> float:
    policy, model = load_policy(run), read_model(gymnasium.make(game), vouched=False)
    actions = [policy(state) for state in range(model.states)]
    return expected_return(model, np.eye(model.actions)[actions], time_limit)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--games", nargs="+", default=GAMES)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(3))
    flags, further = parser.parse_known_args()
    print(hardware())
    for game in flags.games:
        with tempfile.TemporaryDirectory() as folder:
            exact = baseline("value_iteration", env=game, run_dir=f"{folder}/exact")
            optimum = exact["algorithms"]["value_iteration"]["optimal_return"]
            for seed in flags.seeds:
                run = f"{folder}/{seed}"
                task = (f"--games={game}", f"--total_steps={STEPS}", f"--seed={seed}", *further)
                rest = ("--eval.period_steps=null", "--wandb.mode=disabled", f"--run_dir={run}")
                result(ours("distributed_rl", "train", *task, *rest, "--json"))
                score = greedy_return(run, game, exact["max_episode_steps"])
                row = {"game": game, "seed": seed, "score": score, "optimum": optimum}
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
