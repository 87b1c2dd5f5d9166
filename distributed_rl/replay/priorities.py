"""Proportional sampling (Schaul et al. 2016): P(i) ∝ priority_i ** exponent."""

import torch
from torch import Tensor

# Masses are fixed-point integers, so sums are exact: nothing drifts, turns NaN or lets an empty
# slot be drawn. They run from 1 / UNIT to 2**30 / UNIT = 16,384.
UNIT = 2**16
_MAX_MASS = 2**30


class Priorities:
    """A mass for each slot, summed in two levels. No method waits for the device."""

    def __init__(self, segments: int, slots: int, exponent: float, device: torch.device) -> None:
        self.exponent = exponent
        self.mass = torch.zeros(segments, slots, dtype=torch.int32, device=device)
        self.segment_mass = torch.zeros(segments, dtype=torch.int64, device=device)
        self.largest = torch.full((), UNIT, dtype=torch.int32, device=device)

    def write(self, segment: Tensor, priority: Tensor) -> None:
        """Replaces whole segments. `priority` is [segments, slots], as in `Segments`."""
        mass = torch.where(priority.isfinite(), self._to_mass(priority), self.largest)
        self.mass[segment] = mass * (priority != 0)
        if len(segment):
            self.largest.clamp_(min=mass.max())
        self._sum(segment)

    def read(self, segment: Tensor) -> Tensor:
        """The inverse of `write`."""
        priority = (self.mass[segment] / UNIT) ** (1 / (self.exponent or 1))
        return priority.clamp(min=1e-30) * (self.mass[segment] != 0)

    def update(self, segment: Tensor, slot: Tensor, priority: Tensor) -> None:
        mass = self._to_mass(priority)
        self.mass[segment, slot] = mass
        self.largest.clamp_(min=mass.max())
        self._sum(segment)

    def draw(self, count: int, shuffled: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Segment, slot and probability of `count` draws, one from each equal part of the mass.

        They come in the ring's order, so a draw of several batches must be `shuffled`.
        """
        device = self.mass.device
        ends = self.segment_mass.cumsum(0)
        total = ends[-1]
        offsets = torch.rand(count, dtype=torch.float64, device=device)
        place = (torch.arange(count, device=device) + offsets) / count
        if shuffled:
            place = place[torch.randperm(count)]
        point = (place * total).long().minimum(total - 1)
        segment = torch.searchsorted(ends, point, right=True)
        point -= ends[segment] - self.segment_mass[segment]
        slot = (self.mass[segment].cumsum(1) <= point[:, None]).sum(1)
        return segment, slot, self.mass[segment, slot] / total

    def _to_mass(self, priority: Tensor) -> Tensor:
        return (priority**self.exponent * UNIT).nan_to_num(UNIT).clamp(1, _MAX_MASS).round().int()

    def _sum(self, segment: Tensor) -> None:
        self.segment_mass[segment] = self.mass[segment].sum(-1)
