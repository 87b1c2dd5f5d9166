"""Fits the settings that a user left unset to the kind of task and the length of the run."""

import math
from collections.abc import Mapping
from typing import Any

from distributed_rl import games
from distributed_rl.config import loading
from distributed_rl.config.training import Config

SMALL_TASK_STEPS = 200_000
MAX_SMALL_TASK_STEPS = 2_000_000  # a longer run gets the agent that Atari gets
BATCH_SEQUENCES = 16
R2D2_N_STEP = 5

DEFAULTS = loading.flatten(Config().model_dump())


def unfitted(given: Mapping[str, Any]) -> Config:
    """Checks the settings as far as that can be done without looking at the task."""
    return loading.build(Config, {"replay.min_steps": 0, **_whole_sequences(given), **given})


def _whole_sequences(given: Mapping[str, Any]) -> dict[str, Any]:
    """With memory, a batch is a whole number of sequences. Whichever size is unset gives way."""
    if given.get("network.memory", "none") == "none":
        return {}
    keys = ("replay.sequence_steps", "learner.count", "learner.batch_size")
    sizes = {key: given.get(key, DEFAULTS[key]) for key in keys}
    if "learner.batch_size" not in given:
        sizes["learner.batch_size"] = sizes["learner.count"]
    plain = loading.build(Config, sizes)
    steps = plain.replay.sequence_steps
    count = plain.learner.count
    if "learner.batch_size" in given:
        return {"replay.sequence_steps": min(steps, plain.learner.batch_size // count)}
    return {"learner.batch_size": math.ceil(BATCH_SEQUENCES / count) * count * steps}


def fit(given: Mapping[str, Any], has_images: bool, is_discrete: bool = False) -> Config:
    """`given` is by dotted key. What it sets is never changed."""
    asked = unfitted(given)
    values = _whole_sequences(given)
    steps = asked.total_steps
    if not has_images and "total_steps" not in given:
        steps = SMALL_TASK_STEPS
        if asked.max_minutes is None and asked.stop_at_return is None:
            values["total_steps"] = steps
    small = _small_task(steps)
    is_small = not has_images and steps <= MAX_SMALL_TASK_STEPS
    has_memory = asked.network.has_memory
    values["learner.n_step"] = R2D2_N_STEP if has_memory else DEFAULTS["learner.n_step"]
    if is_small and (has_memory or is_discrete):
        # A small task's replay keeps its first, random play, whose mistakes longer returns add up.
        values["learner.n_step"] = 1
    if is_small:
        values |= schedules(steps) | small
    else:
        values |= {key: DEFAULTS[key] for key in small} | schedules(steps)
    if _has_unknown_returns(asked):
        values["network.c51_widen"] = True
    values["replay.min_steps"] = min(values["replay.min_steps"], asked.replay.capacity)

    # Settings that were fitted once, printed and given back, still count as fitted.
    chosen = loading.flatten(asked.model_dump())
    again = [key for key in asked.fitted if key in values and values[key] == chosen[key]]
    fitted = [key for key in values if key not in given or key in again]
    return loading.build(Config, {**values, **given, "fitted": fitted})


def _has_unknown_returns(asked: Config) -> bool:
    """Whether nothing says that the default range of atoms holds this task's returns."""
    is_clipped = asked.env.clips(games.is_atari(asked.games[0]))
    return asked.network.has_atoms and asked.network.c51_min is None and not is_clipped


def schedules(steps: int) -> dict[str, Any]:
    return {
        "exploration.anneal_steps": min(max(1, steps // 10), DEFAULTS["exploration.anneal_steps"]),
        "replay.min_steps": min(steps // 20, DEFAULTS["replay.min_steps"]),
        "learner.lr_schedule_steps": steps,
    }


def _small_task(steps: int) -> dict[str, Any]:
    """Few updates, so each is large, and the target follows closely. docs/scores.md tests it."""
    length = max(1, steps / SMALL_TASK_STEPS)
    return {
        "network.hidden": 128,
        "network.standardize": True,
        "learner.optimizer": "muon",
        "learner.zero_head": True,
        "learner.lr": float(f"{3e-3 / length:.2g}"),
        "learner.lr_schedule": "linear",
        "learner.target_period_updates": round(16 * length),
        "exploration.anneal_steps": max(1, steps // 5),
        "replay.min_steps": min(steps // 20, 1000),
        "replay.samples_per_step": 16.0,
    }
