"""A training run's settings: what the user gave, on top of what its folder already holds."""

from collections.abc import Sequence

from distributed_rl.config import loading
from distributed_rl.config.training import Config
from distributed_rl.errors import InputError
from distributed_rl.runs.folder import RunFolder

# Settings, or sections of them, that say how long and where a run goes, not what it learns.
MAY_CHANGE = {
    *("total_steps", "max_minutes", "stop_at_return", "log_period_seconds"),
    *("run_dir", "address", "mirror", "checkpoint", "cluster", "eval", "wandb"),
    *("workers.count", "workers.envs", "workers.threads", "replay.shards", "replay.placement"),
    *("learner.count", "learner.device", "learner.precision", "learner.cuda_graph"),
}


def resolve(sources: Sequence[loading.Source]) -> Config:
    """The run's settings. If `run_dir` holds a run, its saved settings replace the defaults."""
    given = loading.stack(Config, sources)
    run_dir = given.get("run_dir")
    if not run_dir or not (folder := RunFolder(run_dir)).holds_run():
        return loading.build(Config, given)

    stored = loading.stack(Config, [folder.config_file])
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
            f"{folder.path} holds a run, and resuming it cannot change {', '.join(changes)}; "
            "use another run_dir"
        )
    return config
