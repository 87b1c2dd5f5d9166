"""The page's tables, as text."""

import collections
import datetime
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from distributed_rl.config.env import EnvConfig
from distributed_rl.evaluation import statistics
from distributed_rl.reporting import scores
from distributed_rl.reporting.experiments import Experiment, as_text
from distributed_rl.reporting.reading import Baseline

MEASURES = {"iqm": "IQM", "median": "Median", "mean": "Mean", "optimality_gap": "Optimality gap"}


class Table(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]
    names: int
    """How many columns, from the left, hold names and not numbers."""


def evaluation(experiments: Sequence[Experiment]) -> Iterator[Table]:
    """Seen games, then held-out ones; never two protocols in one table."""
    groups: dict[Any, dict[str, dict[str, list[scores.Score]]]] = collections.defaultdict(dict)
    for key, each in scores.collect(experiments).items():
        groups[key.held_out, key.protocol].setdefault(key.label, {})[key.game] = each
    for (held_out, protocol), by_label in sorted(groups.items(), key=lambda group: group[0][0]):
        kind = "Held-out" if held_out else "Seen"
        rows = [
            _score_row(game, label, each)
            for label, by_game in by_label.items()
            for game, each in by_game.items()
        ]
        yield Table(
            f"{kind} games: mean raw score and its 95% interval, over seeds, or over episodes "
            f"where there is one seed. {_describe(dict(protocol))}.",
            ["Game", "Experiment", "Step", "Seeds", "Episodes", "Score", "Random", "Normalised"],
            sorted(rows, key=lambda row: row[0]),
            names=2,
        )
        rows = [
            [label, str(total["games"]), str(total["runs"])]
            + [_number(**total[name], style=".3f") for name in MEASURES]
            for label, by_game in by_label.items()
            if (total := scores.aggregate(by_game))
        ]
        caption = f"{kind} games together: human-normalised, with 95% bootstrap intervals."
        yield Table(caption, ["Experiment", "Games", "Seeds", *MEASURES.values()], rows, names=1)


def baseline(run: Baseline) -> Table:
    columns = {"online_return": "Online return", "greedy_return": "Greedy return"}
    columns |= {"optimal_return": "Optimum", "value_error": "Value error"}
    rows = [
        [algorithm, str(each.get("seeds") or "-")]
        + [_number(each.get(key), each.get(f"{key}_interval"), ",.4g") for key in columns]
        + [str(each.get("diverged_seeds") or 0)]
        for algorithm, each in run.figures.items()
    ]
    caption = f"Baselines on {run.game} ({run.name}): means over seeds with 95% intervals."
    return Table(caption, ["Algorithm", "Seeds", *columns.values(), "Diverged"], rows, names=1)


def settings(experiments: Sequence[Experiment]) -> Table:
    keys = experiments[0].settings if experiments else {}
    rows = [[key, *(each.settings[key] for each in experiments)] for key in keys]
    header = ["Setting", *(each.label for each in experiments)]
    return Table("The settings that differ between experiments.", header, rows, len(header))


def runs(experiments: Sequence[Experiment]) -> Table:
    rows = []
    for experiment in experiments:
        for run in experiment.runs:
            steps, seconds = run.latest.get("global_step", 0), run.latest.get("wall_time", 0)
            played = run.settings["games"]
            rows.append(
                [
                    run.name,
                    experiment.label,
                    played[0] if len(played) == 1 else f"{len(played)} games",
                    as_text(run.settings.get("seed")),
                    f"{steps:,} of {run.settings.get('total_steps', 0):,}",
                    str(datetime.timedelta(seconds=round(seconds))),
                    _number(steps / seconds if seconds else None, style=",.0f"),
                    _number(run.latest.get("charts/recent_return")),
                    str(sum(v for k, v in run.latest.items() if k.startswith("restarts/"))),
                ]
            )
    header = ["Run", "Experiment", "Game", "Seed", "Steps", "Time", "Steps/s", "Return", "Restarts"]
    caption = "Each run so far. Steps/s includes start-up; the return is of the last 50 episodes."
    return Table(caption, header, rows, names=3)


def _score_row(game: str, label: str, each: list[scores.Score]) -> list[str]:
    mean, interval = scores.estimate(each)
    return [
        game,
        label,
        _span([score.step for score in each]),
        str(len(each)),
        _span([len(score.returns) for score in each]),
        _number(mean, interval),
        _number(each[0].random),
        _number(statistics.human_normalized(game, mean), style=".3f"),
    ]


def _describe(protocol: dict[str, Any]) -> str:
    text = f"ε {protocol.pop('epsilon'):g}"
    if "frame_skip" in protocol:
        return f"{text}, {EnvConfig.model_construct(**protocol).describe()}"
    return text


def _span(counts: list[int]) -> str:
    return "–".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))


def _number(value: float | None, interval: list[float] | None = None, style: str = ",.1f") -> str:
    if value is None:
        return "-"
    ends = f" [{interval[0]:{style}}, {interval[1]:{style}}]" if interval else ""
    return f"{value:{style}}{ends}".replace("-", "−")
