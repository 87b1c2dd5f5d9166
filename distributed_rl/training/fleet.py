"""All that the driver needs from outside: actors, nodes and a clock.

`ray_fleet.py` is the real thing. The tests have a simulated one, which the same driver runs on.
"""

import dataclasses
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from distributed_rl.training.nodes import Node

Kind = Literal["worker", "shard", "learner", "storage"]


@dataclasses.dataclass(eq=False)
class Actor:
    """One life of an actor. Its replacement is a new `Actor` with the same kind and index."""

    kind: Kind
    index: int
    seed: np.random.SeedSequence
    cpus: float = 0
    gpus: float = 0
    node: str | None = None
    """Where it is wanted; once it is placed, where it is."""
    state: Literal["waiting", "placed", "ready", "dead"] = "waiting"

    def __str__(self) -> str:
        return f"{self.kind} {self.index}"


@dataclasses.dataclass(eq=False)
class Call:
    actor: Actor
    method: str
    caller: Any
    """The pool that handles the reply."""
    note: Any = None
    """What the caller needs to remember until then."""


class Fault(NamedTuple):
    kind: Literal["raised", "died", "call", "data"]
    """`call`: the actor is fine, but an argument went down with another node. `data`: an
    environment gave what nothing can be learned from."""
    summary: str
    details: str = ""


class Reply(NamedTuple):
    call: Call
    result: Any = None
    payload: Any = None
    """Stands for a large second result, which the driver only passes on to other calls."""
    seconds: float = 0.0
    fault: Fault | None = None


class Fleet(Protocol):
    def now(self) -> float: ...

    def start(self, actor: Actor) -> None:
        """It answers no call until there is room for it."""

    def send(self, call: Call, arguments: tuple) -> None:
        """Each actor takes its calls in the order sent."""

    def receive(self, timeout: float) -> Reply | None: ...

    def kill(self, actor: Actor) -> None: ...

    def nodes(self) -> list[Node]:
        """The live ones, best for a learner first."""

    def growth_limits(self) -> dict[str, int] | None:
        """The most of each resource that the cluster may grow to, or None if it has not said."""

    def is_adding_nodes(self) -> bool:
        """Whether an autoscaler is trying to."""

    def is_starting_actors(self) -> bool:
        """Whether any actor has found room, and is still importing its code."""
