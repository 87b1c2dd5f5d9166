"""Plays episodes to their end. What happens in one follows from its game and its seed alone."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from distributed_rl.config.env import EnvConfig
from distributed_rl.envs.probe import probe
from distributed_rl.envs.spec import Game, Spec, open_game
from distributed_rl.envs.threads import Threads
from distributed_rl.errors import BadDataError

MAX_ATTEMPTS = 5  # at an episode whose environment raises


@dataclasses.dataclass
class History:
    """What an agent with memory knows of its episode so far."""

    action: int = 0
    reward: float = 0.0
    state: np.ndarray | None = None
    """None before the first observation. A `QFunction` moves it on."""


QFunction = Callable[[np.ndarray, np.ndarray, Sequence[History]], np.ndarray]


class Episode(NamedTuple):
    game: str
    seed: int


class Outcome(NamedTuple):
    score: float
    """Raw, over all lives."""
    steps: int
    capped: bool
    """Whether a time limit ended it."""
    info: dict[str, float] | None = None
    """The numbers in the `info` of its last step."""


class Rules(NamedTuple):
    protocol: EnvConfig
    spec: Spec
    epsilon: float
    overlap: bool | None = None
    """As `workers.overlap`."""

    def describe(self) -> dict[str, Any]:
        """What applies of the protocol: most of it is Atari's alone."""
        protocol = self.protocol.atari_protocol()
        if not self.spec.atari:
            protocol = {"frame_stack": self.spec.stack, "max_frames": self.protocol.max_frames}
            protocol |= {key: value for key, value in self.protocol.arguments.items() if value}
        return protocol | {"epsilon": self.epsilon}


def episode_seeds(seed: int, count: int) -> list[int]:
    """More episodes extend the list, and other seeds share none of it."""
    return np.random.SeedSequence(seed).generate_state(count).tolist()


class Player:
    """One episode under way."""

    def __init__(self, env: Game, seed: int, rules: Rules) -> None:
        self.env = env
        self._epsilon = rules.epsilon
        self._actions = np.array(list(env.names))
        self._rng = np.random.default_rng([seed, 1])
        self.observation = np.zeros((rules.spec.stack, *rules.spec.frame_shape), rules.spec.dtype)
        self.observation[-1] = env.reset()
        self.score = 0.0
        self.steps = 0
        self.action = 0
        self.history = History()
        self.outcome: Outcome | None = None

    def step(self, q: np.ndarray | None) -> None:
        """An ε-greedy action, or with no Q-values a random one."""
        actions = self._actions[self.env.legal[self._actions]]
        if q is None or self._rng.random() < self._epsilon:
            self.action = int(actions[self._rng.integers(len(actions))])
        else:
            self.action = int(actions[q[actions].argmax()])
        frame, reward, terminated, truncated = self.env.step(self.action)
        self.observation[:-1] = self.observation[1:]
        self.observation[-1] = frame
        self.history.action = self.action
        self.history.reward = reward
        self.score += reward
        self.steps += 1
        if terminated or truncated:
            self.outcome = Outcome(self.score, self.steps, not terminated, self.env.info or None)


class _Attempts:
    """An episode that begins again from its seed if its environment raises."""

    def __init__(self, episode: Episode, rules: Rules) -> None:
        self.episode = episode
        self._rules = rules
        self._failures = 0
        self.player: Player | None = None

    def advance(self, q: np.ndarray | None) -> None:
        """Takes an action, or begins the episode."""
        while not (self.player and self.player.outcome):
            try:
                return self._step(q) if self.player else self._begin()
            except Exception as error:
                self._failures += 1
                if isinstance(error, BadDataError) or self._failures >= MAX_ATTEMPTS:
                    raise
                self._close()
                self.player = None

    def _begin(self) -> None:
        game, seed = self.episode
        env = open_game(game, self._rules.protocol, self._rules.spec, seed)
        self.player = Player(env, seed, self._rules)

    def _step(self, q: np.ndarray | None) -> None:
        assert self.player is not None
        self.player.step(q)
        if self.player.outcome:
            self._close()

    def _close(self) -> None:
        if self.player:
            with contextlib.suppress(Exception):
                self.player.env.close()


def play(
    episodes: Sequence[Episode], rules: Rules, q_function: QFunction | None
) -> Iterator[tuple[Episode, Outcome]]:
    """Plays all of them at once, with one call of `q_function` a step; at random without one."""
    threads = Threads(len(episodes), _should_overlap(episodes, rules))
    every = [_Attempts(episode, rules) for episode in episodes]
    q: dict[_Attempts, np.ndarray | None] = dict.fromkeys(every)
    while q:
        threads.start(_Attempts.advance, every, map(q.get, every))()
        playing = {}
        for each in q:
            assert each.player is not None
            if each.player.outcome:
                yield each.episode, each.player.outcome
            else:
                playing[each] = each.player
        q = dict.fromkeys(playing)
        if q_function and playing:
            observations = np.array([player.observation for player in playing.values()])
            legal = np.array([player.env.legal for player in playing.values()])
            histories = [player.history for player in playing.values()]
            q = dict(zip(playing, q_function(observations, legal, histories), strict=True))


def _should_overlap(episodes: Sequence[Episode], rules: Rules) -> bool:
    if rules.spec.atari or len(episodes) == 1:
        return False
    if rules.overlap is not None:
        return rules.overlap
    names = list(dict.fromkeys(episode.game for episode in episodes))
    return probe(names, rules.protocol, rules.spec).cost.waits
