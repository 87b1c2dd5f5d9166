"""The algorithms by name. Each is a choice of what to estimate, from what target, and how."""

from enum import IntEnum
from typing import Literal, NamedTuple


class Target(IntEnum):
    """What an estimate is moved towards."""

    RETURN = 0  # G
    SAMPLED = 1  # r + γ q(s′, a′), or r + γ v(s′) in prediction
    EXPECTED = 2  # r + γ Σ π(a|s′) q(s′, a)
    BEST = 3  # r + γ max q(s′, ·)
    DOUBLE = 4  # r + γ q₂(s′, argmax q₁(s′, ·))


class Algorithm(NamedTuple):
    """`control` learns q and improves its policy; otherwise v of a fixed policy is estimated."""

    method: Literal["plan", "sweep", "online", "replay", "least_squares"]
    control: bool
    target: Target = Target.SAMPLED
    first_visit: bool = False

    @property
    def samples(self) -> bool:
        """Whether it learns from play, as opposed to from the transition table."""
        return self.method not in ("plan", "sweep")

    def weight_columns(self, actions: int) -> int:
        """One for v, one an action for q, and two an action for double Q-learning."""
        if not self.control:
            return 1
        return 2 * actions if self.target == Target.DOUBLE else actions

    def log_capacity(self, time_limit: int, replay_capacity: int) -> int:
        """How many steps it remembers. Monte Carlo needs a whole episode."""
        needed = time_limit if self.target == Target.RETURN else 1
        return needed if self.method == "online" else max(replay_capacity, needed)


ALGORITHMS = {
    "policy_evaluation": Algorithm("plan", control=False),
    "policy_iteration": Algorithm("plan", control=True),
    "value_iteration": Algorithm("plan", control=True),
    "semi_gradient_dp": Algorithm("sweep", control=False),
    "first_visit_mc": Algorithm("online", control=False, target=Target.RETURN, first_visit=True),
    "every_visit_mc": Algorithm("online", control=False, target=Target.RETURN),
    "td0": Algorithm("online", control=False),
    "mc_control": Algorithm("online", control=True, target=Target.RETURN, first_visit=True),
    "sarsa": Algorithm("online", control=True),
    "expected_sarsa": Algorithm("online", control=True, target=Target.EXPECTED),
    "q_learning": Algorithm("online", control=True, target=Target.BEST),
    "double_q_learning": Algorithm("online", control=True, target=Target.DOUBLE),
    "replay_mc": Algorithm("replay", control=False, target=Target.RETURN),
    "replay_td": Algorithm("replay", control=False),
    "replay_q_learning": Algorithm("replay", control=True, target=Target.BEST),
    "lsmc": Algorithm("least_squares", control=False, target=Target.RETURN),
    "lstd": Algorithm("least_squares", control=False),
    "lspi": Algorithm("least_squares", control=True, target=Target.BEST),
}
# A table is the linear case with one-hot features, so these are the same rules, renamed.
ALGORITHMS["gradient_mc"] = ALGORITHMS["every_visit_mc"]
ALGORITHMS["semi_gradient_td"] = ALGORITHMS["td0"]
