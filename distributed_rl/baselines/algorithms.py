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


ALGORITHMS = {
    "policy_evaluation": Algorithm("plan", False),
    "policy_iteration": Algorithm("plan", True),
    "value_iteration": Algorithm("plan", True),
    "semi_gradient_dp": Algorithm("sweep", False),
    "first_visit_mc": Algorithm("online", False, Target.RETURN, first_visit=True),
    "every_visit_mc": Algorithm("online", False, Target.RETURN),
    "td0": Algorithm("online", False),
    "mc_control": Algorithm("online", True, Target.RETURN, first_visit=True),
    "sarsa": Algorithm("online", True),
    "expected_sarsa": Algorithm("online", True, Target.EXPECTED),
    "q_learning": Algorithm("online", True, Target.BEST),
    "double_q_learning": Algorithm("online", True, Target.DOUBLE),
    "replay_mc": Algorithm("replay", False, Target.RETURN),
    "replay_td": Algorithm("replay", False),
    "replay_q_learning": Algorithm("replay", True, Target.BEST),
    "lsmc": Algorithm("least_squares", False, Target.RETURN),
    "lstd": Algorithm("least_squares", False),
    "lspi": Algorithm("least_squares", True, Target.BEST),
}
# A table is the linear case with one-hot features, so these are the same rules, renamed.
ALGORITHMS["gradient_mc"] = ALGORITHMS["every_visit_mc"]
ALGORITHMS["semi_gradient_td"] = ALGORITHMS["td0"]
