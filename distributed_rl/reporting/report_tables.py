"""The tables that only the report has."""

import datetime
from collections.abc import Sequence
from pathlib import Path

from distributed_rl.intervals import Estimate
from distributed_rl.reporting.reading import BaselineRun, TrainingRun
from distributed_rl.results.score_tables import Summaries, normalized, score
from distributed_rl.runs.experiments import Experiment
from distributed_rl.tables import Table


def scores(summaries: Summaries) -> Table:
    rows = []
    for label, summary in summaries.items():
        for game, each in summary["games"].items():
            seeds = len(each["run_means"])
            episodes = len(each["returns"])
            random = Estimate(score(each["random"]).value)
            rows.append(
                [game, label, each["step"], seeds, episodes, score(each), random, normalized(each)]
            )
    header = ["Game", "Experiment", "Step", "Seeds", "Episodes", "Score", "Random", "Normalised"]
    return Table("scores", "Every score. Episodes are of all its seeds.", header, rows, names=2)


def baseline(number: int, run: BaselineRun) -> Table:
    columns = {
        "online_return": "Online return",
        "greedy_return": "Greedy return",
        "optimal_return": "Optimum",
        "value_error": "Value error",
    }
    rows = []
    for algorithm, each in run.figures.items():
        cells = [
            Estimate(each.get(key), each.get(f"{key}_interval"), style=",.4g") for key in columns
        ]
        rows.append([algorithm, each.get("seeds"), *cells, each.get("diverged_seeds") or 0])
    caption = f"Baselines on {run.game} ({run.name}): means over seeds with 95% intervals."
    header = ["Algorithm", "Seeds", *columns.values(), "Diverged"]
    return Table(f"baselines-{number}", caption, header, rows)


def settings(experiments: Sequence[Experiment]) -> Table:
    keys = experiments[0].settings if experiments else {}
    rows = [[key, *(each.settings[key] for each in experiments)] for key in keys]
    header = ["Setting", *(each.label for each in experiments)]
    return Table("settings", "The settings that differ.", header, rows, names=len(header))


def progress(runs: dict[Path, TrainingRun], labels: dict[Path, str]) -> Table:
    rows = []
    for path, run in runs.items():
        latest = run.latest
        steps = latest.get("global_step", 0)
        seconds = latest.get("wall_time", 0)
        played = run.config.games
        rows.append(
            [
                run.name,
                labels[path],
                played[0] if len(played) == 1 else f"{len(played)} games",
                str(run.config.seed),
                steps,
                "yes" if run.is_finished else "no",
                str(datetime.timedelta(seconds=round(seconds))),
                Estimate(steps / seconds if seconds else None, style=",.0f"),
                Estimate(latest.get("charts/recent_return")),
                sum(count for key, count in latest.items() if key.startswith("restarts/")),
            ]
        )
    header = ["Run", "Experiment", "Game", "Seed", "Steps", "Finished", "Time", "Steps/s"]
    caption = "Each run so far. Steps/s includes start-up; the return is of the last 50 episodes."
    return Table("runs", caption, [*header, "Return", "Restarts"], rows, names=3)
