"""A CUDA graph is used only once it has done what the eager function does, on this very GPU.

A wrong graph raises nothing: it runs at full speed, and learns nothing.
"""

import gc
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from distributed_rl.agent.graph import Captured, undone
from distributed_rl.errors import one_line

Function = Callable[[], Tensor]

TRIALS = 3  # with a head that starts at zero, the first update leaves the trunk as it was
TOLERANCE = 0.25  # of what a call changes
NOISE_TOLERANCE = 4  # times what two replays differ by, since a GPU sums in no fixed order


def captured_if_right(
    function: Function, state: Sequence[Tensor], on_all_ranks: Callable[[bool], bool] = bool
) -> tuple[Function, str | None]:
    """The graph of `function`, or else `function` itself and why.

    `state` and the random generators are left as they were.
    Ranks that exchange gradients must choose alike: `on_all_ranks` says if all agree on a truth.
    """
    device = state[0].device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        return _choose(function, state, on_all_ranks)


def _choose(
    function: Function, state: Sequence[Tensor], on_all_ranks: Callable[[bool], bool]
) -> tuple[Function, str | None]:
    captured = function
    problem = None
    gc.collect()  # an older graph that was freed during the capture would break it
    try:
        captured = Captured(function, state)
    except RuntimeError as error:
        problem = f"it cannot be captured ({one_line(error):.200}, at {_place(error)})"
    if on_all_ranks(not problem):
        if not _agree(function, captured, state):
            problem = "its captured form gives other results, as if it depended on Python's state"
        if on_all_ranks(not problem):
            return captured, None
    return function, problem or "another learner's graph failed"


def _agree(eager: Function, captured: Function, state: Sequence[Tensor]) -> bool:
    """Each trial starts both from one state, so that rounding cannot grow."""
    device = state[0].device
    verdicts = []

    def outcome(function: Function, seed: int) -> list[Tensor]:
        torch.manual_seed(seed)
        with undone(state):
            return [tensor.detach().clone() for tensor in (function(), *state)]

    with undone(state):
        gc.collect()
        for seed in range(TRIALS):
            expected = outcome(eager, seed)
            # What a graph reads of memory that has been freed is now NaN.
            litter = [torch.full((4**n,), torch.nan, device=device) for n in [*range(11)] * 4]
            actual = outcome(captured, seed)
            again = outcome(captured, seed)
            verdicts += [tensor.isnan().all() for tensor in litter]
            before = [torch.zeros_like(expected[0]), *state]
            verdicts += map(_is_close, actual, expected, again, before)
            for tensor, values in zip(state, expected[1:], strict=True):
                tensor.detach().copy_(values)
    return bool(torch.stack(verdicts).all())


def _is_close(actual: Tensor, expected: Tensor, again: Tensor, before: Tensor) -> Tensor:
    change = _gaps(expected, before.detach()).nan_to_num(0, 0, 0).norm()
    noise = _gaps(actual, again).norm()
    return _gaps(actual, expected).norm() <= TOLERANCE * change + NOISE_TOLERANCE * noise + 1e-6


def _gaps(one: Tensor, other: Tensor) -> Tensor:
    """−∞ marks an illegal action, and NaN a metric that an objective does not have."""
    is_same = (one == other) | (one.isnan() & other.isnan())
    return torch.where(is_same, 0, one.double() - other.double())


def _place(error: Exception) -> str:
    """The last line of the traceback that is not torch's."""
    frames = traceback.extract_tb(error.__traceback__)
    last = [frame for frame in frames if not frame.filename.startswith(torch.__path__[0])][-1]
    return f"{Path(last.filename).name}:{last.lineno}"
