"""From what a user typed to checkpoints, their run folders, and the games they are to play."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from distributed_rl import games
from distributed_rl.envs.spec import check_playable
from distributed_rl.errors import InputError, unknown
from distributed_rl.runs import artifacts
from distributed_rl.runs.checkpoint import Checkpoint
from distributed_rl.runs.folder import RunFolder

BEST = "best"
"""The folder in a run that holds its best checkpoint."""


def locate(reference: str | Path) -> Path:
    return artifacts.resolve(reference).resolve()


def run_of(path: Path) -> Path:
    """The run folder that a checkpoint lies in; the checkpoint's own, if it was copied out."""
    run = path.parent.parent if path.parent.name == "checkpoints" else path.parent
    is_part = path.parent.name == "checkpoints" or path.name == BEST
    return run if is_part and RunFolder(run).holds_run() else path


def is_held_out(game: str, saved: Iterable[Checkpoint]) -> bool:
    """Whether none of these checkpoints, nor any ancestor of theirs, trained on the game."""
    return _identity(game) not in {_identity(name) for each in saved for name in each.trained_on}


def _identity(game: str) -> str:
    """`my_envs:Maze-v0` and `Maze-v0` are one game."""
    return games.canonical(game) if games.is_atari(game) else game.rpartition(":")[2]


def select_games(names: Iterable[str], saved: Sequence[Checkpoint]) -> list[str]:
    """The games that `names` stand for. Refuses any that one of the checkpoints cannot play."""
    own_sets = {
        "seen": [game for each in saved for game in each.trained_on],
        "held_out": [game for each in saved for game in each.config.held_out],
    }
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
    for protocol, spec in {(each.config.env, each.spec) for each in saved}:
        for game in selected:
            check_playable(game, protocol, spec)
    return selected


def select_game(name: str, saved: Checkpoint) -> str:
    game, *others = select_games([name], [saved])
    if others:
        raise InputError(f"{name} is several games; name one")
    return game
