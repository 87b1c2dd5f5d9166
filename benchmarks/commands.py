"""Time of each command and its Python entry point, on a small and a ten times larger input.

python -m benchmarks.commands
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import hardware
from distributed_rl.runs.folder import RunFolder

DRL = [sys.executable, "-m", "distributed_rl"]


def seconds(command: list[str], folder: str) -> float:
    began = time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - began


def cases(size: int, run: str) -> dict[str, tuple[str, str]]:
    """By name: a command's arguments, and the same job in Python."""
    steps, length, seeds = 2000 * size, 5 * size, 100 * size
    return {
        "train, 2,000 steps": (
            f"train debug --games=boxing --total_steps={steps} --run_dir={run}",
            f"train('debug', games='boxing', total_steps={steps}, run_dir='{run}-python')",
        ),
        "eval, 4 episodes": (
            f"eval {run} --episodes={4 * size}",
            f"evaluate('{run}', seed=1, episodes={4 * size})",
        ),
        "watch, 5 seconds": (
            f"watch {run} --max_seconds={length}",
            f"watch('{run}', max_seconds={length})",
        ),
        "baseline, 100 seeds": (
            f"baseline sarsa --env=Taxi-v4 --episodes=500 --seeds={seeds}",
            f"baseline('sarsa', env='Taxi-v4', episodes=500, seeds={seeds})",
        ),
        "report, 2,000 steps": (f"report {run}", f"report('{run}', out='python.html')"),
    }


def first_update(folder: str) -> float:
    """Seconds from the command to the first row with an update, with a one-round warm-up."""
    run = RunFolder(Path(folder, "first"))
    settings = ["--replay.min_steps=256", "--log_period_seconds=0.01", "--total_steps=4000"]
    began = time.perf_counter()
    command = [*DRL, "train", *settings, f"--run_dir={run.path}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(row["updates"] for row in run.rows()):
            time.sleep(0.05)
        elapsed = time.perf_counter() - began
        process.terminate()
    return elapsed


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print(hardware())
        print(f"drl train --help: {seconds([*DRL, 'train', '--help'], folder):.2f} s")
        print(f"drl train, to the first update: {first_update(folder):.1f} s")
        print(f"{'':22}{'command':>9}{'Python':>9}{'×10':>9}{'Python':>9}")
        small, large = cases(1, "small"), cases(10, "large")
        for name in small:
            times = []
            for arguments, call in small[name], large[name]:
                script = f"import distributed_rl; distributed_rl.{call}"
                times.append(seconds([*DRL, *arguments.split()], folder))
                times.append(seconds([sys.executable, "-c", script], folder))
            print(f"{name:22}" + "".join(f"{value:9.1f}" for value in times), flush=True)


if __name__ == "__main__":
    main()
