"""Time TorchRL's recurrent DQN, built as in its tutorial but with our network around the LSTM.

It learns from whole sequences of 32 steps, from their stored state and with no burn-in.
Tried on CartPole with `--tune`: compiling the loss fails, and the scan backend gives no figure in
100 seconds, so it runs eagerly with padding.
"""

import torch
import workload
from harness import Counts, measure, parse_flags, report, updates_per_round
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import InitTracker, TransformedEnv
from torchrl.modules import EGreedyModule, LSTMModule, QValueModule, set_recurrent_mode
from torchrl.objectives import DQNLoss, HardUpdate
from torchrl_dqn import STORED_KEYS, make_env, make_update

SEQUENCE_STEPS = 32
CAPACITY = 20_000  # it stores both stacks and both states of each step: 64 KB on Atari
MEMORY_KEYS = ["is_init", "recurrent_state_h", "recurrent_state_c"]


class Entry(nn.Module):
    """From observations, with or without an axis of time, to the LSTM's input."""

    def __init__(self, trunk: workload.Trunk, axes: int) -> None:
        super().__init__()
        self.axes = axes
        # After a CNN, the trunk's last layer is the one that we have before our LSTM.
        linear = nn.Identity() if trunk.images else nn.Linear(trunk.width, trunk.width)
        self.layers = nn.Sequential(trunk, linear, nn.LayerNorm(trunk.width), nn.ReLU())

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        flat = observation.flatten(0, -self.axes - 1)
        return self.layers(flat).unflatten(0, observation.shape[: -self.axes])


class Head(nn.Module):
    def __init__(self, width: int, actions: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, actions)
        )

    def forward(self, seen: torch.Tensor, remembered: torch.Tensor) -> torch.Tensor:
        return self.layers(torch.cat([seen, remembered], -1))


def main() -> None:
    flags = parse_flags(__doc__)
    own = {"cuda_graph": False, "compile": False, "backend": "pad"}
    settings = workload.machine_settings(flags) | own | flags.tune
    workload.configure_torch(settings)
    env = TransformedEnv(make_env(flags, settings), InitTracker())
    shape = env.observation_spec["observation"].shape[1:]
    trunk = workload.Trunk(shape, settings)
    lstm = LSTMModule(
        trunk.width,
        trunk.width,
        in_key="seen",
        out_key="remembered",
        recurrent_backend=settings["backend"],
    )
    env.append_transform(lstm.make_tensordict_primer())
    head = Head(trunk.width, env.action_spec.space.n)
    actor = TensorDictSequential(
        TensorDictModule(Entry(trunk, len(shape)), ["observation"], ["seen"]),
        lstm,
        TensorDictModule(head, ["seen", "remembered"], ["action_value"]),
        QValueModule("categorical"),
    )
    explore = EGreedyModule(env.action_spec, eps_init=workload.EPSILON, eps_end=workload.EPSILON)
    policy = TensorDictSequential(actor, explore).to(flags.device)
    loss = DQNLoss(actor, loss_function="l2", delay_value=True, action_space="categorical")
    loss.make_value_estimator(gamma=workload.GAMMA, device=flags.device)
    period_updates = updates_per_round(flags, workload.TARGET_PERIOD_STEPS)
    target = HardUpdate(loss, value_network_update_interval=period_updates)
    update = make_update(loss, settings)
    storage = LazyTensorStorage(CAPACITY // SEQUENCE_STEPS, device=flags.device)
    replay = ReplayBuffer(storage=storage, batch_size=flags.batch_size // SEQUENCE_STEPS)
    collector = Collector(
        env,
        policy,
        frames_per_batch=settings["envs"] * SEQUENCE_STEPS,
        policy_device=flags.device,
        storing_device=flags.device,
        env_device="cpu",
    )
    rollouts = iter(collector)
    keys = [*STORED_KEYS, *MEMORY_KEYS, *(("next", key) for key in MEMORY_KEYS)]
    steps = updates = 0

    def run_round() -> Counts:
        nonlocal steps, updates
        sequences = next(rollouts).select(*keys)
        replay.extend(sequences)
        steps += sequences.numel()
        due = (steps - workload.MIN_STEPS) * flags.samples_per_step / flags.batch_size
        while updates + 1 <= due:
            with set_recurrent_mode(True):
                update(replay.sample())
            target.step()
            updates += 1
        return steps, updates

    figures = measure(run_round, flags)
    collector.shutdown()
    report("TorchRL", "torchrl", figures, settings)


if __name__ == "__main__":
    main()
