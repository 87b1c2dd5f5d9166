"""A user's own network, named in `network.trunk` as module:Class."""

import copy
import pkgutil

import torch
from torch import Tensor, nn

from distributed_rl.envs.spec import Spec
from distributed_rl.errors import blamed_on

TRIAL_BATCH = 2


class UserTrunk(nn.Module):
    """Builds `Class(shape)`, and tries it once to learn how many features it gives."""

    def __init__(self, name: str, spec: Spec) -> None:
        super().__init__()
        self._pixels = spec.pixels
        shape = (spec.stack * spec.frame_shape[0], *spec.frame_shape[1:])
        cannot = f"network.trunk={name}: cannot"
        with blamed_on(f"{cannot} import it"):
            kind = pkgutil.resolve_name(name)
            if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
                raise TypeError("it is not a subclass of torch.nn.Module")
        with blamed_on(f"{cannot} build it as {kind.__name__}({shape})"):
            self.module = kind(shape)
        with blamed_on(f"{cannot} call it on a batch of shape {(TRIAL_BATCH, *shape)}"):
            self.features = self._count_features(shape)
        with blamed_on(f"{cannot} copy it for the target network"):
            copy.deepcopy(self.module)

    def forward(self, observation: Tensor) -> Tensor:
        inputs = observation.flatten(1, 2)
        return self.module(inputs / 255 if self._pixels else inputs).flatten(1)

    @torch.no_grad()
    def _count_features(self, shape: tuple[int, ...]) -> int:
        output = self.module.eval()(torch.zeros(TRIAL_BATCH, *shape))
        self.module.train()
        if not isinstance(output, Tensor):
            raise TypeError(f"it must return one tensor, not a {type(output).__name__}")
        if output.ndim < 2 or len(output) != TRIAL_BATCH or output.dtype != torch.float32:
            raise TypeError(
                f"it must return float32 [batch, features], not {output.dtype} {list(output.shape)}"
            )
        return output[0].numel()
