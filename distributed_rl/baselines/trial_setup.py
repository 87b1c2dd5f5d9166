"""What all the trials of a run share, worked out and checked once, before any of them starts."""

import math
import re
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from distributed_rl.baselines import least_squares, planning
from distributed_rl.baselines.algorithms import Target
from distributed_rl.baselines.baseline_config import BaselineConfig, Variant
from distributed_rl.baselines.environment import Observations, open_env, random_play, time_limit
from distributed_rl.baselines.features import Bank, Features, as_matrix, make_features
from distributed_rl.baselines.model import TabularModel, find_obstacle, read_model
from distributed_rl.errors import InputError

END_PROBE_STEPS = 50_000
MAX_BYTES = 4 << 30
MAX_SHOWN_STATES = 10_000
MAP_SIDE = 40  # points along each axis at which a two-dimensional space's values are shown


@dataclass(frozen=True)
class ExactSolution:
    """What dynamic programming on the environment's model gives."""

    model: TabularModel
    true_values: dict[bool, np.ndarray]
    """By `Algorithm.control`: v* for control and v_π for prediction, each [states]."""
    optimal_return: float
    scored: np.ndarray
    """The states over which the value error is taken."""


@dataclass(frozen=True)
class TrialSetup:
    config: BaselineConfig
    variants: list[Variant]
    registration: EnvSpec | None
    env_class: str
    observations: Observations
    actions: int
    time_limit: int
    grid: tuple[int, ...]
    """The rows and columns of a grid world. Empty for any other environment."""
    features: Features
    points: np.ndarray
    """[points, dimensions]: the observations whose features are known from the start."""
    bank: Bank
    """The features of `points`, as the compiled loop reads them."""
    matrix: Any
    """The same features as a [points, features] matrix."""
    shown: np.ndarray
    """Which of `points` have their values in the results."""
    policy: np.ndarray
    """[points or 1, actions]: what prediction evaluates."""
    behaviour: np.ndarray
    """What prediction plays, in the shape of `policy`."""
    obstacle: str | None
    """Why the environment has no model, if it has none."""
    exact: ExactSolution | None
    """None without a model."""

    @property
    def live(self) -> bool:
        """Whether trials call the environment's `step`, as opposed to drawing from its table."""
        return self.exact is None or self.config.dynamics == "live"


def make_setup(config: BaselineConfig) -> TrialSetup:
    """Raises `InputError` for anything that would keep a trial from running."""
    variants = config.variants()
    env: Any = open_env(config)
    with env:
        observations = Observations(env.observation_space)
        actions = int(env.action_space.n)
        limit = time_limit(env)
        features = make_features(config, env, observations)
        env_class = type(env.unwrapped).__name__
        grid = _grid(env.unwrapped, observations)

        vouched = config.dynamics == "table"
        obstacle = find_obstacle(env, vouched)
        if vouched and obstacle:
            raise InputError(f"dynamics=table cannot hold for {config.env}: {obstacle}")
        model = None if obstacle else read_model(env, vouched)

        points = _points(observations, features)
        shown = _shown(points, model)
        trial_bytes = (len(shown) + 1200) * 8  # its values and its curve
        _check_size("the results of so many seeds", config.seeds * len(variants) * trial_bytes)
        for variant in variants:
            if variant.algorithm.samples:
                _check_memory(config, variant, observations, features, actions, limit)
            elif obstacle:
                raise InputError(f"{variant.name} needs a model of {config.env}: {obstacle}")
        if any(variant.algorithm.target == Target.RETURN for variant in variants):
            _check_episodes_end(config, env, model)

    policy = _read_policy(config, "policy", env_class, actions, points, model)
    behaviour = policy
    if config.behaviour:
        behaviour = _read_policy(config, "behaviour", env_class, actions, points, model)
        policy, behaviour = _in_one_shape(policy, behaviour)
        _check_off_policy(variants, policy, behaviour)

    bank = features.bank(points)
    return TrialSetup(
        config=config,
        variants=variants,
        registration=gymnasium.registry.get(config.env),
        env_class=env_class,
        observations=observations,
        actions=actions,
        time_limit=limit,
        grid=grid,
        features=features,
        points=points,
        bank=bank,
        matrix=as_matrix(*bank, features.count),
        shown=shown,
        policy=policy,
        behaviour=behaviour,
        obstacle=obstacle,
        exact=_solve(model, variants, policy, config.gamma, limit) if model else None,
    )


def _grid(core: Any, observations: Observations) -> tuple[int, ...]:
    shape = (core.nrow, core.ncol) if hasattr(core, "ncol") else getattr(core, "shape", ())
    is_two_dimensional = isinstance(shape, tuple) and len(shape) == 2
    return shape if is_two_dimensional and observations.shape == (math.prod(shape),) else ()


def _points(observations: Observations, features: Features) -> np.ndarray:
    """Every observation if they can be numbered, a grid over a plane, or else none."""
    if observations.shape:
        size = math.prod(observations.shape) * features.active * 16
        _check_size("the features of every state", size)
        return observations.points()
    if len(features.low) == 2:
        axes = np.linspace(features.low, features.high, MAP_SIDE).T
        return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 2)
    return np.zeros((0, len(features.low)))


def _shown(points: np.ndarray, model: TabularModel | None) -> np.ndarray:
    """The points that play can reach, or none if they are too many."""
    shown = np.unique(model.rows[model.reachable]) if model else np.arange(len(points))
    return shown if len(shown) <= MAX_SHOWN_STATES else shown[:0]


def _check_size(what: str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{what} would take {size / 2**30:,.0f} GiB; the limit is 4")


def _check_memory(
    config: BaselineConfig,
    variant: Variant,
    observations: Observations,
    features: Features,
    actions: int,
    limit: int,
) -> None:
    algorithm = variant.algorithm
    columns = algorithm.weight_columns(actions)
    weights = features.count * columns
    steps = algorithm.log_capacity(limit, config.replay.capacity)
    step_bytes = 56
    if not observations.shape:  # each step then keeps the features of its own observations
        step_bytes += 32 * features.active
    if algorithm.method == "least_squares":
        step_bytes += 32 * features.active * columns
        if weights > least_squares.MAX_WEIGHTS:
            raise InputError(
                f"{variant.name} solves for at most {least_squares.MAX_WEIGHTS:,} weights, and "
                f"features={features.kind} makes {weights:,}; use fewer tiles, or fourier"
            )
    what = f"{variant.name} with {weights:,} weights and a memory of {steps:,} steps"
    _check_size(what, 16 * weights + steps * step_bytes)


def _check_episodes_end(
    config: BaselineConfig, env: gymnasium.Env, model: TabularModel | None
) -> None:
    if model:
        ends = bool(model.end_probabilities.any())
        evidence = "can never end"
    else:
        ends = any(step.terminated for step in random_play(env, END_PROBE_STEPS))
        evidence = f"did not end once in {END_PROBE_STEPS:,} random steps"
    if not ends:
        raise InputError(
            f"Monte Carlo needs episodes that end, and those of {config.env} {evidence} "
            f"(the time limit of {time_limit(env):,} steps is not an end); use td0 or sarsa"
        )


def _read_policy(
    config: BaselineConfig,
    setting: str,
    env_class: str,
    actions: int,
    points: np.ndarray,
    model: TabularModel | None,
) -> np.ndarray:
    """The policy that a setting describes, as [points or 1, actions]."""
    words = getattr(config, setting)
    text = ",".join(map(str, words))
    if text == "random":
        return np.full((1, actions), 1 / actions)
    if text == "optimal" and model:
        values, _ = planning.policy_iteration(model, config.gamma)
        return planning.improve(model, values, config.gamma)[: len(points)]
    stick = re.fullmatch(r"stick_(\d\d?)", text)
    if stick and env_class == "BlackjackEnv":
        hits = points[:, 0] < int(stick[1])
        return np.column_stack([~hits, hits]).astype(float)
    try:
        probabilities = np.array([words], float)
    except ValueError:
        probabilities = np.zeros((1, 1))
    sums_to_one = abs(probabilities.sum() - 1) < 0.011
    if probabilities.size != actions or probabilities.min() < 0 or not sums_to_one:
        raise InputError(
            f"{setting}={text} must be random, optimal (given a model), stick_N (for Blackjack) "
            f"or {actions} probabilities that sum to 1"
        )
    return probabilities / probabilities.sum()


def _in_one_shape(*policies: np.ndarray) -> list[np.ndarray]:
    """Copies, because numba would compile the loop anew for a broadcast view."""
    return [np.array(policy, order="C") for policy in np.broadcast_arrays(*policies)]


def _check_off_policy(variants: list[Variant], policy: np.ndarray, behaviour: np.ndarray) -> None:
    if (policy[behaviour == 0] > 0).any():
        raise InputError("behaviour never takes an action that policy does")
    for variant in variants:
        if variant.algorithm.target == Target.RETURN and not variant.algorithm.control:
            raise InputError(f"{variant.name} is on-policy; with a behaviour, use td0 or lstd")


def _solve(
    model: TabularModel, variants: list[Variant], policy: np.ndarray, gamma: float, limit: int
) -> ExactSolution:
    true_values = {}
    if not all(variant.algorithm.control for variant in variants):
        true_values[False] = planning.evaluate_policy(model, model.by_state(policy), gamma)
    if any(variant.algorithm.control for variant in variants):
        true_values[True], _ = planning.policy_iteration(model, gamma)
    best_returns, _ = planning.value_iteration(model, gamma=1, max_sweeps=limit)
    # An observation that stands for two states has no one true value.
    states_per_row = np.bincount(model.rows, model.reachable)
    is_alone = states_per_row[model.rows] == 1
    scored = np.flatnonzero(model.reachable & is_alone)
    return ExactSolution(model, true_values, float(model.starts @ best_returns), scored)
