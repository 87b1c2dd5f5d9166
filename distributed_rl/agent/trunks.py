"""The layers from an observation to a feature vector."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from distributed_rl.agent import patches
from distributed_rl.agent.derived import kept_while_frozen
from distributed_rl.agent.layers import Standardize
from distributed_rl.agent.patches import Maps, Patches
from distributed_rl.config.agent import NetworkConfig
from distributed_rl.envs.spec import Spec

MAX_DISTINCT_SHARE = 1.0  # see `Patches.max_share`: about here, dense layers are as fast


def active_dtype(pixels: Tensor) -> torch.dtype:
    """What a convolution computes in. Casting pixels straight to it saves a pass over them."""
    device = pixels.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32


class FoldedConvolution(nn.Conv2d):
    """The CNN's 8×8 stride-4 layer, on uint8 pixels scaled to [0, 1].

    It runs as the 2×2 convolution over 4×4 blocks of pixels that it equals. With 64 channels in
    place of 4, that suits tensor cores and vector units far better.

    `motion_gain` amplifies each frame's difference from the mean of the stack. It is applied to the
    weights, so the layer can compute the same functions at the same cost, but a small moving ball
    is no longer drowned by the background while it learns.
    """

    order: Tensor
    """Where each group of four pixels of the folded image is in the plain one."""

    def __init__(self, spec: Spec, filters: int, motion_gain: float = 1) -> None:
        colours, height, width = spec.frame_shape
        super().__init__(spec.stack * colours, filters, kernel_size=8, stride=4)
        self._stack = spec.stack
        self._motion_gain = motion_gain
        self._rows = height // 4
        self._columns = width // 4
        shape = (self.in_channels, self._rows, 4, self._columns)
        order = torch.arange(math.prod(shape)).view(shape).permute(1, 3, 0, 2).flatten()
        self.register_buffer("order", order, persistent=False)

    def forward(self, pixels: Maps) -> Maps:
        """[batch, channels, height, width] to [batch, filters, height / 4 - 1, width / 4 - 1].

        `Patches` come folded already.
        """
        folded: Maps = pixels if isinstance(pixels, Patches) else self._fold(pixels)
        weight = _folded_weight(self.weight, self._stack, self._motion_gain)
        return functional.conv2d(folded, weight, self.bias)

    def plain_weight(self) -> Tensor:
        """That of the ordinary convolution which gives the same outputs for the same pixels."""
        folded = _folded_weight(self.weight, self._stack, self._motion_gain)
        return functional.pixel_shuffle(folded, 4)

    def _fold(self, pixels: Tensor) -> Tensor:
        pixels = pixels[..., : self._rows * 4, : self._columns * 4].contiguous()
        # Four pixels move as one element. Only float32 has a fast gather, and it moves bits as is.
        blocks = pixels.flatten(1).view(torch.float32).index_select(1, self.order)
        folded = blocks.view(torch.uint8).unflatten(1, (self._rows, self._columns, -1))
        return folded.permute(0, 3, 1, 2).to(active_dtype(pixels))


@kept_while_frozen
def _folded_weight(weight: Tensor, stack: int, motion_gain: float) -> Tensor:
    if motion_gain != 1:
        by_frame = weight.unflatten(1, (stack, -1))
        weight = by_frame.mean(1, keepdim=True).lerp(by_frame, motion_gain).flatten(1, 2)
    return functional.pixel_unshuffle(weight, 4) / 255


class Cnn(nn.Module):
    """The convolutions of Mnih et al. (2015)."""

    def __init__(self, settings: NetworkConfig, spec: Spec) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            FoldedConvolution(spec, 32, settings.motion_gain),
            nn.ReLU(inplace=True),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(64, settings.cnn_last_filters, kernel_size=3),
            nn.ReLU(inplace=True),
        ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        places = math.prod((side // 4 - 5) // 2 - 1 for side in spec.frame_shape[1:])
        self.features = settings.cnn_last_filters * places

    def find_patches(self, observation: Tensor, dtype: torch.dtype) -> Patches | None:
        return patches.of_blocks(observation.flatten(1, 2), dtype, MAX_DISTINCT_SHARE)

    def forward(self, observation: Maps) -> Tensor:
        pixels = observation if isinstance(observation, Patches) else observation.flatten(1, 2)
        # Flattened in memory order, which needs no copy.
        return patches.dense(self.layers(pixels)).permute(0, 2, 3, 1).flatten(1)


class Mlp(nn.Sequential):
    def __init__(self, spec: Spec, hidden: int, standardize: bool) -> None:
        inputs = spec.stack * math.prod(spec.frame_shape)
        first = Standardize(inputs) if standardize else nn.Flatten()
        super().__init__(first, nn.Linear(inputs, hidden), nn.ReLU(inplace=True))
        self.features = hidden

    def forward(self, observation: Tensor) -> Tensor:
        # Unlike a pixel, a measurement has more digits than bfloat16.
        with torch.autocast(observation.device.type, enabled=False):
            return super().forward(observation)
