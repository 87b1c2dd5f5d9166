"""Names of games: every spelling of an Atari ROM maps to its ale-py id."""

import functools
import re

from distributed_rl.errors import InputError, unknown

# ale-py lists these ROMs, but they need two players, and loading one can end the process.
UNPLAYABLE = ("combat", "joust", "maze_craze", "warlords")


@functools.cache
def _roms() -> dict[str, str]:
    from ale_py import roms

    return {rom.replace("_", ""): rom for rom in roms.get_all_rom_ids()}


def playable() -> list[str]:
    return sorted(rom for rom in _roms().values() if rom not in UNPLAYABLE)


def canonical(name: str) -> str:
    """`MsPacman`, `ALE/MsPacman-v5` and the like become `ms_pacman`; other names stay."""
    stem = re.sub(r"^(ale_py:)?(ALE/)?|(NoFrameskip|Deterministic)?-v[045]$", "", name)
    rom = _roms().get(re.sub(r"[_ -]", "", stem).lower())
    return rom if rom and not _is_registered_elsewhere(name) else name


def _is_registered_elsewhere(name: str) -> bool:
    """Whether a Gymnasium environment only shares a ROM's name, as `Blackjack-v0` might."""
    import gymnasium

    spec = gymnasium.registry.get(name)
    return spec is not None and "ale_py" not in str(spec.entry_point)


def is_atari(game: str) -> bool:
    """Whether a canonical name is a ROM's."""
    return game in _roms().values()


def check(game: str) -> None:
    """Refuses a canonical name that is neither a playable ROM nor a Gymnasium id."""
    import importlib

    import gymnasium

    if game in UNPLAYABLE:
        raise InputError(f"{game!r} needs two players, and ale-py cannot play it")
    if is_atari(game):
        return
    module, _, env_id = game.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise InputError(f"cannot import {module!r} for {game!r}: {error!r}") from error
    if env_id not in gymnasium.registry:
        others = filter(_is_registered_elsewhere, gymnasium.registry)
        raise unknown("game", env_id, [*playable(), *others])
