"""Checkpoints: safetensors and JSON, no pickle. docs/run-folder.md describes the format."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.errors import InputError
from distributed_rl.runs import files

FORMAT_VERSION = 1
RECORD_FILE = "checkpoint.json"
BEST = "best"
"""The folder in a run that holds its best checkpoint."""
HASH_DIGITS = 16

Arrays = dict[str, np.ndarray]


class DamagedError(InputError):
    """A checkpoint or saved replay whose files are not as they were written."""


@dataclasses.dataclass
class Counters:
    """How far a run has come, over all its invocations."""

    steps: int = 0
    updates: int = 0
    episodes: int = 0
    seconds: float = 0.0
    owed_steps: float = 0.0
    """Steps in replay whose updates are still to be made."""
    restarts: dict[str, int] = dataclasses.field(default_factory=dict)
    recent_returns: list[float] = dataclasses.field(default_factory=list)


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


def write(path: Path, checkpoint: Checkpoint) -> None:
    parts = {"network": checkpoint.network, "training_state": checkpoint.training_state}
    with files.atomic(path) as scratch:
        scratch.mkdir()
        record = {
            "format_version": FORMAT_VERSION,
            "counters": dataclasses.asdict(checkpoint.counters),
            "trained_on": checkpoint.trained_on,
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
        return read_arrays(path / f"{name}.safetensors", record["sha256"][name])

    record = read_record(path / RECORD_FILE)
    try:
        return Checkpoint(
            config=load(Config, [record["config"]]),
            spec=Spec(**record["spec"] | {"frame_shape": tuple(record["spec"]["frame_shape"])}),
            counters=Counters(**record["counters"]),
            trained_on=record["trained_on"],
            network=part("network"),
            training_state=part("training_state") if training_state else None,
        )
    except (KeyError, TypeError) as error:
        raise DamagedError(f"{path / RECORD_FILE} is damaged: {error!r}") from None


def path_for(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step}"


def all_in(run: Path) -> list[Path]:
    """A run folder's checkpoints, oldest first."""
    found = [p for p in run.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", p.name)]
    return sorted(found, key=step_of)


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def weights_hash(path: Path) -> str:
    return read_record(path / RECORD_FILE)["sha256"]["network"][:HASH_DIGITS]


def prune(run: Path, keep: int, spared: Container[Path]) -> None:
    """Deletes all but the last `keep` checkpoints, and those that are `spared` or to be kept.

    One that fell on the `checkpoint.period_steps` of its day loses only its training state.
    """
    for path in all_in(run)[:-keep]:
        state = path / "training_state.safetensors"
        if path in spared or not state.exists():
            continue
        period = None
        with contextlib.suppress(DamagedError, KeyError, TypeError):
            period = read_record(path / RECORD_FILE)["config"]["checkpoint"]["period_steps"]
        files.remove(state if period and step_of(path) % period == 0 else path)


def find(reference: str | Path) -> Path:
    """The checkpoint that a user means: a checkpoint's folder, or a run folder's latest."""
    path = Path(reference).expanduser()
    if (path / RECORD_FILE).is_file():
        return path
    if found := all_in(path):
        return found[-1]
    if any(path.glob("*/config.yaml")):
        raise InputError(f"{path} is a folder of runs; name one of them")
    raise InputError(f"{path} holds no checkpoint" if path.exists() else f"{path} does not exist")


def write_arrays(path: Path, arrays: Arrays) -> str:
    """Returns the file's SHA-256."""
    data = safetensors.numpy.save({k: np.require(v, requirements="C") for k, v in arrays.items()})
    path.write_bytes(data)
    return hashlib.sha256(data).hexdigest()


def read_arrays(path: Path, sha256: str) -> Arrays:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DamagedError(f"{path} is damaged: {error.strerror}") from None
    if hashlib.sha256(data).hexdigest() != sha256:
        raise DamagedError(f"{path} is damaged: its contents do not match their hash")
    return safetensors.numpy.load(data)


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        is_newer = record["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{path} is damaged: {error!r}") from None
    if is_newer:
        raise InputError(
            f"{path} has format version {record['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade distributed-rl"
        )
    return record
