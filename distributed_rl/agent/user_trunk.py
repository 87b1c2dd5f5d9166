"""A user's own network, named in `network.trunk` as module:Class."""

import copy
import pkgutil
from typing import Any

import torch
from torch import Tensor, nn

from distributed_rl.agent.parts import split
from distributed_rl.envs.spec import Spec
from distributed_rl.errors import blamed_on

TRIAL_BATCH = 2


def inputs_of(observation: Tensor, spec: Spec) -> Tensor | dict[str, Tensor]:
    """As a user's code gets them: float32, images in [0, 1], and a stack along the first axis.

    The parts of a `Dict` or a `Tuple` come by name.
    """
    if not spec.parts:
        return observation.flatten(1, 2) / 255 if spec.pixels else observation.flatten(1, 2)
    return _by_name(split(observation, spec), spec)


def _by_name(tensors: list[Tensor], spec: Spec) -> Tensor | dict[str, Tensor]:
    inputs = {
        part.name: values.flatten(1, 2) / (255 if part.kind == "image" else 1)
        for part, values in zip(spec.parts, tensors, strict=True)
    }
    return inputs.get("", inputs)


def _shapes(inputs: Tensor | dict[str, Tensor], first_axis: int) -> Any:
    if isinstance(inputs, dict):
        return {name: _shapes(values, first_axis) for name, values in inputs.items()}
    return tuple(inputs.shape[first_axis:])


class UserTrunk(nn.Module):
    """Builds `Class(shape)`, and tries it once to learn how many features it gives."""

    def __init__(self, name: str, spec: Spec) -> None:
        super().__init__()
        self._spec = spec
        blank = torch.zeros(TRIAL_BATCH, spec.stack, *spec.frame_shape)
        trial = inputs_of(blank.to(getattr(torch, spec.dtype.name)), spec)
        shape = _shapes(trial, first_axis=1)
        cannot = f"network.trunk={name}: cannot"
        with blamed_on(f"{cannot} import it"):
            kind = pkgutil.resolve_name(name)
            if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
                raise TypeError("it is not a subclass of torch.nn.Module")
        with blamed_on(f"{cannot} build it as {kind.__name__}({shape})"):
            self.module = kind(shape)
        with blamed_on(f"{cannot} call it on a batch of shape {_shapes(trial, first_axis=0)}"):
            self.features = self._count_features(trial)
        with blamed_on(f"{cannot} copy it for the target network"):
            copy.deepcopy(self.module)

    def forward(self, observation: Tensor) -> Tensor:
        return self.module(inputs_of(observation, self._spec)).flatten(1)

    def of_parts(self, tensors: list[Tensor]) -> Tensor:
        """The features, from [batch, stack, *shape] for each part."""
        return self.module(_by_name(tensors, self._spec)).flatten(1)

    @torch.no_grad()
    def _count_features(self, trial: Any) -> int:
        output = self.module.eval()(trial)
        self.module.train()
        if not isinstance(output, Tensor):
            raise TypeError(f"it must return one tensor, not a {type(output).__name__}")
        if output.ndim < 2 or len(output) != TRIAL_BATCH or output.dtype != torch.float32:
            raise TypeError(
                f"it must return float32 [batch, features], not {output.dtype} {list(output.shape)}"
            )
        return output[0].numel()
