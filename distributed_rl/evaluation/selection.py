"""Which games a checkpoint is to play, and whether they are held out."""

import logging
from collections.abc import Iterable

from distributed_rl import games
from distributed_rl.config.env import EnvConfig
from distributed_rl.envs.spec import check_playable
from distributed_rl.errors import InputError, unknown
from distributed_rl.runs.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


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
    for game in list(filter(games.is_broken, selected)):
        selected.remove(game)
        if not selected:
            raise InputError(f"cannot play {game}: {games.WHY_BROKEN}")
        logger.warning("Leaving out %s: %s.", game, games.WHY_BROKEN)
    for game in selected:
        check_playable(game, protocol or saved.config.env, saved.spec)
    return selected


def select_game(name: str, saved: Checkpoint, protocol: EnvConfig | None = None) -> str:
    game, *others = select_games([name], saved, protocol)
    if others:
        raise InputError(f"{name} is several games; name one")
    return game
