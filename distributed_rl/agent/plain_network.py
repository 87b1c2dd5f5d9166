"""A trained network in torch's ordinary operators, which any device and any exporter can run.

The layers that make training fast use oneDNN, reinterpret bytes, or have a gradient of their own.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from distributed_rl.agent.impala import Impala, Stage
from distributed_rl.agent.layers import SpectralConvolution
from distributed_rl.agent.linear import Linear
from distributed_rl.agent.lstm import Lstm
from distributed_rl.agent.network import QNetwork, Weights
from distributed_rl.agent.trunks import FoldedConvolution
from distributed_rl.agent.user_trunk import UserTrunk
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec


def plain_network(config: Config, spec: Spec, weights: Weights) -> QNetwork:
    """It gives the same Q-values, in evaluation mode, and takes pixels as floats from 0 to 255."""
    network = QNetwork(config, spec).eval()
    network.load(weights)
    return _plain(network).eval()  # type: ignore[return-value]


def _plain(module: nn.Module) -> nn.Module:
    if isinstance(module, UserTrunk):
        return module
    if isinstance(module, Linear):  # a noisy one too, whose mean is what evaluation uses
        linear = nn.Linear(module.in_features, module.out_features, device="meta")
        linear.weight = module.weight
        linear.bias = module.bias
        return linear
    if isinstance(module, FoldedConvolution):
        return _convolution(module, module.plain_weight())
    if isinstance(module, SpectralConvolution):
        return _convolution(module, module.normalised_weight())
    if isinstance(module, Lstm):
        module = LstmStep(module)
    if isinstance(module, Impala) and isinstance(module.stages[-1], nn.AdaptiveMaxPool2d):
        last_stage = [stage for stage in module.stages if isinstance(stage, Stage)][-1]
        module.stages[-1] = GatheredMaxPool(last_stage.sides, module.stages[-1])
    for name, child in module.named_children():
        setattr(module, name, _plain(child))
    return module


def _convolution(like: nn.Conv2d, weight: Tensor) -> nn.Conv2d:
    filters, channels, size, _ = weight.shape
    layer = nn.Conv2d(channels, filters, size, like.stride[0], int(like.padding[0]), device="meta")
    layer.weight = nn.Parameter(weight.detach().contiguous())
    layer.bias = like.bias
    return layer


class LstmStep(nn.Module):
    """An `Lstm` for sequences of one step. Its state has a gradient too."""

    def __init__(self, lstm: Lstm) -> None:
        super().__init__()
        self.input = lstm.input
        self.recurrent = lstm.recurrent

    def forward(self, inputs: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        h, c = state.masked_fill(first[0, :, None, None], 0).unbind(1)
        gates = self.input(inputs[0]) + functional.linear(h, self.recurrent)
        i, f, o, g = gates.split(self.recurrent.shape[1], 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h[None], torch.stack([h, c], 1)


class GatheredMaxPool(nn.Module):
    """An `AdaptiveMaxPool2d` for maps of known sides. ONNX has no windows of unequal sizes."""

    rows: Tensor
    columns: Tensor

    def __init__(self, sides: list[int], pool: nn.Module) -> None:
        super().__init__()
        height, width = pool(torch.zeros(1, *sides)).shape[1:]
        self.register_buffer("rows", _windows(sides[0], height), persistent=False)
        self.register_buffer("columns", _windows(sides[1], width), persistent=False)

    def forward(self, maps: Tensor) -> Tensor:
        return maps[:, :, self.rows].amax(3)[..., self.columns].amax(4)


def _windows(side: int, count: int) -> Tensor:
    """[count, places]: the places in each window. A shorter window repeats its last."""
    starts = torch.tensor([index * side // count for index in range(count)])
    stops = torch.tensor([math.ceil((index + 1) * side / count) for index in range(count)])
    places = starts[:, None] + torch.arange(int((stops - starts).max()))
    return places.minimum(stops[:, None] - 1)
