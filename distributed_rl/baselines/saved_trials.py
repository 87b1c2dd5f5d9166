"""Keeps the finished trials of a baseline until it ends, so that an interrupted one resumes."""

import itertools
import logging
import time
import zipfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np

from distributed_rl.baselines.trial import TrialResult
from distributed_rl.baselines.trial_setup import TrialSetup
from distributed_rl.baselines.trial_tasks import TrialJob, run_jobs
from distributed_rl.errors import RunError
from distributed_rl.runs import files
from distributed_rl.runs.folder import RunFolder

TRIALS_FOLDER = "trials"
PERIOD_SECONDS = 20.0  # most baselines end sooner, and never write a trial
ARRAYS = ("curve", "values", "actions", "weights")

logger = logging.getLogger(__name__)


def resume_jobs(
    folder: RunFolder, setup: TrialSetup, jobs: list[TrialJob]
) -> Generator[TrialResult, None, None]:
    """As `run_jobs`, but runs only those jobs whose results the folder lacks."""
    results: list[TrialResult] = []
    while piece := _read(_path(folder, len(results))):
        results += piece
    saved = len(results)
    if saved:
        logger.info("Resuming after %d of %d runs.", saved, len(jobs))
    yield from results

    def save() -> None:
        nonlocal saved
        if results[saved:]:
            folder.write_config(setup.config)  # from now on, it refuses other settings
            _write(_path(folder, saved), results[saved:])
            saved = len(results)

    due = time.monotonic() + PERIOD_SECONDS
    try:
        for result in run_jobs(setup, jobs[saved:]):
            results.append(result)
            if time.monotonic() >= due:
                save()
                due = time.monotonic() + PERIOD_SECONDS
            yield result
    except (KeyboardInterrupt, GeneratorExit, RunError):
        save()
        if saved:
            logger.info(
                "%d runs are kept. With --run_dir=%s, the command resumes.", saved, folder.path
            )
        raise


def _path(folder: RunFolder, first: int) -> Path:
    return folder.path / TRIALS_FOLDER / f"from-{first}.npz"


def _write(path: Path, results: list[TrialResult]) -> None:
    """A column for each field. The trials' arrays differ in length, so they go end to end."""
    columns: dict[str, Any] = {}
    for name, cells in zip(TrialResult._fields, zip(*results, strict=True), strict=True):
        columns[name] = np.concatenate(cells) if name in ARRAYS else np.array(cells)
        if name in ARRAYS:
            columns[f"{name}_ends"] = np.cumsum([len(cell) for cell in cells])
    with files.atomic(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **columns)


def _read(path: Path) -> list[TrialResult]:
    """Empty if the file is missing or damaged: its trials can be run again."""
    try:
        with path.open("rb") as file, np.load(file) as stored:
            columns = [
                np.split(stored[name], stored[f"{name}_ends"][:-1])
                if name in ARRAYS
                else stored[name].tolist()
                for name in TrialResult._fields
            ]
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
        return []
    return list(itertools.starmap(TrialResult, zip(*columns, strict=True)))
