"""What the machine or the cluster has."""

import math
import os
from typing import NamedTuple

from distributed_rl import ray_private, ray_session
from distributed_rl.ray_session import ray

OWN_NODES = "DRL_OWN_NODES"
"""The variable in which a sweep lists the ids of a run's nodes, with the learner's first."""


class Node(NamedTuple):
    id: str
    cpus: float
    gpus: float
    memory: float
    """Bytes of host memory that Ray does not keep for its object store."""
    gpu_memory: float = 0.0
    """Bytes of one GPU; 0 where not measured."""
    free_gpu_memory: float = math.inf


def this_machine() -> Node:
    """The node that a local Ray will have, but for its GPUs, known before it starts."""
    return Node("", ray_session.local_cpus(), 0, 0.7 * ray_private.system_memory())


def survey() -> list[Node]:
    """The live nodes, best for a learner first: those that a sweep gave this run, then by most
    GPUs, then the driver's, then by most cores."""
    here = ray.get_runtime_context().get_node_id()
    nodes = [
        Node(node["NodeID"], *(node["Resources"].get(key, 0) for key in ("CPU", "GPU", "memory")))
        for node in ray.nodes()
        if node["Alive"]
    ]
    nodes.sort(key=lambda n: (-n.gpus, not (n.id == here and n.cpus), -n.cpus, n.id))
    own = os.environ.get(OWN_NODES, "").split(",")
    return sorted(nodes, key=lambda node: own.index(node.id) if node.id in own else len(own))
