"""Fast, distributed DQN for Atari and Gymnasium, on Ray."""

import importlib
from typing import Any

# Imported on first use, so that `drl --help` and baseline tasks never load torch.
_EXPORTS = {
    "Config": "config.training",
    "InputError": "errors",
    "Loss": "agent.objective",
    "Objective": "agent.objective",
    "RunError": "errors",
    "baseline": "baselines.baseline",
    "evaluate": "evaluation.evaluate",
    "export": "evaluation.export",
    "load_policy": "evaluation.policy",
    "load_replay": "runs.transitions",
    "report": "reporting.report",
    "status": "runs.status",
    "stop": "runs.status",
    "sweep": "jobs.sweep",
    "transfer": "jobs.transfer",
    "watch": "evaluation.watch",
    "train": "training.train",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)
