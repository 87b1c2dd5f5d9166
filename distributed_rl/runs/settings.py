"""A training run's settings: what the user gave, on top of what its folder already holds."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distributed_rl.config import loading
from distributed_rl.config.fields import Role
from distributed_rl.config.training import Config
from distributed_rl.errors import InputError
from distributed_rl.runs import checkpoint, mirror
from distributed_rl.runs.folder import RunFolder

MAY_CHANGE = loading.tagged(Config, Role.INCIDENTAL)


def resolve(sources: Sequence[loading.Source]) -> Config:
    """The run's settings. Those saved in its folder or mirror replace the defaults."""
    given = loading.stack(Config, sources)
    place, stored = _stored(given)
    if not stored:
        return loading.build(Config, given)

    config = loading.build(Config, stored | given)
    check_resumable(place, loading.build(Config, stored), config)
    return config


def check_resumable(place: str | Path, trained: Config, wanted: Config) -> None:
    before, after = loading.flatten(trained.model_dump()), loading.flatten(wanted.model_dump())
    changes = [
        f"{key} ({before[key]} → {after[key]})"
        for key in before
        if before[key] != after[key] and key not in MAY_CHANGE
    ]
    if changes:
        raise InputError(
            f"{place} holds a run, and resuming it cannot change {', '.join(changes)}; "
            "start a new run elsewhere"
        )


def of_checkpoint(run: Path) -> dict[str, Any]:
    """The settings that a run's weights were trained with. Empty if no checkpoint can say."""
    for path in reversed(checkpoint.all_in(run)):
        with contextlib.suppress(checkpoint.DamagedError, KeyError, AttributeError):
            return loading.flatten(checkpoint.read_record(path / checkpoint.RECORD_FILE)["config"])
    return {}


def _stored(given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Where a run to resume is, and its settings; these are empty if there is none."""
    places = loading.build(Config, {key: given.get(key) for key in ("run_dir", "mirror")})
    if places.mirror:
        mirror.check_url(places.mirror)
    if places.run_dir and "://" in places.run_dir:
        raise InputError("run_dir is a local folder; give the URL as --mirror")
    if places.run_dir and (folder := RunFolder(places.run_dir)).holds_run():
        # What a damaged config.yaml lacks must not fall back to the defaults.
        stored = loading.stack(Config, [of_checkpoint(folder.path), folder.config_file])
        return str(folder.path), stored
    return (places.mirror, mirror.stored_settings(places.mirror)) if places.mirror else ("", {})
