"""A real Ray cluster of several nodes on this machine, and `drl train` as a process to disturb.

Everything listens on loopback alone, and nothing is sent to any other host.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from distributed_rl import ray_private, ray_session
from distributed_rl.ray_session import ray
from distributed_rl.runs.folder import Row, RunFolder

REPOSITORY = Path(__file__).parents[1]
CARTPOLE = (
    *("--games=CartPole-v1", "--network.hidden=128", "--learner.batch_size=128"),
    *("--learner.lr=1e-3", "--learner.target_period_updates=100", "--workers.envs=8"),
    *("--exploration.anneal_steps=20000", "--replay.capacity=100000", "--replay.min_steps=1000"),
    *("--eval.period_steps=null", "--total_steps=5e7"),
)


class LocalCluster:
    """The head has no CPUs, so the driver is alone there."""

    def __init__(self, nodes: Any, home: Path) -> None:
        self.nodes, self.home = nodes, home

    def add_node(self, cpus: int, **options: Any) -> Any:
        options |= {"num_cpus": cpus, "memory": 4 * 2**30, "dashboard_agent_listen_port": 0}
        for _ in range(10):
            try:
                return self.nodes.add_node(**options)
            except Exception as error:  # on a busy machine a node gives up on its slow agents
                if "timed out during startup" not in str(error):
                    raise
        raise RuntimeError("a node timed out during start-up, ten times")

    def actors(self, kind: str, node: Any = None) -> list[psutil.Process]:
        """The live processes of this cluster that are a worker, a shard or a learner."""
        found = []
        for each in [node] if node else self.nodes.list_all_nodes():
            for child in psutil.Process(each.all_processes["raylet"][0].process.pid).children():
                with contextlib.suppress(psutil.Error):
                    if "".join(child.cmdline()).startswith(f"ray::{kind.title()}"):
                        found.append(child)
        return sorted(found, key=lambda process: process.pid)

    def kill_node(self, node: Any) -> None:
        """With no warning, as a preemption would."""
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        for process in [raylet, *raylet.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.nodes.remove_node(node, allow_graceful=False)

    @contextlib.contextmanager
    def train(self, run_dir: Path, *arguments: str) -> Iterator["Driver"]:
        driver = Driver(run_dir, f"--address={self.nodes.address}", *arguments)
        try:
            yield driver
        finally:
            driver.stop(signal.SIGKILL)


class Driver:
    def __init__(self, run_dir: Path, *arguments: str) -> None:
        self.folder, self._log = RunFolder(run_dir), run_dir.with_suffix(".log")
        quick = ("--log_period_seconds=0.25", "--wandb.mode=disabled", f"--run_dir={run_dir}")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "distributed_rl", "train", *quick, *arguments],
                stdout=log,
                stderr=log,
                cwd=REPOSITORY,
                preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # under nohup too
            )

    @property
    def log(self) -> str:
        return self._log.read_text()

    @property
    def row(self) -> Row:
        """The latest metrics, with 0 for any not yet seen."""
        return _Zeros(self.folder.last_row())

    def until(self, condition: Callable[[], object], seconds: float = 600) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the run ended or stuck at {self.row}:\n{self.log}")
            time.sleep(0.1)

    def until_learning(self, **metrics: float) -> None:
        """Waits for metrics (`_` for `/`) to reach these values, and then for further updates."""
        wanted = {name.replace("_", "/"): value for name, value in metrics.items()}
        self.until(lambda: all(self.row[name] >= value for name, value in wanted.items()))
        updates = self.row["updates"]
        self.until(lambda: self.row["updates"] > updates)

    def stop(self, number: int = signal.SIGTERM) -> int:
        self.process.send_signal(number)
        return self.process.wait(240)


class _Zeros(dict):
    def __missing__(self, key: str) -> int:
        return 0


@contextlib.contextmanager
def private_home() -> Iterator[Path]:
    """A scratch home, and settings under which any Ray that is started stays on this machine."""
    with contextlib.ExitStack() as stack:
        home = Path(tempfile.mkdtemp(prefix="drl", dir="/tmp"))  # short, for Ray's socket paths
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        # With this file there, Ray does not ask the cloud metadata addresses where it is running.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        environment = ray_session.LOCAL_ENVIRONMENT | {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        stack.enter_context(mock.patch.dict(os.environ, environment))
        stack.enter_context(ray_private.on_loopback())
        stack.enter_context(ray_private.asking_for_token())
        ray_session.ensure_token()
        ray._raylet.AuthenticationTokenLoader.instance().reset_cache()  # of an earlier home
        yield home


@contextlib.contextmanager
def local_cluster(*cpus: int, job_server: bool = False) -> Iterator[LocalCluster]:
    """A head, and a further node for each number of CPUs."""
    from ray.cluster_utils import Cluster

    with private_home() as home, contextlib.ExitStack() as stack:
        if not job_server:
            stack.enter_context(ray_private.without_api_server())
        cluster = LocalCluster(Cluster(), home)
        stack.callback(cluster.nodes.shutdown)
        cluster.add_node(
            cpus=0,
            include_dashboard=job_server,
            dashboard_port=0,
            # Ray would take 20 seconds to notice that a node is gone.
            _system_config={"health_check_period_ms": 300},
        )
        for count in cpus:
            cluster.add_node(count)
        yield cluster
