"""A run that starts on a head alone, under Ray's own autoscaler, whose nodes are local processes.

    python -m benchmarks.autoscaler --version=2

The environments are slow, so the workers set the pace. Everything listens on loopback alone.
"""

import argparse
import collections
import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from gymnasium.envs.classic_control import CartPoleEnv
from ray.autoscaler._private.fake_multi_node import node_provider

from benchmarks.local_cluster import CARTPOLE, Driver, private_home
from distributed_rl import ray_private, ray_session
from distributed_rl.ray_session import ray

HEAD_ID = node_provider.FAKE_HEAD_NODE_ID


class SlowCartPole(CartPoleEnv):
    def step(self, action):
        time.sleep(0.01)
        return super().step(action)


@contextlib.contextmanager
def autoscaling_head(home: Path, version: int) -> Iterator[str]:
    """Yields its address. It has one core, and may add two nodes like itself."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    node = {"resources": {"CPU": 1, "object_store_memory": 10**8}, "node_config": {}}
    config = {
        "cluster_name": "local",
        "max_workers": 2,
        "provider": {
            "type": "external",
            "module": f"{node_provider.__name__}.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{port}",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "auth": {},
        "file_mounts": {},
        "upscaling_speed": 1,
        "idle_timeout_minutes": 5,
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": node | {"max_workers": 0},
            "small": node | {"min_workers": 0, "max_workers": 2},
        },
    }
    for stage in (
        "initialization",
        "setup",
        "head_setup",
        "worker_setup",
        "head_start_ray",
        "worker_start_ray",
    ):
        config[f"{stage}_commands"] = []
    config["cluster_synced_files"] = []
    environment = {"AUTOSCALER_UPDATE_INTERVAL_S": "1", "RAY_FAKE_CLUSTER": "1"}
    environment["RAY_enable_autoscaler_v2"] = str(version - 1)
    if version == 2:
        config["provider"] |= {"launch_multiple": True, "head_node_id": HEAD_ID}
        environment |= {"RAY_CLOUD_INSTANCE_ID": HEAD_ID}
        environment |= {"RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID}
    (home / "nodes.yaml").write_text(json.dumps(config))
    command = f"ray start --head --block --port={port} --num-cpus=1 --include-dashboard=false"
    head = psutil.Popen(
        [*command.split(), f"--autoscaling-config={home / 'nodes.yaml'}"],
        env=os.environ | environment,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # Ray ends its whole process group when it fails
    )
    try:
        while not (home / "ray/ray_current_cluster").exists():
            assert head.poll() is None
            time.sleep(0.5)
        yield f"127.0.0.1:{port}"
    finally:
        for process in [head, *head.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def placement() -> dict[str, list[int]]:
    """For each kind of actor, how many each node has."""
    counts: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    for actor in ray._private.state.actors(actor_state_name="ALIVE").values():
        counts[actor["ActorClassName"]][actor["Address"]["NodeID"]] += 1
    return {kind: sorted(nodes.values()) for kind, nodes in counts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--version", type=int, choices=[1, 2], default=2, help="the autoscaler's")
    version = parser.parse_args().version
    with (
        private_home() as home,
        autoscaling_head(home, version) as address,
        ray_session.connect(address),
    ):
        driver = Driver(
            home / "run",
            *(*CARTPOLE, f"--address={address}", "--games=benchmarks.autoscaler:SlowCartPole"),
            *("--workers.overlap=false", "--workers.envs=2", "--replay.min_steps=200"),
            *("--replay.placement=actors", "--replay.shards=3", "--cluster.autoscale_workers=3"),
            "--checkpoint.period_minutes=0.1",
        )
        launching = []

        def is_spread() -> bool:
            launching.append(ray_private.autoscaler_is_launching())
            return placement().get("Shard") == placement().get("Worker") == [1, 1, 1]

        try:
            driver.until(is_spread)
            driver.until_learning(workers_count=3)
            found = placement()
        finally:
            driver.stop(signal.SIGTERM)
        print(driver.log)
        counts = {k: v for k, v in driver.row.items() if k.startswith("restarts/")}
        counts |= {name: driver.row[name] for name in ("global_step", "replay/size")}
        seen = {"launch_was_seen": any(launching), "limits": ray_private.autoscaler_limits()}
        print(json.dumps(found | counts | seen))


if __name__ == "__main__":
    main()
