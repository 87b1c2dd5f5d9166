"""Environments of the kinds that users bring. Importing this registers them."""

import sys

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.toy_text import FrozenLakeEnv

from distributed_rl.baselines.problems import TableEnv


class Endless(gymnasium.Env):
    """Pays `reward` for ever, from one state."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Discrete(1)

    def __init__(self, reward=1.0, shows=0):
        self.reward, self.shows = float(reward), shows

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return self.shows, self.reward, False, False, {}


class Pixels(Endless):
    observation_space = spaces.Box(0, 255, (84, 84, 3), np.uint8)


class TorchDetector(Endless):
    def step(self, action):
        return 0, float("torch" in sys.modules), True, False, {}


class Guess(gymnasium.Env):
    """Pays 1 for the action that the observation names. Nothing in it counts from 0."""

    action_space = spaces.Discrete(3, start=5)
    observation_space = spaces.Dict(
        noise=spaces.MultiBinary(2), answer=spaces.Tuple([spaces.MultiDiscrete([3], start=[5])])
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        answer = self.np_random.integers(5, 8, size=1)
        self.seen = {"noise": self.np_random.integers(2, size=2), "answer": (answer,)}
        return self.seen, {}

    def step(self, action):
        return self.seen, np.float32(action == self.seen["answer"][0][0]), np.True_, False, {}


class OwnStepLake(FrozenLakeEnv):
    def __init__(self, toll=0):
        super().__init__(is_slippery=False)
        self.toll = toll

    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, reward - self.toll, *rest


def doubled_lake():
    return gymnasium.wrappers.TransformReward(FrozenLakeEnv(is_slippery=False), lambda r: 2 * r)


def random_mdp(total=1.0):
    """Five states, three actions, rewards in [−1, 2] and no end."""
    rng = np.random.default_rng(0)

    def outcomes():
        probabilities = total * rng.dirichlet(np.ones(5))
        return [
            (probability, state, rng.uniform(-1, 2), False)
            for state, probability in enumerate(probabilities)
        ]

    table = {state: {action: outcomes() for action in range(3)} for state in range(5)}
    return TableEnv(table, np.full(5, 0.2))


def noisy_trap():
    """Action 0 leads to eight bets that each lose 0.1 on average; action 1 ends for nothing."""
    bet = [(0.5, 1, 0.9, True), (0.5, 1, -1.1, True)]
    first = dict.fromkeys(range(8), [(1.0, 0, 0.0, True)]) | {0: [(1.0, 1, 0.0, False)]}  # noqa: RUF024
    return TableEnv({0: first, 1: dict.fromkeys(range(8), bet)}, [1, 0])


for each in (
    Endless,
    Pixels,
    TorchDetector,
    Guess,
    OwnStepLake,
    doubled_lake,
    random_mdp,
    noisy_trap,
):
    gymnasium.register(f"{each.__name__}-v0", f"{__name__}:{each.__name__}")
