"""Where a run starts: afresh, from another run's weights, or from its own last checkpoint."""

import dataclasses
import logging

from distributed_rl.agent.network import check_network
from distributed_rl.agent.user_objective import try_objective
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.errors import InputError
from distributed_rl.games import is_held_out
from distributed_rl.runs import artifacts, checkpoint, files
from distributed_rl.runs.checkpoint import Checkpoint, Counters
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.settings import check_resumable
from distributed_rl.runs.storage import Snapshot

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Start:
    config: Config
    folder: RunFolder
    counters: Counters
    trained_on: list[str]
    snapshot: Snapshot


def start(config: Config, spec: Spec, folder: RunFolder) -> Start:
    """The caller holds the folder's lock."""
    if saved := latest_whole_checkpoint(folder):
        check_resumable(folder.path, saved.config, config)
        _check_fits(saved, config, spec, "the run's checkpoint")
        try_objective(config, spec, saved.training_state)
        snapshot = Snapshot(saved.counters.updates, saved.network, saved.training_state)
        return Start(config, folder, saved.counters, saved.trained_on, snapshot)
    if not config.init_from:
        return Start(config, folder, Counters(), config.games, Snapshot(0))

    parent = checkpoint.read(artifacts.resolve(config.init_from))
    _check_fits(parent, config, spec, f"init_from={config.init_from}")
    if seen := [game for game in config.held_out if not is_held_out(game, parent.trained_on)]:
        raise InputError(f"{', '.join(seen)} cannot be held out: {config.init_from} trained on it")
    trained_on = list(dict.fromkeys(parent.trained_on + config.games))
    return Start(config, folder, Counters(), trained_on, Snapshot(0, parent.network))


def latest_whole_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """Newer ones that are damaged are named, and set aside as `damaged-step-N`."""
    damaged = {}
    for path in reversed(checkpoint.all_in(folder.path)):
        try:
            saved = checkpoint.read(path, training_state=True)
        except checkpoint.DamagedError as error:
            damaged[path] = error
            continue
        for other, reason in damaged.items():
            logger.warning("%s; using %s", reason, path.name)
            files.remove(aside := other.with_name(f"damaged-{other.name}"))
            other.rename(aside)
        return saved
    if damaged:
        raise InputError(f"{next(iter(damaged.values()))}, and no earlier checkpoint is whole")
    return None


def _check_fits(saved: Checkpoint, config: Config, spec: Spec, name: str) -> None:
    if saved.spec != spec:
        raise InputError(f"{name} cannot play {config.games[0]}: it has {saved.spec}, not {spec}")
    theirs, ours = saved.config.network.model_dump(), config.network.model_dump()
    if differences := [
        f"--network.{key}={theirs[key]}" for key in ours if theirs[key] != ours[key]
    ]:
        raise InputError(f"{name} has another network; it needs {' '.join(differences)}")
    check_network(config, spec, saved.network)
