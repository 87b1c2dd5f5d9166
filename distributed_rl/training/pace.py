"""The replay ratio, as arithmetic that decides which call may go out next."""

import dataclasses

from distributed_rl.config.training import Config
from distributed_rl.runs.checkpoint import Counters

# Workers may run this many rounds ahead of the learner: just over one, so that they never wait
# for a learner that is keeping up.
LEAD_ROUNDS = 1.25


@dataclasses.dataclass
class Pace:
    config: Config
    counters: Counters
    playing_steps: int = 0
    """The most that the workers' calls in flight can bring."""
    travelling_steps: int = 0
    """Played, and not yet in a shard."""
    claimed_updates: int = 0
    """Being sampled or learned."""
    passed_step: int = 0
    """No milestone up to this step holds the workers back."""

    @property
    def milestone(self) -> int:
        """The next step whose weights are wanted. Play stops there until they have been saved."""
        periods = (self.config.eval.period_steps, self.config.checkpoint.period_steps)
        multiples = [(self.passed_step // period + 1) * period for period in periods if period]
        return min([self.config.total_steps, *multiples])

    @property
    def steps_per_update(self) -> float:
        return self.config.learner.batch_size / self.config.replay.samples_per_step

    def steps_allowed(self, round_steps: int, learning: bool) -> int:
        """The most that a worker called now may play. `round_steps` is one call of every worker."""
        ahead = self.playing_steps + self.travelling_steps
        if learning:
            ahead += max(0, int(self.counters.owed_steps - self.steps_per_update))
        if ahead > LEAD_ROUNDS * round_steps:
            return 0
        return max(0, self.milestone - self.counters.steps - self.playing_steps)

    def updates_allowed(self) -> int:
        return int(self.counters.owed_steps / self.steps_per_update + 1e-9) - self.claimed_updates

    def record_updates(self, updates: int) -> None:
        self.claimed_updates -= updates
        self.counters.updates += updates
        self.counters.owed_steps = max(
            0, self.counters.owed_steps - updates * self.steps_per_update
        )
