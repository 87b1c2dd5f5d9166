"""A batch of Gymnasium environments, each of which is made anew if it fails."""

import contextlib
import time
from collections.abc import Callable

import numpy as np

from distributed_rl.envs.gym import GymGame
from distributed_rl.envs.threads import Threads
from distributed_rl.envs.vector import Step, Tick
from distributed_rl.errors import BadDataError, one_line

MAX_FAILURES = 10  # with no progress between; then the error is passed on
STEPS_OF_PROGRESS = 10  # or else the end of an episode
FIRST_PAUSE_SECONDS = 0.01  # it doubles, so a simulator has 5 s in all to come back


class Restarting:
    """One environment, episode after episode."""

    def __init__(self, open_game: Callable[[int], GymGame], seed: int) -> None:
        self._open = open_game
        self._seeds = np.random.default_rng(seed)
        self._seed = seed
        self._is_open = False
        self._is_over = True
        self._steps = 0
        self._failures = 0
        self.game: GymGame
        self.error: str | None = None
        """What the last call met with. If anything, that call began a new episode."""

    def advance(self, action: int) -> Step:
        """A step; or after an episode's end or an error, the next episode's first frame."""
        self.error = None
        if not self._is_over:
            try:
                step = self.game.step(action)
            except Exception as error:
                self._fail(error)
            else:
                self._is_over = step[2] or step[3]
                self._steps += 1
                if self._is_over or self._steps == STEPS_OF_PROGRESS:
                    self._failures = 0
                return step
        self._is_over = False
        self._steps = 0
        return self._reset(), 0.0, False, False

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            with contextlib.suppress(Exception):  # what has just failed may well fail to close
                self.game.close()

    def _reset(self) -> np.ndarray:
        pause = FIRST_PAUSE_SECONDS
        while True:
            try:
                if not self._is_open:
                    self.game = self._open(self._seed)
                    self._is_open = True
                return self.game.reset()
            except Exception as error:
                self._fail(error)
            time.sleep(pause)
            pause *= 2

    def _fail(self, error: Exception) -> None:
        self.close()
        self._failures += 1
        if isinstance(error, BadDataError) or self._failures >= MAX_FAILURES:
            raise error
        self.error, self._seed = one_line(error), int(self._seeds.integers(2**31))


class GymVectorEnv:
    """A `VectorEnv`. With `overlap`, its environments step side by side, in the background."""

    def __init__(
        self, open_game: Callable[[int], GymGame], seeds: list[int], overlap: bool
    ) -> None:
        self._envs = [Restarting(open_game, seed) for seed in seeds]
        self._threads = Threads(len(seeds), overlap)
        self.send(np.zeros(len(seeds), int))
        self._wait()
        self.legal = self._envs[0].game.every_action

    def send(self, actions: np.ndarray) -> None:
        self._wait = self._threads.start(Restarting.advance, self._envs, actions.tolist())

    def recv(self) -> Tick:
        frames, rewards, terminated, truncated = map(np.array, zip(*self._wait(), strict=True))
        return Tick(
            frames,
            rewards,
            terminated,
            truncated,
            life_lost=np.zeros(len(frames), bool),
            legal=np.array([env.game.legal for env in self._envs]),
            info=np.array([env.game.info for env in self._envs], object),
            error=np.array([env.error for env in self._envs], object),
        )
