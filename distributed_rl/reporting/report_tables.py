"""The tables that only the report has."""

import datetime
from collections.abc import Sequence
from pathlib import Path

from distributed_rl.intervals import Estimate
from distributed_rl.reporting.reading import Baseline, Run
from distributed_rl.results.score_tables import Summaries, normalized, score
from distributed_rl.runs.experiments import Experiment
from distributed_rl.tables import Table


def scores(summaries: Summaries) -> Table:
    rows = []
    for label, summary in summaries.items():
        for game, each in summary["games"].items():
            counts = each["step"], len(each["run_means"]), len(each["returns"])
            rows.append(
                [
                    game,
                    label,
                    *counts,
                    score(each),
                    Estimate(score(each["random"]).value),
                    normalized(each),
                ]
            )
    header = ["Game", "Experiment", "Step", "Seeds", "Episodes", "Score", "Random", "Normalised"]
    return Table("scores", "Every score. Episodes are of all its seeds.", header, rows, names=2)


def baseline(number: int, run: Baseline) -> Table:
    columns = {"online_return": "Online return", "greedy_return": "Greedy return"}
    columns |= {"optimal_return": "Optimum", "value_error": "Value error"}
    rows = [
        [algorithm, each.get("seeds")]
        + [Estimate(each.get(key), each.get(f"{key}_interval"), style=",.4g") for key in columns]
        + [each.get("diverged_seeds") or 0]
        for algorithm, each in run.figures.items()
    ]
    caption = f"Baselines on {run.game} ({run.name}): means over seeds with 95% intervals."
    header = ["Algorithm", "Seeds", *columns.values(), "Diverged"]
    return Table(f"baselines-{number}", caption, header, rows)


def settings(experiments: Sequence[Experiment]) -> Table:
    keys = experiments[0].settings if experiments else {}
    rows = [[key, *(each.settings[key] for each in experiments)] for key in keys]
    header = ["Setting", *(each.label for each in experiments)]
    return Table("settings", "The settings that differ.", header, rows, names=len(header))


def progress(runs: dict[Path, Run], labels: dict[Path, str]) -> Table:
    rows = []
    for path, run in runs.items():
        steps, seconds = run.latest.get("global_step", 0), run.latest.get("wall_time", 0)
        played = run.config.games
        game = played[0] if len(played) == 1 else f"{len(played)} games"
        row = [run.name, labels[path], game, str(run.config.seed), steps]
        row += ["yes" if run.is_finished else "no", str(datetime.timedelta(seconds=round(seconds)))]
        row.append(Estimate(steps / seconds if seconds else None, style=",.0f"))
        row.append(Estimate(run.latest.get("charts/recent_return")))
        rows.append([*row, sum(v for k, v in run.latest.items() if k.startswith("restarts/"))])
    header = ["Run", "Experiment", "Game", "Seed", "Steps", "Finished", "Time", "Steps/s"]
    caption = "Each run so far. Steps/s includes start-up; the return is of the last 50 episodes."
    return Table("runs", caption, [*header, "Return", "Restarts"], rows, names=3)
