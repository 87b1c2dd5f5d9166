"""Reads run folders. Nothing here takes a lock, so a run may be in progress."""

import collections
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distributed_rl import games
from distributed_rl.config.env import EnvConfig
from distributed_rl.config.evaluation import EPSILON, ProtocolChanges
from distributed_rl.config.loading import load, read_stored
from distributed_rl.config.training import Config
from distributed_rl.curve_plots import Curve
from distributed_rl.errors import InputError
from distributed_rl.reporting.curves import POINTS, binned
from distributed_rl.results.records import RANDOM, EpisodeRecord, Records, Series, freeze
from distributed_rl.results.summary import Score, split
from distributed_rl.runs import experiments, run_config
from distributed_rl.runs.folder import AXES, Row, RunFolder

MAX_RUNS = 2000
EPISODES_IN_BIN = 10
FEWEST_BINS = 10
OWN_METRICS = ("info/", "objective/")


class TrainingRun(NamedTuple):
    """A DQN run, with its history cut down to what the page shows."""

    name: str
    config: Config
    latest: Row
    curves: dict[tuple[str, str], Curve]
    """By chart (frames, time, speed, or the name of a user's own metric) and game."""
    logged: list[Score]
    """The means in its rows, with no episodes `planned`: all that 0.1.0 kept of them."""

    @property
    def is_finished(self) -> bool:
        config = self.config
        if self.latest.get("global_step", -np.inf) >= config.total_steps:
            return True
        if config.max_minutes and self.latest.get("wall_time", 0) >= 60 * config.max_minutes:
            return True
        recent_return = self.latest.get("charts/recent_return", -np.inf)
        return config.stop_at_return is not None and recent_return >= config.stop_at_return


class BaselineRun(NamedTuple):
    name: str
    game: str
    figures: dict[str, Any]
    """By algorithm, as in results.json."""
    curves: dict[str, Curve]
    """By algorithm, against frames."""


def read_all(
    paths: Iterable[str | Path],
) -> tuple[dict[Path, TrainingRun], dict[Path, BaselineRun]]:
    folders: dict[Path, None] = {}
    for path in (Path(each).expanduser().resolve() for each in paths):
        found = experiments.runs_in(path)
        if not found:
            raise InputError(f"{path} holds no run" if path.exists() else f"{path} does not exist")
        folders |= dict.fromkeys(found)
    if not 0 < len(folders) <= MAX_RUNS:
        raise InputError(f"that is {len(folders):,} runs, and a report takes 1 to {MAX_RUNS:,}")
    runs = {}
    baselines = {}
    for path, name in experiments.short_names(folders).items():
        folder = RunFolder(path)
        try:
            stored = read_stored(folder.config_file.read_bytes(), folder.config_file.name)
            if "algorithms" in stored:
                baselines[path] = _read_baseline(folder, name, stored["env"])
            else:
                trained = run_config.of_checkpoint(path)
                stored |= {key: trained[key] for key in trained if key not in run_config.MAY_CHANGE}
                runs[path] = _read_run(folder, name, load(Config, [stored]))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"cannot read the run in {path}: {error!r:.200}") from None
    return runs, baselines


def read_scores(
    runs: dict[Path, TrainingRun], labels: dict[Path, str]
) -> tuple[list[Score], list[Score]]:
    """Each checkpoint's largest finished evaluation; and the same, with the `logged` ones added.

    An experiment that was scored under several protocols gets a label for each.
    """
    chosen: dict[tuple, Score] = {}
    for path, run in runs.items():
        usual = run.config.env.model_dump(include=set(ProtocolChanges.model_fields))
        usual["epsilon"] = EPSILON
        for score in *run.logged, *_recorded(path):  # the later ones replace the earlier
            # A record leaves out the arguments and wrappers that it had none of.
            plain = EnvConfig().arguments if score.episodes[0].planned else {}
            used = usual | plain | json.loads(score.series.protocol)
            changes = "".join(f", {key}={used[key]}" for key in usual if used[key] != usual[key])
            place = (path, changes, score.series.step, score.series.game)
            chosen[place] = score._replace(experiment=changes)
    scores = []
    for label, members in split(chosen.values(), lambda score: labels[score.run]).items():
        is_mixed = len({score.experiment for score in members}) > 1
        for score in members:
            experiment = label + score.experiment if is_mixed else label
            scores.append(score._replace(experiment=experiment))
    return [score for score in scores if score.episodes[0].planned], scores


def _recorded(run: Path) -> list[Score]:
    """The finished evaluations of each step's newest weights and code, the smallest first."""
    records = Records(run)
    scores = []
    for series in records.episodes:
        episodes = records.finished(series)
        if episodes and series.weights != RANDOM and records.has_latest_code(series):
            random = records.finished(series.at_random())[: len(episodes)]
            scores.append(Score("", run, series, episodes, random))
    newest = {score.series.step: score.series.weights for score in scores}
    scores = [score for score in scores if score.series.weights == newest[score.series.step]]
    return sorted(scores, key=lambda score: len(score.episodes))


def frames_per_step(game: str, protocol: EnvConfig) -> int:
    return protocol.frame_skip if games.is_atari(game) else 1


def _read_run(folder: RunFolder, name: str, config: Config) -> TrainingRun:
    played = {game: f"returns/{game}" for game in config.games}
    returns: dict[str, list] = collections.defaultdict(list)
    own: dict[str, list] = collections.defaultdict(list)
    speeds = []
    logged = []
    counted = 0  # episodes, up to the last row with a return
    latest: Row = {}
    for row in folder.stream_rows(required=set(AXES) - {"updates"}):
        latest |= row
        ended = max(1, row["episodes"] - counted)
        speeds.append((row["wall_time"], row["global_step"]))
        for game, key in played.items():
            if key in row:
                returns[game].append((row["frames"], row["wall_time"], row[key], ended))
                counted = row["episodes"]
        for key in row:
            if key.startswith(OWN_METRICS):
                own[key].append((row["global_step"], row[key]))
        if "eval/step" in row:
            logged += _logged_scores(folder.path, row, config)

    curves = {}
    for game, points in returns.items():
        frames, seconds, score, episodes = np.array(points, float).T
        count = int(np.clip(episodes.sum() / EPISODES_IN_BIN, FEWEST_BINS, POINTS))
        curves["frames", game] = binned(frames, score, episodes, count, latest["frames"])
        curves["time", game] = binned(seconds, score, episodes, count, latest["wall_time"])
    for key, points in own.items():
        steps, values = np.array(points, float).T
        curves[key, "+".join(config.games)] = binned(steps, values, np.ones_like(steps))
    if len(speeds) > 1:
        seconds, steps = np.array(speeds, float).T
        spent = np.maximum(np.diff(seconds), 1e-9)
        curves["speed", ""] = binned(seconds[1:], np.diff(steps) / spent, spent, end=seconds[-1])
    curves = {key: curve for key, curve in curves.items() if len(curve.x)}
    return TrainingRun(name, config, latest, curves, logged)


def _logged_scores(run: Path, row: Row, config: Config) -> list[Score]:
    """Each game's mean in the row of an evaluation, as a score of one episode."""
    protocol = freeze({"epsilon": config.eval.epsilon})
    scores = []
    for key, mean in row.items():
        if key.startswith(("eval/returns/", "eval/held_out/")):
            _, kind, game = key.split("/", 2)
            series = Series(row["eval/step"], "", game, kind == "held_out", protocol, seed=0)
            episode = EpisodeRecord(mean, length=0, truncated=False, planned=0)
            scores.append(Score("", run, series, [episode]))
    return scores


def _read_baseline(folder: RunFolder, name: str, env: str) -> BaselineRun:
    game = games.canonical(env)
    key = "charts/episodic_return"
    points = collections.defaultdict(list)
    for row in folder.stream_rows():
        if key in row:
            band = [row.get(f"{key}_{end}", row[key]) for end in ("low", "high")]
            points[row["algorithm"]].append((row["global_step"], row[key], *band))
    curves = {}
    for algorithm, each in points.items():
        steps, *columns = np.array(each, float).T
        x = steps * frames_per_step(game, EnvConfig())
        mean, low, high = (binned(x, column, np.ones_like(x)) for column in columns)
        curves[algorithm] = Curve(mean.x, mean.y, low.y, high.y)
    results = folder.path / "results.json"
    figures = json.loads(results.read_bytes())["algorithms"] if results.exists() else {}
    return BaselineRun(name, game, figures, curves)
