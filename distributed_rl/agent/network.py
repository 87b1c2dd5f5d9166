"""The Q-network."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from distributed_rl.agent.impala import Impala
from distributed_rl.agent.layers import NoisyLinear, QuantileEmbedding
from distributed_rl.agent.linear import Linear
from distributed_rl.agent.memory import Memory, Past, Recalled
from distributed_rl.agent.parts import Parts
from distributed_rl.agent.patches import Maps
from distributed_rl.agent.rescaling import squash, unsquash
from distributed_rl.agent.trunks import Cnn, Mlp
from distributed_rl.agent.user_trunk import UserTrunk, inputs_of
from distributed_rl.config.agent import NetworkConfig
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.errors import InputError
from distributed_rl.replay.batch import as_tensor

Weights = dict[str, np.ndarray]

IQN_EVALUATION_QUANTILES = 32  # as many as the paper's policy averages
MIN_BATCH_FOR_PATCHES = 4  # below it, finding them takes longer than they save


def compute_dtype(config: Config, spec: Spec, device: torch.device) -> torch.dtype:
    """The arithmetic of the large layers. A user's own trunk gets it on plain images only."""
    if config.learner.precision != "auto":
        return getattr(torch, config.learner.precision)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    is_safe = len(spec.frame_shape) == 3 or not config.network.own_trunk
    return torch.bfloat16 if native and is_safe else torch.float32


class Prediction(NamedTuple):
    outputs: Tensor
    """[batch, outputs, actions]: one value, the logits of C51's atoms, or quantiles."""
    fractions: Tensor | None
    """[batch or 1, outputs]: which quantiles they are."""
    hidden: Tensor
    """[batch, 1 or IQN's quantiles, units]: the last hidden layer, which the head reads."""


class QNetwork(nn.Module):
    """Trunk, hidden layer and head. In evaluation mode it draws nothing and changes nothing."""

    atoms: Tensor
    """C51's returns."""
    midpoints: Tensor
    """[1, quantiles]: the fractions of the quantiles, unless they are drawn."""

    def __init__(self, config: Config, spec: Spec, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.dtype = dtype
        self._spec = spec
        self.settings = settings = config.network
        width = settings.hidden_units(spec.pixels)
        linear: Callable[[int, int], nn.Linear] = Linear
        if settings.noisy:
            linear = functools.partial(NoisyLinear, sigma=settings.noisy_sigma)

        self.trunk = _trunk(settings, spec, width)
        self.memory = None
        if settings.has_memory:
            self.memory = Memory(self.trunk.features, width, spec.actions, dtype)
        features = (self.memory or self.trunk).features
        outputs = self._add_distribution(spec, features)
        units = 2 * width if settings.two_streams else width
        self.hidden = linear(features, units)
        self.norm = nn.LayerNorm(units) if settings.layer_norm else nn.Identity()
        self._columns = spec.actions + settings.dueling
        self.head = linear(width, outputs * (self._columns - settings.two_streams))
        self.value = linear(width, outputs) if settings.two_streams else None

    def inputs(self, observation: Tensor | Recalled) -> Tensor | dict[str, Tensor]:
        """The observations as a user's own trunk gets them, for a user's own objective."""
        plain = observation.observation() if isinstance(observation, Recalled) else observation
        return inputs_of(plain, self._spec)

    def prepare(self, observation: Tensor | Recalled) -> Maps:
        """The observations as their distinct patches, where that is faster; otherwise unchanged.

        The result gives the same Q-values, from this network and from any copy of it.
        """
        if isinstance(observation, Recalled):
            return observation
        can_pay = observation.is_cpu and len(observation) >= MIN_BATCH_FOR_PATCHES
        if can_pay and isinstance(self.trunk, Cnn | Impala):
            return self.trunk.find_patches(observation, self.dtype) or observation
        return observation

    def forward(self, observation: Maps, legal: Tensor) -> Tensor:
        """Q-values, [batch, actions], with −∞ where `legal` is false."""
        return self.q_values(self.predict(observation, legal).outputs, legal)

    def predict(self, observation: Maps, legal: Tensor) -> Prediction:
        """Dueling (Wang et al. 2016) makes each output V + A − the mean of A over legal actions."""
        fractions = self._fractions(observation)
        with self._precision(observation):
            is_read = isinstance(observation, Recalled)
            features = observation.features[self] if is_read else self.trunk(observation)
            if self.settings.head == "iqn":
                features = features[:, None] * self.embedding(fractions)
            hidden = self.hidden(features)
        # The head is float32: the gap between two actions is often below bfloat16's resolution.
        hidden = self.norm(hidden.float()).relu()
        outputs = self._head(hidden)
        if self.settings.dueling:
            value, advantage = outputs.split_with_sizes([1, self._columns - 1], 2)
            legal = legal[:, None]
            mean = (advantage * legal).sum(2, keepdim=True) / legal.sum(2, keepdim=True)
            outputs = advantage + (value - mean)
        return Prediction(outputs, fractions, hidden.view(hidden.shape[0], -1, hidden.shape[-1]))

    def remember(self, observation: Maps, past: Past) -> tuple[Tensor, Tensor]:
        """Reads [batch × time] observations in order.

        Returns the features for a `Recalled`, [batch, time, features], and the last state.
        """
        assert self.memory is not None
        with self._precision(observation):
            return self.memory(self.trunk(observation).unflatten(0, past.first.shape), past)

    def step(self, observation: Maps, legal: Tensor, past: Past) -> tuple[Tensor, Tensor]:
        """With memory: the Q-values of one observation for each row, and the state after it."""
        past = Past(past.first[:, None], past.action[:, None], past.reward[:, None], past.state)
        features, state = self.remember(observation, past)
        return self(Recalled({self: features[:, 0]}, lambda: observation), legal), state

    def q_values(self, outputs: Tensor, legal: Tensor) -> Tensor:
        return self.mean(outputs).masked_fill(~legal, -torch.inf)

    def mean(self, outputs: Tensor) -> Tensor:
        """The expected return: [batch, outputs, ...] to [batch, ...]."""
        if self.settings.has_atoms:
            return (outputs.softmax(1).movedim(1, -1) * self.to_returns(self.atoms)).sum(-1)
        returns = self.to_returns(outputs)
        return returns.squeeze(1) if self.settings.head == "scalar" else returns.mean(1)

    def to_returns(self, values: Tensor) -> Tensor:
        """From the network's scale to that of the rewards."""
        return unsquash(values) if self.settings.value_rescaling else values

    def from_returns(self, returns: Tensor) -> Tensor:
        return squash(returns) if self.settings.value_rescaling else returns

    def inner_weights(self) -> list[Tensor]:
        """The matrices and kernels before the head, without any scales of noise."""
        inner = nn.ModuleList([self.trunk, self.memory or nn.Identity()])
        return [*(p for p in inner.parameters() if p.ndim > 1), self.hidden.weight]

    def zero_head(self) -> None:
        for layer in filter(None, [self.head, self.value]):
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)

    def frozen(self) -> Self:
        """For a copy that never learns. Its trunk's state stays as loaded, and its largest layer
        is cast once, not on every call."""
        self.trunk.eval()
        self.hidden.to(self.dtype)
        return self.requires_grad_(False)

    def load(self, weights: Weights) -> None:
        load_arrays(self, weights, f"network.trunk={self.settings.trunk}")

    def _add_distribution(self, spec: Spec, features: int) -> int:
        """Adds what the kind of head needs. Returns the last layer's outputs for each action."""
        settings = self.settings
        if settings.head == "scalar":
            return 1
        if settings.has_atoms:
            atoms = torch.linspace(*settings.c51_range(spec.pixels), settings.c51_atoms)
            self.register_buffer("atoms", atoms, persistent=settings.c51_widen)
            return len(atoms)
        count = settings.quantile_count
        if settings.head == "iqn":
            self.embedding = QuantileEmbedding(settings.iqn_cosines, features)
            count = max(count, IQN_EVALUATION_QUANTILES)
        midpoints = (torch.arange(count)[None] + 0.5) / count
        self.register_buffer("midpoints", midpoints, persistent=False)
        return 1 if settings.head == "iqn" else count

    def _precision(self, observation: Maps) -> contextlib.AbstractContextManager:
        if self.dtype == torch.float32:  # even a disabled autocast takes time that an MLP notices
            return contextlib.nullcontext()
        return torch.autocast(observation.device.type, self.dtype, cache_enabled=False)

    def _fractions(self, observation: Maps) -> Tensor | None:
        if self.settings.head == "iqn" and self.training:
            count = self.settings.quantile_count
            return torch.rand(len(observation), count, device=observation.device)
        return self.midpoints if self.settings.head in ("quantile", "iqn") else None

    def _head(self, hidden: Tensor) -> Tensor:
        """To [batch, outputs, columns]: a column for the value if dueling, then one an action."""
        batch = hidden.shape[0]  # `len` would fix the size of an exported model's batch
        if self.value is None:
            return self.head(hidden).view(batch, -1, self._columns)
        for_value, for_advantage = hidden.chunk(2, -1)
        value = self.value(for_value).view(batch, -1, 1)
        return torch.cat([value, self.head(for_advantage).view(*value.shape[:2], -1)], 2)


def _trunk(
    settings: NetworkConfig, spec: Spec, width: int
) -> Cnn | Impala | Mlp | Parts | UserTrunk:
    if settings.own_trunk:
        return UserTrunk(settings.trunk, spec)
    if spec.parts:
        return Parts(spec, lambda part: _trunk(settings, part, width))
    if not spec.pixels:
        return Mlp(spec, width, settings.standardize)
    return Impala(settings, spec) if settings.trunk == "impala" else Cnn(settings, spec)


def check_network(config: Config, spec: Spec, weights: Weights | None = None) -> None:
    """Raises `InputError` unless a user's own trunk can be built and takes these weights."""
    if config.network.own_trunk:
        with torch.random.fork_rng(devices=[]):
            network = QNetwork(config, spec)
        if weights is not None:
            network.load(weights)


def load_arrays(module: nn.Module, weights: Weights, setting: str) -> None:
    """`setting` names what decides the module's shape."""
    try:
        module.load_state_dict({k: as_tensor(v, torch.device("cpu")) for k, v in weights.items()})
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise InputError(f"the saved weights do not fit {setting}: {reason:.300}") from None


def to_arrays(tensors: dict[str, Tensor]) -> Weights:
    """Copies for another process or a file. NumPy has no bfloat16."""
    return {
        name: tensor.detach()
        .to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
        .numpy()
        for name, tensor in tensors.items()
    }
