"""Environments as users bring them: masked, in parts, slow or broken. Their classes are games."""

import threading
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Counts its steps, and ends after `length`. Action `paying` earns 1."""

    observation_space = spaces.Box(0, 1000, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=5, paying=1, **others):
        self.length, self.paying, self.others = length, paying, others

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        reward = float(np.array_equal(action, self.paying))
        info = {"is_success": np.bool_(reward), "count": self.count, "name": "text"}
        return self.observe(), reward, self.count == self.length, False, info

    def observe(self):
        return np.array([self.count], np.float32)


class Auction(gymnasium.Env):
    """Bid k earns k, but state s allows only the bids of `ALLOWED[s]`, and refuses any other.

    A bid also picks the next state. A time limit ends it, so its exact Q-values are known.
    """

    ALLOWED = np.array([[1, 1, 0, 0], [0, 1, 0, 1], [1, 0, 1, 0]], np.int8)
    action_space = spaces.Discrete(4)

    def __init__(self, source="info"):
        self.source, self.observation_space = source, spaces.Discrete(3)
        if source == "observation":
            masks = spaces.MultiBinary(4)
            self.observation_space = spaces.Dict(state=spaces.Discrete(3), action_mask=masks)
        if source == "method":
            self.action_masks = lambda: self.ALLOWED[self.state].astype(bool).tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.count = int(self.np_random.integers(3)), 0
        return self.show()

    def step(self, action):
        if not self.ALLOWED[self.state, action]:
            raise SystemExit("an illegal action")  # which nothing takes for a passing fault
        self.state, self.count = action % 3, self.count + 1
        observation, info = self.show()
        return observation, float(action), False, self.count == 6, info

    def show(self):
        mask = self.ALLOWED[self.state]
        if self.source == "observation":
            return {"state": self.state, "action_mask": mask}, {}
        return self.state, {"action_mask": mask} if self.source == "info" else {}


class Spaces(Counter):
    """Shows random observations of any space, and keeps them in `shown`."""

    def __init__(self, observations=Counter.observation_space, actions=None, **others):
        super().__init__(**others)
        self.observation_space, self.shown = observations, []
        self.action_space = actions or self.action_space

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.shown.append(self.observation_space.sample())
        return self.shown[-1]


class Robot(gymnasium.Env):
    """Each of three switches must copy one bit: of the camera, of the map, and of the sensor."""

    observation_space = spaces.Dict(
        camera=spaces.Box(0, 1, (36, 36, 3), np.float32),
        map=spaces.Box(0, 255, (5, 5, 2), np.uint8),
        order=spaces.Text(20),
        sensor=spaces.Discrete(2),
    )
    action_space = spaces.MultiBinary(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits = self.np_random.integers(2, size=3)
        camera, grid = np.zeros((36, 36, 3), np.float32), np.ones((5, 5, 2), np.uint8)
        camera[:18, :, 0], grid[2, 3, 1] = self.bits[0], 4 * self.bits[1]
        self.shown = {"camera": camera, "map": grid, "order": "copy", "sensor": self.bits[2]}
        return self.shown, {}

    def step(self, action):
        right = action == self.bits
        return self.shown, right.mean(), True, False, {"is_success": right.all()}


class Gives(Counter):
    """At its third step, it gives what it is told to."""

    def step(self, action):
        names = "observation", "reward", "terminated", "truncated", "info"
        result = dict(zip(names, super().step(action), strict=True))
        return tuple((result | self.others if self.count == 3 else result).values())


class Flaky(Counter):
    """Raises at every `period`-th step that its kind takes in this process."""

    calls = 0

    def step(self, action):
        Flaky.calls += 1
        if Flaky.calls % self.others.get("period", 7) == 0:
            raise ConnectionError("the simulator went away")
        return super().step(action)


class Spoils(Counter):
    """Its rewards turn to NaN after a while."""

    steps = 0

    def step(self, action):
        self.steps += 1
        observation, reward, *rest = super().step(action)
        return observation, np.nan if self.steps > 300 else reward, *rest


class Waits(Counter):
    def step(self, action):
        time.sleep(self.others.get("seconds", 0.05))
        return super().step(action)


class Meets(Counter):
    """A step returns once all who share the barrier are in theirs, each on its own thread."""

    barrier = None

    def __init__(self):
        super().__init__()
        self.thread = threading.get_ident()

    def step(self, action):
        assert threading.get_ident() == self.thread
        self.barrier.wait(timeout=60)
        return super().step(action)


class Scaled(gymnasium.RewardWrapper):
    def __init__(self, env, factor=2, offset=0):
        super().__init__(env)
        self.factor, self.offset = factor, offset

    def reward(self, reward):
        return self.factor * reward + self.offset


class Chain(gymnasium.Env):
    """The memory chain of bsuite (Osband et al. 2020): a sign is shown once, then the time passes,
    and the last action must name the sign. That pays 1, and a guess 0 on average."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=20):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.left = self.np_random.choice([-1, 1]), self.length
        return [1, self.sign], {}

    def step(self, action):
        if not self.left:
            return [0, 0], self.sign * (2 * action - 1), True, False, {}
        self.left -= 1
        return [self.left / self.length, 0], 0, False, False, {}
