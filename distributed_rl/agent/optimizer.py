"""Gradient clipping, the learning rate's schedule, Adam and Muon.

Adam is one pass of torch's fused kernel. `torch.optim.Adam` wraps the same kernel, but makes its
state on the first step, takes a second to import, and costs a small network a tenth of its update.
"""

import math
from collections.abc import Collection

import torch
from torch import Tensor, nn

from distributed_rl.agent import muon
from distributed_rl.config.agent import LearnerConfig

ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


def scheduled_lr(settings: LearnerConfig, step: float) -> float:
    if settings.lr_schedule == "constant":
        return settings.lr
    left = max(0, 1 - step / settings.lr_schedule_steps)
    if settings.lr_schedule == "cosine":
        left = (1 - math.cos(math.pi * left)) / 2
    return settings.lr * (left + (1 - left) * settings.final_lr_fraction)


class Optimizer:
    def __init__(
        self,
        network: nn.Module,
        settings: LearnerConfig,
        for_muon: Collection[Tensor] = (),
        muon_dtype: torch.dtype = torch.float32,
    ) -> None:
        """Adam has every parameter that is not `for_muon`."""
        self._settings = settings
        self._muon_dtype = muon_dtype
        self._names: dict[Tensor, str] = {p: name for name, p in network.named_parameters()}
        self._momentum = {parameter: torch.zeros_like(parameter) for parameter in for_muon}
        self._adam = {
            p: (torch.zeros((), device=p.device), torch.zeros_like(p), torch.zeros_like(p))
            for p in self._names
            if p not in self._momentum
        }
        # A tensor, so that a captured update follows the schedule too.
        self.lr = torch.full((), settings.lr, device=next(iter(self._names)).device)

    def state(self) -> dict[str, Tensor]:
        """The tensors themselves. They are only ever changed in place."""
        state = {f"muon.{self._names[p]}.momentum": tensor for p, tensor in self._momentum.items()}
        for parameter, tensors in self._adam.items():
            for kind, tensor in zip(ADAM_STATE, tensors, strict=True):
                state[f"adam.{self._names[parameter]}.{kind}"] = tensor
        return state

    def gradients(self) -> list[Tensor]:
        return [p.grad for p in self._names if p.grad is not None]

    def zero_grad(self) -> None:
        for parameter in self._names:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> Tensor:
        """Applies the gradients. Returns their norm, from before clipping."""
        settings = self._settings
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(self.gradients())))
        excess = (norm / settings.max_grad_norm).clamp(min=1) if settings.max_grad_norm else None
        for parameter, momentum in self._momentum.items():
            gradient = parameter.grad
            if gradient is not None:
                gradient = gradient if excess is None else gradient.div_(excess)
                parameter.mul_(1 - self.lr * settings.weight_decay)
                parameter.addcmul_(muon.direction(gradient, momentum, self._muon_dtype), -self.lr)

        used = [(p, p.grad, *state) for p, state in self._adam.items() if p.grad is not None]
        parameters, gradients, steps, means, squares = map(list, zip(*used, strict=True))
        torch._foreach_add_(steps, 1)
        torch._fused_adamw_(
            parameters,
            gradients,
            means,
            squares,
            [],
            steps,
            lr=self.lr,
            beta1=0.9,
            beta2=0.999,
            weight_decay=settings.weight_decay,
            eps=settings.adam_epsilon or 0.005 / settings.batch_size,
            amsgrad=False,
            maximize=False,
            grad_scale=excess,
        )
        return norm
