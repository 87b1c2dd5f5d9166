"""A hash of the user's own code that an episode depends on, so that an edit makes new episodes."""

import ast
import hashlib
import importlib
import importlib.util
import pickle
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

from gymnasium.vector.utils import CloudpickleWrapper

from distributed_rl import games
from distributed_rl.config.agent import NetworkConfig
from distributed_rl.config.env import EnvConfig

HASH_DIGITS = 16


def fingerprint(game: str, protocol: EnvConfig, network: NetworkConfig) -> str:
    """Of the environment, the wrappers and the trunk. Empty if pip installed them all."""
    names = [each if isinstance(each, str) else next(iter(each)) for each in protocol.wrappers]
    if network.own_trunk:
        names.append(network.trunk)
    sources = []
    if not games.is_atari(game):
        entry_point = games.registration(game).entry_point
        names += [name for name in (game, entry_point) if isinstance(name, str) and ":" in name]
        module = getattr(entry_point, "__module__", None)
        if callable(entry_point) and module == "__main__":  # a notebook's class has no file
            sources.append(pickle.dumps(CloudpickleWrapper(entry_point)))
        elif module:
            names.append(module)
    files: dict[str, Path] = {}
    for name in names:
        if name.startswith("__main__"):
            continue
        _add_own_files(importlib.import_module(name.partition(":")[0]), files)
    sources += [files[name].read_bytes() for name in sorted(files)]
    return hashlib.sha256(b"\0".join(sources)).hexdigest()[:HASH_DIGITS] if sources else ""


def _add_own_files(module: ModuleType | None, files: dict[str, Path]) -> None:
    """The module's file, and those of the user's modules that it has imported."""
    if module is None or module.__name__ in files or not _is_own(module):
        return
    file = files[module.__name__] = Path(str(module.__file__))
    for node in ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" else ():
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            source = importlib.util.resolve_name(relative, module.__package__ or module.__name__)
            names = [source, *(f"{source}.{alias.name}" for alias in node.names)]
        for name in names:
            _add_own_files(sys.modules.get(name), files)


def _is_own(module: ModuleType) -> bool:
    file = Path(vars(module).get("__file__") or "")
    is_installed = bool({"site-packages", "dist-packages"} & set(file.parts))
    is_standard = file.is_relative_to(sysconfig.get_path("stdlib"))
    is_ours = module.__name__.partition(".")[0] == "distributed_rl"
    return file.is_file() and not (is_installed or is_standard or is_ours)
