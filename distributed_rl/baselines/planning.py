"""Dynamic programming on a model: the truth that the other algorithms are measured against."""

import numba
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from distributed_rl.baselines.model import Model, downstream
from distributed_rl.errors import InputError

TOLERANCE = 1e-12
MAX_SWEEPS = 200_000


def greedy(q: np.ndarray, slack: float = 0.0) -> np.ndarray:
    """The policy that picks at random among the actions within `slack` of the best."""
    best = q >= q.max(axis=1, keepdims=True) - slack
    return best / best.sum(axis=1, keepdims=True)


def improve(model: Model, values: np.ndarray, gamma: float) -> np.ndarray:
    """The greedy policy, with rounding error kept from breaking ties."""
    return greedy(model.backup(values, gamma), 100 * TOLERANCE * np.abs(values).max())


def evaluate_policy(model: Model, policy: np.ndarray, gamma: float) -> np.ndarray:
    """Solves v = r_π + γ P_π v. `model.backup` turns the answer into q."""
    moves, rewards = model.under(policy), (policy * model.rewards).sum(axis=1)
    # States from which no reward lies ahead are worth 0, even at γ = 1 with no end in reach.
    earning = downstream(moves.T, rewards != 0)
    exits = ~earning | ((policy * model.end_chances).sum(axis=1) > 0)
    if gamma == 1 and not downstream(moves.T, exits).all():
        raise InputError("with gamma=1, rewards that never stop have no finite sum; lower gamma")
    moves = sparse.diags_array(gamma * earning.astype(float)) @ moves
    return spsolve((sparse.eye_array(model.states) - moves).tocsc(), rewards)


def policy_iteration(model: Model, gamma: float) -> tuple[np.ndarray, int]:
    """v*, and how many rounds of evaluating and then acting greedily it took."""
    values = evaluate_policy(model, greedy(np.zeros_like(model.rewards)), gamma)
    rounds, gain = 1, np.inf
    while gain > 1e-9 * np.abs(values).max():
        old, values = values, evaluate_policy(model, improve(model, values, gamma), gamma)
        rounds, gain = rounds + 1, (values - old).max()
    return values, rounds


def value_iteration(model: Model, gamma: float, max_sweeps: int) -> tuple[np.ndarray, int]:
    """v ← max_a q from zero, until it settles: the best return within so many steps."""
    values = np.zeros(model.states)
    sweeps, change = 0, np.inf
    while sweeps < max_sweeps and change > TOLERANCE * np.abs(values).max():
        old, values = values, model.backup(values, gamma).max(axis=1)
        sweeps, change = sweeps + 1, np.abs(values - old).max()
    return values, sweeps


def expected_return(model: Model, policy: np.ndarray, steps: int) -> tuple[float, float]:
    """A policy's exact undiscounted return under a time limit, and its chance of meeting it."""
    moves = model.moves
    links = (moves.indptr.astype(np.int64), moves.indices.astype(np.int64), moves.data)
    return _carry(model.starts, np.ascontiguousarray(policy), model.rewards, *links, steps)


@numba.njit(cache=True)
def _carry(
    starts: np.ndarray,
    policy: np.ndarray,
    rewards: np.ndarray,
    offsets: np.ndarray,
    successors: np.ndarray,
    chances: np.ndarray,
    steps: int,
) -> tuple[float, float]:
    """Carries the distribution of states forward, one step at a time."""
    states, actions = policy.shape
    here, total, playing = starts, 0.0, 1.0
    for _ in range(steps):
        ahead, playing = np.zeros(states), 0.0
        for state in range(states):
            for action in range(actions if here[state] > 0 else 0):
                mass, pair = here[state] * policy[state, action], state * actions + action
                if mass > 0:
                    total += mass * rewards[state, action]
                    for link in range(offsets[pair], offsets[pair + 1]):
                        ahead[successors[link]] += mass * chances[link]
                        playing += mass * chances[link]
        if playing < TOLERANCE:
            return total, 0.0
        here = ahead
    return total, playing
