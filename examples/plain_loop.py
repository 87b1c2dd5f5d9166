"""DQN in one loop, with the worker, shard and learner that a cluster uses, and without Ray.

    python examples/plain_loop.py

`drl train` does the same, with each of the three in processes of its own, all at work at once.
"""

import numpy as np
import torch

from distributed_rl.agent.exploration import annealed
from distributed_rl.agent.learner import Learner
from distributed_rl.agent.worker import Worker
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import describe
from distributed_rl.replay.shard import Shard
from distributed_rl.runs.run_config import config_of_run

ENVS = 8


def train(config: Config) -> list[float]:
    """Returns the score of each episode."""
    torch.manual_seed(config.seed)
    device = torch.device("cpu")
    spec = describe(config.games, config.env)  # the shape of an observation, and the actions

    worker = Worker(config, spec, config.games * ENVS, np.random.SeedSequence(config.seed), device)
    replay = Shard(config, spec, config.total_steps, device)
    learner = Learner(config, spec, device, replay)

    scores: list[float] = []
    steps = 0
    while steps < config.total_steps:
        # Act: each environment plays one segment, ε-greedily, with the learner's latest weights.
        epsilon = np.full(ENVS, annealed(config.exploration, steps))
        steps_left = config.total_steps - steps
        report, segments = worker.collect(epsilon, steps_left, learner.updates, learner.weights())
        steps += report.steps
        scores += [episode.score for episode in report.episodes]

        # Store: the segments have their n-step returns and first priorities already.
        replay.add(segments)

        # Learn: after the warm-up, as many updates as the replay ratio asks for. Each draws a
        # batch, takes a gradient step and sets new priorities. Now and then it syncs the target.
        updates_due = int((steps - config.replay.min_steps) / config.steps_per_update)
        if updates_due > learner.updates:
            learner.train(updates_due - learner.updates)

    return scores


if __name__ == "__main__":
    torch.set_num_threads(1)  # the network is too small to gain from more
    scores = train(config_of_run([{"games": "CartPole-v1", "total_steps": 50_000}]))
    print(f"The first 10 episodes scored {np.mean(scores[:10]):.0f} on average.")
    print(f"The last 10 episodes scored {np.mean(scores[-10:]):.0f} on average.")
