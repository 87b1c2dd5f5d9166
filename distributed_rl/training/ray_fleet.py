"""The `Fleet` on Ray. Storage alone is no Ray actor: it runs on a thread of the driver."""

import functools
import queue
import re
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from traceback import format_exception
from typing import Any

import ray
from ray import exceptions

from distributed_rl import ray_private
from distributed_rl.errors import BadDataError
from distributed_rl.runs.storage import Storage
from distributed_rl.training import actors, nodes
from distributed_rl.training.fleet import Actor, Call, Fault, Reply

ENVIRONMENT = {
    # glibc would map and unmap every large tensor, and fault its pages in afresh on each update.
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**31),
    # A thread that spins long for a partner without a core only keeps it from getting one.
    "GOMP_SPINCOUNT": "10000",
    **ray_private.ACTOR_ENVIRONMENT,
}
SEEING_ALL_GPUS = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
FETCH_SECONDS = 30

_remote: Any = functools.cache(ray.remote)  # or Ray would get each class again for every actor


class RayFleet:
    now = staticmethod(time.monotonic)
    growth_limits = staticmethod(ray_private.autoscaler_limits)
    is_adding_nodes = staticmethod(ray_private.autoscaler_is_launching)
    is_starting_actors = staticmethod(ray_private.actors_are_starting)

    def __init__(self, storage: Storage, without_gpus: Collection[str] = ()) -> None:
        """`without_gpus` are nodes that have none that torch can use, whatever Ray counts."""
        self._without_gpus = without_gpus
        self._storage = storage
        self._thread = ThreadPoolExecutor(1, "storage")
        self._handles: dict[Actor, Any] = {}
        self._done: queue.SimpleQueue[tuple[Call, Future, Any]] = queue.SimpleQueue()

    def nodes(self) -> list[nodes.Node]:
        live = [n._replace(gpus=0) if n.id in self._without_gpus else n for n in nodes.survey()]
        return sorted(live, key=lambda node: -node.gpus)

    def start(self, actor: Actor) -> None:
        visible = SEEING_ALL_GPUS if actor.gpus else {"CUDA_VISIBLE_DEVICES": ""}
        avoided = ",".join(self._without_gpus) if actor.gpus else ""
        host = _remote(actors.BY_KIND[actor.kind]).options(
            num_cpus=actor.cpus,
            num_gpus=actor.gpus,
            # Ray puts an actor that asks for nothing on a random node. Others ask for no memory: an
            # autoscaler would add no node whose type does not declare any.
            memory=None if actor.cpus or actor.gpus else 1,
            scheduling_strategy=ray_private.near(actor.node) if actor.node else "SPREAD",
            label_selector={"ray.io/node-id": f"!in({avoided})"} if avoided else None,
            runtime_env={"env_vars": ENVIRONMENT | visible},
            enable_task_events=False,
        )
        self._handles[actor] = host.remote()

    def send(self, call: Call, arguments: tuple) -> None:
        payload = None
        if call.actor.kind == "storage":
            future = self._thread.submit(self._call_storage, call.method, arguments)
        elif call.method in actors.WITH_PAYLOAD:
            remote = self._handles[call.actor].call_with_payload
            answer, payload = remote.remote(call.method, *arguments)
            future = answer.future()
        else:
            future = self._handles[call.actor].call.remote(call.method, *arguments).future()
        future.add_done_callback(lambda done: self._done.put((call, done, payload)))

    def receive(self, timeout: float) -> Reply | None:
        try:
            call, done, payload = self._done.get(timeout=timeout)
        except queue.Empty:
            return None
        error = done.exception()
        if error:
            return Reply(call, fault=_fault(error))
        seconds, result = done.result()
        return Reply(call, result, payload, seconds)

    def kill(self, actor: Actor) -> None:
        ray.kill(self._handles.pop(actor))

    def close(self) -> None:
        for actor in list(self._handles):
            self.kill(actor)
        self._thread.shutdown(cancel_futures=True)

    def _call_storage(self, method: str, arguments: tuple) -> tuple[float, Any]:
        def fetched(value: Any) -> Any:
            is_payload = isinstance(value, ray.ObjectRef)
            return ray.get(value, timeout=FETCH_SECONDS) if is_payload else value

        return 0.0, getattr(self._storage, method)(*map(fetched, arguments))


def _fault(error: BaseException) -> Fault:
    cause = getattr(error, "cause", None) or error
    if isinstance(cause, exceptions.ObjectLostError | exceptions.GetTimeoutError):
        return Fault("call", f"lost an argument ({type(cause).__name__})")
    if isinstance(cause, BadDataError):
        return Fault("data", str(cause))
    if isinstance(cause, exceptions.RayError):
        return Fault("died", f"was lost ({type(cause).__name__})", str(error))
    # A learner may notice that another has died before Ray does. That is no bug of its own.
    by_partner = re.search(r"gloo/transport|NCCL|DistNetwork", repr(cause))
    details = getattr(error, "traceback_str", None) or "".join(format_exception(error))
    return Fault("died" if by_partner else "raised", f"raised {cause!r:.300}", details)
