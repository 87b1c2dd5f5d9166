"""The residual trunk of IMPALA (Espeholt et al. 2018), as Clark et al. (2024) use it."""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from distributed_rl.agent import patches
from distributed_rl.agent.layers import SpectralConvolution
from distributed_rl.agent.patches import Maps, Patches
from distributed_rl.agent.trunks import active_dtype
from distributed_rl.config.agent import NetworkConfig
from distributed_rl.envs.spec import Spec

STAGE_CHANNELS = (16, 32, 32)
MAX_DISTINCT_SHARE = 0.35  # see `Patches.max_share`


class Impala(nn.Module):
    def __init__(self, settings: NetworkConfig, spec: Spec) -> None:
        super().__init__()
        colours, *sides = spec.frame_shape
        channels = [spec.stack * colours, *(c * settings.impala_width for c in STAGE_CHANNELS)]
        self.stages = nn.Sequential()
        for inputs, outputs in itertools.pairwise(channels):
            sides = [math.ceil(side / 2) for side in sides]
            self.stages.append(Stage(settings, inputs, outputs, sides))
        if settings.impala_pool:
            sides = [min(side, settings.impala_pool) for side in sides]
            self.stages.append(nn.AdaptiveMaxPool2d((sides[0], sides[1])))
        self.features = channels[-1] * math.prod(sides)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def find_patches(self, observation: Tensor, dtype: torch.dtype) -> Patches | None:
        found = patches.of_pixels(observation.flatten(1, 2), dtype, MAX_DISTINCT_SHARE)
        if found is not None:
            found.cells /= 255
        return found

    def forward(self, observation: Maps) -> Tensor:
        if not isinstance(observation, Patches):
            pixels = observation.flatten(1, 2).contiguous(memory_format=torch.channels_last)
            observation = pixels.to(active_dtype(pixels)).div_(255)
        maps = patches.dense(self.stages(observation))
        return maps.relu().permute(0, 2, 3, 1).flatten(1)


class Stage(nn.Module):
    """A convolution, a max-pool that halves each side to `sides`, and two residual blocks."""

    def __init__(
        self, settings: NetworkConfig, inputs: int, channels: int, sides: list[int]
    ) -> None:
        super().__init__()

        def convolution() -> nn.Conv2d:
            if settings.impala_spectral_norm:
                return SpectralConvolution(channels)
            return nn.Conv2d(channels, channels, kernel_size=3, padding=1)

        self.sides = sides
        self.entry = nn.Conv2d(inputs, channels, kernel_size=3, padding=1)
        self.norm = nn.LayerNorm([*sides, channels]) if settings.impala_layer_norm else None
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.ReLU(), convolution(), nn.ReLU(inplace=True), convolution())
            for _ in range(2)
        )

    def forward(self, maps: Maps) -> Maps:
        assert self.entry.bias is not None
        maps = functional.conv2d(maps, self.entry.weight, padding=self.entry.padding)
        maps = functional.max_pool2d(maps, kernel_size=3, stride=2, padding=1)
        # A maximum commutes with the bias, and after it there is a quarter as much to add to.
        maps = torch.add(maps, self.entry.bias.to(maps.dtype)[:, None, None])
        if self.norm:
            maps = patches.dense(maps)
            maps = self.norm(maps.permute(0, 2, 3, 1).float()).permute(0, 3, 1, 2).to(maps.dtype)
        for block in self.blocks:
            maps = torch.add(block(maps), maps)
        return maps
