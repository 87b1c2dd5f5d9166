"""Checkpoints: safetensors and JSON, no pickle. docs/run-folder.md describes the format."""

import dataclasses
import functools
import hashlib
import json
import math
import re
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pydantic
import safetensors.numpy

from distributed_rl.config import loading, migration
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.errors import InputError
from distributed_rl.runs import files

FORMAT_VERSION = migration.FORMAT_VERSION
RECORD_FILE = "checkpoint.json"
BEST = "best"
"""The folder in a run that holds its best checkpoint."""
HASH_DIGITS = 16
PENDING_STEPS = ("pending_steps", "owed_steps")  # the counter's name here, and in checkpoint.json

Arrays = dict[str, np.ndarray]
_Part = TypeVar("_Part")


class DamagedError(InputError):
    """A checkpoint or saved replay whose files are not as they were written."""


@dataclasses.dataclass
class Counters:
    """How far a run has come, over all its invocations."""

    steps: int = 0
    updates: int = 0
    episodes: int = 0
    seconds: float = 0.0
    pending_steps: float = 0.0
    """Steps in replay whose updates are still to be made."""
    restarts: dict[str, int] = dataclasses.field(default_factory=dict)
    recent_returns: list[float] = dataclasses.field(default_factory=list)

    def is_complete(self, config: Config) -> bool:
        """Whether `total_steps` have been played, and no whole update is still due for them."""
        updates_due = int(self.pending_steps / config.steps_per_update + 1e-9)
        return self.steps >= config.total_steps and updates_due == 0


@dataclasses.dataclass(frozen=True)
class CheckpointRecord:
    """A checkpoint.json, migrated and checked."""

    config: Config
    spec: Spec
    counters: Counters
    trained_on: list[str]
    sha256: dict[str, str]
    """By the name of an array file, without its suffix."""
    earlier_arguments: list[dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    config: Config
    spec: Spec
    counters: Counters
    trained_on: list[str]
    """Every game that these weights, or any ancestor through `init_from`, were trained on."""
    network: Arrays
    training_state: Arrays | None
    """The target network and the optimiser. Only a resume needs them."""
    earlier_arguments: Sequence[dict[str, Any]] = ()
    """The `env.kwargs` and `env.wrappers` that each ancestor was trained with."""


def write(path: Path, checkpoint: Checkpoint) -> None:
    parts = {"network": checkpoint.network, "training_state": checkpoint.training_state}
    with files.atomic(path) as scratch:
        scratch.mkdir()
        record = {
            "format_version": migration.FORMAT_VERSION,
            "counters": _renamed(dataclasses.asdict(checkpoint.counters), *PENDING_STEPS),
            "trained_on": checkpoint.trained_on,
            "earlier_arguments": checkpoint.earlier_arguments,
            "spec": dataclasses.asdict(checkpoint.spec),
            "config": checkpoint.config.model_dump(mode="json"),
            "sha256": {
                name: write_arrays(scratch / f"{name}.safetensors", arrays)
                for name, arrays in parts.items()
                if arrays is not None
            },
        }
        (scratch / RECORD_FILE).write_text(json.dumps(record, indent=1), encoding="utf-8")


def read(path: Path, training_state: bool = False) -> Checkpoint:
    """The checkpoint in the folder `path`, checked against its hashes."""

    def part(name: str) -> Arrays:
        if name not in record.sha256:
            raise DamagedError(f"{path / RECORD_FILE} is damaged: sha256.{name} is missing")
        return read_arrays(path / f"{name}.safetensors", record.sha256[name])

    record = record_of(path)
    return Checkpoint(
        config=record.config,
        spec=record.spec,
        counters=record.counters,
        trained_on=record.trained_on,
        network=part("network"),
        training_state=part("training_state") if training_state else None,
        earlier_arguments=record.earlier_arguments,
    )


def record_of(path: Path) -> CheckpointRecord:
    """All but the arrays of the checkpoint in the folder `path`."""
    files.recover(path.parent)
    stored = read_record(path / RECORD_FILE)
    stored.setdefault("earlier_arguments", [])  # version 1 had none
    stored["counters"] = _renamed(stored.get("counters"), *reversed(PENDING_STEPS))
    try:
        record = CheckpointRecord(
            config=_config(_typed(stored, "config", dict), stored["format_version"]),
            spec=_typed(stored, "spec", Spec),
            counters=_typed(stored, "counters", Counters),
            trained_on=_typed(stored, "trained_on", list[str]),
            sha256=_typed(stored, "sha256", dict[str, str]),
            earlier_arguments=_typed(stored, "earlier_arguments", list[dict[str, Any]]),
        )
        _check_counters(stored["counters"])
        if "network" not in record.sha256:
            raise ValueError("sha256.network is missing")
    except ValueError as error:
        raise DamagedError(f"{path / RECORD_FILE} is damaged: {error}") from None
    return record


def latest_record(
    run: Path, on_damage: Callable[[DamagedError], None] = lambda error: None
) -> CheckpointRecord | None:
    """That of a run's newest checkpoint whose record is whole."""
    for path in reversed(all_in(run)):
        try:
            return record_of(path)
        except DamagedError as error:
            on_damage(error)
    return None


def path_for(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step}"


def all_in(run: Path) -> list[Path]:
    """A run folder's checkpoints, oldest first."""
    files.recover(run)
    return step_folders(run / "checkpoints")


def step_folders(parent: Path) -> list[Path]:
    """Those named step-N, oldest first."""
    files.recover(parent)
    found = [p for p in parent.glob("step-*") if re.fullmatch(r"step-\d+", p.name)]
    return sorted(found, key=step_of)


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def weights_hash(path: Path) -> str:
    return record_of(path).sha256["network"][:HASH_DIGITS]


def prune(run: Path, keep: int, spared: Container[Path]) -> None:
    """Deletes all but the last `keep` checkpoints, and those that are `spared` or to be kept.

    One that fell on the `checkpoint.period_steps` of its day loses only its training state.
    So does one whose damaged record cannot say.
    """
    for path in all_in(run)[:-keep]:
        state = path / "training_state.safetensors"
        if path in spared or not state.exists():
            continue
        try:
            period = record_of(path).config.checkpoint.period_steps
        except DamagedError:
            period = 1
        files.remove(state if period and step_of(path) % period == 0 else path)


def write_arrays(path: Path, arrays: Arrays) -> str:
    """Returns the file's SHA-256."""
    data = safetensors.numpy.save({k: np.require(v, requirements="C") for k, v in arrays.items()})
    path.write_bytes(data)
    return hashlib.sha256(data).hexdigest()


def read_arrays(path: Path, sha256: str) -> Arrays:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from None
    if hashlib.sha256(data).hexdigest() != sha256:
        raise DamagedError(f"{path} is damaged: its contents do not match their hash")
    return safetensors.numpy.load(data)


def read_record(path: Path) -> dict[str, Any]:
    """A JSON file of a format version that this release reads, as it was stored."""
    try:
        record = json.loads(path.read_bytes())
    except OSError as error:
        raise _unreadable(path, error) from None
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged: {error}") from None
    version = record.get("format_version") if isinstance(record, dict) else None
    if type(version) is not int or version < 1:
        raise DamagedError(f"{path} is damaged: it gives no format_version")
    migration.refuse_newer(version, path)
    return record


def _unreadable(path: Path, error: OSError) -> DamagedError:
    if path.parent.exists():
        return DamagedError(f"{path} is damaged: {error.strerror}")
    return DamagedError(
        f"{path.parent} is gone: a run keeps only its latest checkpoints while it trains. "
        "Repeat the command, or give it a copy of the checkpoint."
    )


_adapter: Callable[[type], pydantic.TypeAdapter] = functools.cache(pydantic.TypeAdapter)


def _typed(stored: dict[str, Any], key: str, kind: type[_Part]) -> _Part:
    try:
        text = json.dumps(stored.get(key))
        return _adapter(kind).validate_json(text, strict=True, extra="forbid")
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, [key, *first["loc"]]))
        raise ValueError(f"{place}: {first['msg']}") from None


def _renamed(counters: Any, old: str, new: str) -> Any:
    if not isinstance(counters, dict):
        return counters
    return {new if name == old else name: value for name, value in counters.items()}


def _check_counters(stored: dict[str, Any]) -> None:
    """A counter that is missing must not start again from 0."""
    for name in "steps", "updates", "episodes", "seconds", "pending_steps":
        if not 0 <= stored.get(name, -1) < math.inf:
            raise ValueError(f"counters.{name} is missing or out of range")


def _config(stored: dict[str, Any], version: int) -> Config:
    values = migration.migrate(loading.flatten(stored), version)
    if "games" not in values:
        raise ValueError("config.games is missing")
    config = loading.load(Config, [values])
    # Settings may be given as text, and `true` would pass for 1. Stored ones have their own type.
    parsed = loading.flatten(config.model_dump(mode="json"))
    for key, value in values.items():
        types = {type(value), type(parsed[key])}
        if len(types) > 1 and types != {int, float}:
            raise ValueError(f"config.{key} has the wrong type")
    return config
