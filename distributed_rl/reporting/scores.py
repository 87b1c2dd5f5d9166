"""Pools the results that `drl eval` left in run folders over each experiment's seeds."""

import collections
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distributed_rl.evaluation import statistics
from distributed_rl.reporting.experiments import Experiment
from distributed_rl.reporting.reading import Run

logger = logging.getLogger(__name__)


class Score(NamedTuple):
    """One checkpoint on one game."""

    step: int
    returns: list[float]
    random: float | None


class Key(NamedTuple):
    """Scores with the same key may be pooled."""

    held_out: bool
    protocol: tuple[tuple[str, Any], ...]
    label: str
    game: str


def collect(experiments: Sequence[Experiment]) -> dict[Key, list[Score]]:
    """For each run, game and protocol: its latest checkpoint, on the most episodes."""
    found = collections.defaultdict(list)
    for experiment in experiments:
        for run in experiment.runs:
            latest: dict[Key, Score] = {}
            for file in sorted(run.path.glob("eval/*.json")):
                try:
                    for key, score in _scores(json.loads(file.read_bytes()), run, experiment.label):
                        latest[key] = max(score, latest.get(key, score), key=_rank)
                except (OSError, ValueError, KeyError, TypeError, IndexError) as error:
                    logger.warning("Skipped %s: %r", file, error)
            for key, score in latest.items():
                found[key].append(score)
    return found


def estimate(scores: Sequence[Score]) -> tuple[float, list[float] | None]:
    """The mean and its interval: over seeds, or over episodes where there is one seed."""
    means = [float(np.mean(score.returns)) for score in scores]
    sample = means if len(means) > 1 else scores[0].returns
    return float(np.mean(means)), statistics.mean_interval(sample)


def aggregate(by_game: dict[str, list[Score]]) -> dict[str, Any] | None:
    """Over the games with a human score, each with as many seeds as all of them have."""
    rated = {g: s for g, s in by_game.items() if statistics.human_normalized(g, 0) is not None}
    if len(rated) < 2:
        return None
    seeds = min(map(len, rated.values()))
    lengths = {len(score.returns) for each in rated.values() for score in each}

    def sample(score: Score) -> np.ndarray:
        return np.array(score.returns if len(lengths) == 1 else [np.mean(score.returns)])

    normalized = [
        statistics.human_normalized(game, np.array([sample(score) for score in each[:seeds]]))
        for game, each in rated.items()
    ]
    return statistics.aggregate(np.stack(normalized, axis=1))


def _rank(score: Score) -> tuple[int, int]:
    return score.step, len(score.returns)


def _scores(document: dict[str, Any], run: Run, label: str) -> Iterator[tuple[Key, Score]]:
    """A result for several runs is kept in each of them: take this run's part."""
    saved = document["checkpoints"][-1:] if "history" in document else document["checkpoints"]
    paths = [Path(each["path"]) for each in saved]
    own = [i for i, path in enumerate(paths) if path.is_relative_to(run.path)]
    moved = [i for i, path in enumerate(paths) if run.path.name in path.parts or len(paths) == 1]
    index = (own or moved)[0]
    protocol = {k: v for k, v in document["protocol"].items() if k not in ("episodes", "seed")}
    for game, each in document["games"].items():
        returns = np.reshape(each["returns"], (len(saved), -1))[index].tolist()
        key = Key(each["held_out"], tuple(protocol.items()), label, game)
        yield key, Score(saved[index]["step"], returns, (each["random"] or {}).get("mean"))
