"""Environments with every kind of space, whose transitions can be worked out again."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Scripted(gymnasium.Env):
    """Its observations follow from the number of the episode and the step, which each one shows.

    An episode ends at the first action of the last kind, or is cut off after five steps.
    """

    action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.count = int(self.np_random.integers(1, 10**6)), 0
        return self.shows(self.episode, 0), {}

    def step(self, action):
        self.count += 1
        outcome = self.outcome(self.count, action)
        return self.shows(self.episode, self.count), *outcome, {}

    @staticmethod
    def outcome(count, action):
        """The reward, `terminated` and `truncated`."""
        total = int(np.sum(action))
        return 10.0 * count + total, total == 1, count == 5

    @classmethod
    def shows(cls, episode, count):
        rng = np.random.default_rng([episode, count])
        return cls.observe(rng, np.array([episode, count], np.float32))


class Clock(Scripted):
    observation_space = spaces.Box(0, 1e6, (2,))

    @staticmethod
    def observe(rng, clock):
        return clock


class Everything(Scripted):
    observation_space = spaces.Dict(
        action_mask=spaces.MultiBinary(5),
        camera=spaces.Box(-1, 1, (36, 40, 3), np.float32),
        clock=Clock.observation_space,
        board=spaces.Box(-3, 3, (4, 4, 2), np.int64),
        inner=spaces.Tuple(
            [spaces.Discrete(3, start=2), spaces.Text(3), spaces.MultiDiscrete([2, 3])]
        ),
        levels=spaces.Box(0, np.array([7, 200]), dtype=np.uint8),
        precise=spaces.Box(-1, 1, (), np.float64),
        switches=spaces.MultiBinary(2),
    )
    action_space = spaces.MultiDiscrete([2, 3])

    @staticmethod
    def observe(rng, clock):
        mask = np.ones(5, np.int8)
        mask[rng.integers(5)] = 0
        return {
            "action_mask": mask,
            "camera": rng.uniform(-1, 1, (36, 40, 3)).astype(np.float32),
            "clock": clock,
            "board": rng.integers(-3, 4, (4, 4, 2)),
            "inner": (rng.integers(2, 5), "abc", rng.integers([2, 3])),
            "levels": rng.integers([8, 201]).astype(np.uint8),
            "precise": np.array(rng.integers(-4, 5) / 4),
            "switches": rng.integers(2, size=2).astype(np.int8),
        }


class Switchboard(gymnasium.Env):
    """A mask for each of two choices, in `info`."""

    observation_space = spaces.Box(-1, 1, (3,))
    action_space = spaces.MultiDiscrete([2, 3], start=[1, 0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        mask = np.ones(2, np.int8), (np.arange(3) != self.np_random.integers(3)).astype(np.int8)
        return self.np_random.uniform(-1, 1, 3).astype(np.float32), {"action_mask": mask}

    def step(self, action):
        observation, info = self.reset()
        return observation, 1.0, False, False, info
