"""Plays a few steps of a Gymnasium environment, to see what they cost and what they give."""

import contextlib
import functools
import resource
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distributed_rl.config.env import EnvConfig
from distributed_rl.envs.gym import GymGame
from distributed_rl.envs.gym_vector import Restarting
from distributed_rl.envs.spec import Spec, open_gym_game

FEWEST_CALLS = 5
MOST_CALLS = 100
SECONDS = 0.3  # over all games, once each has had its fewest calls
LONG_WAIT_SECONDS = 5e-4  # below it, handing a step to a thread costs about as much as it saves


class StepCost(NamedTuple):
    """The default is that of a game too quick to matter."""

    seconds: float = 0.0
    """Of an average step, with its share of resets."""
    cpu_seconds: float = 0.0
    longest_seconds: float = 0.0
    """Of the slowest call, the making of the environment included."""
    waits: bool = False
    """Whether most of that time is spent waiting for something else."""


class Probe(NamedTuple):
    cost: StepCost
    game: GymGame
    """The first, closed."""


def probe(names: Sequence[str], protocol: EnvConfig, spec: Spec) -> Probe:
    """Raises what an environment raises, if it keeps failing."""
    costs, played = zip(
        *(_play(n, protocol, spec, SECONDS / len(names)) for n in names), strict=True
    )
    seconds, cpu_seconds, longest, waits = np.array(costs, float).T
    means = float(seconds.mean()), float(cpu_seconds.mean())
    return Probe(StepCost(*means, float(longest.max()), bool(waits.any())), played[0])


def _play(game: str, protocol: EnvConfig, spec: Spec, seconds: float) -> Probe:
    rng = np.random.default_rng(0)
    opener = functools.partial(open_gym_game, game, protocol, spec)
    with contextlib.closing(Restarting(opener, seed=0)) as env:
        first = _timed(env, 0)
        calls: list[tuple[float, float]] = []
        deadline = time.monotonic() + seconds
        while len(calls) < (MOST_CALLS if time.monotonic() < deadline else FEWEST_CALLS):
            calls.append(_timed(env, int(rng.choice(np.flatnonzero(env.game.legal)))))
    # The first step may compile or connect, which later ones do not.
    cpu, waiting = np.mean(calls[1:], axis=0).tolist()
    longest = max(map(sum, [first, *calls]))
    waits = waiting > max(LONG_WAIT_SECONDS, cpu)
    return Probe(StepCost(cpu + waiting, cpu, longest, waits), env.game)


def _timed(env: Restarting, action: int) -> tuple[float, float]:
    """The seconds that a call computes, and those that it waits by choice, not for a core."""
    began = time.perf_counter()
    cpu_began = time.thread_time()
    sleeps = _sleeps()
    env.advance(action)
    seconds = time.perf_counter() - began
    cpu = time.thread_time() - cpu_began
    return cpu, max(0, seconds - cpu) if _sleeps() > sleeps else 0


def _sleeps() -> int:
    """How often this thread has given up its core."""
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw
