"""`evaluate`: checks the input, plays the episodes on Ray, and keeps the result."""

import contextlib
import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from distributed_rl import ray_session
from distributed_rl.config.evaluation import MAX_EPISODES, EvalConfig
from distributed_rl.config.loading import load
from distributed_rl.errors import InputError
from distributed_rl.evaluation import results
from distributed_rl.evaluation.checkpoints import locate, run_of, select_games
from distributed_rl.evaluation.play import Episode, Outcome, Rules, episode_seeds
from distributed_rl.evaluation.results import Document
from distributed_rl.evaluation.tasks import Tasks
from distributed_rl.ray_session import ray
from distributed_rl.runs import checkpoint as checkpoints
from distributed_rl.runs.checkpoint import Checkpoint

Reference = str | Path
LOG_PERIOD_SECONDS = 30

logger = logging.getLogger(__name__)


def evaluate(checkpoint: Reference | Sequence[Reference], **settings: Any) -> Document:
    """Does what `drl eval` does, and returns the document that its `--json` prints.

    Several checkpoints are seeds of one experiment. `settings` are the command's flags:
    `evaluate("runs/a", games="held_out", episodes=10, env={"sticky_actions": 0})`.
    """
    config = load(EvalConfig, [settings])
    paths = _paths(checkpoint, config.all_checkpoints)
    saved = [checkpoints.read(path) for path in paths]
    games = select_games(config.games, saved)
    if (total := len(saved) * len(games) * config.episodes) > MAX_EPISODES:
        raise InputError(f"that is {total:,} episodes, and the limit is {MAX_EPISODES:,}")
    rules = [Rules(config.env.applied_to(s.config.env), s.spec, config.epsilon) for s in saved]
    _check_alike(paths, rules)

    seeds = episode_seeds(config.seed, config.episodes)
    policies: list[tuple[Checkpoint | None, Rules]] = list(zip(saved, rules, strict=True))
    policies += [(None, rules[0])] if config.random else []
    with ray_session.connect(config.address):
        began = time.monotonic()
        outcomes = _play(policies, [Episode(g, seed) for g in games for seed in seeds], config)
        seconds = time.monotonic() - began
    random = outcomes.pop() if config.random else None

    if config.all_checkpoints:
        pairs = zip(saved, outcomes, strict=True)
        history = [results.summarise([s], [each], random, games, seeds) for s, each in pairs]
        document = history[-1] | {"history": history}
    else:
        document = results.summarise(saved, outcomes, random, games, seeds)
    document |= {
        "checkpoints": [
            {"path": str(path), "step": each.counters.steps, "trained_on": each.trained_on}
            for path, each in zip(paths, saved, strict=True)
        ],
        "protocol": rules[0].describe() | {"episodes": config.episodes, "seed": config.seed},
        "episode_seeds": seeds,
        "seconds": seconds,
    }
    _keep(document, dict(zip(map(run_of, paths), saved, strict=True)), config)
    return document


def _paths(given: Reference | Sequence[Reference], every: bool) -> list[Path]:
    references = [given] if isinstance(given, str | os.PathLike) else list(given)
    paths = [locate(reference) for reference in references]
    if not paths:
        raise InputError("name a checkpoint or a run folder")
    if len(set(paths)) < len(paths):
        raise InputError("a checkpoint is named twice, and would count as two seeds")
    if every and len(paths) > 1:
        raise InputError("all_checkpoints takes one run")
    return (every and checkpoints.all_in(run_of(paths[0]))) or paths


def _check_alike(paths: list[Path], rules: list[Rules]) -> None:
    first = rules[0].describe()
    for path, other in zip(paths, map(Rules.describe, rules), strict=True):
        if differences := [f"env.{key}" for key in first if first[key] != other.get(key)]:
            raise InputError(
                f"{paths[0]} and {path} are not seeds of one experiment: "
                f"they differ in {', '.join(differences)}"
            )


def _play(
    policies: list[tuple[Checkpoint | None, Rules]], episodes: list[Episode], config: EvalConfig
) -> list[dict[Episode, Outcome]]:
    cores = int(ray.cluster_resources().get("CPU", 0))
    if not cores:
        raise InputError("evaluation tasks need 1 CPU each, and the Ray cluster has none")
    if ray.available_resources().get("CPU", 0) < 1:
        logger.info("All %d CPUs of the Ray cluster are taken: waiting for one.", cores)
    total, finished, logged = len(policies) * len(episodes), 0, time.monotonic()
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with (
        contextlib.closing(Tasks(policies, episodes, config.batch_size, cores)) as tasks,
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar,
    ):
        line = bar.add_task("episodes", total=total)
        while not tasks.done:
            finished += tasks.poll(1)
            bar.update(line, completed=finished)
            if not console.is_terminal and time.monotonic() > logged + LOG_PERIOD_SECONDS:
                logger.info("%d of %d episodes", finished, total)
                logged = time.monotonic()
        return tasks.outcomes


def _keep(document: Document, runs: dict[Path, Checkpoint], config: EvalConfig) -> None:
    kept = {run: path for run in runs if (path := results.keep(document, run))}
    for path in kept.values():
        logger.info("Kept as %s and .csv.", path)
    for run in list(kept)[:1]:
        results.track(document, run, runs[run], config)
