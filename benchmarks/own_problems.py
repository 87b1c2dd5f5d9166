"""Trains and scores other people's environments, through the command line alone.

pip install minigrid highway-env
python -m benchmarks.own_problems taxi minigrid highway waiting --seeds=3

Other flags go to `drl train`. It prints a line of JSON for each run, and exits with 1 if any run
misses its aim. The same command resumes.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np

from benchmarks.processes import hardware
from distributed_rl.runs.folder import RunFolder

HERE = "benchmarks.own_problems"
TASKS = {
    "taxi": ["--games=Taxi-v4", f"--env.wrappers={HERE}:CountsIllegal", "--total_steps=300000"],
    "minigrid": ["--games=minigrid:MiniGrid-DoorKey-5x5-v0", "--total_steps=300000"],
    "highway": [
        *("--games=highway_env:highway-fast-v0", "--total_steps=10000", "--learner.gamma=0.8"),
        *("--env.kwargs.config.duration=20", "--env.kwargs.config.vehicles_count=10"),
        *("--replay.min_steps=500", "--exploration.anneal_steps=3000", "--learner.batch_size=64"),
    ],
    "waiting": [f"--games={HERE}:Waiting", "--total_steps=16384", "--replay.min_steps=2000"],
}
EPISODES = {"taxi": 1000, "minigrid": 100, "highway": 30}


class CountsIllegal(gymnasium.Wrapper):
    """Reports as `illegal` how many of an episode's actions its masks had ruled out."""

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        self.mask, self.illegal = info["action_mask"], 0
        return observation, info

    def step(self, action):
        self.illegal += not self.mask[action]
        *outcome, info = self.env.step(action)
        self.mask = info["action_mask"]
        return *outcome, info | {"illegal": self.illegal}


class Waiting(gymnasium.Wrapper):
    """CartPole, as if behind a socket that takes 50 ms to answer."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        time.sleep(0.05)
        return self.env.step(action)


def drl(*arguments: str) -> dict:
    command = [sys.executable, "-m", "distributed_rl", *arguments, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def judge(task: str, run: Path, episodes: int | None) -> dict:
    """The run's figures, and whether they `meet` the aim."""
    rows = [row for row in RunFolder(run).rows() if "charts/SPS" in row]
    if task == "waiting":  # from the first row on, which leaves out the start-up
        steps, seconds = (rows[-1][key] - rows[0][key] for key in ("global_step", "wall_time"))
        return {"steps_per_second": steps / seconds, "meets": steps / seconds > 500}

    count = f"--episodes={episodes or EPISODES[task]}"
    [scores] = drl("eval", str(run), count, "--epsilon=0")["games"].values()
    figures = {"mean": scores["mean"], "random": scores["random"]["mean"]}
    if task == "taxi":
        planned = drl("baseline", "value_iteration", "--env=Taxi-v4", f"--run_dir={run}-optimum")
        optimum = planned["algorithms"]["value_iteration"]["optimal_return"]
        illegal = max(scores["info"]["illegal"], *(row.get("info/illegal", 0) for row in rows))
        meets = scores["mean"] >= 0.95 * optimum and not illegal
        return figures | {"optimum": optimum, "illegal": illegal, "meets": meets}
    if task == "minigrid":  # only reaching the goal pays
        solved = float(np.mean(np.array(scores["returns"]) > 0))
        return figures | {"solved": solved, "meets": solved >= 0.95}
    longest = max(scores["lengths"])  # the default duration is 30
    meets = scores["mean"] > scores["random"]["interval"][1] and longest <= 20
    return figures | {"longest": longest, "meets": meets}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--episodes", type=int, help=f"Of each evaluation. Unset: {EPISODES}")
    parser.add_argument("--out", type=Path, default=Path("runs/own-problems"))
    flags, further = parser.parse_known_args()
    print(hardware(), file=sys.stderr)
    verdicts = []
    for task in flags.tasks:
        for seed in range(flags.seeds):
            run = flags.out / f"{task}-{seed}"
            quiet = ["--wandb.mode=disabled", "--eval.period_steps=null"]
            trained = drl(
                "train", *TASKS[task], *quiet, f"--seed={seed}", f"--run_dir={run}", *further
            )
            result = {"task": task, "seed": seed, "steps": trained["steps"]}
            result["seconds"] = RunFolder(run).last_row()["wall_time"]
            result |= judge(task, run, flags.episodes)
            verdicts.append(result["meets"])
            print(json.dumps(result), flush=True)
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
