"""An environment's transition table, taken only where it is the whole of the dynamics."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.toy_text import BlackjackEnv, CliffWalkingEnv, FrozenLakeEnv, TaxiEnv
from scipy import sparse
from scipy.sparse import csgraph

from distributed_rl.baselines.blackjack import blackjack_table
from distributed_rl.baselines.environment import random_play, wrappers
from distributed_rl.baselines.learning import TransitionTable
from distributed_rl.baselines.problems import TableEntry, TableEnv, Transitions
from distributed_rl.errors import InputError

# Their `step` and `reset` do nothing but draw from `P` and `initial_state_distrib`.
_TABLE_CLASSES = (TableEnv, FrozenLakeEnv, CliffWalkingEnv, TaxiEnv)
_HARMLESS_WRAPPERS = (
    gymnasium.wrappers.TimeLimit,
    gymnasium.wrappers.OrderEnforcing,
    gymnasium.wrappers.PassiveEnvChecker,
    gymnasium.wrappers.RecordEpisodeStatistics,
)
SPOT_CHECK_STEPS = 5000


class TabularModel:
    """States and actions count from 0. Only reachable states have rewards and transitions."""

    def __init__(self, transitions: Transitions, starts: Any, rows: np.ndarray) -> None:
        first = min(transitions)
        self.states = len(rows)
        self.actions = len(transitions[first])
        self.starts = np.array(starts, float)
        self.rows = rows
        """[states]: the number of the observation that each state shows."""

        groups = _groups(transitions, starts, self.states)
        sizes = [len(entries) for entries in groups]
        group = np.repeat(np.arange(len(groups)), sizes)  # of each entry
        entries = np.array([entry for entries in groups for entry in entries], float)
        probabilities, successors, rewards, ends = entries.T.copy()
        successors = successors.astype(np.int64) - first
        totals = np.bincount(group, probabilities, len(groups))
        if not np.allclose(totals, 1) or probabilities.min() < 0:
            raise ValueError("its probabilities do not sum to 1")
        if successors.min() < 0 or successors.max() >= self.states:
            raise ValueError("it leads to a state outside observation_space")
        if self.starts.shape != rows.shape or not np.isfinite(rewards).all():
            raise ValueError("it has a reward that is not finite, or too few starts")

        offsets = np.cumsum([0, *sizes])
        running_total = np.cumsum(probabilities)
        before_group = np.append(0, running_total)[offsets[group]]
        cumulative = running_total - before_group
        self.table = TransitionTable(offsets, cumulative, successors, rewards, ends, rows)

        shape = (len(groups), self.states)
        going_on = sparse.csr_array((probabilities * (1 - ends), (group, successors)), shape)[:-1]
        under_any_action = _mix(np.ones((self.states, self.actions)), going_on)
        self.reachable = downstream(under_any_action, self.starts > 0)
        kept = np.repeat(self.reachable, self.actions).astype(float)
        self.continuations = sparse.diags_array(kept).tocsr() @ going_on
        """[states × actions, states]: p(s′|s, a), without the transitions that end an episode."""

        def expected(values: np.ndarray) -> np.ndarray:
            by_pair = np.bincount(group, probabilities * values)[:-1] * kept
            return by_pair.reshape(self.states, self.actions)

        self.rewards = expected(rewards)
        self.end_probabilities = expected(ends)

    def by_state(self, policy: np.ndarray) -> np.ndarray:
        """From a policy as [observations or 1, actions] to one as [states, actions]."""
        return policy[np.minimum(self.rows, len(policy) - 1)]

    def under(self, policy: np.ndarray) -> sparse.csr_array:
        """The [states, states] probabilities of going on, under a [states, actions] policy."""
        return _mix(policy, self.continuations)

    def backup(self, values: np.ndarray, gamma: float) -> np.ndarray:
        """q(s, a) = r(s, a) + γ Σ p(s′|s, a) v(s′)."""
        return self.rewards + gamma * (self.continuations @ values).reshape(self.rewards.shape)


def _groups(transitions: Transitions, starts: Any, states: int) -> list[list[TableEntry]]:
    """The entries that can happen for each state and action, and last those of a reset."""
    first = min(transitions)
    groups = [
        transitions[first + state][action]
        for state in range(states)
        for action in sorted(transitions[first])
    ]
    reset = [(probability, first + state, 0.0, False) for state, probability in enumerate(starts)]
    return [[entry for entry in entries if entry[0] != 0] for entries in [*groups, reset]]


def _mix(policy: np.ndarray, by_pair: sparse.csr_array) -> sparse.csr_array:
    """Sums the rows of each state's actions, weighted by a [states, actions] policy."""
    pairs = np.arange(policy.size + 1)
    weights = sparse.csr_array((policy.ravel(), pairs[:-1], pairs[:: policy.shape[1]]))
    return weights @ by_pair


def downstream(graph: sparse.sparray, sources: np.ndarray) -> np.ndarray:
    """Which nodes some source leads to, the sources among them."""
    if not sources.any():
        return sources
    return np.isfinite(csgraph.dijkstra(graph > 0, indices=np.flatnonzero(sources), min_only=True))


def find_obstacle(env: gymnasium.Env, vouched: bool) -> str | None:
    """Why the environment's table cannot stand in for it, if it cannot."""
    core = env.unwrapped
    has_table = hasattr(core, "P") and hasattr(core, "initial_state_distrib")
    is_discrete = isinstance(core.observation_space, gymnasium.spaces.Discrete)
    if not (has_table and is_discrete) and type(core) is not BlackjackEnv:
        return "it has no transition table (P and initial_state_distrib)"
    for wrapper in wrappers(env):
        if type(wrapper) not in _HARMLESS_WRAPPERS:
            return f"its table leaves out the wrapper {type(wrapper).__name__}"
    if getattr(core, "fickle_passenger", False):
        return "its table leaves out the fickle passenger"
    methods = tuple(getattr(method, "__func__", None) for method in (core.step, core.reset))
    known = [(each.step, each.reset) for each in (*_TABLE_CLASSES, BlackjackEnv)]
    if not vouched and methods not in known:
        return "its step or reset may do more than its table says; if not, set dynamics=table"
    return None


def read_model(env: gymnasium.Env, vouched: bool) -> TabularModel:
    """The model of an environment with no obstacle. One vouched for is spot-checked by play."""
    core: Any = env.unwrapped
    if type(core) is BlackjackEnv:
        return TabularModel(*blackjack_table(core.sab, core.natural))
    try:
        model = TabularModel(
            core.P, core.initial_state_distrib, np.arange(core.observation_space.n)
        )
        if (min(core.P), model.actions) != (core.observation_space.start, core.action_space.n):
            raise ValueError("its states or actions are not those of the spaces")
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"the environment's table P is faulty: {error}") from error
    if vouched:
        _spot_check(env)
    return model


def _spot_check(env: gymnasium.Env) -> None:
    core: Any = env.unwrapped
    for state, action, reward, next_state, terminated in random_play(env, SPOT_CHECK_STEPS):
        listed = core.P[state][core.action_space.start + action]
        if (next_state, reward, terminated) not in [tuple(entry[1:]) for entry in listed]:
            raise InputError(
                f"dynamics=table, but P lacks a step that was played: action {action} led from "
                f"state {state} to {next_state} with reward {reward}"
            )
