"""Hands a finished run's actors on to the next, since most of a short run is their import of torch.

`build` replaces all that an actor holds. What belongs to the process stays: imported modules,
Gymnasium's registry and torch's deterministic mode. These actors reserve no CPU, so a test of
placement or of a fresh process needs a Ray of its own.
"""

import collections
import contextlib
import dataclasses
from unittest import mock

import ray

from distributed_rl import ray_session
from distributed_rl.training.ray_fleet import RayFleet

ANSWER_SECONDS = 2


@contextlib.contextmanager
def ray_reusing_actors():
    """A private Ray for the length of the block."""
    idle = collections.defaultdict(list)
    start, close = RayFleet.start, RayFleet.close

    def start_or_reuse(fleet, actor):
        if actor.gpus:
            return start(fleet, actor)
        if not idle[actor.kind]:
            unreserved = dataclasses.replace(actor, cpus=0)  # or it would hold a core while idle
            start(fleet, unreserved)
            idle[actor.kind].append(fleet._handles.pop(unreserved))
        fleet._handles[actor] = idle[actor.kind].pop()

    def keep_and_close(fleet):
        # A process can join only one group of learners.
        has_group = any(actor.kind == "learner" and actor.index for actor in fleet._handles)
        for actor, handle in list(fleet._handles.items()):
            if not actor.gpus and not (has_group and actor.kind == "learner"):
                with contextlib.suppress(ray.exceptions.RayError):
                    ray.get(handle.call.remote("locate"), timeout=ANSWER_SECONDS)
                    idle[actor.kind].append(fleet._handles.pop(actor))
        close(fleet)

    reuse = mock.patch.multiple(RayFleet, start=start_or_reuse, close=keep_and_close)
    with ray_session.connect(), reuse:
        yield
