"""The layers from an observation to a feature vector."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from distributed_rl.envs.spec import Spec


def active_dtype(pixels: Tensor) -> torch.dtype:
    """What a convolution computes in. Casting pixels straight to it saves a pass over them."""
    device = pixels.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32


class FoldedConvolution(nn.Conv2d):
    """The CNN's 8×8 stride-4 layer, on uint8 pixels scaled to [0, 1].

    It runs as the 2×2 convolution over 4×4 blocks of pixels that it equals. With 64 channels in
    place of 4, that suits tensor cores and vector units far better.
    """

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__(channels, filters, kernel_size=8, stride=4)

    def forward(self, pixels: Tensor) -> Tensor:
        """[batch, channels, height, width] to [batch, filters, height / 4 - 1, width / 4 - 1]."""
        rows, columns = pixels.shape[2] // 4, pixels.shape[3] // 4
        # Viewed as int32, four pixels move as one element.
        words = pixels[..., : rows * 4, : columns * 4].contiguous().view(torch.int32)
        blocks = words.unflatten(2, (rows, 4)).permute(0, 2, 4, 1, 3).contiguous()
        folded = blocks.view(torch.uint8).flatten(3).permute(0, 3, 1, 2)
        weight = functional.pixel_unshuffle(self.weight, 4) / 255
        return functional.conv2d(folded.to(active_dtype(pixels)), weight, self.bias)


class Cnn(nn.Module):
    """The convolutions of Mnih et al. (2015)."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        channels, *sides = spec.frame_shape
        self.layers = nn.Sequential(
            FoldedConvolution(spec.stack * channels, 32),
            nn.ReLU(inplace=True),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(64, 64, kernel_size=3),
            nn.ReLU(inplace=True),
        ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.features = 64 * math.prod((side // 4 - 5) // 2 - 1 for side in sides)

    def forward(self, observation: Tensor) -> Tensor:
        # Flattened in memory order, which needs no copy.
        return self.layers(observation.flatten(1, 2)).permute(0, 2, 3, 1).flatten(1)


class Mlp(nn.Sequential):
    def __init__(self, spec: Spec, hidden: int) -> None:
        inputs = spec.stack * math.prod(spec.frame_shape)
        super().__init__(nn.Flatten(), nn.Linear(inputs, hidden), nn.ReLU(inplace=True))
        self.features = hidden
