"""Finds runs, groups them into experiments, and names each experiment by what sets it apart."""

import collections
import hashlib
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from distributed_rl.config import loading
from distributed_rl.config.fields import Role
from distributed_rl.config.training import Config
from distributed_rl.runs.folder import RunFolder

MAX_LABEL = 48


class Experiment(NamedTuple):
    label: str
    settings: dict[str, str]
    """Those on which the experiments differ."""
    runs: list[Path]


class _Group(NamedTuple):
    settings: dict[str, str]
    fitted: set[str]
    runs: list[Path]

    def takes_in(self, other: "_Group") -> bool:
        """Settings that were fitted differ with a run's length and game, and so do not count."""
        differing = {key for key, value in other.settings.items() if self.settings[key] != value}
        if not differing <= self.fitted & other.fitted:
            return False
        self.settings.update(dict.fromkeys(differing, "fitted"))
        self.fitted.intersection_update(other.fitted)
        self.runs.extend(other.runs)
        return True


def runs_in(path: Path) -> list[Path]:
    """A run folder itself, or the runs in a folder of runs or of sweeps."""
    if RunFolder(path).holds_run():
        return [path]
    files = [*path.glob("*/config.yaml"), *path.glob("*/*/config.yaml")]
    return sorted(file.parent for file in files)


def short_names(folders: Collection[Path]) -> dict[Path, str]:
    root = os.path.commonpath([folder.parent for folder in folders]) if folders else ""
    return {folder: str(folder.relative_to(root)) for folder in folders}


def group(configs: Mapping[Path, Config]) -> list[Experiment]:
    """Runs that differ only in seed, game, length or where they ran are one experiment."""
    alike = collections.defaultdict(list)
    for run, config in configs.items():
        alike[tuple(_defining(config).items()), frozenset(config.fitted)].append(run)
    unset = {key: "unset" for items, _ in alike for key, _ in items}  # as some env.kwargs are
    groups: list[_Group] = []
    for (items, fitted), runs in alike.items():
        new = _Group(unset | dict(items), set(fitted), runs)
        if not any(each.takes_in(new) for each in groups):
            groups.append(new)
    every = [each.settings for each in groups]
    names = short_names(configs)
    found = []
    for settings, _, runs in groups:
        own = {k: v for k, v in settings.items() if any(other[k] != v for other in every)}
        found.append(Experiment(_label(own, runs, names), own, runs))
    counts = collections.Counter(each.label for each in found)
    return [
        each._replace(label=f"{each.label} ({number})") if counts[each.label] > 1 else each
        for number, each in enumerate(found, 1)
    ]


def digest(config: Config) -> str:
    """The same for an experiment's runs."""
    return hashlib.sha256(repr(_defining(config)).encode()).hexdigest()[:8]


def _defining(config: Config) -> dict[str, str]:
    free = loading.tagged(Config, *Role)
    settings = {k: v for k, v in loading.flatten(config.model_dump()).items() if k not in free}
    # Which game a run plays is free, but to share a network among games is another method.
    settings["games"] = sorted(config.games) if len(config.games) > 1 else "one a run"
    # Forks of one experiment's seeds, at one step, are seeds of one experiment too.
    for key in "fork", "forked_at.updates", "forked_at.seconds":
        del settings[key]
    kwargs = sorted(key for key in settings if key.startswith(loading.KWARGS))
    return {key: _as_text(settings[key]) for key in dict.fromkeys([*kwargs, *settings])}


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return "+".join(map(str, value)) or "none"
    return "unset" if value is None else str(value)


def _label(differing: dict[str, str], runs: list[Path], names: dict[Path, str]) -> str:
    """The settings if they are few; else what the folders' names have in common."""
    by_settings = ", ".join(f"{key}={value}" for key, value in differing.items())
    if 0 < len(by_settings) <= MAX_LABEL:
        return by_settings
    name = names[runs[0]]
    if len(runs) > 1:
        separators = "/," if ",seed=" in name else "/,_-"  # a sweep's names are comma lists
        words = [re.split(f"(?=[{separators}])", names[run]) for run in runs]
        shared = [word for word in words[0] if all(word in others for others in words)]
        name = re.sub(r",seed=\d+", "", "".join(shared)).strip("/,_-")
        if not name and differing:  # the folder above them holds other experiments too
            name = " + ".join(dict.fromkeys(Path(names[run]).parts[0] for run in runs))
        name = name or runs[0].parent.name
    return name if len(name) <= MAX_LABEL else f"{name[: MAX_LABEL - 1]}…"
