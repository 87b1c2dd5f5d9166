"""The trunk for an observation in parts: each gets the encoder that suits it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from distributed_rl.envs.observations import places
from distributed_rl.envs.spec import Spec

GRID_CHANNELS = (16, 32)  # of the first layer, and of the others
MAX_GRID_SIDE = 12  # a larger one is halved until it fits


def split(observation: Tensor, spec: Spec) -> list[Tensor]:
    """[batch, stack, bytes] to a view of each part, [batch, stack, *shape], in its own type."""
    return [
        observation[..., place].view(getattr(torch, part.dtype)).unflatten(-1, part.shape)
        for part, place in zip(spec.parts, places(spec.parts), strict=True)
    ]


class GridCnn(nn.Module):
    """3×3 convolutions for a board, a small image, or a map of measurements.

    Its space seldom says how large the values are: MiniGrid's are below 11, and declared up to 255.
    So the first layer takes them as they are, and its output is normalised.
    """

    def __init__(self, shape: tuple[int, ...], stack: int) -> None:
        super().__init__()
        channels = stack * shape[0]
        sides = shape[1:]
        convolutions: list[nn.Module] = []
        while len(convolutions) < 2 or max(sides) > MAX_GRID_SIDE:
            filters = GRID_CHANNELS[1] if convolutions else GRID_CHANNELS[0]
            stride = 2 if max(sides) > MAX_GRID_SIDE else 1
            convolutions.append(nn.Conv2d(channels, filters, 3, stride, padding=1))
            channels = filters
            sides = tuple(math.ceil(side / stride) for side in sides)
        self.first = nn.Sequential(convolutions[0], nn.GroupNorm(1, GRID_CHANNELS[0]), nn.ReLU())
        self.rest = nn.Sequential(*(nn.Sequential(each, nn.ReLU()) for each in convolutions[1:]))
        self.features = channels * math.prod(sides)

    def forward(self, grid: Tensor) -> Tensor:
        with torch.autocast(grid.device.type, enabled=False):  # as for an MLP's first layer
            maps = self.first(grid.flatten(1, 2).float())
        return self.rest(maps).flatten(1)


class Parts(nn.Module):
    """Joins the features of each image, of each grid, and of one MLP over all the vectors."""

    def __init__(self, spec: Spec, trunk_for: Callable[[Spec], nn.Module]) -> None:
        super().__init__()
        self._spec = spec

        def alone(shape: tuple[int, ...]) -> Spec:
            return Spec(shape, spec.stack, spec.actions, atari=False)

        encoders = [
            trunk_for(alone(part.shape))
            if part.kind == "image"
            else GridCnn(part.shape, spec.stack)
            for part in spec.parts
            if part.kind != "vector"
        ]
        size = sum(math.prod(part.shape) for part in spec.parts if part.kind == "vector")
        if size:
            encoders.append(trunk_for(alone((size,))))
        self.encoders = nn.ModuleList(encoders)
        self.features: int = sum(encoder.features for encoder in encoders)  # type: ignore[misc]

    def forward(self, observation: Tensor) -> Tensor:
        return self.of_parts(split(observation, self._spec))

    def of_parts(self, tensors: list[Tensor]) -> Tensor:
        """The features, from [batch, stack, *shape] for each part."""
        parts = list(zip(self._spec.parts, tensors, strict=True))
        inputs = [values for part, values in parts if part.kind != "vector"]
        vectors = [values.flatten(2) for part, values in parts if part.kind == "vector"]
        if vectors:
            inputs.append(torch.cat(vectors, 2))
        features = [encoder(each) for encoder, each in zip(self.encoders, inputs, strict=True)]
        return torch.cat(features, 1)
