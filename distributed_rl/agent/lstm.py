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
aten = torch.ops.aten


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
        context: Any, from_inputs: Tensor, weight: Tensor, kept: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """c = f · c + i · g, and h = o · tanh(c)."""
        weight = weight.detach() if weight.requires_grad else weight  # `linear` packs it once
        units = state.shape[-1]
        gates = torch.empty_like(from_inputs)
        # Each step's h and c: as it gets them, and as it leaves them.
        before, after = gates.new_empty(2, 2, *gates.shape[:2], units)
        h, c = state.unbind(1)
        # A view costs about as much as one of these small operations, unless all are made at once.
        parts = (gates[..., : 3 * units], *gates.chunk(4, 2))
        for step in zip(from_inputs, kept, gates, *parts, *before, *after, strict=True):
            from_input, keep, gate, sigmoids, i, f, o, g, old_h, old_c, new_h, new_c = step
            torch.mul(h, keep, out=old_h)
            torch.mul(c, keep, out=old_c)
            torch.add(from_input, linear(old_h.to(weight.dtype), weight), out=gate)
            sigmoids.sigmoid_()
            c = torch.mul(f, old_c, out=new_c).addcmul_(i, g.tanh_())
            h = torch.tanh(c, out=new_h).mul_(o)
        context.save_for_backward(gates, weight, kept, before, after)
        state = torch.stack([h, c], 1)
        context.mark_non_differentiable(state)
        return after[0].clone(), state

    @staticmethod
    def backward(context: Any, of_outputs: Tensor, _: Any) -> tuple[Tensor, Tensor, None, None]:
        gates, weight, kept, (old_h, old_c), (_, new_c) = context.saved_tensors
        i, f, o, g = gates.chunk(4, 2)
        squashed = new_c.tanh()
        # At first, what each gate's input does to c, or for the output gate to h.
        of_gates = torch.empty_like(gates)
        of_i, of_f, of_o, of_g = of_gates.chunk(4, 2)
        aten.sigmoid_backward(g, i, grad_input=of_i)
        aten.sigmoid_backward(old_c, f, grad_input=of_f)
        aten.sigmoid_backward(squashed, o, grad_input=of_o)
        aten.tanh_backward(i, g, grad_input=of_g)
        c_to_h = aten.tanh_backward(o, squashed)
        transposed = weight.detach().T
        of_h, of_c = torch.zeros_like(old_h[0]), torch.zeros_like(old_c[0])
        steps = list(zip(of_outputs, of_gates, c_to_h, f * kept, kept, strict=True))
        for of_output, of_gate, to_h, to_next, keep in reversed(steps):
            of_h += of_output
            of_c.addcmul_(of_h, to_h)
            of_gate.mul_(torch.cat([of_c, of_c, of_h, of_c], 1))
            of_h = linear(of_gate.to(weight.dtype), transposed) * keep
            of_c *= to_next
        left, right = (each.flatten(0, 1).to(weight.dtype).T for each in (old_h, of_gates))
        return of_gates, linear(left, right).T, None, None
