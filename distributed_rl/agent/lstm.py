"""An LSTM whose state is cleared wherever an episode begins.

Torch's own cannot clear it within a sequence, and a loop over its cell would add up the weights'
gradients step by step. Here only what depends on the step before is in a loop, in both directions.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from distributed_rl.agent.linear import Linear, linear

LONGEST_FIRST_MEMORY = 40  # in steps


class Lstm(nn.Module):
    """Its gates are in the order input, forget, output, candidate."""

    def __init__(self, inputs: int, units: int, dtype: torch.dtype = torch.float32) -> None:
        """`dtype` is that of the products. The state is always float32."""
        super().__init__()
        self._dtype = dtype
        self.input = Linear(inputs, 4 * units)
        self.recurrent = nn.Parameter(torch.empty(4 * units, units))
        nn.init.uniform_(self.recurrent, -(units**-0.5), units**-0.5)
        # Each unit starts out remembering for a time of its own (Tallec and Ollivier 2018).
        forgetting = torch.linspace(0, math.log(LONGEST_FIRST_MEMORY), units)
        self.input.bias.data[: 2 * units] = torch.cat([-forgetting, forgetting])

    def forward(self, inputs: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """[time, batch, inputs], [time, batch] and [batch, 2, units].

        Returns the outputs, [time, batch, units], and the last state, which has no gradient.
        """
        gates = self.input(inputs.contiguous()).float()
        with torch.autocast(inputs.device.type, enabled=False):
            kept = (~first).float()[..., None]
            return _Unroll.apply(gates, self.recurrent.to(self._dtype), kept, state)


class _Unroll(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, gates: Tensor, weight: Tensor, kept: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """c = f · c + i · g, and h = o · tanh(c)."""
        gates = gates.clone()
        units = state.shape[-1]
        weight = weight.detach() if weight.requires_grad else weight  # `linear` packs it once
        # Each step's h and c: as it gets them, and as it leaves them.
        before, after = gates.new_empty(2, len(gates), 2, *gates.shape[1:2], units)
        last = state.transpose(0, 1)
        for now, keep, old, new in zip(gates, kept, before, after, strict=True):
            h, c = torch.mul(last, keep, out=old)
            now += linear(h.to(weight.dtype), weight)
            i, f, o = now[:, : 3 * units].sigmoid_().chunk(3, 1)
            g = now[:, 3 * units :].tanh_()
            new_h, new_c = last = new
            torch.mul(f, c, out=new_c).addcmul_(i, g)
            torch.tanh(new_c, out=new_h).mul_(o)
        context.save_for_backward(gates, weight, kept, before, after)
        state = last.transpose(0, 1).clone()
        context.mark_non_differentiable(state)
        return after[:, 0].clone(), state

    @staticmethod
    def backward(context: Any, of_outputs: Tensor, _: Any) -> tuple[Tensor, Tensor, None, None]:
        gates, weight, kept, before, after = context.saved_tensors
        i, f, o, g = gates.chunk(4, 2)
        squashed = after[:, 1].tanh()
        # What each gate's input does to c, or for the output gate to h.
        slopes = [
            g * i * (1 - i),
            before[:, 1] * f * (1 - f),
            squashed * o * (1 - o),
            i * (1 - g * g),
        ]
        of_gates = torch.cat(slopes, 2)
        c_to_h = o * (1 - squashed**2)
        c_to_next = f * kept
        transposed = weight.detach().T
        of_h, of_c = torch.zeros_like(before[0])
        for t in reversed(range(len(gates))):
            of_h = of_h + of_outputs[t]
            of_c = of_c.addcmul(of_h, c_to_h[t])
            of_gate = of_gates[t].mul_(torch.cat([of_c, of_c, of_h, of_c], 1))
            of_h = linear(of_gate.to(weight.dtype), transposed) * kept[t]
            of_c = of_c * c_to_next[t]
        left, right = (each.flatten(0, 1).to(weight.dtype).T for each in (of_gates, before[:, 0]))
        return of_gates, linear(left, right), None, None
