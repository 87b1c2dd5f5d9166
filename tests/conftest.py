import json
import logging
import os
import subprocess
import sys

import pytest
import torch

from distributed_rl.config import loading
from distributed_rl.config.training import Config

os.environ.pop("RAY_ADDRESS", None)
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
torch.set_num_threads(1)  # more only slow the tests down on a busy machine


@pytest.fixture(scope="module")
def local_ray():
    """One private Ray for a whole test file, whose runs share their actors' processes."""
    from tests.reused_actors import ray_reusing_actors  # the agent's tests run without Ray

    with ray_reusing_actors():
        yield


@pytest.fixture
def plain_logging(monkeypatch):
    """Messages go to `caplog` alone, even after a test has called the command line's `main`."""
    logger = logging.getLogger("distributed_rl")
    monkeypatch.setattr(logger, "propagate", True)
    monkeypatch.setattr(logger, "handlers", [])


@pytest.fixture
def configure():
    """`configure("classic", {"learner.lr": 1}, seed=2)` gives the settings that these stack to."""
    return lambda *sources, **settings: loading.load(Config, [*sources, settings])


@pytest.fixture
def read_back():
    """The records of each offline run file in a run folder, oldest file first, by type."""

    def read(folder):
        parts = []
        for file in folder.glob("wandb/offline-run-*/*.wandb"):
            command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", file]
            part = {"files_in": file.parent / "files"}
            for record in map(json.loads, subprocess.check_output(command).splitlines()):
                part.setdefault(record["type"], []).append(record.get(record["type"]))
            part["rows"] = [each["item"] for each in part.get("history", [])]
            part["axes"] = {m["name"]: m.get("step_metric") for m in part.get("metric", [])}
            parts.append(part)
        return sorted(parts, key=lambda part: part["files_in"].stat().st_mtime_ns)

    return read
