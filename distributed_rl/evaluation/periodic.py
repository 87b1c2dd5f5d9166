"""Evaluation during training, and the best checkpoint so far."""

import collections
import json
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path

from distributed_rl.config.evaluation import BATCH_SIZE, EvalConfig
from distributed_rl.config.training import Config
from distributed_rl.errors import InputError
from distributed_rl.evaluation.episode_tasks import Tasks
from distributed_rl.evaluation.plan import Plan
from distributed_rl.evaluation.selection import select_games
from distributed_rl.ray_session import ray
from distributed_rl.results import publishing, summary
from distributed_rl.runs import checkpoint, files
from distributed_rl.runs.folder import Row, RunFolder

SCORE_FILE = "score.json"

logger = logging.getLogger(__name__)


class PeriodicEvaluation:
    """Scores checkpoints in turn. They wait on the disk, so none is lost to a fast run or a stop.

    A failure is a warning: it must not end training.
    """

    def __init__(self, config: Config, folder: RunFolder, step: int) -> None:
        """Takes up those before `step` that an earlier invocation left unscored."""
        self._config = config
        self._run = folder.path
        self._best = folder.path / checkpoint.BEST
        self._under_way: tuple[Plan, Tasks] | None = None
        self._known = {row["eval/step"] for row in folder.rows() if "eval/step" in row}
        self.waiting: collections.deque[Path] = collections.deque()
        for path in checkpoint.all_in(folder.path):
            if checkpoint.step_of(path) < step:
                self.offer(path)

    def offer(self, path: Path, is_last: bool = False) -> None:
        """Queues a checkpoint if it is at a multiple of the period, or at the end of the run."""
        period = self._config.eval.period_steps
        step = checkpoint.step_of(path)
        if period and (is_last or step % period == 0) and step not in self._known:
            self._known.add(step)
            self.waiting.append(path)

    def poll(self, seconds: float = 0, cores: int = 0) -> list[Row]:
        """The metrics of evaluations that have ended. Without `cores`, play yields to training."""
        rows = []
        while self.waiting:
            try:
                plan, tasks = self._under_way = self._under_way or self._start(cores)
                tasks.poll(seconds)
                if not tasks.done:
                    break
                rows.append(self._conclude(plan))
            except Exception as error:
                logger.warning("No evaluation of %s: %s", self.waiting[0].name, error)
            self.close()
            self.waiting.popleft()
        return rows

    def finish(self, interrupted: Callable[[], object]) -> list[Row]:
        """Scores what is left, on all of the run's cores."""
        seconds = self._config.eval.wait_seconds
        rows = []
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        cores = self._config.cluster.cpus or int(ray.cluster_resources().get("CPU", 1))
        if self.waiting and not interrupted():
            logger.info("Evaluating %d checkpoint(s). Ctrl-C skips this.", len(self.waiting))
            self.close()
        while self.waiting and not interrupted() and time.monotonic() < deadline:
            rows += self.poll(0.2, cores)
        if self.waiting:
            logger.info("%d checkpoint(s) wait for a resume to score them.", len(self.waiting))
        return rows

    def close(self) -> None:
        if self._under_way:
            self._under_way[1].close()
            self._under_way = None

    def _start(self, cores: int) -> tuple[Plan, Tasks]:
        config = self._config
        saved = checkpoint.read(self.waiting[0])
        games = list(config.games)
        for game in config.held_out if config.eval.held_out else ():
            try:
                games += select_games([game], saved)
            except InputError as error:
                logger.warning("Not evaluated: %s", error)
        settings = config.eval.model_dump(include={"episodes", "epsilon"})
        plan = Plan(EvalConfig(**settings, seed=config.seed, random=False))
        plan.add(self.waiting[0], saved, games)
        slots = cores or config.eval.tasks
        on_gpu = bool(cores) and config.learner.device != "cpu" and config.cluster.gpus is None
        return plan, Tasks(plan.jobs(), BATCH_SIZE, slots, not cores, on_gpu)

    def _conclude(self, plan: Plan) -> Row:
        row = publishing.metrics(summary.summarise(plan.scores({self._run: ""})))
        # Raw scores of several games would let the game with the largest numbers decide.
        rated = "eval/human_normalized" in row
        measure = "eval/human_normalized" if rated else "eval/episodic_return"
        try:
            best = float(json.loads((self._best / SCORE_FILE).read_bytes())["score"])
        except (OSError, ValueError, KeyError, TypeError):
            best = -math.inf
        if row[measure] > best:
            with files.atomic(self._best) as scratch:
                checkpoint.write(scratch, checkpoint.read(self.waiting[0]))
                record = {"score": row[measure], "measure": measure, **row}
                (scratch / SCORE_FILE).write_text(json.dumps(record, indent=1), encoding="utf-8")
        return row
