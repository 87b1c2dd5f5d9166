"""Small problems from Sutton and Barto (2018) that Gymnasium lacks. Importing registers them."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete

TableEntry = tuple[float, int, float, bool]  # probability, next state, reward, terminated
Transitions = dict[int, dict[int, list[TableEntry]]]


class TableEnv(gymnasium.Env[int, int]):
    """An environment that is nothing but its table `P[state][action]`, as in Gymnasium's toy text.

    States are consecutive integers, and `starts` gives each one's probability of coming first.
    """

    def __init__(self, transitions: Transitions, starts: Any) -> None:
        self.P = transitions
        self.initial_state_distrib = np.asarray(starts, dtype=float)
        self.state = self.first_state = min(transitions)
        self.observation_space: Any = Discrete(len(transitions), start=self.first_state)
        self.action_space: Any = Discrete(len(transitions[self.first_state]))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        place = self.np_random.choice(len(self.P), p=self.initial_state_distrib)
        self.state = self.first_state + int(place)
        return self.state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        outcomes = self.P[self.state][action]
        place = self.np_random.choice(len(outcomes), p=[outcome[0] for outcome in outcomes])
        _, self.state, reward, terminated = outcomes[place]
        return self.state, reward, terminated, False, {}


def random_walk(states: int = 5, jump: int = 1, left_reward: float = 0.0) -> TableEnv:
    """States 1 to n, from the middle, by up to `jump` either way. Leaving on the right pays 1."""
    offsets = [offset for offset in range(-jump, jump + 1) if offset != 0]

    def land(state: int) -> TableEntry:
        inside = min(max(state, 1), states)
        reward = 0.0
        if state < 1:
            reward = left_reward
        elif state > states:
            reward = 1.0
        return 1 / len(offsets), inside, reward, state != inside

    numbers = range(1, states + 1)
    table = {state: {0: [land(state + offset) for offset in offsets]} for state in numbers}
    middle = (states + 1) // 2
    return TableEnv(table, [1.0 if state == middle else 0.0 for state in numbers])


def baird() -> TableEnv:
    """Action 0 leads to one of states 1 to 6, action 1 to state 7. No reward, and no end."""
    actions = {0: [(1 / 6, state, 0.0, False) for state in range(1, 7)], 1: [(1.0, 7, 0.0, False)]}
    env: Any = TableEnv(dict.fromkeys(range(1, 8), actions), np.full(7, 1 / 7))
    env.feature_matrix = np.column_stack([np.diag([2, 2, 2, 2, 2, 2, 1]), [1, 1, 1, 1, 1, 1, 2]])
    env.initial_weights = [1, 1, 1, 1, 1, 1, 10, 1]
    return env


gymnasium.register("RandomWalk-v0", f"{__name__}:random_walk")
gymnasium.register(
    "RandomWalk1000-v0",
    f"{__name__}:random_walk",
    kwargs={"states": 1000, "jump": 100, "left_reward": -1.0},
)
gymnasium.register("Baird-v0", f"{__name__}:baird")
