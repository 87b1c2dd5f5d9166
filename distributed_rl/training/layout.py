"""Sizes a run to its nodes: how many actors, how large, and where replay goes."""

import dataclasses
import itertools
import math
from typing import NamedTuple

from distributed_rl.config.training import MAX_WORKERS, Config
from distributed_rl.envs.spec import Spec
from distributed_rl.errors import InputError
from distributed_rl.replay.packing import MAX_FRAME_BYTES
from distributed_rl.replay.shard import bytes_per_step
from distributed_rl.training.nodes import Node

ATARI_COMPRESSION = 2.5  # a cautious guess: Pong's frames shrink 20 times, the busiest games' 2.5
DEVICE_FILL = 0.8  # the part of the learner's memory that replay may take
WORKERS_PER_LOCAL_CORE = 4
# A CPU learner's cost for one sample, relative to a worker's cost for one step.
LEARNER_COST = 0.75


class WorkerPlan(NamedTuple):
    games: list[str]
    """One for each environment."""
    threads: int
    cpus: float
    cuda: bool


@dataclasses.dataclass(frozen=True)
class Layout:
    cuda: bool
    """Whether the learners use GPUs."""
    shard_actors: int
    """0 when each learner holds its shard."""
    shard_capacity: int
    replay_bytes: float
    workers: list[WorkerPlan]

    def describe(self) -> str:
        envs = sum(len(worker.games) for worker in self.workers)
        holder = f"{self.shard_actors} shard actor(s)" if self.shard_actors else "the learner"
        return (
            f"{len(self.workers)} worker(s) with {envs} environments, "
            f"learning on {'GPU' if self.cuda else 'CPU'}, "
            f"replay of up to {self.replay_bytes / 1e9:.2f} GB in {holder}"
        )


def plan(config: Config, spec: Spec, nodes: list[Node], local: bool) -> Layout:
    """`local` says that `nodes` is all that there will ever be."""
    nodes = allowance(config, nodes)
    learners, gpus = config.learner.count, sum(math.ceil(node.gpus) for node in nodes)
    cuda = config.learner.device == "cuda" or (config.learner.device == "auto" and gpus > 0)
    if local and cuda and gpus < learners:
        raise InputError(f"the learners need {learners} GPU(s), and this machine has {gpus}")
    shard_actors, replay_bytes = _place_replay(config, spec, nodes, cuda)
    capacity = math.ceil(config.replay.capacity / (shard_actors or learners))
    workers = plan_workers(config, spec, nodes, cuda, capacity, local)
    return Layout(cuda, shard_actors, capacity, replay_bytes, workers)


def allowance(config: Config, nodes: list[Node]) -> list[Node]:
    """The part of the nodes that `cluster.cpus` and `cluster.gpus` let this run count on."""
    cpus = config.cluster.cpus or math.inf
    gpus = math.inf if config.cluster.gpus is None else config.cluster.gpus
    allowed = []
    for node in nodes:
        if cpus <= 0:
            break
        cores, cards = min(node.cpus, cpus), min(node.gpus, gpus)
        memory = node.memory * (cores / node.cpus if node.cpus else 1)
        allowed.append(Node(node.id, cores, cards, memory, node.gpu_memory * min(cards, 1)))
        cpus, gpus = cpus - cores, gpus - cards
    return allowed


def plan_workers(
    config: Config, spec: Spec, nodes: list[Node], cuda: bool, shard_capacity: int, local: bool
) -> list[WorkerPlan]:
    """Beside a GPU, a few workers with several threads; elsewhere, one for each spare core."""
    settings = config.workers
    slots: list[tuple[int, bool]] = []
    for rank, node in enumerate(nodes):
        on_gpu = cuda and node.gpus > 0 and spec.pixels
        threads = settings.threads or (
            max(1, min(4, int(node.cpus))) if on_gpu and spec.atari else 1
        )
        cores = node.cpus
        if rank < config.learner.count and not on_gpu:
            learner_share = 1 - 1 / (1 + LEARNER_COST * config.replay.samples_per_step)
            cores -= 1 if cuda else max(1, cores * learner_share)
        slots += [(threads, on_gpu)] * max(0, round(cores) // threads)

    fewest = math.ceil(len(config.games) / settings.envs) if settings.envs else 1
    count = settings.count or min(max(len(slots), fewest), MAX_WORKERS)
    cpus = sum(node.cpus for node in nodes)
    if local and count > WORKERS_PER_LOCAL_CORE * cpus:
        raise InputError(f"{count} workers need a cluster: this machine has {cpus:g} CPUs")
    extra = slots[0] if local and slots else (settings.threads or 1, False)
    slots = (slots + [extra] * count)[:count]

    # One round of a worker should fit in a shard.
    most = max(1, shard_capacity // config.segment_steps)
    sizes = [settings.envs or min(64 if on_gpu else 16, most) for _, on_gpu in slots]
    if not settings.envs:
        for number in range(-sum(sizes) % len(config.games)):
            sizes[number % count] += 1
    games = itertools.cycle(config.games)
    # On one machine, more workers than cores share the cores. On a cluster they wait for more.
    most_cpus = min(cpus / count // 0.01 * 0.01, cpus) if local else math.inf
    return [
        WorkerPlan(sorted(itertools.islice(games, size)), threads, min(threads, most_cpus), on_gpu)
        for size, (threads, on_gpu) in zip(sizes, slots, strict=True)
    ]


def _place_replay(config: Config, spec: Spec, nodes: list[Node], cuda: bool) -> tuple[int, float]:
    """The number of shard actors, and the bytes that replay will take."""
    replay, learners = config.replay, config.learner.count
    if spec.frame_bytes > MAX_FRAME_BYTES:
        raise InputError(
            f"an observation takes {spec.frame_bytes:,} bytes, over {MAX_FRAME_BYTES:,}"
        )

    def too_large(need: float, room: float, where: str) -> InputError:
        return InputError(
            f"replay.capacity={replay.capacity} needs {need / 1e9:,.1f} GB of memory, "
            f"and there is room for {room / 1e9:,.1f} GB {where}"
        )

    need = replay.capacity * bytes_per_step(config, spec, spec.frame_bytes)
    if cuda:
        room = DEVICE_FILL * nodes[0].gpu_memory * learners
    else:
        room = DEVICE_FILL * sum(node.memory for node in nodes[:learners])
    if replay.placement == "learner" and 0 < room < need:
        raise too_large(need, room, "on the learner's device")
    fits = need <= room and replay.shards in (None, learners)
    if replay.placement == "learner" or (replay.placement == "auto" and fits):
        return 0, need

    wanted = min(16, max(len(nodes), 4 if cuda else 1))
    shards = replay.shards or math.ceil(wanted / learners) * learners
    compression = ATARI_COMPRESSION if spec.atari else 1
    need = replay.capacity * bytes_per_step(config, spec, spec.frame_bytes / compression)
    used = nodes[:shards]  # shards are dealt out in turn, so the fullest node sets the limit
    room = min(
        node.memory * shards / len(range(i, shards, len(used))) for i, node in enumerate(used)
    )
    if need > room:
        raise too_large(need, room, f"on {len(used)} node(s)")
    return shards, need
