"""Decides which figures the page has, and what goes in each panel."""

import collections
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distributed_rl import games
from distributed_rl.curve_plots import Curve, CurvePanel
from distributed_rl.reporting import curves
from distributed_rl.reporting.curves import SeedCurve
from distributed_rl.reporting.reading import OWN_METRICS, BaselineRun, TrainingRun, frames_per_step
from distributed_rl.results import summary
from distributed_rl.results.summary import Score

MOST_SIDE_BY_SIDE = 3  # games, beyond which frames and time each get a grid of their own
MOST_OWN_PANELS = 24
HIGHEST_THRESHOLD = 8  # of a performance profile, in human scores
BANDS = f"Bands are 95% intervals, where there are {curves.SEEDS_FOR_BAND} seeds or more."
MEANS = f"Lines are means of the seeds that got that far, and pale where more are to come. {BANDS}"
DOPAMINE = (
    "Grey: Dopamine's published means of 5 seeds (Castro et al. 2018; google/dopamine, "
    "Apache-2.0), each at the middle of the million frames that it covers, and only where every "
    "run in the panel has the same protocol."
)

SeedCurves = dict[str, dict[str, list[SeedCurve]]]
"""By chart, then by the experiment's label."""


class ReportFigure(NamedTuple):
    name: str
    panels: list[CurvePanel]
    caption: str
    in_pairs: bool = False
    """Whether each row has two panels on one scale."""


def gather(
    runs: dict[Path, TrainingRun], labels: dict[Path, str], scores: list[Score]
) -> SeedCurves:
    """Every run's curves. The charts are frames, time, speed, seen and held out."""
    seeds: SeedCurves = collections.defaultdict(lambda: collections.defaultdict(list))
    for path, run in runs.items():
        for (chart, game), curve in run.curves.items():
            seeds[chart][labels[path]].append(SeedCurve(path, game, curve, run.is_finished))
    by_line = summary.split(scores, lambda score: (score.experiment, score.run, score.series.game))
    for (label, path, game), own in by_line.items():
        steps, means = np.array(sorted((score.series.step, score.mean) for score in own)).T
        curve = Curve(steps * frames_per_step(game, runs[path].config.env), means)
        chart = "held out" if own[0].series.held_out else "seen"
        seeds[chart][label].append(SeedCurve(path, game, curve, runs[path].is_finished))
    return seeds


def over_games(seeds: SeedCurves, columns: dict[str, list[Score]]) -> list[ReportFigure]:
    iqm_caption = f"Interquartile mean over all games and seeds. {BANDS}"
    profile_caption = f"The share of runs' last scores that are above τ. {BANDS}"
    return [
        ReportFigure("iqm", _iqm_panels(seeds), iqm_caption),
        ReportFigure("profiles", _profile_panels(columns), profile_caption),
    ]


def _iqm_panels(seeds: SeedCurves) -> list[CurvePanel]:
    titles = {
        "seen": "Seen games: evaluation",
        "held out": "Held-out games: evaluation",
        "frames": "Seen games: training episodes",
    }
    panels = []
    for chart, title in titles.items():
        lines = {}
        for label, members in seeds[chart].items():
            line = curves.iqm(members, is_exact=chart != "frames")
            if len(line.x) > 1:
                lines[label] = line
        if lines:
            panels.append(CurvePanel(title, "frames", "human-normalised IQM", lines))
    return panels


def _profile_panels(columns: dict[str, list[Score]]) -> list[CurvePanel]:
    panels = []
    for held_out, title in (False, "Seen games"), (True, "Held-out games"):
        rated = {}
        for label, scores in columns.items():
            own = summary.normalized(score for score in scores if score.series.held_out == held_out)
            if len({score.series.game for score in own}) > 1:
                rated[label] = own
        if rated:
            best = max(score.mean for own in rated.values() for score in own)
            x = np.linspace(0, np.clip(1.02 * best, 0.01, HIGHEST_THRESHOLD), curves.POINTS + 1)
            lines = {label: curves.profile(own, x) for label, own in rated.items()}
            panels.append(CurvePanel(title, "human-normalised score τ", "share above τ", lines))
    return panels


def by_game(
    seeds: SeedCurves, runs: dict[Path, TrainingRun], baselines: Iterable[BaselineRun]
) -> list[ReportFigure]:
    by_frames = _return_panels(seeds, runs, baselines)
    by_time = [
        CurvePanel(game, "time", "return", lines) for game, lines in _lines(seeds, "time").items()
    ]
    means = MEANS if len(runs) != 1 else ""
    notes = [f"Raw score of training episodes. {means}"]
    if any(panel.references for panel in by_frames):
        notes.append(DOPAMINE)
    if any(run.config.exploration.kind == "ladder" for run in runs.values()):
        notes.append("Under the ε ladder the return pools every ε, and understates the policy.")
    if any(len(run.config.games) > 1 for run in runs.values()):
        notes.append("A run on several games counts the frames of them all.")
    caption = " ".join(notes)

    evaluation_caption = f"Raw score of evaluated checkpoints. {means}"
    evaluation = ReportFigure("evaluation", _evaluation_panels(seeds), evaluation_caption)
    if len(by_frames) == len(by_time) <= MOST_SIDE_BY_SIDE:
        paired = [panel for pair in zip(by_frames, by_time, strict=True) for panel in pair]
        return [evaluation, ReportFigure("return", paired, caption, in_pairs=True)]
    return [
        evaluation,
        ReportFigure("return-by-frames", by_frames, caption),
        ReportFigure("return-by-time", by_time, "The same against wall time."),
    ]


def _return_panels(
    seeds: SeedCurves, runs: dict[Path, TrainingRun], baselines: Iterable[BaselineRun]
) -> list[CurvePanel]:
    """Each game's training return against frames, with the baselines and Dopamine's results."""
    by_game = _lines(seeds, "frames")
    for baseline in baselines:
        for algorithm, curve in baseline.curves.items():
            lines = by_game.setdefault(baseline.game, {})
            label = f"{algorithm} ({baseline.name})" if algorithm in lines else algorithm
            lines[label] = curve
    panels = []
    for game, lines in sorted(by_game.items()):
        configs = [run.config for run in runs.values() if game in run.config.games]
        published = {}
        if configs and all(curves.follows_dopamine(config) for config in configs):
            published = curves.dopamine(game, max(curve.x[-1] for curve in lines.values()))
        panels.append(CurvePanel(game, _unit(game), "return", lines, published))
    return panels


def _evaluation_panels(seeds: SeedCurves) -> list[CurvePanel]:
    return [
        CurvePanel(game + suffix, _unit(game), "score", lines)
        for chart, suffix in (("seen", ""), ("held out", " (held out)"))
        for game, lines in _lines(seeds, chart).items()
        if any(len(curve.x) > 1 for curve in lines.values())
    ]


def own_numbers(seeds: SeedCurves) -> ReportFigure:
    keys = sorted(chart for chart in seeds if chart.startswith(OWN_METRICS))
    lines = {(key, game): each for key in keys for game, each in _lines(seeds, key).items()}
    is_one_game = len({game for _, game in lines}) == 1
    panels = [
        CurvePanel(key if is_one_game else f"{key}, {game}", "steps", "mean", each)
        for (key, game), each in lines.items()
    ]
    caption = "The environment's and the objective's own numbers, during training."
    if len(panels) > MOST_OWN_PANELS:
        caption += f" These are the first {MOST_OWN_PANELS} of {len(panels)}."
    return ReportFigure("own-numbers", panels[:MOST_OWN_PANELS], caption)


def throughput(seeds: SeedCurves) -> ReportFigure:
    panels = [CurvePanel("", "time", "steps/s", each) for each in _lines(seeds, "speed").values()]
    return ReportFigure("throughput", panels, "Steps a second, over each experiment's runs.")


def _lines(seeds: SeedCurves, chart: str) -> dict[str, dict[str, Curve]]:
    """By game, then by label."""
    lines: dict[str, dict[str, Curve]] = collections.defaultdict(dict)
    for label, members in seeds[chart].items():
        for game in {seed.game for seed in members}:
            own = [seed for seed in members if seed.game == game]
            lines[game][label] = curves.over_seeds(own, is_exact=chart in ("seen", "held out"))
    return dict(sorted(lines.items()))


def _unit(game: str) -> str:
    return "frames" if games.is_atari(game) else "steps"
