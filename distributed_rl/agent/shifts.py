"""Random shifts of images (Kostrikov et al. 2020), so that a network cannot memorise replay."""

import torch
from torch import Tensor

from distributed_rl.agent.parts import split
from distributed_rl.envs.spec import Spec


def shifted_images(observation: Tensor, spec: Spec, most: int) -> Tensor:
    """Of an observation in parts, the images alone move."""
    if not spec.parts:
        return shifted(observation, most)
    observation = observation.clone()
    for part, values in zip(spec.parts, split(observation, spec), strict=True):
        if part.kind == "image":
            values.copy_(shifted(values, most))
    return observation


def shifted(images: Tensor, most: int) -> Tensor:
    """Moves [..., height, width] by up to `most` pixels along each side, on half of the calls.

    The whole batch moves alike, so that its patches still repeat. What leaves at one edge comes
    back at the other. If every batch moved, exact places such as a paddle's would be learned late.
    """
    height, width = images.shape[-2:]
    down, right = torch.randint(-most, most + 1, (2,), device=images.device)
    is_moved = torch.randint(2, (), device=images.device)
    offset = is_moved * (down * width + right)
    pixels = images.flatten(-2)
    if images.is_cpu:  # ten times as fast as a gather, but a GPU would wait for the number
        return pixels.roll(int(offset), -1).view(images.shape)
    sources = (torch.arange(height * width, device=images.device) - offset) % (height * width)
    return pixels.index_select(-1, sources).view(images.shape)
