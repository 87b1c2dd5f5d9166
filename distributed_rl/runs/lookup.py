"""From what a user typed to the checkpoints that they mean."""

import logging
from collections.abc import Sequence
from pathlib import Path

from distributed_rl.errors import InputError
from distributed_rl.runs import artifacts, checkpoint, experiments, files
from distributed_rl.runs.folder import RunFolder

logger = logging.getLogger(__name__)


def find_checkpoint(reference: str | Path) -> Path:
    """A checkpoint's folder, a run folder's latest, or `entity/project/name:alias` in W&B."""
    if artifacts.is_reference(reference):
        reference = artifacts.download(str(reference))
    path = Path(reference).expanduser()
    files.recover(path.parent)
    if (path / checkpoint.RECORD_FILE).is_file():
        return path.resolve()
    found = checkpoint.all_in(path)
    if found:
        return found[-1].resolve()
    if any(path.glob("*/config.yaml")):
        raise InputError(f"{path} is a folder of runs; name one of them")
    raise InputError(f"{path} holds no checkpoint" if path.exists() else f"{path} does not exist")


def find_checkpoints(references: Sequence[str | Path], every: bool) -> list[Path]:
    """A folder of runs stands for each one's latest checkpoint or, with `every`, for them all."""
    paths = []
    for reference in references:
        runs = experiments.runs_in(Path(reference).expanduser())
        trained = [run for run in runs if checkpoint.all_in(run)]
        if runs and not trained:
            raise InputError(f"{reference} holds no checkpoint")
        for run in sorted(set(runs) - set(trained)):
            logger.warning("%s has no checkpoint, and is left out.", run)
        for path in [find_checkpoint(run) for run in trained] or [find_checkpoint(reference)]:
            paths += (every and checkpoint.all_in(run_of(path))) or [path]
    if not paths:
        raise InputError("name a checkpoint or a run folder")
    return paths


def run_of(path: Path) -> Path:
    """The run folder that a checkpoint lies in; the checkpoint's own, if it was copied out."""
    run = path.parent.parent if path.parent.name == "checkpoints" else path.parent
    is_part = path.parent.name == "checkpoints" or path.name == checkpoint.BEST
    return run if is_part and RunFolder(run).holds_run() else path
