"""Dynamic programming on a model: the truth that the other algorithms are measured against."""

import numba
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from distributed_rl.baselines.model import TabularModel, downstream
from distributed_rl.errors import InputError

TOLERANCE = 1e-12
MAX_SWEEPS = 200_000


def greedy(q: np.ndarray, slack: float = 0.0) -> np.ndarray:
    """The policy that picks at random among the actions within `slack` of the best."""
    best = q >= q.max(axis=1, keepdims=True) - slack
    return best / best.sum(axis=1, keepdims=True)


def improve(model: TabularModel, values: np.ndarray, gamma: float) -> np.ndarray:
    """The greedy policy, with rounding error kept from breaking ties."""
    return greedy(model.backup(values, gamma), 100 * TOLERANCE * np.abs(values).max())


def evaluate_policy(model: TabularModel, policy: np.ndarray, gamma: float) -> np.ndarray:
    """Solves v = r_π + γ P_π v. `model.backup` turns the answer into q."""
    transitions = model.under(policy)
    rewards = (policy * model.rewards).sum(axis=1)
    # States from which no reward lies ahead are worth 0, even at γ = 1 with no end in reach.
    has_reward_ahead = downstream(transitions.T, rewards != 0)
    may_end = (policy * model.end_probabilities).sum(axis=1) > 0
    if gamma == 1 and not downstream(transitions.T, may_end | ~has_reward_ahead).all():
        raise InputError("with gamma=1, rewards that never stop have no finite sum; lower gamma")
    discounts = np.where(has_reward_ahead, float(gamma), 0.0)
    discounted = sparse.diags_array(discounts) @ transitions
    return spsolve((sparse.eye_array(model.states) - discounted).tocsc(), rewards)


def policy_iteration(model: TabularModel, gamma: float) -> tuple[np.ndarray, int]:
    """v*, and how many rounds of evaluating and then acting greedily it took."""
    values = evaluate_policy(model, greedy(np.zeros_like(model.rewards)), gamma)
    rounds = 1
    gain = np.inf
    while gain > 1e-9 * np.abs(values).max():
        old = values
        values = evaluate_policy(model, improve(model, values, gamma), gamma)
        gain = (values - old).max()
        rounds += 1
    return values, rounds


def value_iteration(model: TabularModel, gamma: float, max_sweeps: int) -> tuple[np.ndarray, int]:
    """v ← max_a q from zero, until it settles: the best return within so many steps."""
    values = np.zeros(model.states)
    sweeps = 0
    change = np.inf
    while sweeps < max_sweeps and change > TOLERANCE * np.abs(values).max():
        old = values
        values = model.backup(values, gamma).max(axis=1)
        change = np.abs(values - old).max()
        sweeps += 1
    return values, sweeps


def expected_return(model: TabularModel, policy: np.ndarray, steps: int) -> tuple[float, float]:
    """A policy's exact undiscounted return under a time limit, and the probability of a cut-off."""
    matrix = model.continuations
    offsets = matrix.indptr.astype(np.int64)
    successors = matrix.indices.astype(np.int64)
    policy = np.ascontiguousarray(policy)
    return _carry(model.starts, policy, model.rewards, offsets, successors, matrix.data, steps)


@numba.njit(cache=True)
def _carry(
    starts: np.ndarray,
    policy: np.ndarray,
    rewards: np.ndarray,
    offsets: np.ndarray,
    successors: np.ndarray,
    probabilities: np.ndarray,
    steps: int,
) -> tuple[float, float]:
    """Carries the distribution of states forward, one step at a time."""
    states, actions = policy.shape
    here = starts
    total = 0.0
    playing = 1.0  # the probability that the episode has not ended
    for _ in range(steps):
        ahead = np.zeros(states)
        playing = 0.0
        for state in range(states):
            if here[state] == 0:
                continue
            for action in range(actions):
                mass = here[state] * policy[state, action]
                pair = state * actions + action
                if mass > 0:
                    total += mass * rewards[state, action]
                    for link in range(offsets[pair], offsets[pair + 1]):
                        ahead[successors[link]] += mass * probabilities[link]
                        playing += mass * probabilities[link]
        if playing < TOLERANCE:
            return total, 0.0
        here = ahead
    return total, playing
