"""Groups runs that differ only in seed or game, and names each group by what sets it apart."""

import collections
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from distributed_rl.reporting.reading import Run

# Settings, or sections, that do not make a run another experiment.
INCIDENTAL = {
    *("seed", "run_dir", "address", "mirror", "total_steps", "max_minutes", "stop_at_return"),
    *("log_period_seconds", "checkpoint", "cluster", "eval", "wandb"),
}
MAX_LABEL = 48


class Experiment(NamedTuple):
    label: str
    settings: dict[str, str]
    """Those on which the experiments differ."""
    runs: list[Run]


def group(runs: Sequence[Run]) -> list[Experiment]:
    groups = collections.defaultdict(list)
    for run in runs:
        groups[tuple(sorted(_defining(run).items()))].append(run)
    every = [dict(settings) for settings in groups]
    keys = sorted({key for settings in every for key in settings})
    differing = [key for key in keys if len({settings.get(key) for settings in every}) > 1]

    found = []
    for settings, members in zip(every, groups.values(), strict=True):
        own = {key: settings.get(key, "-") for key in differing}
        found.append(Experiment(_label(own, members), own, members))
    counts = collections.Counter(each.label for each in found)
    return [
        each._replace(label=f"{each.label} ({number})") if counts[each.label] > 1 else each
        for number, each in enumerate(found, 1)
    ]


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    return "unset" if value is None else str(value)


def _defining(run: Run) -> dict[str, str]:
    settings = {k: v for k, v in run.settings.items() if k.partition(".")[0] not in INCIDENTAL}
    if len(settings["games"]) == 1:
        settings["games"] = "one a run"
    return {key: as_text(value) for key, value in settings.items()}


def _label(differing: dict[str, str], runs: list[Run]) -> str:
    """The settings if they are few; else what the folders' names have in common."""
    by_settings = ", ".join(f"{key}={value}" for key, value in differing.items())
    if 0 < len(by_settings) <= MAX_LABEL:
        return by_settings
    words = [re.split(r"(?=[/,_-])", run.name) for run in runs]
    name = "".join(word for word in words[0] if all(word in others for others in words))
    name = name if len(runs) == 1 else name.strip("/,_-") or runs[0].path.parent.name
    return name if len(name) <= MAX_LABEL else f"{name[: MAX_LABEL - 1]}…"
