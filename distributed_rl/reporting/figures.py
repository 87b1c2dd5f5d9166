"""Decides which figures the page has, and what goes in each panel."""

import collections
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distributed_rl import games
from distributed_rl.reporting import curves
from distributed_rl.reporting.charts import Panel
from distributed_rl.reporting.curves import Curve, Seed
from distributed_rl.reporting.reading import OWN_METRICS, Baseline, Run, frames_per_step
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

Seeds = dict[str, dict[str, list[Seed]]]
"""By chart, then by the experiment's label."""


class Figure(NamedTuple):
    name: str
    panels: list[Panel]
    caption: str


def gather(runs: dict[Path, Run], labels: dict[Path, str], scores: list[Score]) -> Seeds:
    """Every run's curves. The charts are frames, time, speed, seen and held out."""
    seeds: Seeds = collections.defaultdict(lambda: collections.defaultdict(list))
    for path, run in runs.items():
        for (chart, game), curve in run.curves.items():
            seeds[chart][labels[path]].append(Seed(path, game, curve, run.is_finished))
    by_line = summary.split(scores, lambda s: (s.experiment, s.run, s.series.game))
    for (label, path, game), own in by_line.items():
        steps, means = np.array(sorted((score.series.step, score.mean) for score in own)).T
        curve = Curve(steps * frames_per_step(game, runs[path].config.env), means)
        chart = "held out" if own[0].series.held_out else "seen"
        seeds[chart][label].append(Seed(path, game, curve, runs[path].is_finished))
    return seeds


def over_games(seeds: Seeds, columns: dict[str, list[Score]]) -> list[Figure]:
    iqms = []
    titles = {"seen": "Seen games", "held out": "Held-out games", "frames": "Seen games"}
    for chart, title in titles.items():
        lines = {
            k: curves.iqm(each, is_exact=chart != "frames") for k, each in seeds[chart].items()
        }
        if drawn := {label: line for label, line in lines.items() if len(line.x) > 1}:
            source = "training episodes" if chart == "frames" else "evaluation"
            iqms.append(Panel(f"{title}: {source}", "frames", "human-normalised IQM", drawn))
    profiles = []
    for held_out, title in (False, titles["seen"]), (True, titles["held out"]):
        rated = {
            label: summary.normalized(s for s in scores if s.series.held_out == held_out)
            for label, scores in columns.items()
        }
        rated = {k: own for k, own in rated.items() if len({s.series.game for s in own}) > 1}
        if rated:
            best = max(score.mean for own in rated.values() for score in own)
            x = np.linspace(0, np.clip(1.02 * best, 0.01, HIGHEST_THRESHOLD), curves.POINTS + 1)
            lines = {label: curves.profile(own, x) for label, own in rated.items()}
            profiles.append(Panel(title, "human-normalised score τ", "share above τ", lines))
    return [
        Figure("iqm", iqms, f"Interquartile mean over all games and seeds. {BANDS}"),
        Figure("profiles", profiles, f"The share of runs' last scores that are above τ. {BANDS}"),
    ]


def by_game(seeds: Seeds, runs: dict[Path, Run], baselines: Iterable[Baseline]) -> list[Figure]:
    means = MEANS if len(runs) != 1 else ""
    notes, lines = [f"Raw score of training episodes. {means}"], _lines(seeds, "frames")
    for baseline in baselines:
        for algorithm, curve in baseline.curves.items():
            panel = lines.setdefault(baseline.game, {})
            panel[f"{algorithm} ({baseline.name})" if algorithm in panel else algorithm] = curve
    by_frames = []
    for game, each in sorted(lines.items()):
        own = [run.config for run in runs.values() if game in run.config.games]
        published = {}
        if own and all(map(curves.follows_dopamine, own)):
            published = curves.dopamine(game, max(curve.x[-1] for curve in each.values()))
        by_frames.append(Panel(game, _unit(game), "return", each, published))
    by_time = [Panel(game, "time", "return", each) for game, each in _lines(seeds, "time").items()]
    if any(panel.published for panel in by_frames):
        notes.append(DOPAMINE)
    if any(run.config.exploration.kind == "ladder" for run in runs.values()):
        notes.append("Under the ε ladder the return pools every ε, and understates the policy.")
    if any(len(run.config.games) > 1 for run in runs.values()):
        notes.append("A run on several games counts the frames of them all.")

    evaluations = [
        Panel(game + suffix, _unit(game), "score", each)
        for chart, suffix in (("seen", ""), ("held out", " (held out)"))
        for game, each in _lines(seeds, chart).items()
        if any(len(curve.x) > 1 for curve in each.values())
    ]
    found = [Figure("evaluation", evaluations, f"Raw score of evaluated checkpoints. {means}")]
    if len(by_frames) == len(by_time) <= MOST_SIDE_BY_SIDE:
        paired = [panel for pair in zip(by_frames, by_time, strict=True) for panel in pair]
        return [*found, Figure("return", paired, " ".join(notes))]
    found.append(Figure("return-by-frames", by_frames, " ".join(notes)))
    return [*found, Figure("return-by-time", by_time, "The same against wall time.")]


def own_numbers(seeds: Seeds) -> Figure:
    keys = sorted(chart for chart in seeds if chart.startswith(OWN_METRICS))
    lines = {(key, game): each for key in keys for game, each in _lines(seeds, key).items()}
    is_one_game = len({game for _, game in lines}) == 1
    panels = [
        Panel(key if is_one_game else f"{key}, {game}", "steps", "mean", each)
        for (key, game), each in lines.items()
    ]
    caption = "The environment's and the objective's own numbers, during training."
    if len(panels) > MOST_OWN_PANELS:
        caption += f" These are the first {MOST_OWN_PANELS} of {len(panels)}."
    return Figure("own-numbers", panels[:MOST_OWN_PANELS], caption)


def throughput(seeds: Seeds) -> Figure:
    panels = [Panel("", "time", "steps/s", each) for each in _lines(seeds, "speed").values()]
    return Figure("throughput", panels, "Steps a second, over each experiment's runs.")


def _lines(seeds: Seeds, chart: str) -> dict[str, dict[str, Curve]]:
    """By game, then by label."""
    lines: dict[str, dict[str, Curve]] = collections.defaultdict(dict)
    for label, members in seeds[chart].items():
        for game in {seed.game for seed in members}:
            own = [seed for seed in members if seed.game == game]
            lines[game][label] = curves.over_seeds(own, is_exact=chart in ("seen", "held out"))
    return dict(sorted(lines.items()))


def _unit(game: str) -> str:
    return "frames" if games.is_atari(game) else "steps"
