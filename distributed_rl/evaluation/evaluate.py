"""`evaluate`: checks the input, plays the episodes that are not on record, and compares."""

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
from distributed_rl.evaluation.episode_tasks import Tasks
from distributed_rl.evaluation.plan import Plan
from distributed_rl.evaluation.play import episode_seeds
from distributed_rl.evaluation.selection import select_games
from distributed_rl.ray_session import ray
from distributed_rl.results import publishing, score_tables, summary
from distributed_rl.results.summary import Document, Score
from distributed_rl.runs import checkpoint as checkpoints
from distributed_rl.runs import experiments
from distributed_rl.runs.lookup import find_checkpoints, run_of

Reference = str | Path
LOG_PERIOD_SECONDS = 30

logger = logging.getLogger(__name__)


def evaluate(checkpoint: Reference | Sequence[Reference], **settings: Any) -> Document:
    """Does what `drl eval` does, and returns the document that its `--json` prints.

    `settings` are the command's flags:
    `evaluate("runs/a", games="held_out", episodes=10, env={"sticky_actions": 0})`.
    """
    return as_document(compare_checkpoints(checkpoint, load(EvalConfig, [settings])))


def as_document(comparison: Document) -> Document:
    """One experiment needs no comparison around it."""
    first, *others = comparison["experiments"].values()
    return comparison if others else first


def compare_checkpoints(given: Reference | Sequence[Reference], config: EvalConfig) -> Document:
    references = [given] if isinstance(given, str | os.PathLike) else list(given)
    plan = Plan(config)
    games: dict[Path, list[str]] = {}
    for path in find_checkpoints(references, config.all_checkpoints):
        saved = checkpoints.read(path)
        if run_of(path) not in games:
            games[run_of(path)] = select_games(
                config.games, saved, config.env.applied_to(saved.config.env)
            )
        plan.add(path, saved, games[run_of(path)])
        if len(plan.wanted) * config.episodes > MAX_EPISODES:
            raise InputError(f"that is too many episodes: the limit is {MAX_EPISODES:,}")
    seconds = _play(plan, config)

    configs = {run_of(path): saved.config for path, saved in plan.checkpoints.items()}
    labels = {run: each.label for each in experiments.group(configs) for run in each.runs}
    scores = plan.scores(labels)
    columns = summary.columns(summary.latest(scores) if config.all_checkpoints else scores)
    comparison = summary.compare(columns)
    by_experiment = summary.split(scores, lambda score: score.experiment)
    for label, own in columns.items():
        # An experiment's history goes with the first of its columns.
        every = by_experiment.pop(own[0].experiment, own) if config.all_checkpoints else own
        document = comparison["experiments"][label]
        document |= _particulars(every, plan, config, seconds)
        _track(label, own[0], comparison, plan, config)
    # A run keeps its own figures alone: pooled ones would mislead whoever finds them there.
    parts = summary.split(scores, lambda s: (s.run, config.all_checkpoints or s.series.step))
    for (run, _), own in parts.items():
        kept = summary.summarise(summary.latest(own)) | _particulars(own, plan, config, seconds)
        publishing.keep(kept, run)
    return comparison | {"seconds": seconds}


def _play(plan: Plan, config: EvalConfig) -> float:
    """Returns the seconds that it took, without Ray's start."""
    jobs = plan.jobs()
    total = sum(len(job.episodes) for job in jobs)
    known = plan.count_known()
    if known:
        logger.info("%s episodes are on record, and %s to be played.", f"{known:,}", f"{total:,}")
    if not total:
        return 0.0
    with ray_session.connect(config.address):
        cores = int(ray.cluster_resources().get("CPU", 0))
        if not cores:
            raise InputError("evaluation tasks need 1 CPU each, and the Ray cluster has none")
        if ray.available_resources().get("CPU", 0) < 1:
            logger.info("All %d CPUs of the Ray cluster are taken: waiting for one.", cores)
        finished = 0
        console = Console(stderr=True)
        began = logged = time.monotonic()
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        with (
            contextlib.closing(
                Tasks(jobs, config.batch_size, cores, on_gpu=config.device == "auto")
            ) as tasks,
            bar,
        ):
            line = bar.add_task("episodes", total=total)
            while not tasks.done:
                finished += tasks.poll(1)
                bar.update(line, completed=finished)
                if not console.is_terminal and time.monotonic() > logged + LOG_PERIOD_SECONDS:
                    logger.info("%d of %d episodes", finished, total)
                    logged = time.monotonic()
        return time.monotonic() - began


def _particulars(scores: list[Score], plan: Plan, config: EvalConfig, seconds: float) -> Document:
    """What a result says beside its figures."""
    paths = dict.fromkeys(plan.wanted[score.run, score.series] for score in scores)
    found = {
        "format_version": checkpoints.FORMAT_VERSION,
        "checkpoints": [
            {"path": str(path), "step": saved.counters.steps, "trained_on": saved.trained_on}
            for path, saved in zip(paths, map(plan.checkpoints.__getitem__, paths), strict=True)
        ],
        "episode_seeds": episode_seeds(config.seed, config.episodes),
        "seconds": seconds,
    }
    return found | {"history": summary.history(scores)} if config.all_checkpoints else found


def _track(label: str, first: Score, comparison: Document, plan: Plan, config: EvalConfig) -> None:
    document = comparison["experiments"][label]
    pairs = [pair for pair in comparison["improvement"] if label == pair["experiment"]]
    extra = [*score_tables.aggregates({label: document}), *score_tables.improvement(pairs)]
    extra += score_tables.info({label: document})
    rows = [publishing.wandb_row(earlier) for earlier in document.get("history", [])[:-1]]
    rows.append(publishing.wandb_row(document, extra))
    saved = plan.checkpoints[plan.wanted[first.run, first.series]]
    publishing.track(first.run, saved, config, rows, name=label)
