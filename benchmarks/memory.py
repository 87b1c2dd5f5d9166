"""Tasks that need memory, with `r2d2` and with the same agent without its LSTM.

pip install popgym
python -m benchmarks.memory [chain repeat cartpole] [--seeds 0 1 2 3 4] [--memory lstm none]

Other flags go to `drl train`. A score is the mean of 100 episodes. The same command resumes.
"""

import argparse
import json
from pathlib import Path

import gymnasium
from gymnasium.wrappers import TransformObservation

from benchmarks.processes import hardware, ours, result
from distributed_rl.runs.folder import RunFolder

TASKS = {
    "chain": "tests.own_envs:Chain",
    "repeat": "popgym:popgym-RepeatPreviousEasy-v0",
    "cartpole": "benchmarks.memory:without_velocities",
}
STEPS = {"chain": 50_000, "repeat": 80_000, "cartpole": 100_000}


def without_velocities() -> gymnasium.Env:
    env = gymnasium.make("CartPole-v1")
    high = env.observation_space.high[::2]
    return TransformObservation(env, lambda seen: seen[::2], gymnasium.spaces.Box(-high, high))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--memory", nargs="+", default=["lstm", "none"])
    parser.add_argument("--out", type=Path, default=Path("runs/memory"))
    flags, further = parser.parse_known_args()
    print(hardware())
    for task in flags.tasks:
        for memory in flags.memory:
            for seed in flags.seeds:
                run = flags.out.resolve() / f"{task}-{memory}-{seed}"
                agent = ("r2d2", f"--games={TASKS[task]}", f"--network.memory={memory}")
                agent += (f"--total_steps={STEPS[task]}", *further)
                rest = (
                    "--eval.episodes=100",
                    "--wandb.mode=disabled",
                    f"--run_dir={run}",
                    "--json",
                )
                result(ours("distributed_rl", "train", *agent, f"--seed={seed}", *rest))
                last = RunFolder(run).last_row()
                figures = {"score": last["eval/episodic_return"], "seconds": last["wall_time"]}
                print(
                    json.dumps({"task": task, "memory": memory, "seed": seed} | figures), flush=True
                )


if __name__ == "__main__":
    main()
