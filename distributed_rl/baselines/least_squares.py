"""Least-squares Monte Carlo, LSTD (Bradtke and Barto 1996) and LSPI (Lagoudakis and Parr 2003)."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from distributed_rl.baselines.algorithms import Target
from distributed_rl.baselines.features import as_matrix
from distributed_rl.baselines.learning import LinearAgent, UpdateRule
from distributed_rl.baselines.planning import greedy

MAX_WEIGHTS = 5000
MAX_POLICY_ROUNDS = 10  # LSPI may cycle between policies


def fit(
    agent: LinearAgent, rule: UpdateRule, steps: int, first_weights: np.ndarray, ridge: float
) -> None:
    """Sets the weights to the solution of Σ ρ x (x − γx′)ᵀ w = Σ ρ x r over the logged steps.

    Monte Carlo has the return for r and no x′. LSPI takes x′ at the greedy action, and solves
    again until that action stays the same.
    """
    log = agent.log[:steps]
    count, columns = agent.weights.shape
    features = as_matrix(agent.indices[log["row"]], agent.amounts[log["row"]], count)
    next_features = as_matrix(agent.indices[log["next_row"]], agent.amounts[log["next_row"]], count)
    taken = np.eye(columns)[log["column"]]
    weighted = _by_action(features, taken * log["ratio"][:, None]).T
    monte_carlo = rule.target == Target.RETURN
    pull = ridge * np.tile(first_weights, columns)
    right = weighted @ log["return" if monte_carlo else "reward"] + pull
    square = sparse.csc_array(weighted @ _by_action(features, taken))
    square += ridge * sparse.eye_array(count * columns)
    discounts = np.zeros((len(log), 1)) if monte_carlo else log["discount"][:, None]
    policy = None
    for _ in range(MAX_POLICY_ROUNDS):
        old = policy
        policy = greedy(next_features @ agent.weights, slack=1e-9)
        if old is not None and np.array_equal(old, policy):
            break
        left = square - sparse.csc_array(weighted @ _by_action(next_features, discounts * policy))
        agent.weights[:] = spsolve(left, right).reshape(columns, count).T


def _by_action(features: Any, shares: np.ndarray) -> Any:
    """[steps, actions × features]: each action's block holds its share of the state's features."""
    if sparse.issparse(features):
        return sparse.hstack([sparse.diags_array(share) @ features for share in shares.T], "csr")
    return (shares[:, :, None] * features[:, None, :]).reshape(len(features), -1)
