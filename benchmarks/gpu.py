"""Every GPU check and figure, most important first, as JSON.

python -m benchmarks.gpu [--minutes=10] [--out=gpu.json]

No stage starts unless it can end within --minutes. Run it again and it does what is missing: the
four games at 20M frames alone take about 17 minutes of a 16-core emulator. --rehearse runs tiny
versions of all the stages, on any machine.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.processes import hardware, ours, result, start
from distributed_rl.runs.folder import RunFolder

GAMES = ("breakout", "boxing", "qbert", "space_invaders")
STRONG_GAMES = ("breakout", "phoenix", "name_this_game")
QUIET = ("--wandb.mode=disabled", "--eval.period_steps=null", "--checkpoint.save_replay=false")


def captured_path() -> dict[str, Any]:
    tests = start(sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/agent")
    summary = tests.communicate()[0].splitlines()[-1]
    return {"passed": tests.returncode == 0 and "skipped" not in summary, "summary": summary}


def throughput(*arguments: str) -> Any:
    return result(ours("benchmarks.throughput", "--json", "--games=pong", *arguments))


def learn(*arguments: str) -> dict[str, Any]:
    run = result(ours("benchmarks.learning", *arguments, *QUIET))
    rows = RunFolder(run["run_dir"]).rows()
    # Dopamine's curves give the mean training return over the last million frames.
    last = [
        row["charts/episodic_return"]
        for row in rows
        if row["frames"] > rows[-1]["frames"] - 1e6 and "charts/episodic_return" in row
    ]
    return run | {"return_in_last_million_frames": float(np.mean(last)) if last else None}


def stages(rehearse: bool) -> dict[str, tuple[float, Callable[[], Any]]]:
    """By name: the most minutes that a stage should take, and the stage."""
    small = ("debug", "--total_steps=600") if rehearse else ()
    brief = ("--seconds=6", *(("--peers", "torchrl") if rehearse else ()))
    alone = (*brief[:1], "--no_ceilings", "--peers")

    def learning(minutes: float, preset: str, *settings: str) -> tuple[float, Callable[[], Any]]:
        limit = f"--max_minutes={minutes - 0.2}"
        return minutes, lambda: learn(preset, *small[:1], *settings, limit, *small[1:])

    plan = {
        "captured equals eager": (1, captured_path),
        "steps/s beside the peers": (4, lambda: throughput(*brief)),
    }
    for seed in range(1 if rehearse else 3):
        plan[f"pong, seed {seed}"] = learning(2.5, "pong", f"--seed={seed}", "--stop_at_return=18")
    plan["dqn steps/s"] = (0.5, lambda: throughput("--preset=dqn", *alone))
    if not rehearse:  # one update of strong takes a CPU seconds
        strong = ("--preset=strong", "--samples_per_step=4", *alone)
        plan["strong steps/s"] = (0.5, lambda: throughput(*strong))
    for game in GAMES[: 1 if rehearse else None]:
        plan[f"dqn, {game}"] = learning(8, "dqn", f"--games={game}", "--total_steps=5e6")
    for game in STRONG_GAMES[: 1 if rehearse else None]:
        plan[f"strong, {game}"] = learning(8, "strong", f"--games={game}", "--total_steps=5e6")
    return plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--rehearse", action="store_true")
    flags = parser.parse_args()
    if not (torch.cuda.is_available() or flags.rehearse):
        sys.exit("There is no GPU; --rehearse tries the script without one.")
    deadline = time.monotonic() + 60 * flags.minutes
    done = json.loads(flags.out.read_text()) if flags.out.exists() else {}
    done |= {"hardware": hardware(), "rehearsal": flags.rehearse}
    for name, (minutes, stage) in stages(flags.rehearse).items():
        if name in done and "error" not in done[name]:
            continue
        if time.monotonic() + 60 * minutes > deadline and not flags.rehearse:
            print(f"{name}: left for the next run")
            continue
        try:
            done[name] = stage()
        except RuntimeError as error:
            done[name] = {"error": str(error)}
        print(f"{name}: {done[name]}", flush=True)
        flags.out.write_text(json.dumps(done, indent=1))


if __name__ == "__main__":
    main()
