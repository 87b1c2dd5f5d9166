"""A network that only acts: arrays in, arrays out."""

import numpy as np
import torch
from torch import Tensor

from distributed_rl.agent.graph import wait_for_gpu
from distributed_rl.agent.network import QNetwork, Weights
from distributed_rl.agent.proof import captured_if_right
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.replay.batch import as_tensor

CPU = torch.device("cpu")


class Inference:
    def __init__(
        self, config: Config, spec: Spec, device: torch.device, dtype: torch.dtype, exploring: bool
    ) -> None:
        """`exploring` keeps on whatever randomness the network has for training."""
        self._device = device
        self._network = QNetwork(config, spec, dtype).to(device).train(exploring).frozen()
        # A worker's batches keep their size. An evaluation's shrink, and each would need a graph.
        self._captures = exploring and config.learner.cuda_graph
        self._on_gpu: dict[int, _OnGpu] = {}

    def load(self, weights: Weights) -> None:
        self._network.load(weights)

    def __call__(self, observation: np.ndarray, legal: np.ndarray) -> np.ndarray:
        """Q-values, [batch, actions], with −∞ where `legal` is false."""
        inputs = as_tensor(observation, CPU), as_tensor(legal, CPU)
        if self._device == CPU:
            with torch.inference_mode():
                return self._network(self._network.prepare(inputs[0]), inputs[1]).numpy()
        if len(legal) not in self._on_gpu:
            self._on_gpu = self._on_gpu if self._captures else {}
            self._on_gpu[len(legal)] = _OnGpu(self._network, inputs, self._device, self._captures)
        return self._on_gpu[len(legal)](*inputs).numpy().copy()


class _OnGpu:
    """Batches of one size, copied through pinned memory, so that the caller sleeps just once."""

    def __init__(
        self, network: QNetwork, inputs: tuple[Tensor, Tensor], device: torch.device, capture: bool
    ) -> None:
        self._pinned = pinned = [tensor.pin_memory() for tensor in inputs]
        self._q = torch.empty(inputs[1].shape, pin_memory=True)

        def forward() -> Tensor:
            return network(*(tensor.to(device, non_blocking=True) for tensor in pinned))

        state = list(network.state_dict().values())
        self._forward = captured_if_right(forward, state)[0] if capture else forward

    def __call__(self, observation: Tensor, legal: Tensor) -> Tensor:
        self._pinned[0].copy_(observation)
        self._pinned[1].copy_(legal)
        self._q.copy_(self._forward(), non_blocking=True)
        wait_for_gpu()
        return self._q
