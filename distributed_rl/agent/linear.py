"""The product of a linear layer, by the faster of torch's two libraries on a CPU.

Torch sends bfloat16 products to oneDNN and float32 ones to MKL, which runs at under half of
oneDNN's speed on AMD's processors, though it is the faster on Intel's. The operator used here is
the one that `torch.compile` calls.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from distributed_rl.agent.derived import kept_while_frozen

IS_INTEL = sys.platform == "linux" and "GenuineIntel" in Path("/proc/cpuinfo").read_text()
PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and not IS_INTEL
USUAL_BATCH = 32
MIN_MULTIPLICATIONS = 2**20  # in smaller products, oneDNN's longer set-up is not won back


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The same function as `torch.nn.functional.linear`."""
    if not _suits_onednn(inputs, weight):
        return functional.linear(inputs, weight, bias)
    if not torch.is_grad_enabled():
        return _product(inputs, weight if weight.requires_grad else _packed(weight), bias)
    outputs = _OneDnnLinear.apply(inputs.flatten(0, -2), weight, bias)
    return outputs.unflatten(0, inputs.shape[:-1])


class Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


def _suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    if not (PREFERS_ONEDNN and inputs.is_cpu):
        return False
    is_float32 = inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_large = inputs.numel() * len(weight) >= MIN_MULTIPLICATIONS
    return is_float32 and is_large and bool(torch.backends.mkldnn.enabled)


@kept_while_frozen
def _packed(weight: Tensor) -> Tensor:
    """In the order that oneDNN reads it in."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_BATCH)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None]:
        inputs, weight = context.saved_tensors
        inputs_need_it, _, bias_needs_it = context.needs_input_grad
        if inputs.shape[1] < gradient.shape[1]:  # the left factor is copied, so take the smaller
            of_weight = _product(inputs.T, gradient.T).T
        else:
            of_weight = _product(gradient.T, inputs.T)
        of_inputs = _product(gradient, weight.T) if inputs_need_it else None
        return of_inputs, of_weight, gradient.sum(0) if bias_needs_it else None


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left · rightᵀ + bias"""
    return torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")
