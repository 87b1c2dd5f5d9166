"""Decides which figures the page has, and what goes in each panel."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from distributed_rl import games
from distributed_rl.reporting import charts, curves
from distributed_rl.reporting.charts import Panel
from distributed_rl.reporting.experiments import Experiment
from distributed_rl.reporting.reading import Baseline

MOST_SIDE_BY_SIDE = 3  # games, beyond which frames and time each get a grid of their own
BANDS = (
    "Lines are means over seeds and bands span the lowest to the highest seed; "
    "a line is pale where some seeds have not yet arrived."
)
DOPAMINE = (
    "Grey: Dopamine's published means of 5 seeds (Castro et al. 2018; google/dopamine, "
    "Apache-2.0), each at the middle of the million frames that it covers, and only where every "
    "run in the panel has the same protocol."
)


class Figure(NamedTuple):
    name: str
    svg: bytes
    caption: str


def draw_all(experiments: Sequence[Experiment], baselines: Sequence[Baseline]) -> list[Figure]:
    lines = _lines(experiments, baselines)
    looks = charts.styles(list(dict.fromkeys(label for each in lines.values() for label in each)))
    panels = {key: _panel(*key, each, experiments) for key, each in sorted(lines.items())}
    of = {chart: [p for (c, _), p in panels.items() if c == chart] for chart, _ in panels}
    by_frames, by_time = of.get("frames", []), of.get("time", [])

    has_seeds = any(c.complete is not None for each in lines.values() for c in each.values())
    bands = BANDS if has_seeds else ""
    notes = [bands]
    if any(panel.published for panel in by_frames):
        notes.append(DOPAMINE)
    if baselines:
        notes.append("A baseline's band is its 95% interval.")
    runs = [run for each in experiments for run in each.runs]
    if any(run.settings.get("exploration.kind") == "ladder" for run in runs):
        notes.append("Under the ε ladder the return pools every ε, and understates the policy.")
    if any(len(run.settings["games"]) > 1 for run in runs):
        notes.append("A run on several games counts the frames of them all.")
    training = f"Raw score of training episodes. {' '.join(notes)}"

    if len(by_frames) == len(by_time) <= MOST_SIDE_BY_SIDE:
        paired = [panel for pair in zip(by_frames, by_time, strict=True) for panel in pair]
        wanted = [("return", paired, training)]
    else:
        wanted = [("return-by-frames", by_frames, training)]
        wanted += [("return-by-time", by_time, f"The same against wall time. {bands}")]
    wanted += [
        ("evaluation", of.get("evaluation", []), f"Evaluation during training. {bands}"),
        ("throughput", of.get("speed", []), "Steps a second, over each experiment's runs."),
    ]
    return [
        Figure(name, charts.draw(each, looks, name == "return"), caption)
        for name, each, caption in wanted
        if each
    ]


def _lines(
    experiments: Sequence[Experiment], baselines: Sequence[Baseline]
) -> dict[tuple[str, str], dict[str, curves.Curve]]:
    """By chart and game, then by label."""
    lines: dict[tuple[str, str], dict[str, curves.Curve]] = collections.defaultdict(dict)
    for experiment in experiments:
        seeds = collections.defaultdict(list)
        for run in experiment.runs:
            for key, curve in run.curves.items():
                if len(curve.x):
                    seeds[key].append(curve)
        for key, each in seeds.items():
            lines[key][experiment.label] = curves.over_seeds(each)
    for baseline in baselines:
        for algorithm, curve in baseline.curves.items():
            panel = lines["frames", baseline.game]
            panel[f"{algorithm} ({baseline.name})" if algorithm in panel else algorithm] = curve
    return lines


def _panel(
    chart: str, game: str, lines: dict[str, curves.Curve], experiments: Sequence[Experiment]
) -> Panel:
    if chart == "speed":
        return Panel("", "time", "steps/s", lines)
    runs = [run for each in experiments for run in each.runs if (chart, game) in run.curves]
    is_held_out = runs and not any(game in run.settings["games"] for run in runs)
    title = f"{game} (held out)" if is_held_out else game
    x_label = "time" if chart == "time" else "frames" if games.is_atari(game) else "steps"
    published = {}
    if chart == "frames" and runs and all(curves.follows_dopamine(run.settings) for run in runs):
        published = curves.dopamine(game, max(curve.x[-1] for curve in lines.values()))
    return Panel(title, x_label, "return", lines, published)
