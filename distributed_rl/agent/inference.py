"""A network that only acts: arrays in, arrays out."""

import numpy as np
import torch

from distributed_rl.agent.network import QNetwork, Weights
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.replay.batch import as_tensor


class Inference:
    def __init__(
        self, config: Config, spec: Spec, device: torch.device, dtype: torch.dtype, exploring: bool
    ) -> None:
        """`exploring` keeps on whatever randomness the network has for training."""
        self._device = device
        self._network = QNetwork(config, spec, dtype).to(device).train(exploring).frozen()

    def load(self, weights: Weights) -> None:
        self._network.load(weights)

    @torch.inference_mode()
    def __call__(self, observation: np.ndarray, legal: np.ndarray) -> np.ndarray:
        """Q-values, [batch, actions], with −∞ where `legal` is false."""
        prepared = self._network.prepare(as_tensor(observation, self._device))
        return self._network(prepared, as_tensor(legal, self._device)).cpu().numpy()
