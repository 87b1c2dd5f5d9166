"""Finds out whether torch can use a GPU, by running a kernel on it."""

from typing import NamedTuple

import torch

from distributed_rl.errors import one_line


class GpuCheck(NamedTuple):
    memory: float = 0.0
    free_memory: float = 0.0
    problem: str | None = None
    """Why torch cannot use it."""


def check_gpu() -> GpuCheck:
    """Call it outside the driver: the process keeps part of the GPU's memory until it ends.

    `torch.cuda.is_available` is true even for a GPU that this build has no kernels for.
    """
    try:
        torch.ones(1, device="cuda").add(1).item()
        free, total = torch.cuda.mem_get_info()
    except (AssertionError, RuntimeError) as error:
        cause = one_line(error).partition(" CUDA kernel errors")[0].partition(" Search for")[0]
        return GpuCheck(problem=f"torch {torch.__version__} cannot use the GPU ({cause:.200})")
    return GpuCheck(total, free)
