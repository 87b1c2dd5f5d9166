"""Starts actors, notices when one is lost, and decides when replacing it is hopeless."""

import collections
import logging
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from distributed_rl.config.training import Config
from distributed_rl.errors import RunError
from distributed_rl.runs.checkpoint import Counters
from distributed_rl.training.fleet import Actor, Call, Fault, Fleet, Kind, Reply

logger = logging.getLogger(__name__)

LOST = "lost"
"""The method named in the last reply of a lost actor, which goes to the pool that started it."""
BUILD_SECONDS = 300  # on top of the call timeout: ROMs load at about 10 a second
LONGEST_TICK_SECONDS = 1  # any longer between two polls, and the driver itself was held up
MAX_FAILURES = {"raised": 3, "died": 6}  # a death may be a preemption, and an exception is a bug
ENVIRONMENT_ERRORS_SHOWN = 4  # after these, one whenever their count has doubled


class Supervisor:
    """Every call gets exactly one reply, with a fault if it was lost."""

    def __init__(
        self, config: Config, fleet: Fleet, start: Counters, worker_seconds: float = 0
    ) -> None:
        """`worker_seconds` is how much longer than the others a worker may take to answer."""
        self._worker_seconds = worker_seconds
        self._config = config
        self._fleet = fleet
        self._first_step = start.steps
        self.now = 0.0
        """Seconds in which the driver was listening. Every timeout goes by this clock."""
        self.nodes = fleet.nodes()
        self.restarts = collections.Counter(start.restarts)
        self.pools: dict[Actor, Any] = {}
        """Each live actor, and the pool that started it."""
        self.storage = Actor("storage", 0, np.random.SeedSequence(0), state="ready")
        self._calls: dict[Actor, dict[Call, None]] = {self.storage: {}}
        self._heard: dict[Actor, float] = {}
        self._replies: collections.deque[Reply] = collections.deque()
        self._lives: collections.Counter[tuple[str, int]] = collections.Counter()
        self._failures: dict[tuple[str, int], list[Fault]] = {}
        self._is_stopping = False
        self._fatal: str | None = None
        self._ticked = fleet.now()
        self._next_check = 0.0

    def spawn(
        self,
        pool: Any,
        kind: Kind,
        index: int,
        cpus: float = 0,
        gpus: float = 0,
        node: str | None = None,
    ) -> Actor:
        """It goes to `node` if that has room. Once it runs, `pool` gets a reply to "locate"."""
        self._lives[kind, index] += 1
        # No two lives share a seed, within this invocation or across resumes.
        place = (zlib.crc32(kind.encode()), index, self._lives[kind, index], self._first_step)
        seed = np.random.SeedSequence(self._config.seed, spawn_key=place)
        actor = Actor(kind, index, seed, cpus, gpus, node)
        if self._is_stopping:
            actor.state = "dead"
            return actor
        self.pools[actor] = pool
        self._calls[actor] = {}
        self._fleet.start(actor)
        self.call(pool, actor, "locate")
        return actor

    def call(self, pool: Any, actor: Actor, method: str, *arguments: Any, note: Any = None) -> None:
        call = Call(actor, method, pool, note)
        if actor.state == "dead":
            self._replies.append(Reply(call, fault=Fault("died", "was lost")))
            return
        if not self._calls[actor]:
            self._heard[actor] = self.now
        self._calls[actor][call] = None
        self._fleet.send(call, arguments)

    def poll(self, timeout: float = 0.1) -> Iterator[Reply]:
        """The next reply, if one comes in time, and all that a loss brings about."""
        reply = None if self._replies else self._fleet.receive(timeout)
        ticked = self._ticked
        self._ticked = self._fleet.now()
        self.now += min(self._ticked - ticked, LONGEST_TICK_SECONDS)
        if reply and reply.call in self._calls.get(reply.call.actor, ()):
            self._receive(reply)
        if self.now >= self._next_check:
            self._next_check = self.now + 1
            self._check_timeouts()
        while self._replies:
            yield self._replies.popleft()
        if self._fatal:  # only now, so that every pool knows what it has lost
            message = self._fatal
            self._fatal = None
            raise RunError(message)

    def lose(self, actor: Actor, fault: Fault) -> None:
        """Logs and counts the loss, and tells the actor's pool."""
        pool = self.pools[actor]
        has_run = actor.state != "waiting"
        self.kill(actor)
        self.survey()
        self._replies.append(Reply(Call(actor, LOST, pool)))
        if self._config.deterministic and not self._is_stopping:
            logger.warning("Without %s, this run no longer repeats exactly.", actor)
        if not has_run and fault.kind == "died":
            return  # it was sent to a node that had just gone
        failures = self._failures.setdefault((actor.kind, actor.index), [])
        failures.append(fault)
        self.restarts[actor.kind] += 1
        if sum(each.kind == fault.kind for each in failures) >= MAX_FAILURES[fault.kind]:
            self._fatal = _explain(actor.kind, actor.index, failures)
            self._is_stopping = True
        else:
            logger.warning(
                "%s %s%s", actor, fault.summary, "" if self._is_stopping else "; replacing it"
            )

    def kill(self, actor: Actor) -> None:
        if actor.state != "dead":
            actor.state = "dead"
            self._fleet.kill(actor)
            del self.pools[actor]
            self._heard.pop(actor, None)
            for call in self._calls.pop(actor):
                self._replies.append(Reply(call, fault=Fault("died", "was lost")))

    def stop(self) -> None:
        """Ends the workers, with whatever they are playing, and starts no actor from now on."""
        self._is_stopping = True
        for worker in self.of_kind("worker"):
            self.kill(worker)

    def survey(self) -> None:
        self.nodes = self._fleet.nodes()

    def of_kind(self, kind: Kind) -> list[Actor]:
        return [actor for actor in self.pools if actor.kind == kind]

    def environments_failed(self, errors: Sequence[str]) -> None:
        """Their worker has made them anew."""
        for error in errors:
            self.restarts["env"] += 1
            count = self.restarts["env"]
            if count <= ENVIRONMENT_ERRORS_SHOWN or count.bit_count() == 1:
                logger.warning("%s; dropping that episode (%s so far).", error, f"{count:,}")

    def worker_progressed(self, index: int) -> None:
        """Its steps are in replay, so its earlier failures no longer count."""
        self._failures.pop(("worker", index), None)

    def learning_progressed(self) -> None:
        """Updates are safe from a loss, so the learners' and shards' failures no longer count."""
        self._failures = {key: each for key, each in self._failures.items() if key[0] == "worker"}

    def standing_failure(self) -> str | None:
        """What has failed since learning last progressed, if anything."""
        standing = [(*key, each) for key, each in self._failures.items() if key[0] != "worker"]
        return _explain(*standing[0]) if standing else None

    def _receive(self, reply: Reply) -> None:
        call = reply.call
        actor = reply.call.actor
        fault = reply.fault
        self._heard[actor] = self.now
        if fault and fault.kind == "data":
            self._fatal = fault.summary
            self._is_stopping = True
            self.kill(actor)
            return
        if fault and (fault.kind != "call" or actor.state != "ready"):
            if actor is not self.storage:
                self.lose(actor, fault if fault.kind == "raised" else fault._replace(kind="died"))
                return
            self._fatal = f"saving the run {fault.summary}\n{fault.details}"
        del self._calls[actor][call]
        if call.method == "locate":
            actor.node = reply.result
            actor.state = "placed"
        elif call.method == "build":
            actor.state = "ready"
        self._replies.append(reply)

    def _check_timeouts(self) -> None:
        timeout = self._config.cluster.call_timeout_seconds
        patience = {"placed": timeout + BUILD_SECONDS, "ready": timeout}
        for actor in list(self.pools):
            is_awaited = self._calls[actor] and actor.state in patience
            extra = self._worker_seconds if actor.kind == "worker" else 0
            if is_awaited and self.now - self._heard[actor] > patience[actor.state] + extra:
                reason = f"gave no answer in cluster.call_timeout_seconds={timeout:g}"
                self.lose(actor, Fault("died", reason))
                if actor.kind == "learner":
                    return  # the other ranks only wait for this one, and go with it


def _explain(kind: str, index: int, failures: list[Fault]) -> str:
    last = failures[-1]
    return (
        f"{kind} {index} {last.summary}. It failed {len(failures)} time(s), with no progress "
        f"between.\n{last.details}"
    )
