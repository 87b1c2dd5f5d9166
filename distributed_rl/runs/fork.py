"""A fork continues a run in a new folder: what it may change, and what it takes along."""

import contextlib
import dataclasses
import itertools
import logging
import math
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distributed_rl.config import loading
from distributed_rl.config.training import Config, ForkPoint
from distributed_rl.errors import InputError
from distributed_rl.replay.relabel import RETURN_SETTINGS, relabelled
from distributed_rl.runs import checkpoint, experiments, files
from distributed_rl.runs.checkpoint import Checkpoint, Counters
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.lookup import find_checkpoint, run_of
from distributed_rl.runs.saved_replay import SavedReplay

logger = logging.getLogger(__name__)

FORK_POINT = loading.flatten(ForkPoint().model_dump(), "forked_at.")
"""The settings that a run fills in itself, as they are in one that is no fork."""
NOT_INHERITED = (
    *("run_dir", "mirror", "address", "init_from", "fork", *FORK_POINT),
    *("max_minutes", "stop_at_return", "wandb.group", "cluster.cpus", "cluster.gpus"),
)
KEPT = (
    "learner.optimizer",
    *("replay.sequence_steps", "replay.sequence_period_steps", "replay.burn_in_steps"),
)
"""With the network's settings, these decide the shape of what a fork takes along."""


def settings_of_fork(given: dict[str, Any]) -> dict[str, Any]:
    """The parent's, as far as they carry over. `given` is by dotted key."""
    parent = checkpoint.record_of(find_checkpoint(given["fork"])).config
    stored = loading.flatten(parent.model_dump())
    values = {key: value for key, value in stored.items() if key not in NOT_INHERITED}
    values["fitted"] = [key for key in parent.fitted if key not in given]
    if given.keys() & {"learner.n_step", "replay.segment_steps"}:
        values["replay.segment_steps"] = parent.segment_steps
    return values


def check_fork(config: Config) -> Path:
    """Refuses a fork that could not take everything along. Returns the parent's checkpoint."""
    assert config.fork
    path = find_checkpoint(config.fork)
    if not (path / "training_state.safetensors").exists():
        raise InputError(f"{path} has weights alone, and no optimiser to fork: use --init_from")
    parent = checkpoint.record_of(path)
    kept = [*KEPT, *(f"network.{name}" for name in type(config.network).model_fields)]
    if config.network.has_memory:
        kept.append("learner.n_step")
    changed = _changed(parent.config, config, kept)
    if config.segment_steps != parent.config.segment_steps:
        changed.append("replay.segment_steps")
    if changed:
        raise InputError(
            "a fork keeps the network, the optimiser and replay, so it cannot change "
            + ", ".join(changed)
        )
    if parent.counters.is_complete(config):
        raise InputError(
            f"{config.fork} is at step {parent.counters.steps:,} already: "
            "give the fork a larger --total_steps"
        )
    return path


def branch_off(parent: Checkpoint, config: Config) -> tuple[Config, Counters]:
    """The fork's settings, with its point of departure filled in, and its first counters."""
    counters = parent.counters
    point = ForkPoint(
        steps=counters.steps,
        updates=counters.updates,
        seconds=counters.seconds,
        experiment=experiments.digest(parent.config),
    )
    if (config.games, config.env) != (parent.config.games, parent.config.env):
        counters = dataclasses.replace(counters, recent_returns=[])  # they are of another task
    return config.model_copy(update={"forked_at": point}), counters


def take_over(folder: RunFolder, fork: Checkpoint) -> None:
    """Gives a new folder its parent's history and replay, and `fork` as its first checkpoint.

    That comes last. From then on the fork is a run like any other, and needs its parent no more.
    """
    assert fork.config.fork
    path = find_checkpoint(fork.config.fork)
    parent = RunFolder(run_of(path))
    steps = fork.counters.steps
    copied_before_a_kill = len(folder.rows())
    for row in itertools.islice(parent.stream_rows(), copied_before_a_kill, None):
        if row["global_step"] <= steps:
            folder.append(row)
    staging = folder.path / ".parent"
    try:
        _link_replay(parent.path, staging)
        _copy_replay(staging, checkpoint.record_of(path).config, folder.path, fork)
    finally:
        files.remove(staging)
    checkpoint.write(checkpoint.path_for(folder.path, steps), fork)


def _changed(before: Config, after: Config, keys: Sequence[str]) -> list[str]:
    old = loading.flatten(before.model_dump())
    new = loading.flatten(after.model_dump())
    return [key for key in keys if old[key] != new[key]]


def _link_replay(parent: Path, staging: Path) -> None:
    """A view of the parent's replay that holds still, even if the parent is running."""
    replay = parent / "replay"
    files.remove(staging)
    # The record comes first, since the pieces that it names outlast it. Any that a slow copy
    # misses are the oldest, which replay was about to lose.
    for pattern in "step-*/[!.]*", "pieces/[!.]*":
        for file in sorted(replay.glob(pattern)):
            with contextlib.suppress(FileNotFoundError):
                _link(file, staging / file.relative_to(parent))


def _link(source: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, copy)
    except OSError:  # another disk, or another user's file
        shutil.copyfile(source, copy)


def _copy_replay(source_run: Path, trained: Config, run: Path, fork: Checkpoint) -> None:
    config = fork.config
    steps = fork.counters.steps
    capacity = math.ceil(config.replay.capacity / config.segment_steps)
    source = SavedReplay(source_run, fork.spec, capacity)
    copy = SavedReplay(run, fork.spec, capacity)
    numbers = list(source.open(steps).numbers)[-capacity:]
    saved_at = [checkpoint.step_of(path) for path in checkpoint.step_folders(source_run / "replay")]
    if numbers and steps not in saved_at:
        logger.warning("The parent has only its replay of step %s.", f"{saved_at[-1]:,}")
    changed = _changed(trained, config, RETURN_SETTINGS)
    copied: list[int] = []
    left_out = 0
    for read in source.read_in_pieces(numbers):
        segments = read.segments
        if changed and "raw_reward" not in segments.facts:
            left_out += segments.steps
            continue
        if changed:
            segments = relabelled(segments, config, fork.spec)
        copy.append(segments, read.numbers.tolist(), oldest=0)
        copied += read.numbers.tolist()
    if left_out:
        message = "%s steps that 0.1.0 saved cannot follow a change of %s, and are left out."
        logger.warning(message, f"{left_out:,}", changed[0])
    if copied:
        copy.hold(copied)
        copy.record(steps, [])
        copy.tidy(steps)
