"""Time Stable-Baselines3's DQN.

Tried on 2 cores at batch 256, with `--tune`. On Pong, bfloat16 beats float32 by half, and
`torch.compile` adds an eighth. On CartPole, two threads beat one. Not varied: fused Adam, and
ale-py's thread pool in place of `SubprocVecEnv`.
"""

from typing import Any

import numpy as np
import torch
import workload
from gymnasium.spaces import Space
from gymnasium.vector import AutoresetMode, VectorEnv
from harness import Counts, Settings, measure, parse_flags, report, updates_per_round
from stable_baselines3 import DQN
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv


class GymnasiumVecEnv(VecEnv):
    """A Gymnasium vector environment with same-step reset, behind SB3's own interface."""

    def __init__(self, envs: VectorEnv) -> None:
        self.envs = envs
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> np.ndarray:
        return self.envs.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        observations, rewards, terminated, truncated, info = self.envs.step(self.actions)
        done = terminated | truncated
        infos: list[dict[str, Any]] = [{} for _ in done]
        for index in np.flatnonzero(done):
            infos[index]["terminal_observation"] = info["final_obs"][index]
            infos[index]["TimeLimit.truncated"] = not terminated[index]
        return observations, rewards, done, infos

    def close(self) -> None:
        self.envs.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.envs, attr_name)] * self.num_envs

    def _unsupported(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("A vector environment hides its members")

    set_attr = env_method = env_is_wrapped = _unsupported


class Features(BaseFeaturesExtractor):
    """The shared trunk as a features extractor."""

    def __init__(self, observation_space: Space, settings: Settings) -> None:
        trunk = workload.Trunk(observation_space.shape, settings)
        super().__init__(observation_space, trunk.width)
        self.trunk = trunk

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.trunk(observations)


def main() -> None:
    flags = parse_flags(__doc__)
    settings = workload.machine_settings(flags) | {"fused_adam": True} | flags.tune
    workload.configure_torch(settings)
    envs = workload.make_envs(flags.game, settings["envs"], flags.atari, AutoresetMode.SAME_STEP)
    vector_steps = max(1, round(flags.batch_size / flags.samples_per_step / envs.num_envs))
    round_steps = vector_steps * envs.num_envs
    model = DQN(
        "MlpPolicy",
        GymnasiumVecEnv(envs),
        learning_rate=workload.LEARNING_RATE,
        buffer_size=workload.CAPACITY,
        learning_starts=workload.MIN_STEPS,
        batch_size=flags.batch_size,
        gamma=workload.GAMMA,
        train_freq=vector_steps,
        gradient_steps=updates_per_round(flags, round_steps),
        target_update_interval=workload.TARGET_PERIOD_STEPS,
        exploration_initial_eps=workload.EPSILON,
        exploration_final_eps=workload.EPSILON,
        policy_kwargs={
            "features_extractor_class": Features,
            "features_extractor_kwargs": {"settings": settings},
            "net_arch": [],
            "normalize_images": False,
            "optimizer_kwargs": {"fused": settings["fused_adam"]},
        },
        device=flags.device,
    )
    model.set_logger(Logger(folder=None, output_formats=[]))
    if settings["compile"]:
        model.q_net.compile(dynamic=False)
        model.q_net_target.compile(dynamic=False)

    def run_round() -> Counts:
        model.learn(2 * round_steps, reset_num_timesteps=False, log_interval=None)
        return model.num_timesteps, model._n_updates

    figures = measure(run_round, flags)
    fixed = {"loss": "Huber with gradient clipping (SB3 has no squared error)"}
    report("Stable-Baselines3", "stable-baselines3", figures, settings | fixed)


if __name__ == "__main__":
    main()
