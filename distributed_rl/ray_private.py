"""Every name of Ray's that is not its public API, and the releases known to have them.

To admit another release, run the tests on it and widen `RELEASES` and pyproject.toml.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from distributed_rl.errors import InputError

# Ray reads this when it is imported. Under `uv run` it would upload the current folder.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
# Or Ray prints a traceback for each payload of a lost call, which we have already reported.
os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")

import ray

RELEASES = ("2.58", "2.59", "2.60", "2.61")

if ".".join(ray.__version__.split(".")[:2]) not in RELEASES:
    raise InputError(
        f"Ray {ray.__version__} is installed, and this needs one of {RELEASES[0]} to {RELEASES[-1]}"
    )

import ray._common.utils  # noqa: E402
import ray._private.state  # noqa: E402
import ray._private.utils  # noqa: E402
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy  # noqa: E402

LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, keeps Linux on loopback too
    "RAY_task_events_report_interval_ms": "0",  # only the dashboard reads task events
    "RAY_worker_niceness": "0",  # or any other program starves the run
}
# Ray sends results of up to 100 KB through the driver, and packed frames can be that small.
ACTOR_ENVIRONMENT = {"RAY_max_direct_call_object_size": "4096"}


def cpu_quota() -> int:
    return int(ray._private.utils.get_num_cpus())


def system_memory() -> int:
    """In bytes, within a container's limit."""
    return ray._common.utils.get_system_memory()


def temp_folder() -> str:
    return ray._common.utils.get_default_system_temp_dir()


def dying_with_parent() -> Callable[[], None] | None:
    """A `preexec_fn` that has the kernel end a child when we are killed, where it can."""
    is_possible = sys.platform == "linux" and ray._private.utils.detect_fate_sharing_support()
    return ray._private.utils.set_kill_on_parent_death_linux if is_possible else None


def without_error_listener() -> contextlib.AbstractContextManager:
    """Around `ray.init`. The listener would print each actor's death on standard output."""
    return mock.patch("ray._private.worker.listen_error_messages")


def on_loopback() -> contextlib.AbstractContextManager:
    """Around a node's start, in a process that imported Ray without `LOCAL_ENVIRONMENT`."""
    return mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)


def without_api_server() -> contextlib.AbstractContextManager:
    """That process, started even with the dashboard off, queries the cloud metadata addresses."""
    return mock.patch("ray._private.node.Node.start_api_server")


def without_monitors() -> contextlib.AbstractContextManager:
    """One process forwards logs and one adds nodes. A local Ray needs neither, and both poll."""
    idle = mock.DEFAULT
    return mock.patch.multiple("ray._private.node.Node", start_log_monitor=idle, start_monitor=idle)


def starting_processes_by(
    popen: Callable[..., subprocess.Popen[Any]],
) -> contextlib.AbstractContextManager:
    return mock.patch("ray._private.services.ConsolePopen", popen)


@contextlib.contextmanager
def asking_for_token() -> Iterator[None]:
    """Ray's default from 2.61 on, here and in our children, unless the user has chosen a mode."""
    if "RAY_AUTH_MODE" in os.environ:
        yield
        return
    os.environ["RAY_AUTH_MODE"] = "token"
    ray._config.initialize("")  # reads the environment again
    try:
        yield
    finally:
        os.environ.pop("RAY_AUTH_MODE", None)
        ray._config.initialize("")


def mismatch(error: Exception) -> str | None:
    """In one line, if `ray.init` raised `error` because the cluster runs another Ray or Python."""
    versions = re.findall(r"Ray: (\S+)\s+Python: (\S+)", str(error))
    if len(versions) != 2:
        return None
    theirs, ours = (f"Ray {release} on Python {python}" for release, python in versions)
    return f"it runs {theirs}, and this is {ours}; both must be the same"


def near(node: str) -> NodeAffinitySchedulingStrategy:
    """On that node if it has room now, and otherwise on any."""
    return NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)


def actors_are_starting() -> bool:
    """Whether any actor of this run has found room, and is still importing its code."""
    job = ray.JobID.from_hex(ray.get_runtime_context().get_job_id())
    waiting = ray._private.state.actors(job_id=job, actor_state_name="PENDING_CREATION")
    return any(actor["Address"]["Port"] for actor in waiting.values())


def autoscaler_limits() -> dict[str, int] | None:
    """The most of each resource that the cluster may grow to, if its autoscaler has said."""
    return ray._private.state.state.get_max_resources_from_cluster_config()


def autoscaler_is_launching() -> bool:
    """Whether an autoscaler, of version 2 or 1, is trying to add a node."""
    from ray.autoscaler.v2.sdk import get_cluster_status
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.experimental.internal_kv import _internal_kv_get

    if is_autoscaler_v2():
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        return bool(status.pending_launches or status.pending_nodes or status.failed_launches)
    report = json.loads(_internal_kv_get("__autoscaling_status") or "{}").get("autoscaler_report")
    return bool(report and (report["pending_launches"] or report["pending_nodes"]))
