"""Keeps the scores and curves of finished runs, and makes docs/scores.md's tables and figures.

drl sweep quick --games=boxing,breakout --seeds=3 --run_dir=runs/quick
python -m benchmarks.scores --keep runs/quick --experiment=quick

Each run is scored as `drl eval` does by default. Without --keep, it shows what has been kept.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.processes import ROOT, hardware
from distributed_rl import evaluate
from distributed_rl.games import references
from distributed_rl.results.statistics import aggregate, human_normalized
from distributed_rl.runs import checkpoint
from distributed_rl.runs.experiments import runs_in
from distributed_rl.runs.folder import RunFolder

KEPT = ROOT / "benchmarks/scores.jsonl"
POINTS = 20
# Evaluation scores at these steps: means of 10 seeds, from Fujimoto et al. (2025).
MRQ_STEPS = (100_000, 200_000, 300_000, 500_000)
MRQ = {
    "boxing": (66.6, 86.4, 91.6, 93.7),
    "breakout": (10.8, 13.7, 15.4, 18.8),
    "crazy_climber": (30_274, 61_692, 68_244, 89_106),
    "demon_attack": (351, 655, 1070, 2078),
    "kung_fu_master": (13_347, 17_564, 16_978, 19_454),
    "ms_pacman": (1864, 2421, 3237, 3621),
    "pong": (-8.3, -3.0, 5.4, 11.3),
    "qbert": (1036, 985, 2925, 3525),
}
# Training returns over the first 250,000 steps and the second: means of 5 seeds, from Dopamine
# (Castro et al. 2018).
IQN = {
    "boxing": (0.3, 10.0),
    "breakout": (4.1, 16.3),
    "crazy_climber": (16_623, 44_991),
    "demon_attack": (166, 480),
    "kung_fu_master": (2085, 7963),
    "ms_pacman": (502, 1199),
    "pong": (-19.4, -13.8),
    "qbert": (278, 678),
}

Kept = dict[str, Any]


def kept() -> list[Kept]:
    return [json.loads(line) for line in KEPT.read_text().splitlines()] if KEPT.exists() else []


def keep(folder: Path, experiment: str) -> None:
    """A run takes the place of an earlier one of its experiment, game and seed."""
    runs = {(run["experiment"], run["game"], run["seed"]): run for run in kept()}
    for path in runs_in(folder):
        record = checkpoint.latest_record(path)
        if record and record.counters.is_complete(record.config):
            [(game, result)] = evaluate(path, random=False)["games"].items()
            key = {"experiment": experiment, "game": game, "seed": record.config.seed}
            about = {"score": round(result["mean"], 1), "hardware": hardware()}
            about["cpus"] = record.config.cluster.cpus
            runs[experiment, game, record.config.seed] = key | about | _curve(path)
    KEPT.write_text("".join(f"{json.dumps(runs[key])}\n" for key in sorted(runs)))


def _curve(path: Path) -> Kept:
    """The mean score of the training episodes that ended in each of equal parts of the run."""
    rows = [row for row in RunFolder(path).rows() if "charts/SPS" in row]
    steps, seconds, episodes, returns = (
        np.array([row.get(key, 0) for row in rows], float)
        for key in ("global_step", "wall_time", "episodes", "charts/episodic_return")
    )
    edges, ended = np.linspace(0, steps[-1], POINTS + 1), np.diff(episodes, prepend=0)
    counts, sums = (np.histogram(steps, edges, weights=w)[0] for w in (ended, ended * returns))
    return {
        "steps": int(steps[-1]),
        "minutes": (np.interp(edges[1:], steps, seconds) / 60).round(2).tolist(),
        "returns": [round(s / n, 1) if n else None for s, n in zip(sums, counts, strict=True)],
    }


def table(runs: list[Kept]) -> str:
    lines = ["| Game | Seeds | Mean | Human-normalised | MR.Q |", "|---|---|--:|--:|--:|"]
    for game in sorted({run["game"] for run in runs}):
        scores = [run["score"] for run in runs if run["game"] == game]
        mean, published = np.mean(scores), _number(MRQ[game][-1]) if game in MRQ else ""
        cells = [f"`{game}`", "; ".join(map(_number, scores)), _number(mean)]
        lines.append(f"| {' | '.join(cells)} | {human_normalized(game, mean):.2f} | {published} |")
    iqm = aggregate({r["game"]: human_normalized(r["game"], r["score"])} for r in runs)["iqm"]
    interval = "[{:.2f}, {:.2f}]".format(*iqm["interval"]) if iqm["interval"] else ""
    return "\n".join([*lines, f"| **IQM** | | | **{iqm['value']:.2f}** {interval} | |"])


def _number(score: float) -> str:
    return (f"{score:,.0f}" if abs(score) >= 1000 else f"{score:.1f}").replace("-", "−")


def _returns(run: Kept) -> tuple[np.ndarray, np.ndarray]:
    """Which of its points have a return, and those."""
    returns = np.array(run["returns"], float)
    return np.flatnonzero(np.isfinite(returns)), returns[np.isfinite(returns)]


def against_steps(runs: list[Kept]) -> Figure:
    figure = Figure(figsize=(11, 5), layout="constrained")
    for axes, game in zip(figure.subplots(2, 4).flat, MRQ, strict=True):
        for run in (run for run in runs if run["game"] == game):
            points, returns = _returns(run)
            steps = (points + 0.5) * run["steps"] / POINTS
            axes.plot(steps / 1e3, returns, color="C0", label="quick: training, each seed")
        axes.plot(np.array(MRQ_STEPS) / 1e3, MRQ[game], "o--", color="C1", label="MR.Q: evaluation")
        axes.plot((125, 375), IQN[game], "s:", color="C2", label="Dopamine's IQN: training")
        axes.axhline(references()[game].human, color="grey", linewidth=0.8, label="Human")
        axes.set(title=game, xlim=(0, 510))
    return _finished(figure, "Thousands of steps")


def against_minutes(runs: list[Kept]) -> Figure:
    games, experiments = (sorted({run[key] for run in runs}) for key in ("game", "experiment"))
    figure = Figure(figsize=(11, 3), layout="constrained")
    for axes, game in zip(figure.subplots(1, len(games), squeeze=False).flat, games, strict=True):
        for run in (run for run in runs if run["game"] == game):
            points, returns = _returns(run)
            look = {"color": f"C{experiments.index(run['experiment'])}", "label": run["experiment"]}
            axes.plot(np.array(run["minutes"])[points], returns, **look)
        axes.set(title=game, xlim=(0, None))
    return _finished(figure, "Minutes")


def _finished(figure: Figure, label: str) -> Figure:
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel(label, fontsize=10)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="A run, or a folder of runs.")
    parser.add_argument("--experiment", default="quick", help="The name to keep them under.")
    flags = parser.parse_args()
    if flags.keep:
        keep(flags.keep, flags.experiment)
    runs = kept()
    for experiment in dict.fromkeys(run["experiment"] for run in runs):
        print(f"\n{experiment}\n{table([r for r in runs if r['experiment'] == experiment])}")
    suite = [run for run in runs if run["experiment"] == "quick"]
    against_steps(suite).savefig(ROOT / "docs/images/scores-steps.png", dpi=90)
    if whole_machine := [run for run in runs if run["cpus"] is None]:
        against_minutes(whole_machine).savefig(ROOT / "docs/images/scores-minutes.png", dpi=90)


if __name__ == "__main__":
    main()
