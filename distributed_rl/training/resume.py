"""Where a run starts: afresh, from another run, or from its own last checkpoint."""

import dataclasses
import logging
from collections.abc import Sequence

from distributed_rl.agent.network import check_network
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec, describe
from distributed_rl.errors import InputError
from distributed_rl.games import is_held_out
from distributed_rl.runs import checkpoint, files, fork
from distributed_rl.runs.checkpoint import Checkpoint, Counters
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.lookup import find_checkpoint
from distributed_rl.runs.run_config import check_resumable
from distributed_rl.runs.storage import Snapshot

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Start:
    config: Config
    folder: RunFolder
    counters: Counters
    trained_on: list[str]
    snapshot: Snapshot
    earlier_arguments: Sequence[dict] = ()
    is_new: bool = True
    """Whether the folder has no checkpoint of its own yet."""


def start(config: Config, folder: RunFolder) -> tuple[Start, Spec]:
    """The caller holds the folder's lock."""
    saved = latest_whole_checkpoint(folder)
    if saved:
        check_resumable(folder.path, saved.config, config)
        spec = _spec_that_fits(saved, config, "the run's checkpoint")
        snapshot = Snapshot(saved.counters.updates, saved.network, saved.training_state)
        earlier = saved.earlier_arguments
        resumed = Start(
            config, folder, saved.counters, saved.trained_on, snapshot, earlier, is_new=False
        )
        return resumed, spec
    if config.fork:
        parent = checkpoint.read(fork.check_fork(config), training_state=True)
        config, counters = fork.branch_off(parent, config)
        snapshot = Snapshot(counters.updates, parent.network, parent.training_state)
    elif config.init_from:
        parent = checkpoint.read(find_checkpoint(config.init_from))
        counters = Counters()
        snapshot = Snapshot(0, parent.network)
    else:
        spec = describe(config.games, config.env)
        return Start(config, folder, Counters(), config.games, Snapshot(0)), spec

    name = f"fork={config.fork}" if config.fork else f"init_from={config.init_from}"
    spec = _spec_that_fits(parent, config, name)
    if config.env.frame_stack not in (None, spec.stack):
        raise InputError(f"{name} needs --env.frame_stack={spec.stack}")
    seen = [game for game in config.held_out if not is_held_out(game, parent.trained_on)]
    if seen:
        raise InputError(f"{', '.join(seen)} cannot be held out: {name} trained on it")
    trained_on = list(dict.fromkeys(parent.trained_on + config.games))
    earlier = [*parent.earlier_arguments, parent.config.env.arguments]
    return Start(config, folder, counters, trained_on, snapshot, earlier), spec


def fill_folder(start: Start, spec: Spec) -> None:
    """Once nothing can refuse the run any more, makes its folder ready."""
    config = start.config
    folder = start.folder
    counters = start.counters
    folder.write_config(config)
    folder.rewind(counters.steps)
    if config.fork and start.is_new:
        logger.info("Forking %s at step %s.", config.fork, f"{counters.steps:,}")
        _, network, training_state = start.snapshot
        assert network is not None
        first = Checkpoint(
            config,
            spec,
            counters,
            start.trained_on,
            network,
            training_state,
            start.earlier_arguments,
        )
        fork.take_over(folder, first)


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
            aside = other.with_name(f"damaged-{other.name}")
            files.remove(aside)
            other.rename(aside)
        return saved
    if damaged:
        raise InputError(f"{next(iter(damaged.values()))}, and no earlier checkpoint is whole")
    return None


def _spec_that_fits(saved: Checkpoint, config: Config, name: str) -> Spec:
    spec = describe(config.games, config.env, like=saved.spec)
    if saved.spec != spec:
        raise InputError(f"{name} cannot play {config.games[0]}: it has {saved.spec}, not {spec}")
    theirs = saved.config.network.model_dump()
    ours = config.network.model_dump()
    differences = [f"--network.{key}={theirs[key]}" for key in ours if theirs[key] != ours[key]]
    if differences:
        raise InputError(f"{name} has another network; it needs {' '.join(differences)}")
    check_network(config, spec, saved.network)
    return spec
