"""A training run's settings: what the user gave, on top of what its folder already holds."""

from collections.abc import Sequence
from typing import Any

from distributed_rl.config import loading
from distributed_rl.config.training import Config
from distributed_rl.errors import InputError
from distributed_rl.runs import mirror
from distributed_rl.runs.folder import RunFolder

# Settings, or sections of them, that say how long and where a run goes, not what it learns.
MAY_CHANGE = {
    *("total_steps", "max_minutes", "stop_at_return", "log_period_seconds"),
    *("run_dir", "address", "mirror", "checkpoint", "cluster", "eval", "wandb"),
    *("workers.count", "workers.envs", "workers.threads", "replay.shards", "replay.placement"),
    *("learner.count", "learner.device", "learner.precision", "learner.cuda_graph"),
}


def resolve(sources: Sequence[loading.Source]) -> Config:
    """The run's settings. Those saved in its folder or mirror replace the defaults."""
    given = loading.stack(Config, sources)
    place, stored = _stored(given)
    if not stored:
        return loading.build(Config, given)

    config = loading.build(Config, stored | given)
    before, after = (
        loading.flatten(c.model_dump()) for c in (loading.build(Config, stored), config)
    )
    changes = [
        f"{key} ({before[key]} → {after[key]})"
        for key in before
        if before[key] != after[key] and not {key, key.partition(".")[0]} & MAY_CHANGE
    ]
    if changes:
        raise InputError(
            f"{place} holds a run, and resuming it cannot change {', '.join(changes)}; "
            "start a new run elsewhere"
        )
    return config


def _stored(given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Where a run to resume is, and its settings; these are empty if there is none."""
    places = loading.build(Config, {key: given.get(key) for key in ("run_dir", "mirror")})
    if places.mirror:
        mirror.check_url(places.mirror)
    if places.run_dir and "://" in places.run_dir:
        raise InputError("run_dir is a local folder; give the URL as --mirror")
    if places.run_dir and (folder := RunFolder(places.run_dir)).holds_run():
        return str(folder.path), loading.stack(Config, [folder.config_file])
    return (places.mirror, mirror.stored_settings(places.mirror)) if places.mirror else ("", {})
