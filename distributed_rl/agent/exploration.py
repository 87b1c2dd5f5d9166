"""ε-greedy action choice, and the two ways to set ε."""

from collections.abc import Sequence

import numpy as np

from distributed_rl.config.training import ExplorationConfig


def epsilon_greedy(
    q: np.ndarray, legal: np.ndarray, epsilon: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """For each row of `q`, its best action, or with probability ε any legal one."""
    explore = rng.random(len(q)) < epsilon
    scores = np.where(explore[:, None], rng.random(q.shape), q)
    return np.where(legal, scores, -np.inf).argmax(1)


def annealed(settings: ExplorationConfig, step: int) -> float:
    return float(np.interp(step, [0, settings.anneal_steps], [settings.start, settings.end]))


def ladder(settings: ExplorationConfig, games: Sequence[Sequence[str]]) -> list[np.ndarray]:
    """Ape-X (Horgan et al. 2018): ε_i = base ** (1 + exponent · i / (N − 1)).

    `games` names the game of each environment of each worker. Every game has a whole ladder, dealt
    out across the workers, so that any few workers cover its range.
    """
    places: dict[str, list[tuple[int, int]]] = {}
    for worker, names in enumerate(games):
        for env, game in enumerate(names):
            places.setdefault(game, []).append((env, worker))
    epsilons = [np.zeros(len(names)) for names in games]
    for rungs in places.values():
        heights = np.linspace(0, 1, len(rungs)) if len(rungs) > 1 else [0.5]
        for (env, worker), height in zip(sorted(rungs), heights, strict=True):
            epsilons[worker][env] = settings.ladder_base ** (1 + settings.ladder_exponent * height)
    return epsilons
