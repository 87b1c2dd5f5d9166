"""Settings that a run would ignore.

A user's own choice of one is refused. A preset's is not, or presets would not stack on each other,
and neither is one that a run was begun with.
"""

from collections.abc import Sequence

from distributed_rl.config import loading
from distributed_rl.config.fields import Section
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.errors import InputError

ATARI_ONLY = (
    *("screen_size", "grayscale", "frame_skip", "sticky_actions", "noop_max"),
    *("terminal_on_life_loss", "full_action_space"),
)


def unused(config: Config, spec: Spec) -> dict[str, str]:
    """Those that differ from their defaults to no effect, each with what it would need."""
    is_ladder = config.exploration.kind == "ladder"
    has_motion = config.network.trunk == "cnn" and spec.pixels and spec.stack > 1
    conditions = [
        (has_motion, "network.trunk=cnn and stacked images", "network", ["motion_gain"]),
        (
            not is_ladder,
            "exploration.kind=annealed",
            "exploration",
            ["start", "end", "anneal_steps"],
        ),
        (is_ladder, "exploration.kind=ladder", "exploration", ["ladder_base", "ladder_exponent"]),
        (spec.atari, "an Atari game", "env", ATARI_ONLY),
        (not spec.atari, "a Gymnasium environment", "workers", ["overlap"]),
    ]
    values, fields = loading.flatten(config.model_dump()), loading.fields(Config)
    return {
        key: needs
        for is_met, needs, section, names in conditions
        for key in (f"{section}.{name}" for name in names)
        if not is_met and values[key] not in (fields[key].default, None)
    }


def refuse_unused(sources: Sequence[loading.Source], *runs: dict[str, str]) -> None:
    """Refuses a setting that the user gave, and that is `unused` in every one of the runs."""
    own = [each for each in sources if not (isinstance(each, Section) or loading.is_preset(each))]
    for key in loading.stack(Config, own):
        if all(key in run for run in runs):
            raise InputError(f"{key} has no effect without {runs[0][key]}; leave it out")
