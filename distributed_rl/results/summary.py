"""From episodes to figures. The table, the JSON, the report and W&B all show what these return."""

import collections
import itertools
import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distributed_rl import games
from distributed_rl.results import statistics
from distributed_rl.results.records import EpisodeRecord, Series

Document = dict[str, Any]
GROUPS = {"seen": False, "held_out": True}
SUCCESS = "is_success"
MOST_IN_PAIRS = 6  # experiments, beyond which each is compared with the first alone


class Score(NamedTuple):
    """One checkpoint on one game."""

    experiment: str
    run: Path
    series: Series
    episodes: Sequence[EpisodeRecord]
    random: Sequence[EpisodeRecord] = ()

    @property
    def mean(self) -> float:
        return sum(episode.score for episode in self.episodes) / len(self.episodes)


def split(scores: Iterable[Score], key: Callable[[Score], Hashable]) -> dict[Any, list[Score]]:
    groups = collections.defaultdict(list)
    for score in scores:
        groups[key(score)].append(score)
    return groups


def latest(scores: Iterable[Score]) -> list[Score]:
    groups = split(scores, lambda score: (score.experiment, score.run, score.series.game))
    return [max(group, key=lambda score: score.series.step) for group in groups.values()]


def columns(scores: Iterable[Score]) -> dict[str, list[Score]]:
    """The scores that may be pooled, by label: an experiment's, at one step for each game."""
    found = {}
    for label, own in split(scores, lambda score: score.experiment).items():
        by_rank = collections.defaultdict(list)
        for seeds in split(own, _game).values():
            steps = sorted({score.series.step for score in seeds}, reverse=True)
            for score in seeds:
                by_rank[steps.index(score.series.step)].append(score)
        for _, part in sorted(by_rank.items()):
            at = span(score.series.step for score in part)
            found[f"{label}, step {at}" if len(by_rank) > 1 else label] = part
    return found


def compare(by_label: dict[str, list[Score]]) -> Document:
    """Each column's summary, and the probability that one improves on another."""
    pairs = list(itertools.combinations(by_label, 2))
    if len(by_label) > MOST_IN_PAIRS:
        pairs = pairs[: len(by_label) - 1]
    experiments = {label: summarise(scores) for label, scores in by_label.items()}
    tasks = {label: describe_arguments(each["protocol"]) for label, each in experiments.items()}
    improvement = []
    for (group, held_out), (first, second) in itertools.product(GROUPS.items(), pairs):
        ours = [score for score in by_label[second] if score.series.held_out == held_out]
        theirs = [score for score in by_label[first] if score.series.held_out == held_out]
        shared = {score.series.game for score in ours} & {score.series.game for score in theirs}
        if shared and tasks[first] == tasks[second]:
            our_runs = as_runs(score for score in ours if score.series.game in shared)
            their_runs = as_runs(score for score in theirs if score.series.game in shared)
            pair = {"experiment": second, "over": first, "group": group, "games": len(shared)}
            improvement.append(pair | statistics.improvement(our_runs, their_runs))
    return {"experiments": experiments, "improvement": improvement}


def summarise(scores: Sequence[Score]) -> Document:
    """Each game's figures and the aggregates, for one of the `columns`."""
    seen = {score.series.game for score in scores if not score.series.held_out}
    by_game = {}
    for (game, held_out), seeds in split(scores, _game).items():
        random = next((score for score in seeds if score.random), None)
        name = f"{game} (held out)" if held_out and game in seen else game
        by_game[name] = {
            "game": game,
            "held_out": held_out,
            "step": seeds[0].series.step,
            **_figures(seeds),
            "runs": [str(score.run) for score in seeds],
            "random": _figures([random._replace(episodes=random.random)]) if random else None,
        }
    rated = normalized(scores)
    aggregates = {}
    for group, held_out in GROUPS.items():
        members = [score for score in rated if score.series.held_out == held_out]
        if members:
            aggregates[group] = _aggregate(members)
    if aggregates:
        first, *others = aggregates.values()
        aggregates["all"] = _aggregate(rated) if others else first
    fullest = max((score.series for score in scores), key=lambda series: len(series.protocol))
    played = {"episodes": min(len(score.episodes) for score in scores), "seed": fullest.seed}
    step = max(score.series.step for score in scores)
    protocol = json.loads(fullest.protocol) | played
    return {"step": step, "games": by_game, "aggregate": aggregates, "protocol": protocol}


def history(scores: Iterable[Score]) -> list[Document]:
    by_step = split(scores, lambda score: score.series.step)
    return [summarise(by_step[step]) for step in sorted(by_step)]


def normalized(scores: Iterable[Score]) -> list[Score]:
    """Those that have a human score, on its scale. A game's default mode is the game itself."""
    found = {}
    for score in scores:
        game = games.canonical(score.series.game)
        if game in games.references():
            raw = np.array([episode.score for episode in score.episodes])
            values = statistics.human_normalized(game, raw)
            episodes = [
                episode._replace(score=value)
                for episode, value in zip(score.episodes, values, strict=True)
            ]
            series = score.series._replace(game=f"{game}, held out: {score.series.held_out}")
            found[score.run, game] = score._replace(series=series, episodes=episodes)
    return list(found.values())


def describe_arguments(protocol: Document) -> str:
    """With other arguments an environment is another task, whose scores are on another scale."""
    keys = [key for key in ("kwargs", "wrappers") if key in protocol]
    return "; ".join(f"env.{key}={protocol[key]}" for key in keys)


def span(counts: Iterable[int]) -> str:
    low, *others = sorted(set(counts))
    return f"{low:,}–{others[-1]:,}" if others else f"{low:,}"


def as_runs(scores: Iterable[Score]) -> list[statistics.RunScores]:
    by_run = split(scores, lambda score: score.run)
    return [{score.series.game: score.mean for score in own} for own in by_run.values()]


def _game(score: Score) -> tuple[str, bool]:
    """Agents that trained on a game are never pooled with agents that did not."""
    return score.series.game, score.series.held_out


def _figures(seeds: Sequence[Score]) -> Document:
    series = seeds[0].series
    means = [score.mean for score in seeds]
    episodes = [episode for score in seeds for episode in score.episodes]
    returns = [episode.score for episode in episodes]
    mean = float(np.mean(means))
    # An environment's own time limit is part of its task. Only our frame cap cuts a game short.
    capped = [episode for episode in episodes if episode.truncated]
    if not games.is_atari(series.game):
        cap = json.loads(series.protocol)["max_frames"]
        capped = [episode for episode in capped if episode.length == cap]
    return {
        "mean": mean,
        "interval": statistics.mean_interval(means if len(seeds) > 1 else returns),
        "human_normalized": statistics.human_normalized(series.game, mean),
        "capped": len(capped),
        "run_means": means,
        "returns": returns,
        "lengths": [episode.length for episode in episodes],
    } | _info(seeds)


def _info(seeds: Sequence[Score]) -> Document:
    """The mean of each of the environment's own numbers, over the episodes that gave it."""
    by_key = collections.defaultdict(list)
    for score in seeds:
        infos = [episode.info or {} for episode in score.episodes]
        for key in {key for info in infos for key in info}:
            # An environment may well say nothing of an episode that was no success.
            given = [info.get(key, 0) for info in infos if key in info or key == SUCCESS]
            by_key[key].append(given)
    if SUCCESS in by_key:
        by_key[SUCCESS] += [[0]] * (len(seeds) - len(by_key[SUCCESS]))
    means = {key: [float(np.mean(given)) for given in by_key[key]] for key in sorted(by_key)}
    found: Document = {"info": {key: float(np.mean(each)) for key, each in means.items()}}
    samples = means if len(seeds) > 1 else {key: by_key[key][0] for key in means}
    intervals = {key: statistics.mean_interval(each) for key, each in samples.items()}
    found["info_intervals"] = intervals
    if SUCCESS in means:
        intervals[SUCCESS] = statistics.rate_interval(samples[SUCCESS], len(seeds) == 1)
        found["success_rate"] = found["info"][SUCCESS]
    return found if means else {}


def _aggregate(scores: Sequence[Score]) -> Document:
    seeds = collections.Counter(score.series.game for score in scores).values()
    resampled = "runs"
    units = as_runs(scores)
    if max(seeds) == 1:
        resampled = "episodes"
        units = [
            {score.series.game: episode.score} for score in scores for episode in score.episodes
        ]
    measures = statistics.aggregate(units, are_episodes=resampled == "episodes")
    has_interval = any(each["interval"] for each in measures.values())
    counts = {"runs": min(seeds), "games": len(seeds)}
    return counts | {"resampled": resampled if has_interval else None} | measures
