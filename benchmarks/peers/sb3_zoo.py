"""Train Stable-Baselines3's DQN on a small task, with the settings tuned for it in its zoo.

The settings are from DLR-RM/rl-baselines3-zoo (MIT). The last line printed is JSON.
"""

import argparse
import json

import gymnasium
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

NAMES = (
    *("learning_rate", "batch_size", "buffer_size", "learning_starts", "gamma"),
    *("target_update_interval", "train_freq", "gradient_steps"),
    *("exploration_fraction", "exploration_final_eps"),
)
ZOO = {
    "CartPole-v1": (50_000, (2.3e-3, 64, 100_000, 1000, 0.99, 10, 256, 128, 0.16, 0.04)),
    "Acrobot-v1": (100_000, (6.3e-4, 128, 50_000, 0, 0.99, 250, 4, 4, 0.12, 0.1)),
    "MountainCar-v0": (120_000, (4e-3, 128, 10_000, 1000, 0.98, 600, 16, 8, 0.2, 0.07)),
    "LunarLander-v3": (100_000, (6.3e-4, 128, 50_000, 0, 0.99, 250, 4, 4, 0.12, 0.1)),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("game", choices=ZOO)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    steps, values = ZOO[flags.game]
    settings = dict(zip(NAMES, values, strict=True), policy_kwargs={"net_arch": [256, 256]})
    model = DQN("MlpPolicy", flags.game, seed=flags.seed, device="cpu", **settings).learn(steps)
    env = Monitor(gymnasium.make(flags.game))
    env.reset(seed=flags.seed + 1000)
    score, _ = evaluate_policy(model, env, n_eval_episodes=30)
    print(json.dumps({"score": float(score)}))
