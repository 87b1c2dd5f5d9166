"""Times `status`, `stop` and a fork, as commands and from Python, on two sizes of input.

python -m benchmarks.operating
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.commands import DRL, seconds
from benchmarks.processes import hardware
from distributed_rl.runs.folder import RunFolder

ROWS = 1000  # of metrics in each run: 80 minutes of training
PLAY = "debug --games=boxing --replay.samples_per_step=0.01 --replay.capacity=200000"


def both_ways(arguments: str, call: str, folder: str, prepare=lambda: None) -> list[float]:
    script = f"import distributed_rl; distributed_rl.{call}"
    times = []
    for command in [*DRL, *arguments.split()], [sys.executable, "-c", script]:
        prepare()
        times.append(seconds(command, folder))
    return times


def time_status(run: Path, count: int, folder: str) -> list[float]:
    history = run.with_suffix(".jsonl")
    history.write_bytes((run / "metrics.jsonl").read_bytes().splitlines(keepends=True)[-1] * ROWS)
    for number in range(count):
        copy = Path(folder, f"runs-{count}", str(number))
        shutil.copytree(
            run, copy, ignore=shutil.ignore_patterns("replay", "*.safetensors", "*.jsonl")
        )
        (copy / "metrics.jsonl").hardlink_to(history)
    return both_ways(f"status runs-{count}", f"status('runs-{count}')", folder)


def time_fork(run: Path, steps: int, folder: str) -> list[float]:
    """With another discount, so that every stored return is worked out again."""
    arguments = f"train --fork={run} --total_steps={steps + 1} --learner.gamma=0.9"
    call = f"train(fork='{run}', total_steps={steps + 1}, learner={{'gamma': 0.9}})"
    return both_ways(arguments, call, folder)


def time_stop(run: Path, folder: str) -> list[float]:
    processes: list[subprocess.Popen] = []

    def resume() -> None:
        rows = len(RunFolder(run).rows())
        command = [*DRL, "train", f"--run_dir={run}", "--total_steps=1e9"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        processes.append(subprocess.Popen(command, **quiet))
        while len(RunFolder(run).rows()) == rows:
            time.sleep(0.2)

    try:
        return both_ways(f"stop {run}", f"stop('{run}')", folder, resume)
    finally:
        for process in processes:
            process.terminate()
            process.wait()


def main() -> None:
    print(hardware())
    times: dict[str, list[float]] = {"status, 100 runs": [], "fork, 10,000 steps": [], "stop": []}
    with tempfile.TemporaryDirectory() as folder:
        for size in 1, 10:
            run, steps = Path(folder, f"run-{size}"), 10_000 * size
            settings = [f"--total_steps={steps}", f"--run_dir={run}", "--wandb.mode=disabled"]
            seconds([*DRL, "train", *PLAY.split(), *settings], folder)
            times["status, 100 runs"] += time_status(run, 100 * size, folder)
            times["fork, 10,000 steps"] += time_fork(run, steps, folder)
            times["stop"] += time_stop(run, folder)
    print(f"{'':22}{'command':>9}{'Python':>9}{'×10':>9}{'Python':>9}")
    for name, row in times.items():
        print(f"{name:22}" + "".join(f"{value:9.1f}" for value in row))


if __name__ == "__main__":
    main()
