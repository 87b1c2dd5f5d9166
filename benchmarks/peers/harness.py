"""What the peers' scripts share: flags, the clock, the result line and a private Ray."""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

CORES = len(os.sched_getaffinity(0))
WARM_UP_ROUNDS = 2
WARM_UP_SECONDS = 1.0

Settings = dict[str, Any]
Counts = tuple[int, int]  # steps and updates so far


def parse_flags(description: str | None) -> argparse.Namespace:
    """Read the flags that every training script takes."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--game", default="pong", help="a ROM id, or a Gymnasium id (Name-v1)")
    parser.add_argument("--batch_size", type=int, default=256)
    parser.add_argument("--samples_per_step", type=float, default=8)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--tune", type=json.loads, default={}, help='settings to override: {"compile": false}'
    )
    flags = parser.parse_args()
    flags.atari = "-v" not in flags.game
    if min(flags.batch_size, flags.samples_per_step, flags.seconds) <= 0:
        parser.error("--batch_size, --samples_per_step and --seconds must be positive")
    return flags


def updates_per_round(flags: argparse.Namespace, steps: int) -> int:
    """How many updates go with `steps` steps. The result line gives the ratio really run."""
    return max(1, round(steps * flags.samples_per_step / flags.batch_size))


def measure(run_round: Callable[[], Counts], flags: argparse.Namespace) -> dict[str, float]:
    """Time whole rounds of acting and learning, once replay is warm and compilation is over."""
    while run_round()[1] == 0:
        pass
    for _ in range(WARM_UP_ROUNDS):
        run_round()
    (steps_before, updates_before), _ = _run_for(run_round, WARM_UP_SECONDS)
    (steps_after, updates_after), elapsed = _run_for(run_round, flags.seconds)
    steps, updates = steps_after - steps_before, updates_after - updates_before
    return {
        "steps_per_second": steps / elapsed,
        "updates_per_second": updates / elapsed,
        "samples_per_step": updates * flags.batch_size / steps,
    }


def _run_for(run_round: Callable[[], Counts], seconds: float) -> tuple[Counts, float]:
    # Each round reads actions back from the device, so at most one round's updates are queued
    # on a GPU, and as many at the start as at the end.
    start = time.perf_counter()
    while True:
        counts = run_round()
        elapsed = time.perf_counter() - start
        if elapsed >= seconds:
            return counts, elapsed


def report(name: str, package: str, figures: dict[str, Any], settings: Settings) -> None:
    """Print the result as one line of JSON."""
    result = {"name": name, "version": version(package), **figures, "settings": settings}
    print(json.dumps(result), flush=True)


@contextmanager
def private_ray() -> Iterator[None]:
    """Run a Ray of our own that talks to loopback alone. Enter this before importing Ray."""
    with tempfile.TemporaryDirectory() as home:
        # Without this file in the home folder, a head node queries the cloud metadata addresses.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            HOME=home,
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
            RAY_USAGE_STATS_ENABLED="0",
        )
        import ray

        ray.init(
            address="local",
            num_cpus=CORES,
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=2**30,
        )
        try:
            yield
        finally:
            ray.shutdown()
