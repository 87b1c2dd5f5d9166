"""Names of games: Atari ROMs in every spelling, their modes and difficulties, and named sets."""

import contextlib
import copy
import csv
import functools
import importlib
import itertools
import pkgutil
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from distributed_rl.errors import InputError, unknown

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec

# ale-py lists these ROMs, but they need two players, and loading one can end the process.
UNPLAYABLE = ("combat", "joust", "maze_craze", "warlords")
# Of the 563 modes of ale-py 0.12's ROMs, these end every episode at its first frame.
BROKEN_MODES = {("demon_attack", 3), ("demon_attack", 5), ("demon_attack", 7)}
WHY_BROKEN = "ale-py ends every episode of it at once"
ATARI5 = ("battle_zone", "double_dunk", "name_this_game", "phoenix", "qbert")  # Aitchison 2023
SETS = ("atari5", "atari57", "all")

_OPTION = re.compile(r":(?=\w+=)")
_named_by_us: set[str] = set()


class Reference(NamedTuple):
    random: float
    human: float


@functools.cache
def references() -> dict[str, Reference]:
    """Scores on the 57 standard games, with no-op starts and no sticky actions.

    From Mnih et al. (2015) and Wang et al. (2016), as tabulated in DeepMind's dqn_zoo.
    """
    rows = csv.DictReader(Path(__file__).with_name("atari57.csv").read_text().splitlines())
    return {row["game"]: Reference(float(row["random"]), float(row["human"])) for row in rows}


@functools.cache
def _roms() -> dict[str, str]:
    from ale_py import roms

    return {rom.replace("_", ""): rom for rom in roms.get_all_rom_ids()}


def playable() -> list[str]:
    return sorted(rom for rom in _roms().values() if rom not in UNPLAYABLE)


def canonical(name: str) -> str:
    """`MsPacman`, `ALE/MsPacman-v5` and the like become `ms_pacman`; other names stay.

    A mode or difficulty that is the game's default is dropped: `freeway:mode=0` is `freeway`.
    """
    if name.startswith("__main__:") and is_registered(name.removeprefix("__main__:")):
        return name.removeprefix("__main__:")
    if _OPTION.search(name):
        rom, options = split(name)
        return _join(rom, {k: v for k, v in options.items() if v != _choices(rom)[k][0]})
    stem = re.sub(r"^(ale_py:)?(ALE/)?|(NoFrameskip|Deterministic)?-v[045]$", "", name)
    found = _roms().get(re.sub(r"[_ -]", "", stem).lower())
    return found if found and not _is_registered_elsewhere(name) else name


def names_of(given: Any) -> Any:
    """`name_of` one game or of each in a list, as a list."""
    if not (callable(given) or isinstance(given, list | tuple)):
        return given
    listed = [given] if callable(given) else given
    names = list(map(name_of, listed))
    made = {each: name for each, name in zip(listed, names, strict=True) if callable(each)}
    if len(set(made.values())) < len(made):
        raise InputError("two of the games have one name: define each as a function of its own")
    return names


def _is_registered_elsewhere(name: str) -> bool:
    """Whether a Gymnasium environment only shares a ROM's name, as `Blackjack-v0` might."""
    import gymnasium

    spec = gymnasium.registry.get(name)
    return spec is not None and "ale_py" not in str(spec.entry_point)


def is_atari(game: str) -> bool:
    """Whether a canonical name is a ROM's, in any mode."""
    return _OPTION.split(game)[0] in _roms().values()


def is_broken(game: str) -> bool:
    """Whether it is one of the `BROKEN_MODES`. A stored run may name one, and must still open."""
    if not (is_atari(game) and _OPTION.search(game)):
        return False
    rom, options = split(game)
    return (rom, options.get("mode")) in BROKEN_MODES


def is_held_out(game: str, trained_on: Iterable[str]) -> bool:
    return not any(is_same(game, other) for other in trained_on)


def is_same(game: str, other: str) -> bool:
    """`my_envs:Maze-v0` and `Maze-v0` are one game. Two modules' classes of one name are not."""
    if is_atari(game) or is_atari(other):
        return canonical(game) == canonical(other)
    (module, _, name) = game.rpartition(":")
    (other_module, _, other_name) = other.rpartition(":")
    are_classes = module and other_module and name.isidentifier()
    return name == other_name and (module == other_module or not are_classes)


def expand(names: Iterable[str]) -> list[str]:
    """Names with ROMs spelt canonically, and with named sets and `mode=all` written out."""
    sets = dict(zip(SETS, [list(ATARI5), list(references()), playable()], strict=True))
    found: list[str] = []
    # In a comma list, `freeway:mode=1,difficulty=1` arrives as two names.
    for name in re.sub(r",(?=\w+=)", ":", ",".join(map(str.strip, names))).split(","):
        if name.lower() in sets:
            found += sets[name.lower()]
        elif _OPTION.search(name):
            rom, options = _parse(name)
            for values in itertools.product(*options.values()):
                found.append(_join(rom, dict(zip(options, values, strict=True))))
        elif name:
            found.append(canonical(name))
    return list(dict.fromkeys(found))


def split(game: str) -> tuple[str, dict[str, int]]:
    """`freeway:mode=1` is `("freeway", {"mode": 1})`."""
    rom, options = _parse(game)
    if any(len(values) > 1 for values in options.values()):
        raise InputError(f"{game} is several games; name one")
    return rom, {key: values[0] for key, values in options.items()}


def _join(rom: str, options: dict[str, int]) -> str:
    return ":".join([rom, *(f"{key}={options[key]}" for key in sorted(options, reverse=True))])


def _parse(name: str) -> tuple[str, dict[str, list[int]]]:
    rom, *parts = _OPTION.split(name)
    rom = canonical(rom)
    check(rom)
    if not is_atari(rom):
        raise InputError(f"{name}: only Atari games have modes and difficulties")
    options = {}
    for key, _, value in (part.partition("=") for part in parts):
        if key not in _choices(rom) or key in options:
            raise InputError(f"{name}: give mode=N and difficulty=N, each at most once")
        choices = sorted(_choices(rom)[key])
        options[key] = [choice for choice in choices if value in (str(choice), "all")]
        if not options[key]:
            raise InputError(f"{rom} has no {key} {value!r}; it has {', '.join(map(str, choices))}")
    return rom, options


@functools.cache
def _choices(rom: str) -> dict[str, list[int]]:
    """A ROM's modes and difficulties, the default first."""
    from ale_py import ALEInterface, LoggerMode, roms

    ALEInterface.setLoggerMode(LoggerMode.Error)
    emulator = ALEInterface()
    emulator.loadROM(str(roms.get_rom_path(rom)))
    state = emulator.cloneState()
    modes = [state.getCurrentMode(), *emulator.getAvailableModes()]
    difficulties = [state.getDifficulty(), *emulator.getAvailableDifficulties()]
    return {"mode": list(dict.fromkeys(modes)), "difficulty": list(dict.fromkeys(difficulties))}


def name_of(game: Any) -> Any:
    """A name for an environment's class or factory. Anything else stays as it is.

    One that other processes could not import is registered, and is sent to them by value.
    """
    if not callable(game):
        return game
    import gymnasium

    inner = game.func if isinstance(game, functools.partial) else game
    name = f"{inner.__module__}:{getattr(inner, '__qualname__', '')}"
    with contextlib.suppress(ValueError, AttributeError, ImportError):
        if inner.__module__ != "__main__" and pkgutil.resolve_name(name) is game:
            return name
    name = re.sub(r"\W", "", getattr(inner, "__name__", type(inner).__name__))
    gymnasium.registry[name] = gymnasium.envs.registration.EnvSpec(name, game)
    _named_by_us.add(name)
    return name


def check(game: str) -> None:
    """Refuses a canonical name that is neither a playable ROM nor a Gymnasium environment."""
    if game in UNPLAYABLE:
        raise InputError(f"{game!r} needs two players, and ale-py cannot play it")
    if not is_atari(game):
        registration(game)


def registration(game: str) -> "EnvSpec":
    """Of a Gymnasium id, of module:Id, or of a class or a factory named as module:name."""
    import gymnasium

    module, _, name = game.rpartition(":")
    if module == "__main__":
        raise InputError(
            f"{game}: no other process can import __main__. Move the environment to a module, "
            "and name that; or from Python, give its class"
        )
    if module:
        try:
            imported = importlib.import_module(module)
        except Exception as error:
            advice = _import_advice(module, error)
            raise InputError(f"cannot import {module!r} for {game!r}: {error!r}{advice}") from error
        is_id = is_registered(name) and name not in _named_by_us
        with contextlib.suppress(ValueError, AttributeError):
            if not is_id and callable(factory := pkgutil.resolve_name(game)):
                return gymnasium.envs.registration.EnvSpec(name, factory)
    if name not in gymnasium.registry:
        others = filter(_is_registered_elsewhere, gymnasium.registry)
        if module:
            raise unknown(f"name or id in module {module}:", name, [*vars(imported), *others])
        mistake = unknown("game", name, [*playable(), *SETS, *others])
        if name.islower() and "-v" not in name and name != "lambda":
            raise mistake
        raise InputError(
            f"{mistake} (one that a script or notebook registered is known only there: move it to "
            f"a module, and name it as module:{name})"
        )
    return gymnasium.registry[name]


def _import_advice(module: str, error: Exception) -> str:
    if module.endswith(".py"):
        return "; name the module without .py"
    if isinstance(error, ModuleNotFoundError) and error.name == module.partition(".")[0]:
        return "; run from the folder that holds it, or add that folder to PYTHONPATH"
    return ""


def registrations(names: Iterable[str]) -> dict[str, "EnvSpec"]:
    """Registry entries for other processes, which never ran the script that registered them."""
    import gymnasium

    found = {game: copy.copy(gymnasium.registry[game]) for game in names if is_registered(game)}
    for entry in found.values():
        if str(entry.entry_point).startswith("__main__:"):  # their __main__ is another
            entry.entry_point = pkgutil.resolve_name(str(entry.entry_point))
    return found


def is_registered(name: str) -> bool:
    import gymnasium

    return name in gymnasium.registry
