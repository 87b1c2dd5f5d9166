"""The Q-network."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from distributed_rl.agent.trunks import Cnn, Mlp
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec

Weights = dict[str, np.ndarray]


def compute_dtype(config: Config, spec: Spec, device: torch.device) -> torch.dtype:
    """The arithmetic of the large layers. An MLP is too small to gain from bfloat16."""
    if config.learner.precision != "auto":
        return getattr(torch, config.learner.precision)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native and spec.pixels else torch.float32


class QNetwork(nn.Module):
    """Trunk, hidden layer and head. Dueling (Wang et al. 2016): Q = V + A − mean over legal A."""

    def __init__(self, config: Config, spec: Spec, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.dtype, self.dueling = dtype, config.network.dueling
        width = config.network.hidden or (512 if spec.pixels else 256)
        self.trunk = Cnn(spec) if spec.pixels else Mlp(spec, width)
        self.hidden = nn.Linear(self.trunk.features, width)
        self.norm = nn.LayerNorm(width) if config.network.layer_norm else nn.Identity()
        self.head = nn.Linear(width, spec.actions + self.dueling)

    def forward(self, observation: Tensor, legal: Tensor) -> Tensor:
        """Q-values, [batch, actions], with −∞ where `legal` is false."""
        mixed = self.dtype != torch.float32
        with torch.autocast(observation.device.type, self.dtype, mixed, cache_enabled=False):
            hidden = self.hidden(self.trunk(observation))
        # The head is float32: the gap between two actions is often below bfloat16's resolution.
        q = self.head(self.norm(hidden.float()).relu())
        if self.dueling:
            value, advantage = q[:, :1], q[:, 1:]
            mean = (advantage * legal).sum(1, keepdim=True) / legal.sum(1, keepdim=True)
            q = value + advantage - mean
        return q.masked_fill(~legal, -torch.inf)

    def frozen(self) -> Self:
        """For a copy that never learns: its largest layer is cast once, not on every call."""
        self.hidden.to(self.dtype)
        return self.requires_grad_(False)


def to_arrays(tensors: dict[str, Tensor]) -> Weights:
    """Copies for another process or a file. NumPy has no bfloat16."""
    return {
        name: tensor.detach()
        .to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
        .numpy()
        for name, tensor in tensors.items()
    }
