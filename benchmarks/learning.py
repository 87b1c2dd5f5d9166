"""Trains through the command line, and records return and memory against the clock.

python -m benchmarks.learning --plot=pong.png pong --stop_at_return=18

Arguments other than --plot go to `drl train`. The last line printed is JSON.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time

import numpy as np
import psutil
from matplotlib.figure import Figure

from benchmarks.processes import hardware
from distributed_rl.runs.folder import Row, RunFolder

MEMORY_PERIOD_SECONDS = 10
SETTLE_SECONDS = 60


def memory(process: psutil.Process) -> int:
    """Bytes of a process and all below it, with shared pages counted once."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += member.memory_full_info().pss
    return total


def plot(rows: list[Row], samples: list[tuple[float, int]], title: str, path: str) -> None:
    figure = Figure(figsize=(9, 3), layout="constrained")
    returns, held = figure.subplots(1, 2, width_ratios=(3, 2))
    scored = [row for row in rows if "charts/recent_return" in row]
    returns.plot(*np.array([(r["wall_time"] / 60, r["charts/recent_return"]) for r in scored]).T)
    returns.set(ylabel="score, mean of 50 episodes")
    held.plot(*(np.array(samples) / (60, 1e9)).T)
    held.set(ylabel="memory of all processes, GB", ylim=(0, None))
    for axes in returns, held:
        axes.set(xlabel="minutes")
        axes.grid(alpha=0.3)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--plot")
    flags, arguments = parser.parse_known_args()
    began, samples = time.monotonic(), []
    command = [sys.executable, "-m", "distributed_rl", "train", *arguments, "--json"]
    process = psutil.Popen(command, stdout=subprocess.PIPE, text=True)
    while process.poll() is None:
        samples.append((time.monotonic() - began, memory(process)))
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(MEMORY_PERIOD_SECONDS)
    output = process.stdout.read()
    if not output:
        sys.exit("The run failed.")
    result = json.loads(output)
    rows = RunFolder(result["run_dir"]).rows()
    # The clock of a resumed run goes on from where it was. The last samples are of the shutdown.
    earlier = max(0, rows[-1]["wall_time"] - samples[-1][0])
    samples = [(earlier + at, size) for at, size in samples[:-2]] or samples
    full = 0.98 * max(row["replay/size"] for row in rows)
    filled = next(row["wall_time"] for row in rows if row["replay/size"] >= full)
    steady = [size / 1e9 for at, size in samples if at > max(filled, earlier) + SETTLE_SECONDS]
    if flags.plot:
        shown = [argument for argument in arguments if not argument.startswith("--")]
        plot(rows, samples, f"drl train {' '.join(shown)}: {hardware()}", flags.plot)
    summary = {
        "seconds": rows[-1]["wall_time"],
        "gigabytes_with_replay_full": [min(steady), max(steady)] if steady else None,
    }
    print(json.dumps(result | summary))


if __name__ == "__main__":
    main()
