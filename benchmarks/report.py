"""Times `drl report` and `drl eval` on made-up runs: Atari-57, three experiments, three seeds.

    python benchmarks/report.py [--rows=2000] [--keep=FOLDER]

2,000 rows is 200M frames at 5,000 steps/s and a row every 5 s. Each run has 50 evaluations of 10
episodes on record, and 30 episodes of its last checkpoint, so `drl eval` has none to play.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from distributed_rl import games
from distributed_rl.config.evaluation import EPSILON, ProtocolChanges
from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import describe
from distributed_rl.evaluation.play import Rules
from distributed_rl.results.records import EpisodeRecord, Records, Series, freeze
from distributed_rl.runs import checkpoint
from distributed_rl.runs.checkpoint import Checkpoint, Counters
from distributed_rl.runs.folder import RunFolder

STEPS = 50_000_000
# A real row has these too, and the report has to read past them.
OTHER_METRICS = (
    *("charts/SPS", "charts/updates_per_second", "charts/epsilon", "charts/episodic_length"),
    *("losses/td_loss", "losses/q_values", "losses/grad_norm", "workers/policy_lag_updates"),
    *("replay/size", "replay/bytes", "replay/mean_priority", "replay/age_steps", "workers/count"),
    *("replay/samples_per_step", "time/workers", "time/inference", "time/replay", "time/learner"),
)


def make_run(path: Path, game: str, n_step: int, seed: int, rows: int) -> None:
    rng = np.random.default_rng([seed, n_step, *game.encode()])
    folder = RunFolder(path)
    random, human = games.references()[game]
    config = load(Config, [{"games": game, "seed": seed, "learner.n_step": n_step}])
    folder.write_config(config)
    level = np.random.default_rng(list(game.encode())).lognormal() * rng.lognormal(0, 0.2)

    def scores(steps: np.ndarray) -> list[float]:
        skill = level * n_step**0.2 * (1 - np.exp(-4 * steps / STEPS))
        return (random + (human - random) * skill * rng.normal(1, 0.2, len(steps))).round().tolist()

    steps = np.linspace(0, STEPS, rows + 1)[1:].astype(int)
    speed = rng.normal(5000, 150)
    rest = {key: round(rng.random(), 7) for key in OTHER_METRICS}
    rest |= {f"restarts/{kind}": 0 for kind in ("worker", "shard", "learner")}
    tail = json.dumps(rest)[1:]
    with folder.metrics_file.open("w") as file:
        for number, (step, score) in enumerate(zip(steps.tolist(), scores(steps), strict=True), 1):
            row = {"global_step": step, "frames": 4 * step, "updates": step // 32}
            row |= {"episodes": 5 * number, "wall_time": step / speed, f"returns/{game}": score}
            row |= {"charts/episodic_return": score, "charts/recent_return": score}
            file.write(f"{json.dumps(row)[:-1]}, {tail}\n")

    spec = describe([game], config.env)
    last = checkpoint.path_for(path, STEPS)
    checkpoint.write(last, Checkpoint(config, spec, Counters(STEPS), [game], {}, None))
    protocol = freeze(Rules(ProtocolChanges().applied_to(config.env), spec, EPSILON).describe())
    final = Series(STEPS, checkpoint.weights_hash(last), game, False, protocol, 0)
    earlier = [final._replace(step=step) for step in range(STEPS // 50, STEPS, STEPS // 50)]
    records = Records(path)
    for series in *earlier, final, final.at_random():
        count = 10 if series in earlier else 30
        for number, score in enumerate(scores(np.full(count, series.step))):
            records.add(series, number, EpisodeRecord(score, 1000, False, count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--keep", type=Path, help="Make the runs here, or use those that are.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.keep or Path(scratch)
        for game, n_step, seed in itertools.product(games.references(), (1, 3, 5), range(3)):
            path = root / f"{game},learner.n_step={n_step},seed={seed}"
            if not path.exists():
                make_run(path, game, n_step, seed, arguments.rows)
        histories = [file.stat().st_size for file in root.glob("*/metrics.jsonl")]
        print(f"{len(histories)} runs, {sum(histories) / 1e9:.2f} GB of rows")
        for name, flag in ("eval", "--wandb.mode=disabled"), ("report", f"--out={root}/paper"):
            began = time.perf_counter()
            command = [sys.executable, "-m", "distributed_rl", name, root, flag]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            print(f"drl {name}: {time.perf_counter() - began:.1f} s")
        print(f"The page is {(root / 'paper' / 'report.html').stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
