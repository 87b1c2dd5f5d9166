"""Steps a second on one core: `drl baseline`'s Q-learning against the textbook Gymnasium loop.

Run as `python benchmarks/baselines.py`. Both sides leave out imports and compilation; ours
includes each seed's set-up, its value errors and its greedy evaluation.
"""

import itertools
import time
from statistics import median

import gymnasium
import numpy as np

from distributed_rl.baselines.baseline_config import BaselineConfig
from distributed_rl.baselines.trial import Trial
from distributed_rl.baselines.trial_setup import make_setup

ALPHA = 0.1
GAMMA = 0.99
EPSILON = 0.1
SECONDS = 0.5
REPEATS = 3
TILES = TILINGS = 8
CASES = [  # environment, dynamics, episodes in a seed
    ("FrozenLake8x8-v1", "auto", 5000),
    ("CliffWalking-v1", "auto", 500),
    ("Taxi-v4", "auto", 5000),
    ("Blackjack-v1", "auto", 100_000),
    ("FrozenLake8x8-v1", "live", 500),
    ("Taxi-v4", "live", 100),
    ("Blackjack-v1", "live", 5000),
    ("MountainCar-v0", "auto", 100),
]


def textbook_episode_on_a_table(env, q, rng):
    state, _ = env.reset()
    for steps in itertools.count(1):
        explore = rng.random() < EPSILON
        action = int(rng.integers(q.shape[-1]) if explore else q[state].argmax())
        next_state, reward, terminated, truncated, _ = env.step(action)
        target = reward + (0 if terminated else GAMMA * q[next_state].max())
        q[state][action] += ALPHA * (target - q[state][action])
        state = next_state
        if terminated or truncated:
            return steps


def textbook_episode_on_tiles(env, weights, rng):
    low = env.observation_space.low
    scale = TILES / (env.observation_space.high - low)
    shifts = np.outer(np.arange(TILINGS), [1, 3]) % TILINGS / TILINGS
    firsts = np.arange(TILINGS) * (TILES + 1) ** 2
    strides = np.array([TILES + 1, 1])

    def tiles(observation):
        return firsts + ((observation - low) * scale + shifts).astype(int) @ strides

    active = tiles(env.reset()[0])
    for steps in itertools.count(1):
        q = weights[active].sum(axis=0)
        action = int(rng.integers(len(q)) if rng.random() < EPSILON else q.argmax())
        observation, reward, terminated, truncated, _ = env.step(action)
        next_state = tiles(observation)
        target = reward + (0 if terminated else GAMMA * weights[next_state].sum(axis=0).max())
        weights[active, action] += ALPHA / TILINGS * (target - q[action])
        active = next_state
        if terminated or truncated:
            return steps


def textbook(name):
    env = gymnasium.make(name, disable_env_checker=True)
    rng = np.random.default_rng(0)
    env.reset(seed=0)
    space = env.observation_space
    actions = env.action_space.n
    if isinstance(space, gymnasium.spaces.Box):
        weights = np.zeros((TILINGS * (TILES + 1) ** 2, actions))
        return lambda: textbook_episode_on_tiles(env, weights, rng)
    parts = space if isinstance(space, gymnasium.spaces.Tuple) else [space]
    q = np.zeros([*(part.n for part in parts), actions])
    return lambda: textbook_episode_on_a_table(env, q, rng)


def ours(setup):
    seeds = itertools.count()
    return lambda: Trial(setup, setup.variants[0], next(seeds)).run().curve["steps"][-1]


def rate(play):
    steps = 0
    start = time.perf_counter()
    while time.perf_counter() - start < SECONDS:
        steps += play()
    return steps / (time.perf_counter() - start)


def main():
    print("| Environment | Dynamics | Textbook | `drl baseline` | Ratio |\n|---|---|---|---|---|")
    for name, dynamics, episodes in CASES:
        settings = {"env": name, "dynamics": dynamics, "episodes": episodes, "eval_episodes": 1}
        setup = make_setup(BaselineConfig(algorithms="q_learning", **settings))
        play_textbook = textbook(name)
        play_ours = ours(setup)
        play_ours()  # compiles the loop
        rates = [(rate(play_textbook), rate(play_ours)) for _ in range(REPEATS)]
        slow, fast = map(median, zip(*rates, strict=True))
        mode = "live" if setup.live else "table"
        print(f"| {name} | {mode} | {slow:,.0f} | {fast:,.0f} | {fast / slow:.1f}× |")


if __name__ == "__main__":
    main()
