"""What the machine or the cluster has."""

import logging
from typing import NamedTuple

import ray
import ray._common.utils
import ray._private.state
import torch

from distributed_rl import ray_session

logger = logging.getLogger(__name__)


class Node(NamedTuple):
    id: str
    cpus: float
    gpus: float
    memory: float
    """Bytes of host memory that Ray does not keep for its object store."""
    gpu_memory: float = 0.0
    """Free bytes on one GPU; 0 where not measured."""


def this_machine(device: str) -> Node:
    """The node that a local Ray will have, known before it starts."""
    memory = 0.7 * ray._common.utils.get_system_memory()
    gpus = 0 if device == "cpu" else torch.cuda.device_count()
    if gpus and not torch.cuda.is_available():
        logger.warning("This build of torch cannot use the GPU; its driver may be too old.")
        gpus = 0
    return Node("", ray_session.local_cpus(), gpus, memory, _free_gpu_memory() if gpus else 0)


def survey() -> list[Node]:
    """The live nodes, best for a learner first: most GPUs, then the driver's, then most cores."""
    here = ray.get_runtime_context().get_node_id()
    nodes = [
        Node(node["NodeID"], *(node["Resources"].get(key, 0) for key in ("CPU", "GPU", "memory")))
        for node in ray.nodes()
        if node["Alive"]
    ]
    return sorted(nodes, key=lambda n: (-n.gpus, not (n.id == here and n.cpus), -n.cpus, n.id))


def with_gpu_memory(nodes: list[Node], timeout: float) -> list[Node]:
    """Measures the first node's GPU, if it has one that we can get at in time."""
    if not nodes[0].gpus:
        return nodes
    on_node = {"ray.io/node-id": nodes[0].id}
    probe = ray.remote(num_cpus=0, num_gpus=0.01, label_selector=on_node)(_free_gpu_memory)
    ready, _ = ray.wait([probe.remote()], timeout=timeout)
    return [nodes[0]._replace(gpu_memory=ray.get(ready[0]) if ready else 0), *nodes[1:]]


def autoscaler_limits() -> dict[str, int] | None:
    """The most of each resource that the cluster may grow to, or None if nothing grows it."""
    return ray._private.state.state.get_max_resources_from_cluster_config()


def actors_are_starting() -> bool:
    """Whether any actor of this run has found room, and is still importing its code."""
    job = ray.JobID.from_hex(ray.get_runtime_context().get_job_id())
    waiting = ray._private.state.actors(job_id=job, actor_state_name="PENDING_CREATION")
    return any(actor["Address"]["Port"] for actor in waiting.values())


def _free_gpu_memory() -> int:
    return torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else 0
