"""Runs each contestant in a process of its own, and reads its last line as JSON."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from distributed_rl.training.ray_fleet import ENVIRONMENT

ROOT = Path(__file__).parents[1]
PEERS_PYTHON = ROOT / ".venv-peers/bin/python"
CORES = sorted(os.sched_getaffinity(0))
# Peers gain from our allocator settings as we do, so they get them too.
ALLOCATOR = {name: value for name, value in ENVIRONMENT.items() if name.startswith("MALLOC")}


def start(*command: Any) -> subprocess.Popen:
    environment = os.environ | ALLOCATOR
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(list(map(str, command)), cwd=ROOT, env=environment, text=True, **pipes)


def result(process: subprocess.Popen) -> Any:
    output, errors = process.communicate()
    if process.returncode:
        raise RuntimeError(f"{' '.join(process.args)} failed:\n{errors[-3000:]}")
    return json.loads(output.splitlines()[-1])


def ours(module: str, *arguments: Any) -> subprocess.Popen:
    return start(sys.executable, "-m", module, *arguments)


def peer(script: str, *arguments: Any) -> subprocess.Popen:
    if not PEERS_PYTHON.exists():
        raise RuntimeError("the peers are not installed: run `make peers`")
    return start(PEERS_PYTHON, ROOT / "benchmarks/peers" / script, *arguments)


def hardware() -> str:
    cpu = torch.cpu.get_capabilities()["cpu_name"] if hasattr(torch.cpu, "get_capabilities") else ""
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{len(CORES)} cores of {cpu or platform.machine()}, {gpu}, torch {torch.__version__}"
