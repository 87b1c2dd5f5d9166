"""What saving replay, snapshots and checkpoints costs a run, in CPU time.

python -m benchmarks.saving [PRESET ...] [--max_minutes=1] [--setting=value ...]

A clock cannot resolve a few percent on a shared machine, so this adds up the work itself.
"""

import argparse
import collections
import json
import tempfile
import time
from typing import Any
from unittest import mock

from benchmarks.processes import CORES
from distributed_rl.cli.flags import add_settings, given_settings
from distributed_rl.config.training import Config
from distributed_rl.runs.folder import RunFolder
from distributed_rl.training.metrics import Metrics
from distributed_rl.training.ray_fleet import RayFleet
from distributed_rl.training.train import train

QUIET = {"max_minutes": 1, "wandb.mode": "disabled", "eval.period_steps": None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*")
    add_settings(parser, Config)
    flags = parser.parse_intermixed_args()
    seconds: collections.Counter[str] = collections.Counter()
    call_storage, timed = RayFleet._call_storage, Metrics.timed

    def on_storage_thread(fleet: RayFleet, method: str, arguments: tuple) -> Any:
        began = time.thread_time()
        result = call_storage(fleet, method, arguments)
        seconds[method] += time.thread_time() - began
        return result

    def in_actor(metrics: Metrics, method: str, taken: float) -> None:
        if method in ("snapshot", "priorities"):
            seconds[method] += taken
        timed(metrics, method, taken)

    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(RayFleet, "_call_storage", on_storage_thread),
        mock.patch.object(Metrics, "timed", in_actor),
    ):
        train(*flags.presets, QUIET, given_settings(flags, Config), run_dir=scratch)
        first, *_, last = RunFolder(scratch).rows()
        pieces = RunFolder(scratch).path.glob("replay/pieces/*")
        disk_bytes = sum(piece.stat().st_size for piece in pieces)
    available = len(CORES) * (last["wall_time"] - first["wall_time"])
    result = {
        "seconds": {method: round(taken, 3) for method, taken in seconds.items()},
        "share_of_the_cores": round(seconds.total() / available, 4),
        "disk_bytes_for_each_step": round(disk_bytes / last["replay/size"]),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
