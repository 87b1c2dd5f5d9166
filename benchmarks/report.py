"""Times `drl report` on made-up run folders the size of Atari-57 with three seeds.

    python benchmarks/report.py [--rows=10000] [--keep=FOLDER]

10,000 rows is 200M frames at 1,000 steps/s and a row every 5 s.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from distributed_rl import games
from distributed_rl.config.training import Config
from distributed_rl.runs import files
from distributed_rl.runs.folder import RunFolder

STEPS = 50_000_000
# A real row has these too, and the report has to read past them.
OTHER_METRICS = (
    *("charts/SPS", "charts/updates_per_second", "charts/epsilon", "charts/episodic_length"),
    *("losses/td_loss", "losses/q_values", "losses/grad_norm", "workers/policy_lag_updates"),
    *("replay/size", "replay/bytes", "replay/mean_priority", "replay/age_steps", "workers/count"),
    *("replay/samples_per_step", "time/workers", "time/inference", "time/replay", "time/learner"),
)


def make_run(path: Path, game: str, seed: int, rows: int) -> None:
    rng = np.random.default_rng([seed, *game.encode()])
    folder, (random, human) = RunFolder(path), games.references()[game]
    folder.write_config(Config(games=[game], seed=seed))
    steps = np.linspace(0, STEPS, rows + 1)[1:].astype(int)
    skill = rng.uniform(0.7, 1.3) * (1 - np.exp(-4 * steps / STEPS)) + rng.normal(0, 0.1, rows)
    returns = (random + (human - random) * skill).round(3).tolist()
    rest = {key: round(rng.random(), 7) for key in OTHER_METRICS}
    rest |= {f"restarts/{kind}": 0 for kind in ("worker", "shard", "learner")}
    tail = json.dumps(rest)[1:]
    with folder.metrics_file.open("w") as file:
        for number, (step, score) in enumerate(zip(steps.tolist(), returns, strict=True), 1):
            row = {"global_step": step, "frames": 4 * step, "updates": step // 32}
            row |= {"episodes": 5 * number, "wall_time": step / 1000, f"returns/{game}": score}
            row |= {"charts/episodic_return": score, "charts/recent_return": score}
            if number % max(1, rows // 50) == 0:
                row |= {"eval/step": step, f"eval/returns/{game}": score}
            file.write(f"{json.dumps(row)[:-1]}, {tail}\n")
    scores = {"held_out": False, "returns": returns[-30:], "random": {"mean": random}}
    document = {
        "checkpoints": [{"path": str(path), "step": STEPS}],
        "protocol": Config().env.model_dump() | {"epsilon": 0.001},
        "games": {game: scores},
    }
    files.write_text(path / "eval" / "final.json", json.dumps(document))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--keep", type=Path, help="Make the runs here, or use those that are.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.keep or Path(scratch)
        for game in games.references():
            for seed in range(3):
                if not (path := root / f"{game},seed={seed}").exists():
                    make_run(path, game, seed, arguments.rows)
        page, began = root / "report.html", time.perf_counter()
        command = [sys.executable, "-m", "distributed_rl", "report", root, f"--out={page}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - began
        histories = [file.stat().st_size for file in root.glob("*/metrics.jsonl")]
        print(
            f"{len(histories)} runs, {sum(histories) / 1e9:.2f} GB of rows: "
            f"{seconds:.1f} s, {page.stat().st_size / 1e6:.1f} MB"
        )


if __name__ == "__main__":
    main()
