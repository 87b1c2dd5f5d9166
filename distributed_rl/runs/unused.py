"""Settings that a run would ignore.

A user's own choice of one is refused. So that sources stack, one is only named if it is a preset's,
or among settings that were printed whole, or was made idle by a later source.
"""

import os
from collections.abc import Sequence

from distributed_rl.config import fitting, loading
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.errors import InputError

ATARI_ONLY = (
    *("env.screen_size", "env.grayscale", "env.frame_skip", "env.sticky_actions", "env.noop_max"),
    *("env.terminal_on_life_loss", "env.full_action_space"),
)
ANNEALED = ("exploration.start", "exploration.end", "exploration.anneal_steps")
LADDER = ("exploration.ladder_base", "exploration.ladder_exponent")
SCHEDULED = ("learner.lr_schedule_steps", "learner.final_lr_fraction")
SEQUENCES = ("replay.sequence_steps", "replay.sequence_period_steps", "replay.burn_in_steps")
SWITCHES = {
    "network.memory": SEQUENCES,
    "exploration.kind": ("exploration.",),
    "learner.lr_schedule": SCHEDULED,
    "network.trunk": ("network.",),
    "games": ("env.", "network.", "learner.shift_pixels", "workers.overlap"),
}
"""Settings that decide whether others, which begin like this, have an effect."""


def unused(config: Config, spec: Spec) -> dict[str, str]:
    """Those that differ from their defaults to no effect, each with what it would need."""
    is_ladder = config.exploration.kind == "ladder"
    has_cnn = config.network.trunk == "cnn" and spec.pixels
    vectors = [part for part in spec.parts if part.kind == "vector"]
    has_mlp = not config.network.own_trunk and bool(vectors or not (spec.parts or spec.pixels))
    conditions: list[tuple[Sequence[str], str, bool]] = [
        (["network.motion_gain"], "network.trunk=cnn on stacks", has_cnn and spec.stack > 1),
        (["network.cnn_last_filters"], "network.trunk=cnn on images", has_cnn),
        (["network.standardize"], "our own MLP on vectors", has_mlp),
        (["learner.shift_pixels"], "images", spec.pixels),
        (SEQUENCES, "network.memory=lstm", config.network.has_memory),
        (SCHEDULED, "a learner.lr_schedule", config.learner.lr_schedule != "constant"),
        (ANNEALED, "exploration.kind=annealed", not is_ladder),
        (LADDER, "exploration.kind=ladder", is_ladder),
        (ATARI_ONLY, "an Atari game", spec.atari),
        (["workers.overlap"], "a Gymnasium environment", not spec.atari),
    ]
    values = loading.flatten(config.model_dump())
    return {
        key: needs
        for keys, needs, is_met in conditions
        for key in keys
        if not is_met and values[key] != fitting.DEFAULTS[key] and key not in config.fitted
    }


def refuse_unused(sources: Sequence[loading.Source], *runs: dict[str, str]) -> None:
    """Refuses a setting that the user chose, and that is `unused` in every one of the runs."""
    for key in chosen(sources):
        if all(key in run for run in runs):
            raise InputError(f"{key} has no effect without {runs[0][key]}; leave it out")


def chosen(sources: Sequence[loading.Source]) -> list[str]:
    """The settings that the user gave one by one, unless a later source may have set them aside."""
    keys: list[str] = []
    for source in sources:
        switched = tuple(SWITCHES.get(key, ()) for key in loading.stack(Config, [source]))
        keys = [key for key in keys if not any(map(key.startswith, switched))]
        keys += _chosen_in(source)
    return keys


def _chosen_in(source: loading.Source) -> list[str]:
    if loading.is_preset(source):
        return []
    if isinstance(source, str | os.PathLike):  # without any preset that it extends
        keys = list(loading.read_file(Config, loading.find(source)))
    else:
        keys = list(loading.stack(Config, [source]))
    is_whole = len(keys) > len(fitting.DEFAULTS) / 2  # an earlier release had fewer
    return [] if is_whole else keys
