"""Small environments with known answers. Workers import them as `tests.toy_envs:Id`."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Ring(gymnasium.Env):
    """Four states in a ring. Walking on pays in state 3, staying pays a little, quitting pays once.

    Its time limit cuts the best policy short, so Q* is reached only if cut-off steps bootstrap.
    """

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(3)

    @staticmethod
    def model(state, action):
        """The next state, the reward, and whether the episode ends."""
        return [
            ((state + 1) % 4, 2.0 * (state == 3), False),
            (state, 0.1, False),
            (state, 0.5, True),
        ][action]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(4))
        return self.state, {}

    def step(self, action):
        self.state, reward, ended = self.model(self.state, action)
        return self.state, reward, ended, False, {}


class Direction(gymnasium.Env):
    """A square jumps once; then naming the direction earns 1. No single frame gives it away."""

    observation_space = spaces.Box(0, 255, (44, 44), np.uint8)
    action_space = spaces.Discrete(4)
    JUMPS = ((-8, 0), (8, 0), (0, -8), (0, 8))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.integers(12, 21, 2)
        self.direction = None
        return self.image(), {}

    def step(self, action):
        if self.direction is not None:
            return self.image(), float(action == self.direction), True, False, {}
        self.direction = int(self.np_random.integers(4))
        self.place = self.place + self.JUMPS[self.direction]
        return self.image(), 0.0, False, False, {}

    def image(self):
        image = np.zeros((44, 44), np.uint8)
        image[self.place[0] : self.place[0] + 12, self.place[1] : self.place[1] + 12] = 255
        return image


class Lever(gymnasium.Env):
    """One of two levers pays 1. No agent can be good at both the left and the right game."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(2)

    def __init__(self, paying):
        self.paying = paying

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action == self.paying), False, False, {}


class Shelf(gymnasium.Env):
    """Its observation has parts, one of them a mask. An illegal action costs 100."""

    observation_space = spaces.Dict(
        action_mask=spaces.MultiBinary(3),
        board=spaces.Box(0, 9, (3, 3, 2), np.uint8),
        turn=spaces.Discrete(3),
    )
    action_space = spaces.Discrete(3)

    @staticmethod
    def showing(turn):
        board = (np.arange(18, dtype=np.uint8).reshape(3, 3, 2) + turn) % 10
        return {"action_mask": (np.arange(3) != turn).astype(np.int8), "board": board, "turn": turn}

    def reset(self, *, seed=None, options=None):
        self.turn = 0
        return self.showing(0), {}

    def step(self, action):
        reward, self.turn = -100.0 * (action == self.turn), (self.turn + 1) % 3
        return self.showing(self.turn), reward, False, False, {}


class Buggy(Ring):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps > 300:
            raise ZeroDivisionError("a bug in the user's environment")
        return super().step(action)


class AlwaysFails(Ring):
    def step(self, action):
        raise ZeroDivisionError("a bug in the user's environment")


class Explosive(Ring):
    """After a while, its rewards are too large to square."""

    steps = 0

    def step(self, action):
        self.steps += 1
        state, reward, *rest = super().step(action)
        return state, 1e30 if self.steps > 1500 else reward, *rest


gymnasium.register("Ring-v0", Ring, max_episode_steps=3)
gymnasium.register("Direction-v0", Direction)
gymnasium.register("Left-v0", Lever, max_episode_steps=20, kwargs={"paying": 0})
gymnasium.register("Right-v0", Lever, max_episode_steps=20, kwargs={"paying": 1})
gymnasium.register("Shelf-v0", Shelf, max_episode_steps=5)
gymnasium.register("Buggy-v0", Buggy)
gymnasium.register("AlwaysFails-v0", AlwaysFails)
gymnasium.register("Explosive-v0", Explosive, max_episode_steps=3)
