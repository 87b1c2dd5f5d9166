"""`sweep`: trains a grid of runs on one Ray cluster, each as a `drl train` process of its own."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import logging
import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import gymnasium

from distributed_rl import games, ray_private, ray_session
from distributed_rl.config import fitting, loading
from distributed_rl.config.fields import Role
from distributed_rl.config.grid import SweepConfig, alternatives, grid
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec, describe
from distributed_rl.errors import InputError
from distributed_rl.jobs.sweep_progress import show_sweep
from distributed_rl.runs import activity, checkpoint, experiments, files
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.fork import check_fork
from distributed_rl.runs.lookup import run_of
from distributed_rl.runs.run_config import MAY_CHANGE, config_of_run, inherited
from distributed_rl.runs.status import RunStatus, status_of
from distributed_rl.runs.unused import refuse_unused, unused
from distributed_rl.training import layout, nodes
from distributed_rl.training.gpus import examined
from distributed_rl.training.live import is_in_notebook
from distributed_rl.training.metrics import has_reached

PROCESS_BYTES = 1.5e9  # a run's driver, learner and first worker, before any replay
DRIVER_BYTES = 1e9  # with W&B's processes
# The sweep sets these for each invocation, so the values stored in a run folder must not return.
DECIDED_AFRESH = ("cluster.cpus", "cluster.gpus", "max_minutes")

logger = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class SweepRun:
    run_dir: Path
    settings: dict[str, Any]
    config: Config
    status: Literal["waiting", "finished", "failed", "stopped"] = "waiting"
    error: str | None = None

    @property
    def log_file(self) -> Path:
        return self.run_dir.parent / "logs" / f"{self.run_dir.name}.log"


@dataclasses.dataclass(frozen=True)
class SweepResult:
    run_dir: Path
    trials: list[SweepRun]
    stopped_by: str | None = None
    """SIGINT, SIGTERM or SIGHUP, if the sweep was cut short."""

    def __fspath__(self) -> str:
        """It stands for its folder, as in `evaluate(sweep(...))`."""
        return str(self.run_dir)


def sweep(
    *sources: loading.Source, dry_run: bool = False, progress: bool | None = None, **settings: Any
) -> SweepResult:
    """Does what `drl sweep` does. Each list among `settings` is an axis of the grid.

    `sweep("dqn", games="atari57", seeds=3, learner={"lr": [1e-4, 2.5e-4]})`

    `progress` shows the runs' table as the command does; unset, in a notebook only.
    """
    own = {key: settings.pop(key) for key in SweepConfig.model_fields if key in settings}
    options = loading.build(SweepConfig, own)
    if options.seeds and "seed" in settings:
        raise InputError("give seeds or seed, not both")
    trials = _trials(sources, settings | ({"seed": range(options.seeds)} if options.seeds else {}))
    folder = trials[0].run_dir.parent
    if not sources and loading.flatten(settings).keys() <= {*MAY_CHANGE, "seed"}:
        _refuse_default_grid(folder, trials)
    waiting = [trial for trial in trials if trial.status == "waiting"]
    logger.info("%s: %d of %d runs to do.", folder, len(waiting), len(trials))
    if dry_run or not waiting:
        return SweepResult(folder, trials)

    address = trials[0].config.address
    is_local = ray_session.is_local(address)
    run_dirs = [trial.run_dir for trial in trials]
    is_shown = progress or (progress is None and is_in_notebook())
    with (
        activity.running_sweep(folder, run_dirs),
        activity.stop_requests(folder) as interrupted,
        ray_session.connect(address),
        show_sweep() if is_shown else contextlib.nullcontext(lambda runs: None) as show,
    ):
        live = examined(nodes.survey(), trials[0].config)
        if is_local:
            live = [live[0]._replace(memory=nodes.this_machine().memory)]
        drivers = max(1, int(ray_private.system_memory() / DRIVER_BYTES))  # all on this machine
        most = min(options.parallel or drivers, drivers)
        slots, share = share_out([trial.config for trial in waiting], live, most)
        logger.info("%d at a time, each sized to %d CPUs and %g GPUs.", slots, *share.values())

        def on_tick(running: list[SweepRun]) -> None:
            show(lambda: [_status(trial, trial in running) for trial in trials])

        _run_all(waiting, deal_nodes(live, slots, share), share, interrupted, on_tick)
        return SweepResult(folder, trials, interrupted())


def _refuse_default_grid(folder: Path, trials: list[SweepRun]) -> None:
    """A run resumes from its folder alone. For a sweep, that would add runs of the default game."""

    def kinds(runs: Iterable[Path]) -> set[str]:
        return {re.sub(r",seed=\d+", "", run.name) for run in runs}

    held = kinds(experiments.runs_in(folder))
    if held and held.isdisjoint(kinds(trial.run_dir for trial in trials)):
        raise InputError(
            f"{folder} holds a sweep: repeat its whole command to resume it, or name the --games "
            "to add to it"
        )


def _status(trial: SweepRun, is_running: bool) -> RunStatus:
    """Before a run has made its folder, only the sweep knows of it."""
    found = status_of(trial.run_dir)
    found.run_dir = trial.run_dir.name
    found.state = "running" if is_running else trial.status
    found.reason = trial.error or (found.reason if found.state == "finished" else None)
    return found


class _Specs(dict[str, Spec]):
    """Makes each environment once, however many runs play it."""

    def __call__(self, config: Config) -> Spec:
        key = config.model_dump_json(include={"games", "env"})
        if key not in self:
            self[key] = describe(config.games, config.env)
        return self[key]


def share_out(
    configs: Sequence[Config], live: list[nodes.Node], parallel: int | None
) -> tuple[int, dict[str, float]]:
    """The most runs that fit side by side, and the `cluster` settings that each then gets."""
    first = configs[0]
    spec_of = _Specs()
    cpus = int(sum(node.cpus for node in live))
    gpus = sum(node.gpus for node in live) if first.learner.device != "cpu" else 0
    gpus_each = first.learner.count if first.cluster.gpus is None else first.cluster.gpus
    gpus_each = min(gpus, gpus_each)
    most = gpus / gpus_each if gpus_each else cpus
    most = min(most, cpus // (first.cluster.cpus or 1), len(configs), parallel or len(configs))

    def fits(
        config: Config, slots: int, share: dict[str, float], own: list[nodes.Node], beside: int
    ) -> bool:
        """On `own`, with `beside` learners on the first of them."""
        sized = loading.load(Config, [config, share])
        try:
            plan = layout.plan(sized, spec_of(config), own, local=False)
        except InputError:
            return False
        memory = sum(node.memory for node in live) / slots if plan.cuda else own[0].memory / beside
        replay = 0 if plan.cuda and not plan.shard_actors else plan.replay_bytes
        cores = sum(worker.cpus for worker in plan.workers)
        return slots * cores <= cpus and replay + PROCESS_BYTES <= memory

    for slots in range(max(1, int(most)), 0, -1):
        each = first.cluster.cpus or max(1, cpus // slots)
        share = {"cluster.cpus": each, "cluster.gpus": gpus_each}
        dealt = deal_nodes(live, slots, share)
        learners = collections.Counter(own[0] for own in dealt)
        tightest = min(dealt, key=lambda own: own[0].memory / learners[own[0]])
        if slots == 1 or all(
            fits(c, slots, share, tightest, learners[tightest[0]]) for c in configs
        ):
            break
    return slots, share


def deal_nodes(
    live: list[nodes.Node], slots: int, share: Mapping[str, float]
) -> list[list[nodes.Node]]:
    """For each of the runs that go side by side, its learner's node, and then any further nodes
    that its share needs. A node gets learners in proportion to its GPUs, or else its cores."""
    size = {node: node.gpus if share["cluster.gpus"] else node.cpus for node in live}
    learners: collections.Counter[nodes.Node] = collections.Counter()
    dealt = []
    for _ in range(slots):
        home = max(live, key=lambda node: (size[node] / (learners[node] + 1), -learners[node]))
        learners[home] += 1
        dealt.append([home])
    free = {node: node.cpus - learners[node] * share["cluster.cpus"] for node in live}
    for own in dealt:
        lacking = share["cluster.cpus"] - own[0].cpus
        for node in sorted(free.keys() - own, key=lambda node: (-free[node], node.id)):
            if lacking > 0:
                own.append(node)
                free[node] -= min(lacking, node.cpus)
                lacking -= node.cpus
    return dealt


def _trials(sources: Sequence[loading.Source], settings: Mapping[str, Any]) -> list[SweepRun]:
    given = loading.stack(Config, [*(alternatives(source)[0] for source in sources), settings])
    folder = RunFolder(given.get("run_dir") or _default_folder(sources, settings))
    if folder.holds_run():
        raise InputError(f"{folder.path} holds a run; a sweep needs a folder of its own")
    plan = functools.partial(_planned, folder.path)
    trials = []
    idle = []
    spec_of = _Specs()
    for name, values in grid(sources, settings, plan):
        values = {"wandb.group": folder.path.name[:128], **values, "run_dir": folder.path / name}
        values = dict.fromkeys(DECIDED_AFRESH) | values
        mirror = values.get("mirror")
        if mirror:
            values["mirror"] = f"{mirror.rstrip('/')}/{name}"
        planned = plan(values)
        for game in planned.games + planned.held_out:
            games.check(game)
            _check_importable(game)
        # A run is given flags, and could not tell a preset's idle settings from the user's.
        idle.append(unused(planned, spec_of(planned)))
        values = {key: value for key, value in values.items() if key not in idle[-1]}
        trial = SweepRun(folder.path / name, values, config_of_run([values]))
        if trial.config.fork and not checkpoint.all_in(trial.run_dir):
            _check_parent(trial.config)
        _read_progress(trial)
        trials.append(trial)
    if not any(checkpoint.all_in(trial.run_dir) for trial in trials):
        refuse_unused([*itertools.chain(*map(alternatives, sources)), settings], *idle)
    return trials


def _planned(folder: Path, values: dict[str, Any]) -> Config:
    """If the runs' parent is gone, one that has begun can tell what they took from it."""
    try:
        from_parent = inherited(values)
    except InputError:
        begun = [run for run in experiments.runs_in(folder) if checkpoint.all_in(run)]
        if not begun:
            raise
        from_parent = inherited(values | {"fork" if values.get("fork") else "init_from": begun[0]})
    return fitting.unfitted(from_parent | values)


def _check_parent(config: Config) -> None:
    if activity.is_run_alive(run_of(check_fork(config))):
        raise InputError(
            f"{config.fork} is still training, so each run would fork it at another step: stop it"
        )


def _check_importable(game: str) -> None:
    """Each run is a process of its own, which has not registered what this one has."""
    spec = gymnasium.registry.get(game)
    if spec and not str(spec.entry_point).startswith(("gymnasium.", "ale_py.")):
        raise InputError(f"a sweep needs {game} as module:{game}, from a module that registers it")


def _default_folder(sources: Sequence[loading.Source], settings: Mapping[str, Any]) -> str:
    """The same for the same experiment, also with more games, seeds or steps."""
    # A run's name does not show `held_out`, so two such sweeps cannot share a folder.
    free = loading.tagged(Config, *Role) - {"held_out"}
    flat = loading.flatten(settings)
    fixed = [f"{k}={flat[k]}" for k in sorted(flat) if k not in free]
    digest = hashlib.sha256(repr([*map(str, sources), *fixed]).encode()).hexdigest()
    return f"runs/sweep-{digest[:8]}"


def _read_progress(trial: SweepRun) -> None:
    """Marks a finished run. In a sweep, `max_minutes` is a run's budget over all invocations."""
    config = trial.config
    record = checkpoint.latest_record(trial.run_dir, on_damage=logger.warning)
    if record is None:
        return
    counters = record.counters
    own_seconds = counters.seconds - config.forked_at.seconds
    minutes_left = (config.max_minutes or math.inf) - own_seconds / 60
    if counters.is_complete(config):
        scored = {row.get("eval/step") for row in RunFolder(trial.run_dir).stream_rows()}
        if not config.eval.period_steps or counters.steps in scored:
            trial.status = "finished"
    elif _is_over(config, counters) or minutes_left <= 0:
        trial.status = "finished"
    elif config.max_minutes:
        trial.settings["max_minutes"] = minutes_left


def _is_over(config: Config, counters: checkpoint.Counters) -> bool:
    is_solved = has_reached(config.stop_at_return, counters.recent_returns)
    return is_solved or counters.is_complete(config)


def _run_all(
    trials: list[SweepRun],
    slots: list[list[nodes.Node]],
    share: dict[str, float],
    interrupted: Callable[[], str | None],
    on_tick: Callable[[list[SweepRun]], None],
) -> None:
    queue = collections.deque(trials)
    free = collections.deque(slots)
    running: dict[subprocess.Popen[bytes], tuple[SweepRun, list[nodes.Node]]] = {}
    is_stopping = False
    try:
        while running or (queue and not interrupted()):
            if interrupted() and not is_stopping:
                logger.info("Stopping %d run(s), each with a checkpoint.", len(running))
                is_stopping = True
                for process in running:
                    process.terminate()
            while queue and free and not is_stopping:
                trial = queue.popleft()
                try:
                    process = _launch(trial, share, free[0])
                    running[process] = (trial, free.popleft())
                except OSError as error:  # such as no room for its log; the others go on
                    trial.status = "failed"
                    trial.error = f"cannot start it: {error}"
            time.sleep(0.1)
            for process in [process for process in running if process.poll() is not None]:
                trial, own = running.pop(process)
                free.append(own)
                _conclude(trial, process.returncode, is_stopping)
            on_tick([trial for trial, _ in running.values()])
    finally:
        for process in running:
            process.kill()
            process.wait()


def _launch(
    trial: SweepRun, share: dict[str, float], own: list[nodes.Node]
) -> subprocess.Popen[bytes]:
    flags = loading.to_flags(trial.settings | share | {"address": None})
    address = ray_session.ray.get_runtime_context().gcs_address
    environment = os.environ | {"RAY_ADDRESS": address, "PYTHONPATH": os.pathsep.join(sys.path)}
    environment[nodes.OWN_NODES] = ",".join(node.id for node in own)
    if address.startswith("127."):
        environment |= ray_session.LOCAL_ENVIRONMENT
    logger.info("Starting %s.", trial.run_dir.name)
    with trial.log_file.open("wb") as log:
        return subprocess.Popen(
            [sys.executable, "-m", "distributed_rl", "train", *flags],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            start_new_session=True,  # a Ctrl-C reaches it once, through the sweep
            preexec_fn=ray_private.dying_with_parent(),
        )


def _drop_replay(trial: SweepRun) -> None:
    """It takes gigabytes that only a resume reads. A run that `max_minutes` stopped keeps it."""
    record = checkpoint.latest_record(trial.run_dir)
    is_over = record is not None and _is_over(trial.config, record.counters)
    if is_over and "checkpoint.save_replay" not in trial.settings:
        files.remove(trial.run_dir / "replay")


def _conclude(trial: SweepRun, exit_status: int, is_stopping: bool) -> None:
    if exit_status == 0:
        trial.status = "finished"
        _drop_replay(trial)
    elif is_stopping or exit_status - 128 in (signal.SIGINT, signal.SIGTERM):
        trial.status = "stopped"
    else:
        trial.status = "failed"
        lines = trial.log_file.read_text(errors="replace").splitlines()
        causes = [line.removeprefix("drl: ") for line in lines if line.startswith("drl: ")]
        cause = causes[-1] if causes and exit_status in (1, 2) else f"exit status {exit_status}"
        trial.error = f"{cause}; see {trial.log_file}"
        activity.note_failure(trial.run_dir, trial.error)
    why = f": {trial.error}" if trial.error else ""
    logger.info("%s %s%s.", trial.run_dir.name, trial.status, why)
