"""Evaluation during training, and the best checkpoint so far."""

import dataclasses
import json
import logging
import math
import time

import numpy as np

from distributed_rl.config.evaluation import BATCH_SIZE, ProtocolChanges
from distributed_rl.config.training import Config
from distributed_rl.errors import InputError
from distributed_rl.evaluation import statistics
from distributed_rl.evaluation.checkpoints import BEST, select_games
from distributed_rl.evaluation.play import Episode, Rules, episode_seeds
from distributed_rl.evaluation.tasks import Tasks
from distributed_rl.runs import checkpoint, files
from distributed_rl.runs.checkpoint import Checkpoint
from distributed_rl.runs.folder import Row, RunFolder

SCORE_FILE = "score.json"

logger = logging.getLogger(__name__)


class PeriodicEvaluation:
    """One evaluation at a time: while one is under way, the next is not due. No method raises."""

    def __init__(self, config: Config, folder: RunFolder, step: int) -> None:
        self._config, self._best, self._last_step = config, folder.path / BEST, step
        self._under_way: tuple[Checkpoint, Tasks] | None = None
        try:
            self._best_score = float(json.loads((self._best / SCORE_FILE).read_bytes())["score"])
        except (OSError, ValueError, KeyError, TypeError):
            self._best_score = -math.inf

    def due(self, step: int) -> bool:
        period = self._config.eval.period_steps
        return bool(period and not self._under_way and step // period > self._last_step // period)

    def start(self, saved: Checkpoint) -> None:
        if self._under_way:
            return
        settings, self._last_step = self._config.eval, saved.counters.steps
        try:
            rules = Rules(
                ProtocolChanges().applied_to(saved.config.env), saved.spec, settings.epsilon
            )
            seeds = episode_seeds(self._config.seed, settings.episodes)
            episodes = [Episode(game, seed) for game in self._games(saved) for seed in seeds]
            tasks = Tasks([(saved, rules)], episodes, BATCH_SIZE, settings.tasks, background=True)
            self._under_way = dataclasses.replace(saved, training_state=None), tasks
        except Exception as error:
            self._give_up(error)

    def poll(self, seconds: float = 0) -> Row:
        """The metrics of an evaluation that has just ended; otherwise nothing."""
        if not self._under_way:
            return {}
        saved, tasks = self._under_way
        try:
            tasks.poll(seconds)
            if tasks.done:
                self._under_way = None
                return self._conclude(saved, tasks)
        except Exception as error:
            self._give_up(error)
        return {}

    def finish(self, wait: bool) -> Row:
        deadline = time.monotonic() + self._config.eval.wait_seconds * wait
        row = self.poll()
        while self._under_way and (left := deadline - time.monotonic()) > 0:
            row = self.poll(left)
        if self._under_way:
            self._give_up("the run is over; `drl eval` scores its checkpoints")
        return row

    def _games(self, saved: Checkpoint) -> list[str]:
        games = list(self._config.games)
        for game in self._config.held_out if self._config.eval.held_out else ():
            try:
                games += select_games([game], [saved])
            except InputError as error:
                logger.warning("Not evaluated: %s", error)
        return list(dict.fromkeys(games))

    def _conclude(self, saved: Checkpoint, tasks: Tasks) -> Row:
        scores: dict[str, list[float]] = {}
        for episode, outcome in sorted(tasks.outcomes[0].items()):
            scores.setdefault(episode.game, []).append(outcome.score)
        means = {game: float(np.mean(each)) for game, each in scores.items()}
        seen = {game: means.pop(game) for game in self._config.games}
        row: Row = {
            "eval/step": saved.counters.steps,
            "eval/episodic_return": float(np.mean(list(seen.values()))),
            "eval/capped": sum(outcome.capped for outcome in tasks.outcomes[0].values()),
            **{f"eval/returns/{game}": mean for game, mean in seen.items()},
            **{f"eval/held_out/{game}": mean for game, mean in means.items()},
        }
        # Raw scores of several games would let the game with the largest numbers decide.
        normalized = [statistics.human_normalized(game, mean) for game, mean in seen.items()]
        measure = "eval/episodic_return"
        if rated := [score for score in normalized if score is not None]:
            measure = "eval/human_normalized"
            row[measure] = float(statistics.measures(np.array([rated]))["iqm"])
        if row[measure] > self._best_score:
            with files.atomic(self._best) as scratch:
                checkpoint.write(scratch, saved)
                record = {"score": row[measure], "measure": measure, **row}
                (scratch / SCORE_FILE).write_text(json.dumps(record, indent=1), encoding="utf-8")
            self._best_score = row[measure]
        return row

    def _give_up(self, reason: object) -> None:
        logger.warning("No evaluation of step %s: %s", f"{self._last_step:,}", reason)
        if self._under_way:
            (_, tasks), self._under_way = self._under_way, None
            tasks.close()
