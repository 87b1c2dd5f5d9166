"""How often each 95% interval holds the true figure, by simulation.

python -m benchmarks.interval_coverage [--games=1,8,57] [--seeds=1,2,3,5,10] [--percentile]

A game has a level of its own, and a seed's score is that level times a log-normal factor. With
`--shared`, one run plays every game, and half of the variance is the run's. With one seed the
intervals are over 30 episodes, and are held against that checkpoint's true score.
"""

import argparse
import collections

import numpy as np
import scipy.stats

from distributed_rl.results import statistics

EPISODES = 30
POPULATION = 20_000
LEAD = 1.2  # of one method's scores over the other's
THRESHOLD = np.array([0.6])


class Suite:
    def __init__(self, games: int, shared: bool, rng: np.random.Generator) -> None:
        self.names, self._shared, self._rng = [f"game {g}" for g in range(games)], shared, rng
        self._levels = 0.6 * np.exp(scipy.stats.norm.ppf((np.arange(games) + 0.5) / games))
        self._spreads = rng.permutation(np.linspace(0.15, 0.6, games + 2)[1:-1])

    def scores(self, count: int) -> np.ndarray:
        """[count, games]"""
        noise = self._rng.normal(size=(count, len(self.names)))
        if self._shared:
            noise = (noise + self._rng.normal(size=(count, 1))) / np.sqrt(2)
        return self._levels * np.exp(self._spreads * noise)

    def runs(self, scores: np.ndarray) -> list[dict[str, float]]:
        rows = [dict(zip(self.names, row, strict=True)) for row in scores]
        return rows if self._shared else [{game: row[game]} for row in rows for game in row]


def true_measures(scores: np.ndarray) -> dict[str, float]:
    return {
        "iqm": scipy.stats.trim_mean(scores, 0.25, axis=None),
        "median": np.median(scores.mean(0)),
        "mean": scores.mean(),
        "optimality_gap": 1 - np.minimum(scores, 1).mean(),
    }


def coverage(games: int, seeds: int, trials: int, shared: bool = False) -> dict[str, float]:
    """The share of the intervals that were given which hold the truth, for each kind."""
    suite = Suite(games, shared, np.random.default_rng([games, seeds]))
    population = suite.scores(POPULATION)
    truth = true_measures(population if seeds > 1 else population.mean(0, keepdims=True))
    truth["game"] = population[:, 0].mean()
    truth["improvement"] = (LEAD * suite.scores(POPULATION) > population).mean()
    truth["profile"] = (population > THRESHOLD).mean()
    hits = collections.defaultdict(list)
    for _ in range(trials):
        sample = suite.scores(seeds if seeds > 1 else EPISODES)
        found = statistics.aggregate(suite.runs(sample), are_episodes=seeds == 1)
        intervals = {name: each["interval"] for name, each in found.items()}
        intervals["game"] = statistics.mean_interval(sample[:, 0].tolist())
        runs, better = suite.runs(sample[:seeds]), suite.runs(LEAD * suite.scores(seeds))
        intervals["improvement"] = statistics.improvement(better, runs)["interval"]
        intervals["profile"] = statistics.profile(runs, THRESHOLD)[1:, 0].tolist()
        for name, ends in intervals.items():
            if ends:
                hits[name].append(ends[0] <= truth[name] <= ends[1])
    return {name: float(np.mean(each)) for name, each in hits.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--games", default="1,8,57")
    parser.add_argument("--seeds", default="1,2,3,5,10")
    parser.add_argument("--shared", action="store_true")
    parser.add_argument(
        "--percentile", action="store_true", help="As rliable, however few the runs."
    )
    arguments = parser.parse_args()
    if arguments.percentile:
        statistics.ENOUGH_SEEDS = statistics.ENOUGH_RUNS = 2
    names = ["game", *statistics.MEASURES, "improvement", "profile"]
    print(f"| Games | Seeds | {' | '.join(names)} |\n|{'--:|' * (len(names) + 2)}")
    for games in map(int, arguments.games.split(",")):
        for seeds in map(int, arguments.seeds.split(",")):
            found = coverage(games, seeds, arguments.trials, arguments.shared)
            cells = [f"{100 * found[name]:.0f}" if name in found else "–" for name in names]
            print(f"| {games} | {seeds} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
