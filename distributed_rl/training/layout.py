"""Sizes a run to its nodes: how many actors, how large, and where replay goes."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np
from rich import filesize

from distributed_rl.config.training import MAX_WORKERS, Config
from distributed_rl.envs.probe import StepCost
from distributed_rl.envs.spec import Spec
from distributed_rl.errors import InputError
from distributed_rl.replay.packing import MAX_FRAME_BYTES
from distributed_rl.replay.shard import bytes_per_step
from distributed_rl.training.nodes import Node

ATARI_COMPRESSION = 2.5  # of the 57 games' frames, Pong's shrink 26 times and Up'n Down's 2.7
DEVICE_FILL = 0.8  # the part of the learner's memory that replay may take
LEARNER_GPU_BYTES = 3e9  # beside replay: a CUDA context, and the update's activations
WORKER_GPU_BYTES = 1e9
WORKERS_PER_LOCAL_CORE = 4
WORKERS_PER_GPU = 8
MIN_CORES_TO_SPARE = 8  # from here on, a GPU's learner and the driver get a core to share
MIN_ROUNDS = 100  # in a run: with more environments, a short one would act on too few policies
SPARE_RING_STEPS = 50_000  # for segments that are cut short, and shards that fill unevenly
MIN_ENVS = 16  # in all, however short the run
MAX_DEFAULT_SHARDS = 8  # each costs the driver two calls for every draw
# Of a run's share of a GPU, as Ray counts it. The workers have the rest, so a full GPU takes no
# other run's.
LEARNER_GPU_SHARE = 0.85
# A CPU learner's cost for one sample, relative to a worker's cost for one step.
LEARNER_COST = 0.4
COSTLY_STEP_SECONDS = 1e-3  # of a core; beyond it, the learner's share of the work shrinks
ROUND_SECONDS = 2  # that a slow worker's segments should take to fill, where it can be helped
PATIENCE = 10  # times what a worker's slowest tick was measured to take
QUICK = StepCost()
MULTIPLICATIONS_PER_THREAD = 2**25  # in an MLP's forward pass; less is not worth waking one for


class WorkerPlan(NamedTuple):
    games: list[str]
    """One for each environment."""
    threads: int
    cpus: float
    gpus: float
    overlap: bool = False
    """Whether its Gymnasium environments step side by side."""


@dataclasses.dataclass(frozen=True)
class Layout:
    learner_gpus: float
    """What each learner asks Ray for."""
    shard_actors: int
    """0 when each learner holds its shard."""
    shard_capacity: int
    replay_bytes: float
    workers: list[WorkerPlan]
    cost: StepCost = QUICK

    @property
    def cuda(self) -> bool:
        return self.learner_gpus > 0

    @property
    def worker_seconds(self) -> float:
        """What a worker may need to answer, on top of `cluster.call_timeout_seconds`."""
        in_turn = max(1 if worker.overlap else len(worker.games) for worker in self.workers)
        return PATIENCE * (in_turn * self.cost.seconds + self.cost.longest_seconds)

    def describe(self) -> str:
        envs = sum(len(worker.games) for worker in self.workers)
        place = f"{self.shard_actors} shard actor(s)" if self.shard_actors else "the learner"
        return (
            f"{len(self.workers)} worker(s) with {envs} environments, "
            f"learning on {'GPU' if self.cuda else 'CPU'}, "
            f"replay of up to {filesize.decimal(int(self.replay_bytes))} in {place}"
        )


def plan(
    config: Config, spec: Spec, nodes: list[Node], local: bool, cost: StepCost = QUICK
) -> Layout:
    """`local` says that `nodes` is all that there will ever be."""
    nodes = allowance(config, nodes)
    learners = config.learner.count
    gpus = sum(math.ceil(node.gpus) for node in nodes)
    cuda = config.learner.device == "cuda" or (config.learner.device == "auto" and gpus > 0)
    cuda |= config.workers.device == "cuda"
    if local and cuda and gpus < learners:
        raise InputError(f"the learners need {learners} GPU(s), and this machine has {gpus}")
    shard_actors, replay_bytes = _place_replay(config, spec, nodes, cuda, cost)
    capacity = math.ceil(_ring_steps(config) / (shard_actors or learners))
    workers = plan_workers(config, spec, nodes, cuda, capacity, local, cost)
    largest = max(len(worker.games) for worker in workers)
    if largest > math.ceil(capacity / config.segment_steps):
        raise InputError(
            f"a worker's {largest} environments send {largest * config.segment_steps} steps at "
            f"once, and a shard holds {capacity}: raise replay.capacity or lower workers.envs"
        )
    share = 1 if _has_spare_cards(config, nodes) else LEARNER_GPU_SHARE * gpu_share(config)
    return Layout(share * cuda, shard_actors, capacity, replay_bytes, workers, cost)


def useful_threads(config: Config, spec: Spec) -> float:
    """The most threads that make a CPU learner faster."""
    if spec.pixels or config.network.own_trunk or any(p.kind == "grid" for p in spec.parts):
        return math.inf
    width = config.network.hidden_units(spec.pixels)
    inputs = spec.stack * spec.frame_bytes // 4
    if config.network.has_memory:  # its four gates; the products of single steps are too small
        inputs += 4 * width
    rows = config.learner.batch_size * (
        config.network.quantile_count if config.network.head == "iqn" else 1
    )
    return max(1, rows * width * (width + inputs) // MULTIPLICATIONS_PER_THREAD)


def gpu_share(config: Config) -> float:
    """How much of one GPU is this run's."""
    return min(1, config.cluster.gpus or 1)


def allowance(config: Config, nodes: list[Node]) -> list[Node]:
    """The part of the nodes that `cluster.cpus` and `cluster.gpus` let this run count on."""
    cpus = config.cluster.cpus or math.inf
    gpus = math.inf if config.cluster.gpus is None else config.cluster.gpus
    allowed = []
    for node in nodes:
        if cpus <= 0:
            break
        cores = min(node.cpus, cpus)
        gpu_count = min(node.gpus, gpus)
        memory = node.memory * (cores / node.cpus if node.cpus else 1)
        gpu_memory = min(node.gpu_memory * min(gpu_count, 1), node.free_gpu_memory)
        allowed.append(Node(node.id, cores, gpu_count, memory, gpu_memory))
        cpus = cpus - cores
        gpus = gpus - gpu_count
    return allowed


def plan_workers(
    config: Config,
    spec: Spec,
    nodes: list[Node],
    cuda: bool,
    shard_capacity: int,
    local: bool,
    cost: StepCost = QUICK,
) -> list[WorkerPlan]:
    settings = config.workers
    cpus = sum(node.cpus for node in nodes)
    overlap = cost.waits if settings.overlap is None else settings.overlap and not spec.atari
    # The layout of a deterministic run may not depend on a clock.
    cost = QUICK if config.deterministic else cost._replace(waits=overlap)
    slots = [
        slot
        for rank, node in enumerate(nodes)
        for slot in _slots(config, spec, node, cuda, cost, has_learner=rank < config.learner.count)
    ]
    fewest = math.ceil(len(config.games) / settings.envs) if settings.envs else 1
    count = settings.count or min(max(len(slots), fewest), MAX_WORKERS)
    if local and count > WORKERS_PER_LOCAL_CORE * cpus:
        raise InputError(f"{count} workers need a cluster: this machine has {cpus:g} CPUs")
    like_the_first = local and slots and count <= WORKERS_PER_GPU
    extra = slots[0] if like_the_first else (settings.threads or 1, False)
    slots = (slots + [extra] * count)[:count]

    sizes = [
        settings.envs or _envs_in_worker(config, spec, on_gpu, shard_capacity, count, cost)
        for _, on_gpu in slots
    ]
    if not settings.envs:  # a few more, so that every game has the same number
        for number in range(-sum(sizes) % len(config.games)):
            sizes[number % count] += 1
    games = itertools.cycle(config.games)
    # On one machine, more workers than cores share the cores. On a cluster they wait for more.
    most_cpus = _round_down(cpus / count) if local else math.inf
    gpus = _gpus_of_worker(config, nodes, sum(on_gpu for _, on_gpu in slots))
    return [
        WorkerPlan(
            sorted(itertools.islice(games, size)),
            threads,
            min(threads, most_cpus),
            gpus * on_gpu,
            overlap,
        )
        for size, (threads, on_gpu) in zip(sizes, slots, strict=True)
    ]


def _has_spare_cards(config: Config, nodes: list[Node]) -> bool:
    """Then each learner takes a whole GPU, and the workers share the others."""
    return nodes[0].gpus >= config.learner.count + 1


def _gpus_of_worker(config: Config, nodes: list[Node], gpu_workers: int) -> float:
    if not _has_spare_cards(config, nodes):
        return _round_down((1 - LEARNER_GPU_SHARE) * gpu_share(config) / max(gpu_workers, 1))
    gpu_count = sum(int(node.gpus) for node in nodes) - config.learner.count
    most = math.ceil(gpu_workers / gpu_count) if len(nodes) == 1 else WORKERS_PER_GPU
    return _round_down(1 / max(most, 1))


def _envs_in_worker(
    config: Config, spec: Spec, on_gpu: bool, shard_capacity: int, workers: int, cost: StepCost
) -> int:
    usual = 64 if on_gpu or cost.waits or not spec.pixels else 32
    room = shard_capacity // config.segment_steps // 16  # a round fills 1/16 of a shard
    planned_steps = min(config.total_steps, config.learner.lr_schedule_steps)
    in_round = max(MIN_ENVS, planned_steps // MIN_ROUNDS // config.segment_steps)
    room = min(room, math.ceil(in_round / workers))
    if cost.waits:  # speed is in proportion to their number, which is worth larger rounds
        room = shard_capacity // config.segment_steps // 4
    tick_seconds = max(ROUND_SECONDS / config.segment_steps, cost.seconds)
    seconds_each = cost.cpu_seconds if cost.waits else cost.seconds
    return max(1, int(min(usual, room, tick_seconds / seconds_each if seconds_each else usual)))


def _slots(
    config: Config, spec: Spec, node: Node, cuda: bool, cost: StepCost, has_learner: bool
) -> list[tuple[int, bool]]:
    """The workers that a node has room for: each one's threads, and whether it uses the GPU."""
    cores = node.cpus
    threads = config.workers.threads
    slots = []
    device = config.workers.device
    if cuda and node.gpus and (device == "cuda" or (device == "auto" and spec.pixels)):
        free = max(1, int(cores) - (has_learner and cores >= MIN_CORES_TO_SPARE))
        count = free // threads if threads else math.ceil(free / (4 if spec.atari else 1))
        count = min(max(count, 1), WORKERS_PER_GPU)
        # However many cores there are, the pools share them all.
        pools = [len(part) for part in np.array_split(range(free), count)]
        slots = [(threads or (pool if spec.atari else 1), True) for pool in pools]
        cores -= sum(pool for pool, _ in slots)
    if has_learner:
        slowness = max(1, cost.cpu_seconds / COSTLY_STEP_SECONDS)
        learner_share = 1 - 1 / (1 + LEARNER_COST * config.replay.samples_per_step / slowness)
        cores -= 1 if cuda else max(1 / slowness, cores * learner_share)
    return slots + [(threads or 1, False)] * max(0, round(cores) // (threads or 1))


def _round_down(amount: float) -> float:
    """To the precision that Ray counts resources in."""
    return max(1, math.floor(amount * 10_000)) / 10_000


def _ring_steps(config: Config) -> int:
    """A short run takes no memory that it cannot fill. Each step may have a reset after it."""
    return min(config.replay.capacity, 2 * config.total_steps + SPARE_RING_STEPS)


def _place_replay(
    config: Config, spec: Spec, nodes: list[Node], cuda: bool, cost: StepCost
) -> tuple[int, float]:
    """The number of shard actors, and the bytes that replay will take."""
    replay = config.replay
    learners = config.learner.count
    if spec.frame_bytes > MAX_FRAME_BYTES:
        raise InputError(
            f"an observation takes {spec.frame_bytes:,} bytes, over {MAX_FRAME_BYTES:,}"
        )

    def too_large(need: float, room: float, where: str) -> InputError:
        return InputError(
            f"replay.capacity={replay.capacity} needs {need / 1e9:,.1f} GB of memory, "
            f"and there is room for {room / 1e9:,.1f} GB {where}"
        )

    need = _ring_steps(config) * bytes_per_step(config, spec, spec.frame_bytes)
    if cuda:
        sharers = sum(on_gpu for _, on_gpu in _slots(config, spec, nodes[0], cuda, cost, True))
        if sharers and config.workers.count:
            sharers = min(config.workers.count, WORKERS_PER_GPU)
        reserve = LEARNER_GPU_BYTES + WORKER_GPU_BYTES * sharers * (
            not _has_spare_cards(config, nodes)
        )
        room = DEVICE_FILL * max(0, nodes[0].gpu_memory - reserve) * learners
    else:
        room = DEVICE_FILL * sum(node.memory for node in nodes[:learners])
    if replay.placement == "learner" and need > room and (nodes[0].gpu_memory or not cuda):
        raise too_large(need, room, "on the learner's device")
    fits = need <= room and replay.shards in (None, learners)
    if replay.placement == "learner" or (replay.placement == "auto" and fits):
        return 0, need

    wanted = min(MAX_DEFAULT_SHARDS, max(len(nodes), 4 if cuda else 1))
    shards = replay.shards or math.ceil(wanted / learners) * learners
    compression = ATARI_COMPRESSION if spec.atari else 1
    need = _ring_steps(config) * bytes_per_step(config, spec, spec.frame_bytes / compression)
    used = nodes[:shards]  # shards are dealt out in turn, so the fullest node sets the limit
    room = min(
        node.memory * shards / len(range(i, shards, len(used))) for i, node in enumerate(used)
    )
    if need > room:
        raise too_large(need, room, f"on {len(used)} node(s)")
    return shards, need
