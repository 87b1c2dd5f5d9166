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
from distributed_rl.errors import InputError
from distributed_rl.reporting.curves import POINTS, Curve, binned
from distributed_rl.results.records import RANDOM, Record, Records, Series, freeze
from distributed_rl.results.summary import Score, split
from distributed_rl.runs import experiments, run_config
from distributed_rl.runs.files import read_json_lines
from distributed_rl.runs.folder import Row, RunFolder

MAX_RUNS = 2000
EPISODES_IN_BIN = 10
FEWEST_BINS = 10
AXES = ("global_step", "frames", "episodes", "wall_time")
OWN_METRICS = ("info/", "objective/")


class Run(NamedTuple):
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
        config, row = self.config, collections.defaultdict(lambda: -np.inf, self.latest)
        threshold = np.inf if config.stop_at_return is None else config.stop_at_return
        is_late = row["wall_time"] >= 60 * (config.max_minutes or np.inf)
        is_done = row["global_step"] >= config.total_steps
        return is_done or is_late or row["charts/recent_return"] >= threshold


class Baseline(NamedTuple):
    name: str
    game: str
    figures: dict[str, Any]
    """By algorithm, as in results.json."""
    curves: dict[str, Curve]
    """By algorithm, against frames."""


def read_all(paths: Iterable[str | Path]) -> tuple[dict[Path, Run], dict[Path, Baseline]]:
    folders: dict[Path, None] = {}
    for path in (Path(each).expanduser().resolve() for each in paths):
        if not (found := experiments.runs_in(path)):
            raise InputError(f"{path} holds no run" if path.exists() else f"{path} does not exist")
        folders |= dict.fromkeys(found)
    if not 0 < len(folders) <= MAX_RUNS:
        raise InputError(f"that is {len(folders):,} runs, and a report takes 1 to {MAX_RUNS:,}")
    runs, baselines = {}, {}
    for path, name in experiments.short_names(folders).items():
        folder = RunFolder(path)
        try:
            stored = read_stored(folder.config_file.read_bytes(), folder.config_file.name)
            if "algorithms" in stored:
                baselines[path] = _read_baseline(folder, name, stored["env"])
            else:
                trained = run_config.of_checkpoint(path)
                stored |= {k: v for k, v in trained.items() if k not in run_config.MAY_CHANGE}
                runs[path] = _read_run(folder, name, load(Config, [stored]))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"cannot read the run in {path}: {error!r:.200}") from None
    return runs, baselines


def read_scores(runs: dict[Path, Run], labels: dict[Path, str]) -> tuple[list[Score], list[Score]]:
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
            scores.append(
                score._replace(experiment=label + score.experiment if is_mixed else label)
            )
    return [score for score in scores if score.episodes[0].planned], scores


def _recorded(run: Path) -> list[Score]:
    """The finished evaluations of each step's newest weights, the smallest first."""
    records, scores = Records(run), []
    for series in records.episodes:
        if series.weights != RANDOM and (episodes := records.finished(series)):
            random = records.finished(series.at_random())[: len(episodes)]
            scores.append(Score("", run, series, episodes, random))
    newest = {score.series.step: score.series.weights for score in scores}
    scores = [score for score in scores if score.series.weights == newest[score.series.step]]
    return sorted(scores, key=lambda score: len(score.episodes))


def frames_per_step(game: str, protocol: EnvConfig) -> int:
    return protocol.frame_skip if games.is_atari(game) else 1


def _read_run(folder: RunFolder, name: str, config: Config) -> Run:
    played = {game: f"returns/{game}" for game in config.games}
    protocol = freeze({"epsilon": config.eval.epsilon})
    returns: dict[str, list] = collections.defaultdict(list)
    own: dict[str, list] = collections.defaultdict(list)
    speeds, logged, counted = [], [], 0
    latest: Row = {}
    for row in folder.stream_rows(required=AXES):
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
        for key in row if "eval/step" in row else ():
            if key.startswith(("eval/returns/", "eval/held_out/")):
                _, kind, game = key.split("/", 2)
                series = Series(row["eval/step"], "", game, kind == "held_out", protocol, 0)
                logged.append(Score("", folder.path, series, [Record(row[key], 0, False, 0)]))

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
    return Run(name, config, latest, {k: c for k, c in curves.items() if len(c.x)}, logged)


def _read_baseline(folder: RunFolder, name: str, env: str) -> Baseline:
    game, key = games.canonical(env), "charts/episodic_return"
    points = collections.defaultdict(list)
    for row in read_json_lines(folder.metrics_file):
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
    return Baseline(name, game, figures, curves)
