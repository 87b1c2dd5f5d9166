"""A network that only acts: arrays in, arrays out."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from distributed_rl.agent.graph import wait_for_gpu
from distributed_rl.agent.memory import Past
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

    @property
    def why_eager(self) -> str | None:
        """Why it is no CUDA graph, though it was to be."""
        return next((each.why_eager for each in self._on_gpu.values()), None)

    def load(self, weights: Weights) -> None:
        self._network.load(weights)

    def __call__(
        self, observation: np.ndarray, legal: np.ndarray, past: Past | None = None
    ) -> np.ndarray:
        """Q-values, [batch, actions], with −∞ where `legal` is false.

        A network with memory needs the `past`, and moves its state on in place.
        """
        inputs = [as_tensor(array, CPU) for array in (observation, legal, *(past or ()))]
        if self._device == CPU:
            with torch.inference_mode():
                outputs = self._forward(*inputs).numpy()
        else:
            if len(legal) not in self._on_gpu:
                self._on_gpu = self._on_gpu if self._captures else {}
                state = list(self._network.state_dict().values()) if self._captures else None
                self._on_gpu[len(legal)] = _OnGpu(self._forward, inputs, self._device, state)
            outputs = self._on_gpu[len(legal)](inputs).numpy().copy()
        if past:
            past.state[:] = outputs[:, legal.shape[1] :].reshape(past.state.shape)
        return outputs[:, : legal.shape[1]]

    def _forward(self, observation: Tensor, legal: Tensor, *past: Tensor) -> Tensor:
        """The Q-values and any state side by side, for one copy from a GPU."""
        prepared = self._network.prepare(observation)
        if not past:
            return self._network(prepared, legal)
        q, state = self._network.step(prepared, legal, Past(*past))
        return torch.cat([q, state.flatten(1)], 1)


class _OnGpu:
    """Batches of one size, copied through pinned memory, so that the caller sleeps just once."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        inputs: list[Tensor],
        device: torch.device,
        state: list[Tensor] | None,
    ) -> None:
        """Given the function's `state`, it is captured."""
        self._pinned = pinned = [tensor.pin_memory() for tensor in inputs]

        def call() -> Tensor:
            return function(*(tensor.to(device, non_blocking=True) for tensor in pinned))

        self._call, self.why_eager = captured_if_right(call, state) if state else (call, None)

    def __call__(self, inputs: list[Tensor]) -> Tensor:
        for pinned, tensor in zip(self._pinned, inputs, strict=True):
            pinned.copy_(tensor)
        outputs = self._call().to(CPU, non_blocking=True)  # into pinned memory too
        wait_for_gpu()
        return outputs
