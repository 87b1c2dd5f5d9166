"""One algorithm, one seed, from first weights to final figures."""

import contextlib
import math
import time
from typing import Any, NamedTuple

import numpy as np

from distributed_rl.baselines import learning, least_squares, planning
from distributed_rl.baselines.algorithms import Target
from distributed_rl.baselines.environment import open_env
from distributed_rl.baselines.experiment import Experiment
from distributed_rl.baselines.learning import (
    REWARD,
    ROW,
    TERMINATED,
    TRUNCATED,
    Agent,
    Rule,
    Table,
    Truth,
)
from distributed_rl.baselines.settings import Variant
from distributed_rl.errors import InputError

CURVE_POINTS = 200
LEAST_SQUARES_FITS = 20
MAX_SHOWN_WEIGHTS = 100

_INTEGERS, _FLOATS = np.zeros(0, np.int64), np.zeros(0)
NO_TABLE = Table(_INTEGERS, _FLOATS, _INTEGERS, _FLOATS, _FLOATS, _INTEGERS)
NO_TRUTH = Truth(_INTEGERS, _FLOATS)


class OutOfTime(Exception):
    """A trial passed its deadline."""


class Outcome(NamedTuple):
    """NaN stands for a figure that does not apply, or that divergence left unmeasured."""

    curve: np.ndarray  # of learning.POINT
    values: np.ndarray  # [shown states]: v, or max q
    actions: np.ndarray  # [shown states]: a greedy one
    weights: np.ndarray  # empty when there are many
    diverged: bool
    greedy_return: float = math.nan
    greedy_cut_off: float = math.nan


def new_curve(episodes: int, points: int) -> np.ndarray:
    """Evenly spaced points, one of them just before the last tenth of the episodes."""
    ends = {-(-episodes * point // points) for point in range(1, points + 1)}
    ends = (ends | {episodes * 9 // 10}) - {0}
    curve = np.full(len(ends), np.array((0, *[math.nan] * 4), learning.POINT))
    curve["episode"] = sorted(ends)
    return curve


class Trial:
    def __init__(self, experiment: Experiment, variant: Variant, seed: int) -> None:
        self.experiment, self.variant = experiment, variant
        config, features, algorithm = experiment.config, experiment.features, variant.algorithm
        self.rng = np.random.default_rng([config.seed, seed])
        self.rule = Rule(
            int(algorithm.target),
            algorithm.control,
            algorithm.first_visit,
            algorithm.method != "least_squares",
            config.replay.samples_per_step if algorithm.method == "replay" else 0,
            config.gamma,
            variant.alpha / features.sharers,
            config.alpha_decay,
            variant.epsilon,
            config.epsilon_decay,
            experiment.time_limit,
        )
        capacity, columns = experiment.log_capacity(algorithm), experiment.columns(algorithm)
        # States that cannot be numbered take rows in turn. A step uses two at most, with its reset.
        bank = (
            experiment.bank if experiment.observations.shape else features.empty(2 * capacity + 2)
        )
        self.last_row = 0
        self.agent = Agent(
            *bank,
            weights=np.repeat(features.first_weights[:, None], columns, axis=1),
            visits=np.zeros((features.count, columns)),
            policy=experiment.policy,
            behaviour=experiment.behaviour,
            log=np.zeros(capacity, learning.STEP),
            last_seen=np.zeros((len(bank[0]) * algorithm.first_visit, columns), np.int64),
            scratch=np.zeros(experiment.actions),
        )
        self.truth = NO_TRUTH
        if model := experiment.model:
            values = experiment.true_values[algorithm.control]
            self.truth = Truth(model.rows[experiment.scored], values[experiment.scored])

    def run(self, deadline: float = math.inf) -> Outcome:
        experiment, algorithm = self.experiment, self.variant.algorithm
        points = LEAST_SQUARES_FITS if algorithm.method == "least_squares" else CURVE_POINTS
        curve = new_curve(self.variant.episodes, points)
        if algorithm.method == "sweep":
            return self._outcome(curve, diverged=not self._sweep(curve))
        # A new environment for each seed, since wrappers may carry state from one to the next.
        with open_env(experiment.config) if experiment.live else contextlib.nullcontext() as env:
            self._play(env, self.rule, curve, deadline)
            outcome = self._outcome(curve, diverged=math.isnan(curve["steps"][-1]))
            if outcome.diverged or not algorithm.control:
                return outcome
            if model := experiment.model:
                policy = planning.greedy(self._estimates())[model.rows]
                score, cut_off = planning.expected_return(model, policy, experiment.time_limit)
            else:
                episodes = experiment.config.eval_episodes
                frozen = self.rule._replace(target=int(Target.BEST), incremental=False, epsilon=0.0)
                self._play(env, frozen, test := new_curve(episodes, 1), deadline)
                score, cut_off = (
                    test["return_sum"].sum() / episodes,
                    test["cut_off"].sum() / episodes,
                )
        return outcome._replace(greedy_return=score, greedy_cut_off=cut_off)

    def _play(self, env: Any, rule: Rule, curve: np.ndarray, deadline: float) -> None:
        """Runs the compiled loop, and does for it what only Python can."""
        experiment = self.experiment
        table = experiment.model.table if experiment.model and env is None else NO_TABLE
        row_of = experiment.observations.number if experiment.observations.shape else self._new_row
        first_action = int(env.action_space.start) if env else 0
        seed: int | None = int(self.rng.integers(2**31))
        fits = rule is self.rule and not rule.incremental
        array = np.zeros(4)
        result: Any = array.data  # a memoryview is quicker to write to
        point = 0
        for request in learning.play(self.agent, rule, table, self.truth, curve, array, self.rng):
            if request >= 0:
                observation, reward, terminated, truncated, _ = env.step(first_action + request)
                if not math.isfinite(reward):
                    raise InputError(f"{experiment.config.env} gave a reward of {reward}")
                result[ROW], result[REWARD] = row_of(observation), float(reward)
                result[TERMINATED], result[TRUNCATED] = float(terminated), float(truncated)
                continue
            if time.monotonic() > deadline:
                raise OutOfTime
            if request == learning.RESET:
                result[ROW], seed = row_of(env.reset(seed=seed)[0]), None
            elif request == learning.FIT and fits:
                steps, point = int(curve["steps"][point]), point + 1
                first_weights = experiment.features.first_weights
                least_squares.fit(
                    self.agent, rule, steps, first_weights, experiment.config.replay.ridge
                )

    def _new_row(self, observation: Any) -> int:
        features, point = self.experiment.features, self.experiment.observations.read(observation)
        if len(point) != len(features.low) or not math.isfinite(sum(point)):
            raise InputError(f"the observation {point!s:.80} is outside observation_space")
        self.last_row = row = (self.last_row + 1) % len(self.agent.indices)
        indices, amounts = self.agent.indices[row : row + 1], self.agent.amounts[row : row + 1]
        features.write(np.array([point], float), indices, amounts)
        return row

    def _sweep(self, curve: np.ndarray) -> bool:
        """w ← w + α · mean over states of (E[r + γv(s′)] − v(s)) x(s). False on divergence."""
        experiment, rule, model = self.experiment, self.rule, self.experiment.model
        assert model
        policy, weights = experiment.state_policy(model), self.agent.weights[:, 0]
        features = experiment.matrix[model.rows]
        transposed, shares = features.T, model.reachable / model.reachable.sum()
        start_size = max(1, np.abs(weights).max() * experiment.features.active)
        bound = learning.divergence_bound(rule, start_size, np.abs(model.rewards).max())
        values, sweep = features @ weights, 0
        for point in curve:
            while sweep < point["episode"]:
                sweep += 1
                errors = (policy * model.backup(values, rule.gamma)).sum(axis=1) - values
                weights += rule.alpha / sweep**rule.alpha_decay * (transposed @ (shares * errors))
                values = features @ weights
                if np.abs(values).max() > bound:
                    return False
            point["steps"] = sweep
            point["value_error"] = math.sqrt(
                np.mean((values[experiment.scored] - self.truth.values) ** 2)
            )
        return True

    def _estimates(self) -> np.ndarray:
        """[points, actions] of q, or [points, 1] of v."""
        estimates = self.experiment.matrix @ self.agent.weights
        double = self.rule.target == Target.DOUBLE
        return np.add(*np.hsplit(estimates, 2)) / 2 if double else estimates

    def _outcome(self, curve: np.ndarray, diverged: bool) -> Outcome:
        shown, weights = self._estimates()[self.experiment.shown], self.agent.weights.ravel()
        few = weights[: len(weights) * (len(weights) <= MAX_SHOWN_WEIGHTS)].copy()
        return Outcome(
            curve, shown.max(axis=1), shown.argmax(axis=1).astype(np.int16), few, diverged
        )
