"""All that the seeds of a run share, worked out and checked once, before any of them starts."""

import math
import re
from typing import Any

import gymnasium
import numpy as np

from distributed_rl.baselines import least_squares, planning
from distributed_rl.baselines.algorithms import Algorithm, Target
from distributed_rl.baselines.environment import Observations, open_env, random_play, time_limit
from distributed_rl.baselines.features import Features, as_matrix
from distributed_rl.baselines.model import Model, obstacle, read_model
from distributed_rl.baselines.settings import BaselineConfig, Variant
from distributed_rl.errors import InputError

END_PROBE_STEPS = 50_000
MAX_BYTES = 4 << 30
MAX_SHOWN_STATES = 10_000
MAP_SIDE = 40  # points along each axis at which a two-dimensional space's values are shown


class Experiment:
    def __init__(self, config: BaselineConfig) -> None:
        self.config, self.variants = config, config.variants()
        env: Any = open_env(config)
        with env:
            self.registration = gymnasium.registry.get(config.env)
            self.observations = Observations(env.observation_space)
            self.actions, self.time_limit = int(env.action_space.n), time_limit(env)
            self.features = Features(config, env, self.observations)
            vouched = config.dynamics == "table"
            self.obstacle = obstacle(env, vouched)
            if vouched and self.obstacle:
                raise InputError(f"dynamics=table cannot hold for {config.env}: {self.obstacle}")
            self.model = None if self.obstacle else read_model(env, vouched)
            self.live = self.model is None or config.dynamics == "live"
            self.kind = type(env.unwrapped).__name__
            self.grid = _grid(env.unwrapped, self.observations)
            self._map_states()
            for variant in self.variants:
                self._check(variant)
            if any(variant.algorithm.target == Target.RETURN for variant in self.variants):
                self._check_episodes_end(env)
        self.policy = self._read_policy("policy", config.policy)
        self.behaviour = self._read_policy("behaviour", config.behaviour or config.policy)
        self._check_off_policy()
        if self.model:
            self._solve(self.model)

    def _map_states(self) -> None:
        """Picks the points that have a feature row from the start, and those of them to show."""
        features, shape = self.features, self.observations.shape
        self.points = np.zeros((0, len(features.low)))
        if shape:
            _check_size("the features of every state", math.prod(shape) * features.active * 16)
            self.points = self.observations.points()
        elif len(features.low) == 2:
            axes = np.linspace(features.low, features.high, MAP_SIDE).T
            self.points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 2)
        self.bank = features.bank(self.points)
        self.matrix = as_matrix(*self.bank, features.count)
        shown = np.arange(len(self.points))
        if self.model:
            shown = np.unique(self.model.rows[self.model.reachable])
        self.shown = shown if len(shown) <= MAX_SHOWN_STATES else shown[:0]
        each = (len(self.shown) + 1200) * 8  # a seed's values and its curve
        _check_size("the results of so many seeds", self.config.seeds * len(self.variants) * each)

    def columns(self, algorithm: Algorithm) -> int:
        return self.actions * (1 + (algorithm.target == Target.DOUBLE)) if algorithm.control else 1

    def log_capacity(self, algorithm: Algorithm) -> int:
        episode = self.time_limit if algorithm.target == Target.RETURN else 1
        return (
            episode if algorithm.method == "online" else max(self.config.replay.capacity, episode)
        )

    def _check(self, variant: Variant) -> None:
        algorithm, features = variant.algorithm, self.features
        if not algorithm.samples:
            if self.obstacle:
                raise InputError(
                    f"{variant.name} needs a model of {self.config.env}: {self.obstacle}"
                )
            return
        weights, steps = features.count * self.columns(algorithm), self.log_capacity(algorithm)
        step_bytes = 56 + (0 if self.observations.shape else 32 * features.active)
        if algorithm.method == "least_squares":
            step_bytes += 32 * features.active * self.columns(algorithm)
            if weights > least_squares.MAX_WEIGHTS:
                raise InputError(
                    f"{variant.name} solves for at most {least_squares.MAX_WEIGHTS:,} weights, and "
                    f"features={features.kind} makes {weights:,}; use fewer tiles, or fourier"
                )
        what = f"{variant.name} with {weights:,} weights and a memory of {steps:,} steps"
        _check_size(what, 16 * weights + steps * step_bytes)

    def _check_episodes_end(self, env: gymnasium.Env) -> None:
        if self.model:
            ends, evidence = self.model.end_chances.any(), "can never end"
        else:
            ends = any(step[-1] for step in random_play(env, END_PROBE_STEPS))
            evidence = f"did not end once in {END_PROBE_STEPS:,} random steps"
        if not ends:
            raise InputError(
                f"Monte Carlo needs episodes that end, and those of {self.config.env} {evidence} "
                f"(the time limit of {self.time_limit:,} steps is not an end); use td0 or sarsa"
            )

    def _read_policy(self, key: str, words: list[Any]) -> np.ndarray:
        """[observations or 1, actions]"""
        text = ",".join(map(str, words))
        if text == "random":
            return np.full((1, self.actions), 1 / self.actions)
        if text == "optimal" and self.model:
            values, _ = planning.policy_iteration(self.model, self.config.gamma)
            return planning.improve(self.model, values, self.config.gamma)[: len(self.points)]
        if (match := re.fullmatch(r"stick_(\d\d?)", text)) and self.kind == "BlackjackEnv":
            return np.eye(2)[(self.points[:, 0] < int(match[1])).astype(int)]
        try:
            chances = np.array([words], float)
        except ValueError:
            chances = np.zeros((1, 1))
        if chances.size != self.actions or chances.min() < 0 or not abs(chances.sum() - 1) < 0.011:
            raise InputError(
                f"{key}={text} must be random, optimal (given a model), stick_N (for Blackjack) "
                f"or {self.actions} chances that sum to 1"
            )
        return chances / chances.sum()

    def _check_off_policy(self) -> None:
        pair = np.broadcast_arrays(self.policy, self.behaviour)
        self.policy, self.behaviour = (np.array(each, order="C") for each in pair)
        if (self.policy[self.behaviour == 0] > 0).any():
            raise InputError("behaviour never takes an action that policy does")
        for variant in self.variants:
            algorithm = variant.algorithm
            if (
                self.config.behaviour
                and algorithm.target == Target.RETURN
                and not algorithm.control
            ):
                raise InputError(f"{variant.name} is on-policy; with a behaviour, use td0 or lstd")

    def state_policy(self, model: Model) -> np.ndarray:
        """The policy to evaluate, as [states, actions]."""
        return self.policy[np.minimum(model.rows, len(self.policy) - 1)]

    def _solve(self, model: Model) -> None:
        gamma = self.config.gamma
        self.true_values = {  # v* for control, v_π for prediction
            control: planning.policy_iteration(model, gamma)[0]
            if control
            else planning.evaluate_policy(model, self.state_policy(model), gamma)
            for control in {variant.algorithm.control for variant in self.variants}
        }
        self.optimal_return = model.starts @ planning.value_iteration(model, 1, self.time_limit)[0]
        # An observation that stands for two states has no one true value.
        alone = np.bincount(model.rows, model.reachable)[model.rows] == 1
        self.scored = np.flatnonzero(model.reachable & alone)


def _check_size(what: str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{what} would take {size / 2**30:,.0f} GiB; the limit is 4")


def _grid(core: Any, observations: Observations) -> tuple[int, ...]:
    """The rows and columns of a grid world, or nothing."""
    shape = (core.nrow, core.ncol) if hasattr(core, "ncol") else getattr(core, "shape", ())
    fits = isinstance(shape, tuple) and len(shape) == 2
    return shape if fits and observations.shape == (math.prod(shape),) else ()
