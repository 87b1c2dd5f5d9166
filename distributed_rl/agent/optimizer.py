"""Adam (Kingma and Ba 2015) with gradient clipping, as one pass of torch's fused kernel.

`torch.optim.Adam` wraps the same kernel, but makes its state on the first step, takes a second to
import, and costs a small network a tenth of its update.
"""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from distributed_rl.config.agent import LearnerConfig

STATE_NAMES = ("step", "exp_avg", "exp_avg_sq")


class Adam:
    def __init__(self, network: nn.Module, settings: LearnerConfig) -> None:
        self._settings = settings
        self._parameters = dict(network.named_parameters())
        self._state = {
            name: (torch.zeros((), device=p.device), torch.zeros_like(p), torch.zeros_like(p))
            for name, p in self._parameters.items()
        }

    def state(self) -> dict[str, Tensor]:
        """The tensors themselves. They are only ever changed in place."""
        return {
            f"{name}.{kind}": tensor
            for name, tensors in self._state.items()
            for kind, tensor in zip(STATE_NAMES, tensors, strict=True)
        }

    def gradients(self) -> list[Tensor]:
        return [p.grad for p in self._parameters.values() if p.grad is not None]

    def zero_grad(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> Tensor:
        """Applies the gradients. Returns their norm, from before clipping."""
        settings, gradients = self._settings, self.gradients()
        used = {name: p for name, p in self._parameters.items() if p.grad is not None}
        steps, means, squares = map(list, zip(*(self._state[name] for name in used), strict=True))
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        excess = (norm / settings.max_grad_norm).clamp(min=1) if settings.max_grad_norm else None
        adam(
            list(used.values()),
            gradients,
            means,
            squares,
            [],
            steps,
            fused=True,
            grad_scale=excess,
            lr=settings.lr,
            beta1=0.9,
            beta2=0.999,
            eps=settings.adam_epsilon or 0.005 / settings.batch_size,
            weight_decay=0,
            amsgrad=False,
            maximize=False,
        )
        return norm
