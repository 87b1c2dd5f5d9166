"""Finds run folders and reads them. Nothing here takes a lock, so a run may be in progress."""

import collections
import dataclasses
import json
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pydantic_core
import yaml

from distributed_rl import games
from distributed_rl.config.env import EnvConfig
from distributed_rl.config.loading import flatten
from distributed_rl.errors import InputError
from distributed_rl.reporting.curves import POINTS, Curve, binned
from distributed_rl.runs.folder import Row, RunFolder

MAX_RUNS = 2000
EPISODES_IN_BIN = 10
FEWEST_BINS = 10

logger = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Run:
    """A DQN run, with its history cut down to what the page shows."""

    path: Path
    name: str
    settings: dict[str, Any]
    latest: Row
    curves: dict[tuple[str, str], Curve]
    """By chart (frames, time, evaluation or speed) and game."""


@dataclasses.dataclass(eq=False)
class Baseline:
    path: Path
    name: str
    game: str
    figures: dict[str, Any]
    """By algorithm, as in results.json."""
    curves: dict[str, Curve]
    """By algorithm, against frames."""


def read_all(paths: Iterable[str | Path]) -> tuple[list[Run], list[Baseline]]:
    folders = list(dict.fromkeys(folder for path in paths for folder in _find(Path(path))))
    if not folders:
        raise InputError("name at least one run folder")
    if len(folders) > MAX_RUNS:
        raise InputError(f"that is {len(folders):,} runs, and a report takes {MAX_RUNS:,}")
    root = os.path.commonpath([folder.parent for folder in folders])
    found = [_read(RunFolder(folder), str(folder.relative_to(root))) for folder in folders]
    return [r for r in found if isinstance(r, Run)], [r for r in found if isinstance(r, Baseline)]


def _find(path: Path) -> list[Path]:
    """A run folder itself, or the runs in a folder of runs or of sweeps."""
    path = path.expanduser().resolve()
    if RunFolder(path).holds_run():
        return [path]
    files = [*path.glob("*/config.yaml"), *path.glob("*/*/config.yaml")]
    if not files:
        raise InputError(f"{path} holds no run" if path.exists() else f"{path} does not exist")
    return sorted(file.parent for file in files)


def _read(folder: RunFolder, name: str) -> Run | Baseline:
    try:
        settings = yaml.load(folder.config_file.read_bytes(), yaml.CSafeLoader)
        if "algorithms" in settings:
            return _read_baseline(folder, name, settings)
        return _read_run(folder, name, flatten(settings))
    except (OSError, yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read the run in {folder.path}: {error!r:.200}") from None


def _read_run(folder: RunFolder, name: str, settings: dict[str, Any]) -> Run:
    played = {game: f"returns/{game}" for game in settings["games"]}
    returns: dict[str, list] = collections.defaultdict(list)
    scores: dict[str, list] = collections.defaultdict(list)
    speeds, latest = [], {"episodes": 0}
    for row in _rows(folder):
        frames, seconds = row["frames"], row["wall_time"]
        ended, latest = max(1, row["episodes"] - latest["episodes"]), row
        speeds.append((seconds, row["global_step"]))
        for game, key in played.items():
            if key in row:
                returns[game].append((frames, seconds, row[key], ended))
        if "eval/step" in row:
            at = row["eval/step"] * frames / row["global_step"]
            for key in row:
                if key.startswith(("eval/returns/", "eval/held_out/")):
                    scores[key.split("/", 2)[2]].append((at, row[key]))

    curves = {}
    for game, points in returns.items():
        frames, seconds, score, episodes = np.array(points, float).T
        count = int(np.clip(episodes.sum() / EPISODES_IN_BIN, FEWEST_BINS, POINTS))
        curves["frames", game] = binned(frames, score, episodes, count)
        curves["time", game] = binned(seconds, score, episodes, count)
    for game, points in scores.items():
        curves["evaluation", game] = Curve(*np.array(sorted(points), float).T)
    if len(speeds) > 1:
        seconds, steps = np.array(speeds, float).T
        spent = np.maximum(np.diff(seconds), 1e-3)
        curves["speed", ""] = binned(seconds[1:], np.diff(steps) / spent, spent)
    return Run(folder.path, name, settings, latest, curves)


def _read_baseline(folder: RunFolder, name: str, settings: dict[str, Any]) -> Baseline:
    game, key = games.canonical(settings["env"]), "charts/episodic_return"
    frames_per_step = EnvConfig().frame_skip if games.is_atari(game) else 1
    points = collections.defaultdict(list)
    for row in _rows(folder):
        if key in row:
            band = [row.get(f"{key}_{end}", row[key]) for end in ("low", "high")]
            points[row["algorithm"]].append((row["global_step"] * frames_per_step, row[key], *band))
    curves = {}
    for algorithm, each in points.items():
        x, *columns = np.array(each, float).T
        mean, low, high = (binned(x, column, np.ones_like(x)) for column in columns)
        curves[algorithm] = Curve(mean.x, mean.y, low.y, high.y)
    results = folder.path / "results.json"
    figures = json.loads(results.read_bytes())["algorithms"] if results.exists() else {}
    return Baseline(folder.path, name, game, figures, curves)


def _rows(folder: RunFolder) -> Iterator[Row]:
    """As `RunFolder.rows`, but streamed through a faster parser: a sweep has millions."""
    if not folder.metrics_file.exists():
        return
    with folder.metrics_file.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                yield pydantic_core.from_json(line, cache_strings="keys")
            except ValueError:
                if line.endswith(b"\n") and line.strip():  # else it is still being written
                    logger.warning("Skipped the damaged line %d of %s.", number, file.name)
