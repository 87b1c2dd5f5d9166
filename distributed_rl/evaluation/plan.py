"""Which episodes an evaluation needs, and which of them are still to be played."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from pathlib import Path

from distributed_rl.config.evaluation import EvalConfig
from distributed_rl.errors import InputError
from distributed_rl.evaluation.episode_tasks import Job
from distributed_rl.evaluation.fingerprint import fingerprint
from distributed_rl.evaluation.play import Episode, Outcome, Rules, episode_seeds
from distributed_rl.evaluation.selection import is_held_out
from distributed_rl.results.records import EpisodeRecord, Records, Series, freeze
from distributed_rl.results.summary import Score
from distributed_rl.runs import checkpoint
from distributed_rl.runs.checkpoint import Checkpoint
from distributed_rl.runs.lookup import run_of


class Plan:
    def __init__(self, config: EvalConfig) -> None:
        self._config = config
        self._count = config.episodes
        self._seeds = episode_seeds(config.seed, config.episodes)
        self._records = functools.cache(Records)
        self.checkpoints: dict[Path, Checkpoint] = {}
        """Without their weights, which for a whole sweep would not fit in memory."""
        self.wanted: dict[tuple[Path, Series], Path] = {}
        """The checkpoint that is to play each series of each run."""

    def add(self, path: Path, saved: Checkpoint, games: Iterable[str]) -> None:
        self.checkpoints[path] = dataclasses.replace(saved, network={})
        run = run_of(path)
        step = saved.counters.steps
        weights = checkpoint.weights_hash(path)
        rules = self._rules(path)
        protocol = freeze(rules.describe())
        for game in games:
            held_out = is_held_out(game, rules.protocol, saved)
            code = fingerprint(game, rules.protocol, saved.config.network)
            series = Series(step, weights, game, held_out, protocol, self._config.seed, code)
            if (run, series) in self.wanted:
                raise InputError(f"{path} is named twice, and would count as two seeds")
            self.wanted[run, series] = path

    def count_known(self) -> int:
        missing = [self._records(run).missing(series, self._count) for run, series in self.wanted]
        return sum(self._count - len(numbers) for numbers in missing)

    def jobs(self) -> list[Job]:
        """Random play of a game is played once, and goes on record in every run that needs it."""
        owners = {(path, series): [run] for (run, series), path in self.wanted.items()}
        first: dict[Series, Path] = {}
        for (run, series), path in self.wanted.items() if self._config.random else ():
            random = series.at_random()
            owners.setdefault((first.setdefault(random, path), random), []).append(run)
        jobs: dict[tuple[Path, bool], Job] = {}
        for (path, series), runs in owners.items():
            policy = None if series in first else path
            job = jobs.setdefault((path, not policy), Job(policy, self._rules(path), {}))
            every = [self._records(run) for run in dict.fromkeys(runs)]
            for number, seed in enumerate(self._seeds):
                lacking = [each for each in every if number not in each.episodes[series]]
                keep = functools.partial(self._keep, lacking, series, number)
                if len(lacking) == len(every):
                    job.episodes[Episode(series.game, seed)] = keep
                elif lacking:
                    source = next(each for each in every if each not in lacking)
                    known = source.episodes[series][number]
                    keep(Outcome(known.score, known.length, known.truncated, known.info))
        return [job for job in jobs.values() if job.episodes]

    def scores(self, labels: Mapping[Path, str]) -> list[Score]:
        """Once every job is done. `labels` gives each run's experiment."""
        return [
            Score(labels[run], run, series, self._take(run, series), random)
            for run, series in self.wanted
            for random in [self._take(run, series.at_random()) if self._config.random else ()]
        ]

    def _rules(self, path: Path) -> Rules:
        saved = self.checkpoints[path]
        protocol = self._config.env.applied_to(saved.config.env)
        return Rules(protocol, saved.spec, self._config.epsilon, saved.config.workers.overlap)

    def _keep(self, lacking: list[Records], series: Series, number: int, outcome: Outcome) -> None:
        for records in lacking:
            records.add(series, number, EpisodeRecord(*outcome[:3], self._count, outcome.info))

    def _take(self, run: Path, series: Series) -> list[EpisodeRecord]:
        records = self._records(run)
        episodes = records.first(series, self._count)
        if len(records.finished(series)) < self._count:  # a longer, unfinished one played them
            records.add(series, 0, episodes[0]._replace(planned=self._count))
        elif not records.has_latest_code(series):  # an edit was undone, and a report must know
            records.add(series, 0, episodes[0])
        return episodes
