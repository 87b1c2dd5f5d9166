"""The replay ratio, as arithmetic that decides how much may be played and learned next."""

import dataclasses
from fractions import Fraction

from distributed_rl.config.training import Config
from distributed_rl.runs.checkpoint import Counters

# Workers may run this many rounds ahead of the learner: just over one, so that they never wait
# for a learner that is keeping up.
LEAD_ROUNDS = 1.25


@dataclasses.dataclass(eq=False, frozen=True)
class Reservation:
    """Leave to play up to `steps`, or to make `updates`. It is committed or cancelled, once."""

    steps: int = 0
    updates: int = 0


class RateLimiter:
    """The one owner of the counts of steps and updates.

    A step counts once it is in replay. For each one after the warm-up, the learner is due
    `replay.samples_per_step` samples, and it gets no more than is due.
    """

    def __init__(self, config: Config, start: Counters) -> None:
        self._min_steps = config.replay.min_steps
        per_update = config.learner.batch_size / Fraction(str(config.replay.samples_per_step))
        self._steps_in, self._updates_out = per_update.as_integer_ratio()
        self._steps_after_warm_up = round(start.pending_steps + start.updates * per_update)
        self._reservations: set[Reservation] = set()
        self.steps = start.steps
        self.updates = start.updates
        self.reserved_steps = self.reserved_updates = 0
        self.warm_up_steps = self._min_steps
        """That replay still lacks."""

    @property
    def steps_per_update(self) -> float:
        return self._steps_in / self._updates_out

    @property
    def updates_due(self) -> int:
        """Allowed by the replay ratio and not yet made, reserved ones too."""
        return max(
            0, self._steps_after_warm_up * self._updates_out // self._steps_in - self.updates
        )

    @property
    def pending_steps(self) -> float:
        """Steps in replay whose updates are still to be made."""
        pending = self._steps_after_warm_up * self._updates_out - self.updates * self._steps_in
        return max(0, pending / self._updates_out)

    def is_ahead(self, round_steps: int, learning: bool) -> bool:
        """Whether workers must wait. `round_steps` is one call of each of them."""
        unlearned = max(0, self.updates_due - 1) * self.steps_per_update if learning else 0
        return self.reserved_steps + unlearned > LEAD_ROUNDS * round_steps

    def reserve_steps(self, wanted: int, limit: int) -> Reservation | None:
        """As many of `wanted` as keep the run within `limit` steps."""
        steps = min(wanted, limit - self.steps - self.reserved_steps)
        return self._open(Reservation(steps=steps)) if steps > 0 else None

    def reserve_updates(self, wanted: int) -> Reservation | None:
        updates = min(wanted, self.updates_due - self.reserved_updates)
        return self._open(Reservation(updates=updates)) if updates > 0 else None

    def commit(self, reservation: Reservation, steps: int = 0) -> None:
        """Counts the reservation's updates, or the `steps` that it brought."""
        assert steps <= reservation.steps
        self.cancel(reservation)
        warming = min(steps, self.warm_up_steps)
        self.warm_up_steps -= warming
        self._steps_after_warm_up += steps - warming
        self.steps += steps
        self.updates += reservation.updates

    def cancel(self, reservation: Reservation) -> None:
        self._reservations.remove(reservation)
        self.reserved_steps -= reservation.steps
        self.reserved_updates -= reservation.updates

    def roll_back(self, updates: int) -> None:
        """The learner starts again from this many updates. The later ones are due once more."""
        self.updates = updates

    def replay_holds(self, steps: int) -> None:
        """After replay was loaded or lost: if that is too little, it warms up again."""
        self.warm_up_steps = max(0, self._min_steps - steps)

    def _open(self, reservation: Reservation) -> Reservation:
        self._reservations.add(reservation)
        self.reserved_steps += reservation.steps
        self.reserved_updates += reservation.updates
        return reservation
