"""A sweep's own settings, and the grid that its presets and flags span."""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from distributed_rl import games
from distributed_rl.config import fitting, loading
from distributed_rl.config.fields import Count, Section
from distributed_rl.config.training import Config
from distributed_rl.errors import InputError

MAX_TRIALS = 10_000
NEVER_AXES = ("held_out", "run_dir", "address", "mirror", "wandb", "cluster")


class SweepConfig(Section):
    seeds: Count | None = Field(None, le=MAX_TRIALS)
    """Run seeds 0 to N - 1. To choose them, give --seed a comma list."""
    parallel: Count | None = None
    """Most runs at a time. Unset: as many as fit."""


class Point(NamedTuple):
    name: str
    """Fit for a folder, and the same each time the sweep is run."""
    values: dict[str, Any]
    """What `drl train` is given, by dotted key."""


def grid(
    sources: Sequence[loading.Source],
    settings: Mapping[str, Any],
    plan: Callable[[dict[str, Any]], Config] = fitting.unfitted,
) -> list[Point]:
    """Every combination of the lists among `sources` and `settings`, seed by seed.

    A list may be written with commas. `pong+qbert` in `games` is one run on both.
    `plan` gives the settings that a run would have with these values.
    """
    given = loading.stack(Config, [settings])
    axes = {key: _choices(key, value) for key, value in given.items()}
    axes = dict(sorted(axes.items(), key=lambda axis: (axis[0] != "seed", axis[0])))
    presets = list(map(alternatives, sources))
    count = math.prod(map(len, [*presets, *axes.values()]))
    if count > MAX_TRIALS:
        raise InputError(f"the grid has {count:,} runs, and the limit is {MAX_TRIALS:,}")

    stacks = [
        (
            [Path(str(s)).stem for s, each in zip(chosen, presets, strict=True) if len(each) > 1],
            loading.stack(Config, chosen),
        )
        for chosen in itertools.product(*presets)
    ]
    varied = [key for key in axes if len(axes[key]) > 1 and key not in ("games", "seed")]
    points = {}
    for chosen, (labels, stacked) in itertools.product(itertools.product(*axes.values()), stacks):
        own = dict(zip(axes, chosen, strict=True))
        values = stacked | loading.flatten(own)
        config = plan(values)
        parsed = own | loading.flatten(config.model_dump())
        if loading.WRAPPERS in values:
            values[loading.WRAPPERS] = config.env.wrappers  # classes by their names
        played = "+".join(config.games) if len(config.games) <= 3 else f"{len(config.games)}-games"
        parts = [*labels, played, *(f"{key}={_label(parsed[key])}" for key in varied)]
        name = re.sub(r"[^\w.,=+-]", "_", ",".join([*parts, f"seed={config.seed}"]))
        if name in points:
            raise InputError(f"two runs of the grid would both be named {name}")
        if len(name.encode()) > 240:
            raise InputError(f"the name of a run is too long for a folder: {name:.80}…")
        points[name] = Point(name, values)
    return list(points.values())


def alternatives(source: loading.Source) -> Sequence[loading.Source]:
    return source.split(",") if isinstance(source, str) else [source]


def _label(value: Any) -> str:
    """A list or a mapping as its words, without the modules of wrappers."""
    if not isinstance(value, list | dict):
        return str(value)
    text = re.sub(r"(?<=')[\w.]+:(?=\w)", "", str(value))
    return "+".join(re.findall(r"[\w.-]+", text)) or "none"


def _choices(key: str, value: Any) -> list[Any]:
    if key.partition(".")[0] in NEVER_AXES:
        return [value]
    if key in ("fork", "init_from") and isinstance(value, str):
        if Path(value).expanduser().exists():  # the name of a sweep's run has commas in it
            return [value]
        return [path.strip(" '\"") for path in re.split(r",(?![\w.]+=)", value.strip("[] "))]
    if isinstance(value, str) and not loading.is_untyped(key):
        value = [item.strip(" '\"") for item in value.strip("[] ").split(",")]
    choices: list[Any] = list(value) if isinstance(value, list | tuple | range) else [value]
    if not choices or "" in choices:
        raise InputError(f"{key} has an empty value")
    if key != "games":
        return choices
    played: list[list[str]] = []
    for choice in games.names_of(choices):
        names = games.expand(choice.split("+"))
        played += [names] if "+" in choice else [[name] for name in names]
    return played
