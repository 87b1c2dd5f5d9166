"""Which of the nodes' GPUs can be used, and which one Ray has given to an actor."""

import logging
import os

import ray
import torch

from distributed_rl.card import Card, try_card
from distributed_rl.config.training import Config
from distributed_rl.errors import InputError
from distributed_rl.training.nodes import Node

logger = logging.getLogger(__name__)


def examined(nodes: list[Node], config: Config) -> list[Node]:
    """The nodes with their GPUs' memory, and without the GPUs that torch cannot use."""
    if config.learner.device == "cpu" or config.cluster.gpus == 0:
        return nodes
    cards = _try_cards([node for node in nodes if node.gpus], config.cluster.start_timeout_seconds)
    usable = []
    for node in nodes:
        card = cards.get(node.id, Card())
        gpus = 0 if card.problem else node.gpus
        # Of several cards, Ray gives a small task the fullest, which a learner would not get.
        free = card.free_memory if node.gpus <= 1 else card.memory
        usable.append(Node(node.id, node.cpus, gpus, node.memory, card.memory, free))
    problems = [card.problem for card in cards.values() if card.problem]
    if problems and any(node.gpus for node in usable):
        logger.warning("Leaving out the GPUs of %d node(s): %s.", len(problems), problems[0])
    elif problems and "cuda" in (config.learner.device, config.workers.device):
        raise InputError(f"device=cuda, but {problems[0]}")
    elif problems:
        logger.warning("Learning on the CPU: %s.", problems[0])
    return sorted(usable, key=lambda node: -node.gpus)


def _try_cards(nodes: list[Node], timeout: float) -> dict[str, Card]:
    """By node. One whose cards are all taken for that long is left out."""
    task = ray.remote(num_cpus=0, num_gpus=0.0001, max_calls=1)(try_card)
    answers = {
        task.options(label_selector={"ray.io/node-id": node.id}).remote(): node.id for node in nodes
    }
    ready, late = ray.wait(list(answers), num_returns=len(answers), timeout=timeout)
    for answer in late:
        ray.cancel(answer)
    return {answers[answer]: ray.get(answer) for answer in ready}


def take_own_card() -> torch.device:
    """In an actor. It sees all of its node's cards, since NCCL's ranks must see each other's."""
    own, visible = str(ray.get_gpu_ids()[0]), os.environ.get("CUDA_VISIBLE_DEVICES")
    device = torch.device("cuda", visible.split(",").index(own) if visible else int(own))
    torch.cuda.set_device(device)
    return device
