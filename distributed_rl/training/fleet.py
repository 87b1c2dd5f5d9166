"""Starts actors, routes their answers to callbacks, and notices when one is lost.

Callbacks all run inside `poll`, on the driver's main thread, so nothing here needs a lock.
"""

import collections
import contextlib
import dataclasses
import functools
import logging
import queue
import re
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distributed_rl.config.training import Config
from distributed_rl.errors import RunError
from distributed_rl.runs.checkpoint import Counters
from distributed_rl.training.actors import Host

logger = logging.getLogger(__name__)

ENVIRONMENT = {
    # glibc would map and unmap every large tensor, and fault its pages in afresh on each update.
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**31),
    # A thread that spins long for a partner without a core only keeps it from getting one.
    "GOMP_SPINCOUNT": "10000",
    # Ray sends results of up to 100 KB through the driver, and packed frames can be that small.
    "RAY_max_direct_call_object_size": "4096",
}
BUILD_SECONDS = 300  # on top of the call timeout: ROMs load at about 10 a second
YOUNG_SECONDS = 60  # a failure this soon after a start counts as a repeat
MAX_REPEATED_ERRORS = 3
MAX_REPEATED_DEATHS = 6

_remote: Any = functools.cache(ray.remote)  # or Ray would get each class again for every actor


@dataclasses.dataclass(eq=False)
class Actor:
    """One life of an actor. Its replacement is a new `Actor` with the same kind and index."""

    kind: str
    index: int
    handle: Any
    seed: np.random.SeedSequence
    replace: Callable[["Actor"], None]
    wanted_node: str | None
    node: str | None = None
    """Known once it is placed."""
    built: bool = False
    worked: bool = False
    alive: bool = True
    calls: set["Call"] = dataclasses.field(default_factory=set)
    born: float = dataclasses.field(default_factory=time.monotonic)
    heard: float = 0.0
    """When it last answered, or was last called while idle."""

    def __str__(self) -> str:
        return f"{self.kind} {self.index}"


@dataclasses.dataclass(eq=False)
class Call:
    actor: Actor
    method: str
    then: Callable[..., None]
    otherwise: Callable[[], None]
    payload: list[ray.ObjectRef]


def _nothing(*_: Any) -> None:
    pass


def _lost_partner(error: BaseException) -> bool:
    """Whether a learner raised only because another died, which it may notice before Ray does."""
    return bool(re.search(r"gloo/transport|NCCL|DistNetwork", repr(getattr(error, "cause", ""))))


class Fleet:
    def __init__(self, config: Config, counters: Counters) -> None:
        self._config, self._counters = config, counters
        self.actors: set[Actor] = set()
        self.busy_seconds: dict[tuple[str, str], float] = collections.defaultdict(float)
        """By kind of actor and method. Whoever reports it clears it."""
        self._answers: queue.SimpleQueue[tuple[Call, Future]] = queue.SimpleQueue()
        self._lives: collections.Counter[tuple[str, int]] = collections.Counter()
        self._repeats: collections.Counter[tuple[str, int, bool]] = collections.Counter()
        self._next_check = 0.0

    def spawn(
        self,
        host: type[Host],
        index: int,
        placed: Callable[[Actor], None],
        replace: Callable[[Actor], None],
        cpus: float = 0,
        gpus: float = 0,
        node: str | None = None,
    ) -> Actor:
        """Calls `placed` once the actor runs, and `replace` if it is ever lost.

        It goes to `node` if that is alive and has room.
        """
        kind = host.__name__.lower()
        self._lives[kind, index] += 1
        # No two lives share a seed, within this invocation or across resumes.
        place = (zlib.crc32(kind.encode()), index, self._lives[kind, index], self._counters.steps)
        seed = np.random.SeedSequence(self._config.seed, spawn_key=place)
        hidden_gpus = {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
        near = node and NodeAffinitySchedulingStrategy(node, True, _spill_on_unavailable=True)
        handle = (
            _remote(host)
            .options(
                num_cpus=cpus,
                num_gpus=gpus,
                memory=1,  # Ray puts an actor that asks for nothing on a random node
                scheduling_strategy=near or "SPREAD",
                runtime_env={"env_vars": ENVIRONMENT | hidden_gpus},
                enable_task_events=False,
            )
            .remote()
        )
        actor = Actor(kind, index, handle, seed, replace, node)
        self.actors.add(actor)

        def located(node: str) -> None:
            actor.node, actor.born = node, time.monotonic()
            placed(actor)

        self.call(actor, "locate", then=located)
        return actor

    def of_kind(self, kind: str) -> list[Actor]:
        return [actor for actor in self.actors if actor.kind == kind]

    def call(
        self,
        actor: Actor,
        method: str,
        *arguments: Any,
        then: Callable[..., None] = _nothing,
        otherwise: Callable[[], None] = _nothing,
        payload: bool = False,
    ) -> None:
        """Exactly one callback follows: `then(result)`, or `otherwise()` if the call is lost.

        With `payload`, `then` also gets a reference to the method's second result.
        """
        if not actor.alive:
            return otherwise()
        remote = actor.handle.call_with_payload if payload else actor.handle.call
        references = remote.remote(method, *arguments)
        answer, *rest = references if payload else [references]
        call = Call(actor, method, then, otherwise, rest)
        if not actor.calls:
            actor.heard = time.monotonic()
        actor.calls.add(call)
        answer.future().add_done_callback(lambda done: self._answers.put((call, done)))

    def poll(self, timeout: float = 0.1) -> None:
        """Handles the next answer, if one comes in time."""
        with contextlib.suppress(queue.Empty):
            self._handle(*self._answers.get(timeout=timeout))
        now = time.monotonic()
        if now >= self._next_check and self._answers.empty():
            self._next_check = now + 1
            patience = self._config.cluster.call_timeout_seconds
            for actor in [actor for actor in self.actors if actor.node and actor.calls]:
                if now - actor.heard > patience + BUILD_SECONDS * (not actor.built):
                    self.lose(actor, f"gave no answer in cluster.call_timeout_seconds={patience:g}")

    def lose(self, actor: Actor, reason: str, error: BaseException | None = None) -> None:
        """Logs and counts the loss once, and has the actor replaced, unless that is hopeless."""
        if not actor.alive:
            return
        raised = isinstance(error, exceptions.RayTaskError) and not _lost_partner(error)
        # A death may be a preemption; it points to a bug only if nothing was ever achieved.
        repeats = time.monotonic() - actor.born < YOUNG_SECONDS if raised else not actor.worked
        key = (actor.kind, actor.index, raised)
        self._repeats[key] = self._repeats[key] + 1 if repeats else 0
        if self._repeats[key] >= (MAX_REPEATED_ERRORS if raised else MAX_REPEATED_DEATHS):
            self.kill(actor)
            details = getattr(error, "traceback_str", error or "")
            raise RunError(f"{actor} {reason}, {self._repeats[key]} times in a row\n{details}")
        if actor.node:  # else it never ran: it was sent to a node whose loss Ray had yet to see
            logger.warning("%s %s; replacing it", actor, reason)
            restarts = self._counters.restarts
            restarts[actor.kind] = restarts.get(actor.kind, 0) + 1
        self.kill(actor)
        actor.replace(actor)

    def kill(self, actor: Actor) -> None:
        if actor.alive:
            actor.alive = actor.built = False
            self.actors.remove(actor)
            ray.kill(actor.handle)
            while actor.calls:
                actor.calls.pop().otherwise()

    def close(self) -> None:
        for actor in self.actors:
            ray.kill(actor.handle)

    def _handle(self, call: Call, done: Future) -> None:
        actor = call.actor
        if call not in actor.calls:
            return
        actor.heard = time.monotonic()
        error = done.exception()
        if error is None:
            actor.calls.remove(call)
            seconds, result = done.result()
            actor.worked |= actor.built
            actor.built |= call.method == "build"
            self.busy_seconds[actor.kind, call.method] += seconds
            call.then(result, *call.payload)
        elif isinstance(getattr(error, "cause", error), exceptions.ObjectLostError):
            actor.calls.remove(call)  # an argument went down with another node; the actor is fine
            call.otherwise()
        elif _lost_partner(error):
            self.lose(actor, "lost touch with another rank", error)
        elif isinstance(error, exceptions.RayTaskError):
            self.lose(actor, f"raised {error.cause!r:.200}", error)
        else:
            self.lose(actor, f"was lost ({type(error).__name__})", error)
