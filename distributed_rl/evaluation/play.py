"""Plays episodes to their end. What happens in one follows from its game and its seed alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from distributed_rl.config.env import EnvConfig
from distributed_rl.envs.single import Game
from distributed_rl.envs.spec import Spec, open_game
from distributed_rl.errors import InputError

QFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Episode(NamedTuple):
    game: str
    seed: int


class Outcome(NamedTuple):
    score: float
    """Raw, over all lives."""
    steps: int
    capped: bool
    """Whether a time limit ended it."""


class Rules(NamedTuple):
    protocol: EnvConfig
    spec: Spec
    epsilon: float

    def describe(self) -> dict[str, Any]:
        """What applies of the protocol: most of it is Atari's alone."""
        protocol = self.protocol.model_dump()
        if not self.spec.atari:
            protocol = {"frame_stack": self.spec.stack, "max_frames": self.protocol.max_frames}
        return protocol | {"epsilon": self.epsilon}


def episode_seeds(seed: int, count: int) -> list[int]:
    """More episodes extend the list, and other seeds share none of it."""
    return np.random.SeedSequence(seed).generate_state(count).tolist()


class Player:
    """One episode under way."""

    def __init__(self, env: Game, seed: int, rules: Rules) -> None:
        self.env, self._epsilon, self._moves = env, rules.epsilon, list(env.names)
        self._rng = np.random.default_rng([seed, 1])
        self.observation = np.zeros((rules.spec.stack, *rules.spec.frame_shape), rules.spec.dtype)
        self.observation[-1] = env.reset()
        self.score, self.steps, self.action = 0.0, 0, 0
        self.outcome: Outcome | None = None

    def step(self, q: np.ndarray | None) -> None:
        """An ε-greedy move, or with no Q-values a random one."""
        if q is None or self._rng.random() < self._epsilon:
            self.action = self._moves[self._rng.integers(len(self._moves))]
        else:
            self.action = self._moves[q[self._moves].argmax()]
        frame, reward, terminated, truncated = self.env.step(self.action)
        self.observation[:-1] = self.observation[1:]
        self.observation[-1] = frame
        self.score += reward
        self.steps += 1
        if not math.isfinite(self.score):
            raise InputError(f"the environment gave a reward of {reward} at step {self.steps}")
        if terminated or truncated:
            self.outcome = Outcome(self.score, self.steps, capped=not terminated)


def play(
    episodes: Sequence[Episode], rules: Rules, q_function: QFunction | None
) -> Iterator[tuple[Episode, Outcome]]:
    """Plays all of them at once, with one call of `q_function` a step; at random without one."""
    playing = {
        episode: Player(
            open_game(episode.game, rules.protocol, rules.spec, episode.seed), episode.seed, rules
        )
        for episode in episodes
    }
    while playing:
        rows: Sequence[np.ndarray | None] = [None] * len(playing)
        if q_function:
            observations = np.array([player.observation for player in playing.values()])
            legal = np.array([player.env.legal for player in playing.values()])
            rows = list(q_function(observations, legal))
        for (episode, player), q in zip(list(playing.items()), rows, strict=True):
            player.step(q)
            if player.outcome:
                playing.pop(episode).env.close()
                yield episode, player.outcome
