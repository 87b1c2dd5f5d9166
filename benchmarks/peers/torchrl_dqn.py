"""Time DQN built from TorchRL's collector, replay buffer and loss.

Tried on 2 cores at batch 256, with `--tune`. Compiling the loss adds an eighth on Pong and half on
CartPole. On Pong, 64 emulators for 4 steps a round are no faster than 32 for one. On CartPole, two
threads beat one. Not varied: fused Adam and bfloat16. On a GPU, replay lives on the device and the
update is one CUDA graph.
"""

import argparse
from collections.abc import Callable

import torch
import workload
from gymnasium.vector import AutoresetMode
from harness import Counts, Settings, measure, parse_flags, report, updates_per_round
from tensordict import TensorDictBase
from tensordict.nn import CudaGraphModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import EnvBase, GymWrapper
from torchrl.modules import EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, HardUpdate

STORED_KEYS = [
    "observation",
    "action",
    *(("next", key) for key in ("observation", "reward", "done", "terminated")),
]


def make_env(flags: argparse.Namespace, settings: Settings) -> EnvBase:
    envs = workload.make_envs(flags.game, settings["envs"], flags.atari, AutoresetMode.SAME_STEP)
    return GymWrapper(envs, categorical_action_encoding=True)


def make_update(loss: DQNLoss, settings: Settings) -> Callable[[TensorDictBase], torch.Tensor]:
    """One gradient step, compiled and captured as a CUDA graph where the settings ask."""
    optimizer = torch.optim.Adam(
        loss.parameters(), workload.LEARNING_RATE, fused=True, capturable=settings["cuda_graph"]
    )
    compute_loss = torch.compile(loss, dynamic=False) if settings["compile"] else loss

    def update(batch: TensorDictBase) -> torch.Tensor:
        error = compute_loss(batch)["loss"]
        optimizer.zero_grad()
        error.backward()
        optimizer.step()
        return error.detach()

    return CudaGraphModule(update, warmup=3) if settings["cuda_graph"] else update


def main() -> None:
    flags = parse_flags(__doc__)
    own = {"cuda_graph": flags.device == "cuda", "vector_steps": 1}
    settings = workload.machine_settings(flags) | own | flags.tune
    workload.configure_torch(settings)
    env = make_env(flags, settings)
    trunk = workload.Trunk(env.observation_spec["observation"].shape[1:], settings)
    network = nn.Sequential(trunk, nn.Linear(trunk.width, env.action_spec.space.n))
    actor = QValueActor(network, in_keys=["observation"], spec=env.action_spec_unbatched)
    explore = EGreedyModule(env.action_spec, eps_init=workload.EPSILON, eps_end=workload.EPSILON)
    policy = TensorDictSequential(actor, explore).to(flags.device)
    loss = DQNLoss(actor, loss_function="l2", delay_value=True, action_space="categorical")
    loss.make_value_estimator(gamma=workload.GAMMA, device=flags.device)
    period_updates = updates_per_round(flags, workload.TARGET_PERIOD_STEPS)
    target = HardUpdate(loss, value_network_update_interval=period_updates)
    update = make_update(loss, settings)
    storage = LazyTensorStorage(workload.CAPACITY, device=flags.device)
    replay = ReplayBuffer(storage=storage, batch_size=flags.batch_size)
    collector = Collector(
        env,
        policy,
        frames_per_batch=settings["envs"] * settings["vector_steps"],
        policy_device=flags.device,
        storing_device=flags.device,
        env_device="cpu",
    )
    rollouts = iter(collector)
    steps = updates = 0

    def run_round() -> Counts:
        nonlocal steps, updates
        rollout = next(rollouts).select(*STORED_KEYS).reshape(-1)
        replay.extend(rollout)
        steps += len(rollout)
        due = (steps - workload.MIN_STEPS) * flags.samples_per_step / flags.batch_size
        while updates + 1 <= due:
            update(replay.sample())
            target.step()
            updates += 1
        return steps, updates

    figures = measure(run_round, flags)
    collector.shutdown()
    report("TorchRL", "torchrl", figures, settings | {"loss": "squared", "fused_adam": True})


if __name__ == "__main__":
    main()
