"""R2D2's memory (Kapturowski et al. 2019): an LSTM between the trunk and the hidden layer."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from distributed_rl.agent.linear import Linear
from distributed_rl.agent.lstm import Lstm
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec


class Past(NamedTuple):
    """What led to some observations. The first three are [batch, time], or [batch] for one."""

    first: Any
    """Whether nothing did: an episode begins."""
    action: Any
    reward: Any
    """Raw, however the agent learns."""
    state: Any
    """[batch, 2, units]: the LSTM's, before the earliest of them."""

    @staticmethod
    def none(config: Config, spec: Spec, count: int) -> "Past":
        """Arrays for the first observations of `count` episodes."""
        state = np.zeros((count, 2, config.network.hidden_units(spec.pixels)), np.float32)
        return Past(
            np.ones(count, bool), np.zeros(count, np.int32), np.zeros(count, np.float32), state
        )


@dataclasses.dataclass(frozen=True)
class Recalled:
    """Stands for observations that networks have read already, each with its own memory."""

    features: Mapping[Any, Tensor]
    """By network: [batch, features]."""
    observation: Callable[[], Tensor]

    def __len__(self) -> int:
        return len(next(iter(self.features.values())))

    @property
    def device(self) -> torch.device:
        return next(iter(self.features.values())).device


class Memory(nn.Module):
    """Gives what is seen now beside what is remembered, so reacting needs no memory."""

    actions: Tensor

    def __init__(self, features: int, units: int, actions: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.entry = Linear(features, units)
        self.norm = nn.LayerNorm(units)
        self.lstm = Lstm(units + actions + 1, units, dtype)
        self.register_buffer("actions", torch.arange(actions), persistent=False)
        self.features = 2 * units

    def forward(self, features: Tensor, past: Past) -> tuple[Tensor, Tensor]:
        """[batch, time, features] to the same, and the last state."""
        seen = self.norm(self.entry(features).float()).relu()
        reward = past.reward.abs().log1p() * past.reward.sign()  # a raw one may be thousands
        action = (past.action[..., None] == self.actions).float()
        step = torch.cat([action, reward[..., None]], -1)
        inputs = torch.cat([seen, step * ~past.first[..., None]], -1)
        remembered, state = self.lstm(inputs.transpose(0, 1), past.first.T, past.state)
        return torch.cat([seen, remembered.transpose(0, 1)], -1), state
