"""The Ray actors: thin hosts around the plain worker, shard and learner."""

import datetime
import os
import random
import socket
import time
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import psutil
import ray
import torch

from distributed_rl.agent.learner import Learner, LearnerReport
from distributed_rl.agent.network import Weights
from distributed_rl.agent.worker import Unfinished, Worker, WorkerReport
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.replay.batch import Rows, to_numpy
from distributed_rl.replay.segments import Segments
from distributed_rl.replay.sequences import shard_for
from distributed_rl.replay.shard import Shard, ShardStatus
from distributed_rl.runs.saved_replay import Priorities
from distributed_rl.runs.storage import Snapshot
from distributed_rl.training.cores import FreeCores
from distributed_rl.training.gpus import take_own_gpu
from distributed_rl.training.layout import Layout, WorkerPlan

WITH_PAYLOAD = {"collect", "sample", "train_on", "weights", "snapshot", "priorities"}
"""The methods with two results. The second is large, and the driver only passes it on."""
ANSWER_SECONDS = 1  # a slow worker answers this often, so that it is not taken for dead


class Host:
    """Its constructor does nothing, so that an answer to any call means "placed"."""

    def call(self, method: str, *arguments: Any) -> tuple[float, Any]:
        """The seconds that the method took, and its result."""
        started = time.perf_counter()
        result = getattr(self, method)(*arguments)
        return time.perf_counter() - started, result

    @ray.method(num_returns=2)
    def call_with_payload(self, method: str, *arguments: Any) -> tuple[tuple[float, Any], Any]:
        seconds, (result, payload) = self.call(method, *arguments)
        return (seconds, result), payload

    def locate(self) -> str:
        return ray.get_runtime_context().get_node_id()


class WorkerActor(Host):
    def build(
        self,
        config: Config,
        spec: Spec,
        plan: WorkerPlan,
        seed: np.random.SeedSequence,
        packed: bool,
        registrations: dict[str, Any],
    ) -> None:
        gymnasium.registry.update(registrations)
        device = _prepare(config, seed, cuda=plan.gpus > 0)
        self._worker = Worker(
            config, spec, plan.games, seed, device, plan.threads, packed, plan.overlap
        )

    def collect(
        self, epsilon: np.ndarray, max_steps: int, version: int, weights: Weights | None
    ) -> tuple[WorkerReport, Segments] | tuple[Unfinished, None]:
        self._worker.load(version, weights)
        unfinished = self._worker.play(epsilon, ANSWER_SECONDS)
        if unfinished:
            return unfinished, None
        return self._worker.collect(epsilon, max_steps, version, None)


class _ShardHost(Host):
    _shard: Shard

    def add(self, segments: Segments, numbers: Sequence[int] | None = None) -> ShardStatus:
        return self._shard.add(segments, numbers)

    restore = add  # of saved segments, which the driver does not count as new steps

    def priorities(self) -> tuple[None, Priorities]:
        return None, self._shard.numbered_priorities()


class ShardActor(_ShardHost):
    def build(
        self, config: Config, spec: Spec, capacity: int, seed: np.random.SeedSequence
    ) -> None:
        self._shard = shard_for(
            config, spec, capacity, _prepare(config, seed, cuda=False), packed=True
        )

    def sample(self, count: int, share: float) -> tuple[None, Rows]:
        return None, to_numpy(self._shard.sample(count, share, shuffled=True))

    def set_errors(self, errors: list[tuple], part: int) -> ShardStatus:
        return self._shard.set_late_errors(errors[part])


class LearnerActor(_ShardHost):
    def listen(self) -> tuple[str, int]:
        """On rank 0: where the ranks meet. Left to itself, torch listens on every interface."""
        host = ray.util.get_node_ip_address()
        server = socket.create_server((host, 0))
        port = server.getsockname()[1]
        self._store = torch.distributed.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
        )
        return host, port

    def build(
        self,
        config: Config,
        spec: Spec,
        layout: Layout,
        seed: np.random.SeedSequence,
        rank: int,
        meeting_point: tuple[str, int] | None,
        snapshot: Snapshot,
    ) -> None:
        device = _prepare(config, seed, layout.cuda)
        if meeting_point:
            _choose_gloo_interface()
            torch.distributed.init_process_group(
                "nccl" if layout.cuda else "gloo",
                store=torch.distributed.TCPStore(*meeting_point),
                rank=rank,
                world_size=config.learner.count,
                timeout=datetime.timedelta(seconds=config.cluster.call_timeout_seconds),
            )
        self._learner = Learner(config, spec, device)
        self._learner.updates = snapshot.updates
        self._free_cores = None if config.deterministic else FreeCores()
        if not layout.shard_actors:
            self._shard = shard_for(config, spec, layout.shard_capacity, device)
            self._learner.shard = self._shard
        if snapshot.network is not None:
            self._learner.load(snapshot.network, snapshot.training_state)

    def train(self, threads: int, updates: int) -> LearnerReport:
        self._use(threads)
        return self._learner.train(updates)

    def train_on(self, threads: int, *parts: Rows) -> tuple[LearnerReport, list[tuple]]:
        self._use(threads)
        return self._learner.train_on(parts)

    def weights(self) -> tuple[int, Weights]:
        return self._learner.updates, self._learner.weights()

    def snapshot(self) -> tuple[None, Snapshot]:
        return None, Snapshot(self._learner.updates, *self._learner.state())

    def _use(self, threads: int) -> None:
        if self._free_cores:
            threads = min(threads, self._free_cores.count())
        if threads != torch.get_num_threads():  # a change empties torch's cache of kernels
            torch.set_num_threads(threads)


BY_KIND = {"worker": WorkerActor, "shard": ShardActor, "learner": LearnerActor}


def _prepare(config: Config, seed: np.random.SeedSequence, cuda: bool) -> torch.device:
    for set_seed in torch.manual_seed, np.random.seed, random.seed:  # a user's code may use any
        set_seed(int(seed.generate_state(1)[0]))
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Adam's averages for idle units decay into slow denormals
    torch.backends.cudnn.benchmark = not config.deterministic
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    return take_own_gpu() if cuda else torch.device("cpu")


def _choose_gloo_interface() -> None:
    """Ray's own. Gloo would take the host name's, which on Debian and Ubuntu is loopback."""
    ours = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == ours for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
