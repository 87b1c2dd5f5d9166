"""Time RLlib's DQN (the current API stack).

Tried on 2 cores at batch 256 on Pong, with `--tune`: 8 emulators for 32 steps a round or 32 for 4,
and compiling the network or not, all within 5%. Not tried: remote env runners (DQN waits for them,
and ale-py's thread pool already fills the cores) and the deprecated API stack.
"""

import argparse
from typing import Any

import workload
from gymnasium.vector import AutoresetMode
from harness import (
    CORES,
    Counts,
    Settings,
    measure,
    parse_flags,
    private_ray,
    report,
)


def module_spec(settings: Settings) -> Any:
    """RLlib's DQN module, with the shared trunk as its encoder."""
    from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog
    from ray.rllib.core.columns import Columns
    from ray.rllib.core.models.base import ENCODER_OUT
    from ray.rllib.core.models.configs import MLPEncoderConfig
    from ray.rllib.core.rl_module import RLModuleSpec

    class Encoder(workload.Trunk):
        def forward(self, batch: Any) -> Any:
            return {ENCODER_OUT: super().forward(batch[Columns.OBS])}

    class Catalog(DQNCatalog):
        @classmethod
        def _get_encoder_config(cls, observation_space: Any, **_: Any) -> Any:
            width = workload.Trunk(observation_space.shape, settings).width
            return MLPEncoderConfig(hidden_layer_dims=[width], output_layer_dim=None)

        def build_encoder(self, framework: str) -> Encoder:
            return Encoder(self.observation_space.shape, settings)

    return RLModuleSpec(catalog_class=Catalog, model_config={"head_fcnet_hiddens": []})


def make_config(flags: argparse.Namespace, settings: Settings) -> Any:
    from ray.rllib.algorithms.dqn import DQNConfig
    from ray.tune import register_env

    def make_envs(config: dict[str, Any]) -> Any:
        count = config["num_envs"]
        return workload.make_envs(flags.game, count, flags.atari, AutoresetMode.NEXT_STEP)

    register_env("game", make_envs)
    gpus = int(flags.device == "cuda")
    round_steps = settings["envs"] * settings["vector_steps"]
    return (
        DQNConfig()
        .environment("game", disable_env_checking=True)
        .env_runners(
            num_env_runners=0,
            num_envs_per_env_runner=settings["envs"],
            num_gpus_per_env_runner=gpus,
            gym_env_vectorize_mode="vector_entry_point",
            rollout_fragment_length=settings["vector_steps"],
            episodes_to_numpy=settings["episodes_to_numpy"],
        )
        .learners(num_learners=0, num_gpus_per_learner=gpus)
        .rl_module(rl_module_spec=module_spec(settings))
        .training(
            lr=workload.LEARNING_RATE,
            gamma=workload.GAMMA,
            grad_clip=None,
            double_q=False,
            dueling=False,
            td_error_loss_fn="mse",
            epsilon=workload.EPSILON,
            train_batch_size_per_learner=flags.batch_size,
            training_intensity=flags.samples_per_step,
            num_steps_sampled_before_learning_starts=workload.MIN_STEPS,
            target_network_update_freq=workload.TARGET_PERIOD_STEPS,
            replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": workload.CAPACITY},
        )
        .reporting(min_sample_timesteps_per_iteration=round_steps)
    )


def main() -> None:
    flags = parse_flags(__doc__)
    # RLlib overshoots a round by up to one vector step after a reset, with no updates to match.
    # Long rounds keep that error in the ratio under 3%.
    envs = 4 * CORES if flags.atari else 32
    own = {"envs": envs, "vector_steps": 32, "episodes_to_numpy": False}
    settings = workload.machine_settings(flags) | own | flags.tune
    with private_ray():
        algorithm = make_config(flags, settings).build_algo()
        workload.configure_torch(settings)
        learner = algorithm.learner_group._learner
        if settings["compile"]:
            for module in learner.module["default_policy"].modules():
                if isinstance(module, workload.Trunk):
                    module.compile(dynamic=False)
        updates = 0

        def count_update(*_: Any) -> None:
            nonlocal updates
            updates += 1

        learner.get_optimizer().register_step_post_hook(count_update)

        def run_round() -> Counts:
            algorithm.train()
            return algorithm.local_replay_buffer.get_added_timesteps(), updates

        figures = measure(run_round, flags)
        algorithm.stop()
    report("RLlib", "ray", figures, settings | {"loss": "squared"})


if __name__ == "__main__":
    main()
