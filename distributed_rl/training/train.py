"""`train`: checks the input, opens the run folder, starts Ray, and runs the coordinator."""

import contextlib
import dataclasses
import logging
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from distributed_rl import games, ray_session
from distributed_rl.agent.network import check_network
from distributed_rl.agent.user_objective import try_objective
from distributed_rl.config.loading import Source
from distributed_rl.config.training import Config
from distributed_rl.envs.probe import Probe, probe
from distributed_rl.envs.spec import Spec, describing_once
from distributed_rl.errors import InputError, RunError, one_line
from distributed_rl.evaluation.periodic import PeriodicEvaluation
from distributed_rl.runs import checkpoint, mirror
from distributed_rl.runs.activity import StatusFile, stop_requests
from distributed_rl.runs.event_file import check_tensorboard, write_events
from distributed_rl.runs.folder import Row, RunFolder
from distributed_rl.runs.run_config import config_of_run
from distributed_rl.runs.saved_replay import Contents
from distributed_rl.runs.storage import Storage
from distributed_rl.runs.unused import refuse_unused, unused
from distributed_rl.training import description, gpus, layout, nodes, resume
from distributed_rl.training.coordinator import Coordinator
from distributed_rl.training.live import is_in_notebook
from distributed_rl.training.outputs import open_outputs
from distributed_rl.training.progress import show_progress
from distributed_rl.training.ray_fleet import RayFleet

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainResult:
    run_dir: Path
    checkpoint: Path | None
    """The latest; None if the run was stopped before its first step."""
    steps: int
    updates: int
    recent_return: float | None
    """The mean raw score of the last 50 episodes."""
    stopped_by: str
    """total_steps, max_minutes, stop_at_return, SIGINT, SIGTERM or SIGHUP."""

    def __fspath__(self) -> str:
        """It stands for its run folder, as in `evaluate(train(...))`."""
        return str(self.run_dir)


@describing_once()
def train(
    *config: Source,
    on_row: Callable[[Row], None] = lambda row: None,
    progress: bool | None = None,
    **settings: Any,
) -> TrainResult:
    """Trains, or resumes the run in `run_dir`, as `drl train` does.

    `config` is preset names, YAML paths, dictionaries or a `Config`, applied left to right, and
    then `settings`: `train("pong", {"learner.lr": 1e-4}, seed=3)`. `on_row` gets each row of
    metrics as it is logged. `progress` shows them as the command does; unset, in a notebook only.
    """
    began = time.monotonic()
    resolved = config_of_run([*config, settings])
    for game in resolved.games + resolved.held_out:
        games.check(game)
    _check_updates_are_due(resolved)
    check_tensorboard(resolved)

    label = resolved.games[0] if len(resolved.games) == 1 else f"{len(resolved.games)}-games"
    folder = RunFolder(resolved.run_dir) if resolved.run_dir else RunFolder.fresh(label)
    resolved = resolved.model_copy(update={"run_dir": str(folder.path)})
    with contextlib.ExitStack() as stack:
        stack.enter_context(folder.lock())
        status = stack.enter_context(
            StatusFile(folder.path, resolved.total_steps, resolved.max_minutes)
        )
        if progress or (progress is None and is_in_notebook()):
            on_row = _both(stack.enter_context(show_progress(resolved)), on_row)
        if resolved.mirror:
            mirror.restore(folder, resolved.mirror)
        start, spec = resume.start(resolved, folder)
        counters = start.counters
        if start.is_new:
            refuse_unused([*config, settings], unused(resolved, spec))
            if broken := next(filter(games.is_broken, resolved.games), None):
                raise InputError(f"cannot play {broken}: {games.WHY_BROKEN}")
        check_network(resolved, spec)
        try_objective(resolved, spec, start.snapshot.training_state)
        if counters.is_complete(resolved):
            if not counters.updates:
                raise RunError(f"{folder.path} reached total_steps with no update made: raise it")
            logger.info("%s has already reached total_steps=%s.", folder.path, resolved.total_steps)
            write_events(resolved, folder)
            stopped_by = _finish_evaluation(start, on_row) or "total_steps"
        else:
            stopped_by, counters = _run(start, spec, began, status, on_row)
        status.end(stopped_by)

    recent = counters.recent_returns
    saved = checkpoint.all_in(folder.path)
    return TrainResult(
        run_dir=folder.path,
        checkpoint=saved[-1] if saved else None,
        steps=counters.steps,
        updates=counters.updates,
        recent_return=sum(recent) / len(recent) if recent else None,
        stopped_by=stopped_by,
    )


def _both(first: Callable[[Row], None], second: Callable[[Row], None]) -> Callable[[Row], None]:
    def on_row(row: Row) -> None:
        first(row)
        second(row)

    return on_row


def _check_updates_are_due(config: Config) -> None:
    samples = (config.total_steps - config.replay.min_steps) * config.replay.samples_per_step
    if samples < config.learner.batch_size:
        raise InputError(
            f"total_steps={config.total_steps} leaves too few steps after "
            f"replay.min_steps={config.replay.min_steps} for even one update"
        )


def _run(
    start: resume.Start,
    spec: Spec,
    began: float,
    status: StatusFile,
    on_row: Callable[[Row], None],
) -> tuple[str, checkpoint.Counters]:
    config = start.config
    folder = start.folder
    steps = start.counters.steps
    probed = None if spec.atari else _probe(config, spec)
    cost = probed.cost if probed else layout.QUICK
    plan = None
    is_local = ray_session.is_local(config.address)
    if is_local and (config.learner.device == "cpu" or not torch.cuda.device_count()):
        # With no GPU to try, a run that cannot fit is refused before Ray starts.
        plan = layout.plan(config, spec, [nodes.this_machine()], True, cost)
    with stop_requests(folder.path) as interrupted, ray_session.connect(config.address):
        live = gpus.examined(nodes.survey(), config)
        plan = plan or layout.plan(config, spec, live, is_local, cost)
        status.has_begun = True
        resume.fill_folder(start, spec)
        action = "Starting a new run in" if start.is_new else f"Resuming at step {steps:,} in"
        logger.info("%s %s", action, folder.path)
        if config.init_from and start.is_new:
            logger.info("Its first weights are those of %s.", config.init_from)
        if steps and (warning := description.of_spent_schedule(config)):
            logger.warning("%s", warning)
        protocol = f": {config.env.describe()}" if spec.atari else ""
        logger.info("Playing %s%s.", ", ".join(config.games), protocol)
        if probed:
            logger.info("%s", description.of_input(config, spec, probed.game))
            logger.info("%s", description.of_cost(cost, plan.workers[0].overlap))
        idle = unused(config, spec)
        if idle:
            logger.info("Of no effect in this run: %s.", ", ".join(idle))
        logger.info("Layout: %s.", plan.describe())
        storage = Storage(folder.path, config, spec, start.trained_on, start.earlier_arguments)
        replay = storage.replay.open(steps) if steps else Contents()
        try:
            with (
                open_outputs(start, on_row) as outputs,
                contextlib.closing(RayFleet(storage, [n.id for n in live if not n.gpus])) as fleet,
            ):
                coordinator = Coordinator(start, replay, spec, plan, fleet, outputs, began)
                return coordinator.run(interrupted), coordinator.counters()
        except (RunError, OSError) as error:
            saved = checkpoint.all_in(folder.path)
            last = f"The last good checkpoint is {saved[-1]}" if saved else "There is no checkpoint"
            raise RunError(f"{error}\n{last}.") from error


def _probe(config: Config, spec: Spec) -> Probe:
    try:
        return probe(config.games, config.env, spec)
    except InputError:
        raise
    except Exception as error:
        details = "".join(traceback.format_exception(error)).rstrip()
        raise RunError(f"the environment keeps raising {one_line(error)}\n{details}") from None


def _finish_evaluation(start: resume.Start, on_row: Callable[[Row], None]) -> str | None:
    """Scores what a stop left unscored in a finished run. Returns any signal that stops this."""
    evaluation = PeriodicEvaluation(start.config, start.folder, start.counters.steps)
    evaluation.offer(checkpoint.all_in(start.folder.path)[-1], is_last=True)
    if not evaluation.waiting:
        return None
    with (
        stop_requests(start.folder.path) as interrupted,
        ray_session.connect(start.config.address),
        open_outputs(start, on_row) as outputs,
    ):
        outputs.finish(None, True, interrupted)
        return interrupted()
