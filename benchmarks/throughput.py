"""Steps a second at equal work: us, the peers, and the ceilings, in turn on this machine.

python -m benchmarks.throughput [--games=pong,qbert] [--batch_size=256] [--samples_per_step=8]

Everyone runs textbook DQN (our `classic`) with the same network, in steady state. A peer runs with
our channels-last bfloat16 network and `torch.compile`; with --float32, also in its own float32.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch

from benchmarks.processes import CORES, hardware, ours, peer, result
from distributed_rl.runs.folder import RunFolder

PEERS = {"torchrl": "torchrl_dqn.py", "sb3": "sb3_dqn.py", "rllib": "rllib_dqn.py"}
MEMORY_PEERS = {"torchrl": "torchrl_lstm.py"}
WITH_MEMORY = ("--network.memory=lstm", "--replay.burn_in_steps=0")
GAMES = (
    *("boxing", "breakout", "crazy_climber", "demon_attack", "kung_fu_master", "ms_pacman"),
    *("pong", "qbert", "battle_zone"),
)
FLOAT32 = json.dumps({"bfloat16": False})
BUSY_SHARES = ("time/workers", "time/inference", "time/replay", "time/learner")
WARM_UP_ROWS, WARM_UP_SECONDS = 3, 1
# As in peers/workload.py.
EQUAL_WORK = [
    *("--replay.capacity=100000", "--replay.min_steps=1000", "--exploration.start=0.01"),
    *("--total_steps=50000000", "--wandb.mode=disabled", "--eval.period_steps=null"),
]


def time_us(settings: list[str], batch_size: int, seconds: float) -> dict[str, Any]:
    """Runs `drl train`, and reads its metrics over the last `seconds`."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        folder = RunFolder(scratch)
        run = (*settings, "--log_period_seconds=0.05", f"--run_dir={scratch}")
        command = [sys.executable, "-m", "distributed_rl", "train", *run]
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            while sum(row["updates"] > 0 for row in folder.rows()) < WARM_UP_ROWS:
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(log.read()[-3000:])
                time.sleep(0.5)
            time.sleep(WARM_UP_SECONDS + seconds)
            rows = folder.rows()
            process.terminate()
    # A row is written as a round of steps arrives, so the window holds whole rounds.
    within = sum(row["wall_time"] >= rows[-1]["wall_time"] - seconds for row in rows)
    rows = rows[-max(within, 2) :]
    steps, updates, elapsed = (
        rows[-1][k] - rows[0][k] for k in ("global_step", "updates", "wall_time")
    )
    return {
        "name": "distributed-rl",
        "steps_per_second": steps / elapsed,
        "updates_per_second": updates / elapsed,
        "samples_per_step": updates * batch_size / steps,
        **{key: statistics.mean(row[key] for row in rows[1:]) for key in BUSY_SHARES},
    }


def time_ceilings(settings: list[str], seconds: float) -> dict[str, float]:
    def alone(part: str, *cores: int | None) -> float:
        pins = [[] if core is None else [f"--core={core}"] for core in cores]
        arguments = (part, *settings, f"--seconds={seconds}")
        processes = [ours("benchmarks.ceilings", *arguments, *pin) for pin in pins]
        return sum(result(process)["per_second"] for process in processes)

    return {
        "emulator, all cores, steps/s": alone("emulator", *CORES),
        "emulator, one core, steps/s": alone("emulator", CORES[-1]),
        "worker, one core, steps/s": alone("worker", CORES[-1]),
        "learner, samples/s": alone("learner", None),
    }


def measure(game: str, flags: argparse.Namespace, extra: list[str]) -> dict[str, Any]:
    settings = [flags.preset, *EQUAL_WORK, f"--games={game}"]
    settings += [f"--learner.batch_size={flags.batch_size}"]
    settings += [f"--replay.samples_per_step={flags.samples_per_step}", *extra]
    scripts = MEMORY_PEERS if flags.memory else PEERS
    if flags.memory:
        settings += WITH_MEMORY
    runs = [time_us(settings, flags.batch_size, flags.seconds)]
    work = [f"--{k}={vars(flags)[k]}" for k in ("batch_size", "samples_per_step", "seconds")]
    work += [f"--game={game}", f"--device={'cuda' if torch.cuda.is_available() else 'cpu'}"]
    missing = []
    for name in (name for name in flags.peers if name in scripts):
        try:
            runs.append(result(peer(scripts[name], *work)))
            if flags.float32:
                plain = result(peer(scripts[name], *work, f"--tune={FLOAT32}"))
                runs.append(plain | {"name": f"{plain['name']}, float32"})
        except RuntimeError as error:
            print(f"No figure for {name}: {error}", file=sys.stderr)
            missing.append(name)
    ours, *peers = (run["steps_per_second"] for run in runs)
    return {
        "runs": runs,
        "missing": missing,
        "ratio": ours / max(peers) if peers else None,
        "ceilings": {} if flags.no_ceilings else time_ceilings(settings, flags.seconds / 4),
    }


def report(game: str, flags: argparse.Namespace, measured: dict[str, Any]) -> None:
    runs = measured["runs"]
    print(f"\n{game:28}{'steps/s':>9}{'updates/s':>11}{'samples/step':>14}{'we are':>8}")
    for run in runs:
        speed, ratio = run["steps_per_second"], run["samples_per_step"]
        unequal = "" if abs(ratio / flags.samples_per_step - 1) <= 0.05 else "  (unequal work)"
        print(
            f"{run['name']:28}{speed:9,.0f}{run['updates_per_second']:11,.1f}{ratio:14.2f}"
            f"{runs[0]['steps_per_second'] / speed:7.2f}×{unequal}",
            flush=True,
        )
    for name, value in measured["ceilings"].items():
        print(f"{name:30}{value:7,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", default=",".join(GAMES), help="A comma list.")
    parser.add_argument("--batch_size", type=int, default=256)
    parser.add_argument("--samples_per_step", type=float, default=8)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--memory", action="store_true", help="Recurrent DQN, beside TorchRL's.")
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--no_ceilings", action="store_true")
    parser.add_argument("--preset", default="classic", help="Only classic does the peers' work.")
    parser.add_argument("--json", action="store_true")
    flags, extra = parser.parse_known_args()  # the rest are settings for our run

    if not flags.json:
        print(f"Batch {flags.batch_size}, on {hardware()}")
    games = {}
    for game in flags.games.split(","):
        games[game] = measure(game, flags, extra)
        if not flags.json:
            report(game, flags, games[game])
    ratios = [each["ratio"] for each in games.values() if each["ratio"]]
    median = statistics.median(ratios) if ratios else None
    if flags.json:
        print(json.dumps({"hardware": hardware(), "games": games, "median_ratio": median}))
    elif median:
        print(f"\nThe median over the games: {median:.2f}× the fastest peer")
    sys.exit(any(each["missing"] for each in games.values()))


if __name__ == "__main__":
    main()
