"""`baseline()`: from settings to a finished run folder."""

import contextlib
import json
import logging
import os
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.progress import track

from distributed_rl.baselines import trial_summary
from distributed_rl.baselines.baseline_config import BaselineConfig, Variant, load_baseline_config
from distributed_rl.baselines.features import KINDS_WITH_RANGE
from distributed_rl.baselines.saved_trials import TRIALS_FOLDER, resume_jobs
from distributed_rl.baselines.trial import TrialResult
from distributed_rl.baselines.trial_setup import TrialSetup, make_setup
from distributed_rl.baselines.trial_summary import Result
from distributed_rl.config import loading
from distributed_rl.errors import InputError
from distributed_rl.runs import files
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.tracking import Tracker

# Settings that decide where a run happens and what is kept of it, but none of its figures.
_INCIDENTAL = {"run_dir", "pictures", "ray", "address", "wandb"}

logger = logging.getLogger(__name__)


def baseline(*sources: loading.Source, **settings: Any) -> Result:
    """Does what `drl baseline` does, and returns the document that its `--json` prints.

    `sources` are algorithms, lessons, YAML files or dictionaries; `settings` apply last:
    `baseline("sarsa", "q_learning", env="CliffWalking-v1", alpha=[0.1, 0.5])`.
    """
    if isinstance(settings.get("env_kwargs"), Mapping):
        settings["env_kwargs"] = json.dumps(settings["env_kwargs"])
    config = load_baseline_config([*sources, settings])
    setup = make_setup(config)
    logger.info("%s", _describe(setup))
    folder = RunFolder(config.run_dir) if config.run_dir else RunFolder.fresh(config.env)
    with folder.lock():
        _refuse_another_run(folder, config)
        figures, rows = measure(setup, folder)
        states = setup.points[setup.shown]
        document = {
            "env": config.env,
            "run_dir": os.fspath(folder.path),
            "dynamics": "live" if setup.live else "table",
            "features": setup.features.kind,
            "max_episode_steps": setup.time_limit,
            "states": states.astype(int if setup.observations.shape else float).tolist(),
            "algorithms": figures,
        }
        folder.write_config(config)
        files.write_text(folder.path / "results.json", json.dumps(document))
        files.write_text(folder.metrics_file, "".join(json.dumps(row) + "\n" for row in rows))
        files.remove(folder.path / TRIALS_FOLDER)
        with Tracker(folder, config) as tracker:
            for row in rows:
                tracker.log(row)
            if config.pictures:  # drawn while W&B takes the rows
                from distributed_rl.baselines import baseline_plots  # matplotlib is slow to import

                baseline_plots.draw(folder.path / "pictures", setup, figures, rows)
    return document


def measure(setup: TrialSetup, folder: RunFolder) -> tuple[Result, list[Result]]:
    """Each variant's figures, and the rows of all their curves."""
    variants = setup.variants
    planners = [variant for variant in variants if variant.algorithm.method == "plan"]
    figures = {variant.label: trial_summary.plan(setup, variant) for variant in planners}
    # Seed by seed, so that every batch holds a like mix of quick and slow algorithms.
    jobs = [
        (variant, seed)
        for seed in range(setup.config.seeds)
        for variant in variants
        if variant.algorithm.samples or (variant.algorithm.method == "sweep" and seed == 0)
    ]
    trials: dict[Variant, list[TrialResult]] = {variant: [] for variant, _ in jobs}
    console = Console(stderr=True)
    quiet = not console.is_terminal
    with contextlib.closing(resume_jobs(folder, setup, jobs)) as running:
        progress = track(running, "runs", len(jobs), console=console, transient=True, disable=quiet)
        for (variant, _), result in zip(jobs, progress, strict=True):
            trials[variant].append(result)
    rows = []
    for variant, results in trials.items():
        figures[variant.label] = trial_summary.summarise(setup, variant, results)
        rows += trial_summary.history(variant.label, results)
    return {variant.label: figures[variant.label] for variant in variants}, rows


def _describe(setup: TrialSetup) -> str:
    features = setup.features
    dynamics = "calling its step()" if setup.live else "drawing from its transition table"
    reason = f", since {setup.obstacle}" if setup.obstacle else ""
    span = ""
    if features.kind in KINDS_WITH_RANGE:
        span = f" from {features.low.round(3).tolist()} to {features.high.round(3).tolist()}"
    return (
        f"{setup.config.env}: {features.count:,} features ({features.kind}){span}, "
        f"time limit {setup.time_limit:,}, {dynamics}{reason}"
    )


def _refuse_another_run(folder: RunFolder, config: BaselineConfig) -> None:
    """The same settings give the same results, so only they may write over a run."""
    if not folder.holds_run():
        return
    try:
        old = loading.load(BaselineConfig, [folder.config_file]).model_dump(exclude=_INCIDENTAL)
    except InputError:
        old = None
    if old != config.model_dump(exclude=_INCIDENTAL):
        raise InputError(f"{folder.path} holds a run with other settings; choose another run_dir")
