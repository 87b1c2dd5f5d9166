"""A training run's settings: what the user gave, on top of what its folder already holds."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distributed_rl import games
from distributed_rl.config import fitting, loading
from distributed_rl.config.fields import Role
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import describe
from distributed_rl.errors import InputError
from distributed_rl.runs import checkpoint, mirror
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.fork import FORK_POINT, settings_of_fork
from distributed_rl.runs.lookup import find_checkpoint

MAY_CHANGE = loading.tagged(Config, Role.INCIDENTAL)


def config_of_run(sources: Sequence[loading.Source]) -> Config:
    """The run's settings. Those saved in its folder or mirror replace the defaults."""
    given = loading.stack(Config, sources)
    parent = loading.build(Config, {"fork": given.get("fork")}).fork
    if parent:
        given["fork"] = str(Path(parent).expanduser().resolve())
    elif "fork" in given:
        given["fork"] = None
    given = {key: value for key, value in given.items() if key not in FORK_POINT}
    place, stored = _stored(given)
    if not stored:
        return _fresh(given)

    config = loading.build(Config, stored | given | {"fitted": stored.get("fitted", [])})
    check_resumable(place, loading.build(Config, stored), config)
    return config


def check_resumable(place: str | Path, trained: Config, wanted: Config) -> None:
    before = loading.flatten(trained.model_dump())
    after = loading.flatten(wanted.model_dump())
    if trained.env.image_stack == wanted.env.image_stack:  # version 1 always stored a number
        after["env.frame_stack"] = before["env.frame_stack"]
    pairs = itertools.zip_longest(trained.games, wanted.games, fillvalue="")
    if all(games.is_same(*pair) for pair in pairs):  # one may have moved to a module
        after["games"] = before["games"]
    changes = [
        f"{key} ({before.get(key, 'unset')} → {after.get(key, 'unset')})"
        for key in before | after
        if before.get(key, ...) != after.get(key, ...) and key not in MAY_CHANGE
    ]
    if changes:
        raise InputError(
            f"{place} holds a run, and resuming it cannot change {', '.join(changes)}; "
            "give its folder alone to resume it as it was, or --fork it, or start a new run"
        )


def of_checkpoint(run: Path) -> dict[str, Any]:
    """The settings that a run's weights were trained with. Empty if no checkpoint can say."""
    record = checkpoint.latest_record(run)
    return loading.flatten(record.config.model_dump()) if record else {}


def inherited(given: dict[str, Any]) -> dict[str, Any]:
    """What a new run takes from the one named in `fork` or `init_from`, unless it is `given`."""
    parents = loading.build(Config, {key: given.get(key) for key in ("fork", "init_from")})
    if parents.fork:
        return settings_of_fork(given)
    if not parents.init_from:
        return {}
    parent = checkpoint.record_of(find_checkpoint(parents.init_from)).config
    task = set() if "games" in given else {"games", "held_out", "env"}
    values = loading.flatten(parent.model_dump(include={"network", *task}))
    if parent.network.head != "scalar" or parent.network.value_rescaling:
        values["replay.first_priority"] = "max"  # the only kind that such a network can use
    return values


def _fresh(given: dict[str, Any]) -> Config:
    given = inherited(given) | given
    if given.get("fork"):  # its parent's settings were fitted already
        return loading.build(Config, given)
    asked = fitting.unfitted(given)
    spec = describe(asked.games, asked.env)
    return fitting.fit(given, has_images=spec.pixels, is_discrete=spec.discrete)


def _stored(given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Where a run to resume is, and its settings; these are empty if there is none."""
    places = loading.build(Config, {key: given.get(key) for key in ("run_dir", "mirror")})
    if places.mirror:
        mirror.check_url(places.mirror)
    if places.run_dir and "://" in places.run_dir:
        raise InputError("run_dir is a local folder; give the URL as --mirror")
    if places.run_dir and (folder := RunFolder(places.run_dir)).holds_run():
        # What a damaged config.yaml lacks must not fall back to the defaults.
        written = loading.read_file(Config, folder.config_file, is_stored=True)
        stored = loading.stack(Config, [of_checkpoint(folder.path), written])
        return str(folder.path), stored
    if places.mirror:
        return places.mirror, loading.stack(Config, [mirror.stored_settings(places.mirror)])
    return "", {}
