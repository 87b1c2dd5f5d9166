"""One algorithm, one seed, from first weights to final figures."""

import contextlib
import math
import time
from typing import Any, NamedTuple

import numpy as np

from distributed_rl.baselines import learning, least_squares, planning
from distributed_rl.baselines.algorithms import Algorithm, Target
from distributed_rl.baselines.baseline_config import Variant
from distributed_rl.baselines.environment import open_env
from distributed_rl.baselines.learning import (
    REWARD,
    ROW,
    TERMINATED,
    TRUNCATED,
    LinearAgent,
    TransitionTable,
    TrueValues,
    UpdateRule,
)
from distributed_rl.baselines.trial_setup import ExactSolution, TrialSetup
from distributed_rl.errors import InputError

CURVE_POINTS = 200
LEAST_SQUARES_FITS = 20
MAX_SHOWN_WEIGHTS = 100

_INTEGERS = np.zeros(0, np.int64)
_FLOATS = np.zeros(0)
NO_TABLE = TransitionTable(_INTEGERS, _FLOATS, _INTEGERS, _FLOATS, _FLOATS, _INTEGERS)
NO_TRUE_VALUES = TrueValues(_INTEGERS, _FLOATS)


class OutOfTime(Exception):
    """A trial passed its deadline."""


class TrialResult(NamedTuple):
    """NaN stands for a figure that does not apply, or that divergence left unmeasured."""

    curve: np.ndarray  # of learning.POINT
    values: np.ndarray  # [shown states]: v, or max q
    actions: np.ndarray  # [shown states]: a greedy one
    weights: np.ndarray  # empty when there are many
    diverged: bool
    greedy_return: float = math.nan
    greedy_cut_off: float = math.nan


def early_episodes(episodes: int) -> int:
    """How many come before the last tenth, over which the online return is taken."""
    return episodes * 9 // 10


def new_curve(episodes: int, points: int) -> np.ndarray:
    """Evenly spaced points, one of them just before the last tenth of the episodes."""
    ends = {math.ceil(episodes * point / points) for point in range(1, points + 1)}
    ends = (ends | {early_episodes(episodes)}) - {0}
    curve = np.full(len(ends), np.array((0, *[math.nan] * 4), learning.POINT))
    curve["episode"] = sorted(ends)
    return curve


def _make_rule(setup: TrialSetup, variant: Variant) -> UpdateRule:
    config = setup.config
    algorithm = variant.algorithm
    return UpdateRule(
        target=int(algorithm.target),
        control=algorithm.control,
        first_visit=algorithm.first_visit,
        incremental=algorithm.method != "least_squares",
        replays=config.replay.samples_per_step if algorithm.method == "replay" else 0,
        gamma=config.gamma,
        alpha=variant.alpha / setup.features.step_size_divisor,
        alpha_decay=config.alpha_decay,
        epsilon=variant.epsilon,
        epsilon_decay=config.epsilon_decay,
        max_episode_steps=setup.time_limit,
    )


def _make_agent(setup: TrialSetup, algorithm: Algorithm) -> LinearAgent:
    features = setup.features
    capacity = algorithm.log_capacity(setup.time_limit, setup.config.replay.capacity)
    columns = algorithm.weight_columns(setup.actions)
    # States that cannot be numbered take rows in turn. A step uses two at most, with its reset.
    indices, amounts = setup.bank if setup.observations.shape else features.empty(2 * capacity + 2)
    watched_rows = len(indices) if algorithm.first_visit else 0
    return LinearAgent(
        indices=indices,
        amounts=amounts,
        weights=np.repeat(features.first_weights[:, None], columns, axis=1),
        visits=np.zeros((features.count, columns)),
        policy=setup.policy,
        behaviour=setup.behaviour,
        log=np.zeros(capacity, learning.STEP),
        last_seen=np.zeros((watched_rows, columns), np.int64),
        scratch=np.zeros(setup.actions),
    )


def _true_values(exact: ExactSolution | None, algorithm: Algorithm) -> TrueValues:
    if exact is None:
        return NO_TRUE_VALUES
    values = exact.true_values[algorithm.control]
    return TrueValues(exact.model.rows[exact.scored], values[exact.scored])


class Trial:
    def __init__(self, setup: TrialSetup, variant: Variant, seed: int) -> None:
        self.setup = setup
        self.variant = variant
        self.rng = np.random.default_rng([setup.config.seed, seed])
        self.rule = _make_rule(setup, variant)
        self.agent = _make_agent(setup, variant.algorithm)
        self.true_values = _true_values(setup.exact, variant.algorithm)
        self.last_row = 0

    def run(self, deadline: float = math.inf) -> TrialResult:
        algorithm = self.variant.algorithm
        points = LEAST_SQUARES_FITS if algorithm.method == "least_squares" else CURVE_POINTS
        curve = new_curve(self.variant.episodes, points)
        if algorithm.method == "sweep":
            self._sweep(curve)
            return self._result(curve)
        # A new environment for each seed, since wrappers may carry state from one to the next.
        with open_env(self.setup.config) if self.setup.live else contextlib.nullcontext() as env:
            self._play(env, self.rule, curve, deadline)
            result = self._result(curve)
            if result.diverged or not algorithm.control:
                return result
            score, cut_off = self._evaluate_greedy(env, deadline)
        return result._replace(greedy_return=score, greedy_cut_off=cut_off)

    def _evaluate_greedy(self, env: Any, deadline: float) -> tuple[float, float]:
        """The greedy policy's return, and the share of its episodes that the time limit ends."""
        if self.setup.exact:
            model = self.setup.exact.model
            policy = planning.greedy(self._estimates())[model.rows]
            return planning.expected_return(model, policy, self.setup.time_limit)
        episodes = self.setup.config.eval_episodes
        frozen = self.rule._replace(target=int(Target.BEST), incremental=False, epsilon=0.0)
        curve = new_curve(episodes, points=1)
        self._play(env, frozen, curve, deadline)
        return curve["return_sum"].sum() / episodes, curve["cut_off"].sum() / episodes

    def _play(self, env: Any, rule: UpdateRule, curve: np.ndarray, deadline: float) -> None:
        """Runs the compiled loop, and does for it what only Python can."""
        setup = self.setup
        table = setup.exact.model.table if setup.exact and env is None else NO_TABLE
        row_of = setup.observations.number if setup.observations.shape else self._new_row
        first_action = int(env.action_space.start) if env else 0
        seed: int | None = int(self.rng.integers(2**31))
        fits_least_squares = rule is self.rule and not rule.incremental
        array = np.zeros(4)
        result: Any = array.data  # a memoryview is quicker to write to
        point = 0
        requests = learning.play(self.agent, rule, table, self.true_values, curve, array, self.rng)
        for request in requests:
            if request >= 0:
                observation, reward, terminated, truncated, _ = env.step(first_action + request)
                if not math.isfinite(reward):
                    raise InputError(f"{setup.config.env} gave a reward of {reward}")
                result[ROW] = row_of(observation)
                result[REWARD] = float(reward)
                result[TERMINATED] = float(terminated)
                result[TRUNCATED] = float(truncated)
                continue
            if time.monotonic() > deadline:
                raise OutOfTime
            if request == learning.RESET:
                observation = env.reset(seed=seed)[0]
                result[ROW] = row_of(observation)
                seed = None
            elif request == learning.FIT and fits_least_squares:
                steps = int(curve["steps"][point])
                ridge = setup.config.replay.ridge
                least_squares.fit(self.agent, rule, steps, setup.features.first_weights, ridge)
                point += 1

    def _new_row(self, observation: Any) -> int:
        features = self.setup.features
        point = self.setup.observations.read(observation)
        if len(point) != len(features.low) or not math.isfinite(sum(point)):
            raise InputError(f"the observation {point!s:.80} is outside observation_space")
        row = (self.last_row + 1) % len(self.agent.indices)
        indices = self.agent.indices[row : row + 1]
        amounts = self.agent.amounts[row : row + 1]
        features.write(np.array([point], float), indices, amounts)
        self.last_row = row
        return row

    def _sweep(self, curve: np.ndarray) -> None:
        """w ← w + α · mean over states of (E[r + γv(s′)] − v(s)) x(s). Stops on divergence."""
        setup = self.setup
        rule = self.rule
        assert setup.exact
        model = setup.exact.model
        policy = model.by_state(setup.policy)
        weights = self.agent.weights[:, 0]
        features = setup.matrix[model.rows]
        transposed = features.T
        shares = model.reachable / model.reachable.sum()
        start_size = max(1, np.abs(weights).max() * setup.features.active)
        bound = learning.divergence_bound(rule, start_size, np.abs(model.rewards).max())
        values = features @ weights
        sweep = 0
        for point in curve:
            while sweep < point["episode"]:
                sweep += 1
                errors = (policy * model.backup(values, rule.gamma)).sum(axis=1) - values
                weights += rule.alpha / sweep**rule.alpha_decay * (transposed @ (shares * errors))
                values = features @ weights
                if np.abs(values).max() > bound:
                    return
            value_errors = values[setup.exact.scored] - self.true_values.values
            point["steps"] = sweep
            point["value_error"] = math.sqrt(np.mean(value_errors**2))

    def _estimates(self) -> np.ndarray:
        """[points, actions] of q, or [points, 1] of v."""
        estimates = self.setup.matrix @ self.agent.weights
        if self.rule.target == Target.DOUBLE:
            first, second = np.hsplit(estimates, 2)
            return (first + second) / 2
        return estimates

    def _result(self, curve: np.ndarray) -> TrialResult:
        estimates = self._estimates()[self.setup.shown]
        weights = self.agent.weights
        return TrialResult(
            curve=curve,
            values=estimates.max(axis=1),
            actions=estimates.argmax(axis=1).astype(np.int16),
            weights=weights.flatten() if weights.size <= MAX_SHOWN_WEIGHTS else np.zeros(0),
            diverged=math.isnan(curve["steps"][-1]),  # it stopped before the last point
        )
