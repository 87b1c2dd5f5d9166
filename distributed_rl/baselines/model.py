"""An environment's transition table, taken only where it is the whole of the dynamics."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.toy_text import BlackjackEnv, CliffWalkingEnv, FrozenLakeEnv, TaxiEnv
from scipy import sparse
from scipy.sparse import csgraph

from distributed_rl.baselines.blackjack import blackjack_table
from distributed_rl.baselines.environment import random_play, wrappers
from distributed_rl.baselines.learning import Table
from distributed_rl.baselines.problems import TableEnv, Transitions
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


class Model:
    """States and actions count from 0. Only states that play can reach have rewards and moves."""

    def __init__(self, transitions: Transitions, starts: Any, rows: np.ndarray) -> None:
        first = min(transitions)
        self.states, self.actions = len(rows), len(transitions[first])
        self.starts, self.rows = np.array(starts, float), rows
        groups = [
            transitions[first + state][action]
            for state in range(self.states)
            for action in sorted(transitions[first])
        ]
        groups.append([(chance, first + state, 0.0, False) for state, chance in enumerate(starts)])
        groups = [[outcome for outcome in group if outcome[0] != 0] for group in groups]
        chances, successors, rewards, ends = np.array(
            [outcome for group in groups for outcome in group], float
        ).T.copy()
        successors = successors.astype(np.int64) - first
        sizes = [len(group) for group in groups]
        group = np.repeat(np.arange(len(groups)), sizes)
        if not np.allclose(np.bincount(group, chances, len(groups)), 1) or chances.min() < 0:
            raise ValueError("its probabilities do not sum to 1")
        if successors.min() < 0 or successors.max() >= self.states:
            raise ValueError("it leads to a state outside observation_space")
        if self.starts.shape != rows.shape or not np.isfinite(rewards).all():
            raise ValueError("it has a reward that is not finite, or too few starts")
        offsets = np.cumsum([0, *sizes])
        cumulative = np.cumsum(chances) - np.append(0, np.cumsum(chances))[offsets[group]]
        self.table = Table(offsets, cumulative, successors, rewards, ends, rows)

        shape = (len(groups), self.states)
        moves = sparse.csr_array((chances * (1 - ends), (group, successors)), shape)[:-1]
        self.moves = moves  # [states × actions, states], without the moves that end an episode
        anyhow = self.under(np.ones((self.states, self.actions)))
        self.reachable = downstream(anyhow, self.starts > 0)
        kept = np.repeat(self.reachable, self.actions)
        self.moves = sparse.diags_array(kept.astype(float)).tocsr() @ moves
        self.rewards, self.end_chances = (
            (np.bincount(group, chances * each)[:-1] * kept).reshape(self.states, self.actions)
            for each in (rewards, ends)
        )

    def under(self, policy: np.ndarray) -> sparse.csr_array:
        """The [states, states] chances of going on, under a [states, actions] policy."""
        pairs = np.arange(policy.size + 1)
        mixer = sparse.csr_array((policy.ravel(), pairs[:-1], pairs[:: self.actions]))
        return mixer @ self.moves

    def backup(self, values: np.ndarray, gamma: float) -> np.ndarray:
        """q(s, a) = r(s, a) + γ Σ p(s′|s, a) v(s′)."""
        return self.rewards + gamma * (self.moves @ values).reshape(self.rewards.shape)


def downstream(graph: sparse.sparray, sources: np.ndarray) -> np.ndarray:
    """Which nodes some source leads to, the sources among them."""
    if not sources.any():
        return sources
    return np.isfinite(csgraph.dijkstra(graph > 0, indices=np.flatnonzero(sources), min_only=True))


def obstacle(env: gymnasium.Env, vouched: bool) -> str | None:
    """Why the environment's table cannot stand in for it, if it cannot."""
    core = env.unwrapped
    has_table = hasattr(core, "P") and hasattr(core, "initial_state_distrib")
    has_table &= isinstance(core.observation_space, gymnasium.spaces.Discrete)
    if not has_table and type(core) is not BlackjackEnv:
        return "it has no transition table (P and initial_state_distrib)"
    for wrapper in wrappers(env):
        if type(wrapper) not in _HARMLESS_WRAPPERS:
            return f"its table leaves out the wrapper {type(wrapper).__name__}"
    if getattr(core, "fickle_passenger", False):
        return "its table leaves out the fickle passenger"
    methods = tuple(getattr(method, "__func__", None) for method in (core.step, core.reset))
    if not vouched and methods not in [(c.step, c.reset) for c in (*_TABLE_CLASSES, BlackjackEnv)]:
        return "its step or reset may do more than its table says; if not, set dynamics=table"
    return None


def read_model(env: gymnasium.Env, vouched: bool) -> Model:
    """The model of an environment with no obstacle. One vouched for is spot-checked by play."""
    core: Any = env.unwrapped
    if type(core) is BlackjackEnv:
        return Model(*blackjack_table(core.sab, core.natural))
    try:
        model = Model(core.P, core.initial_state_distrib, np.arange(core.observation_space.n))
        if (min(core.P), model.actions) != (core.observation_space.start, core.action_space.n):
            raise ValueError("its states or actions are not those of the spaces")
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"the environment's table P is faulty: {error}") from error
    for state, action, reward, following, end in random_play(env, SPOT_CHECK_STEPS * vouched):
        listed = core.P[state][core.action_space.start + action]
        if (following, reward, end) not in [tuple(outcome[1:]) for outcome in listed]:
            raise InputError(
                f"dynamics=table, but P lacks a step that was played: action {action} led from "
                f"state {state} to {following} with reward {reward}"
            )
    return model
