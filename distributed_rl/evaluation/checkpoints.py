"""From what a user typed to checkpoints, their run folders, and the games they are to play."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from distributed_rl import games
from distributed_rl.config.env import EnvConfig
from distributed_rl.envs.spec import check_playable
from distributed_rl.errors import InputError, unknown
from distributed_rl.runs import artifacts, checkpoint, experiments
from distributed_rl.runs.checkpoint import Checkpoint
from distributed_rl.runs.folder import RunFolder

logger = logging.getLogger(__name__)


def locate(reference: str | Path) -> Path:
    return artifacts.resolve(reference).resolve()


def locate_all(references: Sequence[str | Path], every: bool) -> list[Path]:
    """A folder of runs stands for each one's latest checkpoint or, with `every`, for them all."""
    paths = []
    for reference in references:
        runs = experiments.runs_in(Path(reference).expanduser())
        trained = [run for run in runs if checkpoint.all_in(run)]
        if runs and not trained:
            raise InputError(f"{reference} holds no checkpoint")
        for run in sorted(set(runs) - set(trained)):
            logger.warning("%s has no checkpoint, and is left out.", run)
        for path in [locate(run) for run in trained] or [locate(reference)]:
            paths += (every and checkpoint.all_in(run_of(path))) or [path]
    if not paths:
        raise InputError("name a checkpoint or a run folder")
    return paths


def run_of(path: Path) -> Path:
    """The run folder that a checkpoint lies in; the checkpoint's own, if it was copied out."""
    run = path.parent.parent if path.parent.name == "checkpoints" else path.parent
    is_part = path.parent.name == "checkpoints" or path.name == checkpoint.BEST
    return run if is_part and RunFolder(run).holds_run() else path


def is_held_out(game: str, protocol: EnvConfig, saved: Checkpoint) -> bool:
    """Other arguments or wrappers than those of training make another game of it."""
    is_changed = protocol.arguments not in [saved.config.env.arguments, *saved.earlier_arguments]
    return is_changed or games.is_held_out(game, saved.trained_on)


def select_games(
    names: Iterable[str], saved: Checkpoint, protocol: EnvConfig | None = None
) -> list[str]:
    """The games that `names` stand for. Refuses any that the checkpoint cannot play."""
    own_sets = {"seen": saved.trained_on, "held_out": saved.config.held_out}
    listed: list[str] = []
    for name in names:
        if name == "held_out" and not own_sets[name]:
            raise InputError(
                "the run held out no games; name some, such as --games=qbert or "
                "--games=freeway:mode=1"
            )
        if name not in own_sets and name.lower().replace("-", "_") in (*own_sets, "heldout"):
            raise unknown("set of games", name, own_sets)
        listed += own_sets.get(name, [name])
    selected = games.expand(listed)
    if not selected:
        raise InputError("no game was named")
    for game in selected:
        check_playable(game, protocol or saved.config.env, saved.spec)
    return selected


def select_game(name: str, saved: Checkpoint, protocol: EnvConfig | None = None) -> str:
    game, *others = select_games([name], saved, protocol)
    if others:
        raise InputError(f"{name} is several games; name one")
    return game
