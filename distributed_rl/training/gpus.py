"""Which of the nodes' GPUs can be used, and which one Ray has given to an actor."""

import logging
import os

import ray
import torch

from distributed_rl.config.training import Config
from distributed_rl.errors import InputError
from distributed_rl.gpu_check import GpuCheck, check_gpu
from distributed_rl.ray_session import cancel
from distributed_rl.training.nodes import Node

logger = logging.getLogger(__name__)


def examined(nodes: list[Node], config: Config) -> list[Node]:
    """The nodes with their GPUs' memory, and without the GPUs that torch cannot use."""
    if config.learner.device == "cpu" or config.cluster.gpus == 0:
        return nodes
    checks = _check_gpus(
        [node for node in nodes if node.gpus], config.cluster.start_timeout_seconds
    )
    usable = []
    for node in nodes:
        check = checks.get(node.id, GpuCheck())
        gpus = 0 if check.problem else node.gpus
        # Of several GPUs, Ray gives a small task the fullest, which a learner would not get.
        free = check.free_memory if node.gpus <= 1 else check.memory
        usable.append(Node(node.id, node.cpus, gpus, node.memory, check.memory, free))
    problems = [check.problem for check in checks.values() if check.problem]
    if problems and any(node.gpus for node in usable):
        logger.warning("Leaving out the GPUs of %d node(s): %s.", len(problems), problems[0])
    elif problems and "cuda" in (config.learner.device, config.workers.device):
        raise InputError(f"device=cuda, but {problems[0]}")
    elif problems:
        logger.warning("Learning on the CPU: %s.", problems[0])
    return sorted(usable, key=lambda node: -node.gpus)


def _check_gpus(nodes: list[Node], timeout: float) -> dict[str, GpuCheck]:
    """By node. One whose GPUs are all taken for that long is left out."""
    task = ray.remote(num_cpus=0, num_gpus=0.0001, max_calls=1)(check_gpu)
    answers = {
        task.options(label_selector={"ray.io/node-id": node.id}).remote(): node.id for node in nodes
    }
    ready, late = ray.wait(list(answers), num_returns=len(answers), timeout=timeout)
    cancel(late)
    return {answers[answer]: ray.get(answer) for answer in ready}


def take_own_gpu() -> torch.device:
    """In an actor. It sees all of its node's GPUs, since NCCL's ranks must see each other's."""
    own = str(ray.get_gpu_ids()[0])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    device = torch.device("cuda", visible.split(",").index(own) if visible else int(own))
    torch.cuda.set_device(device)
    return device
