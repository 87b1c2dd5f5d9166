"""Captures a function as one CUDA graph, which removes the cost of launching its kernels."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

WARM_UP_CALLS = 3


@contextlib.contextmanager
def undone(state: Sequence[Tensor]) -> Iterator[None]:
    """Puts every tensor's values back, in place, when the block ends."""
    saved = [tensor.detach().clone() for tensor in state]
    yield
    for tensor, values in zip(state, saved, strict=True):
        tensor.detach().copy_(values)


class Captured:
    """Calling it replays `function`, and returns the same output tensor, refilled.

    A graph holds addresses, not tensors. So `function` may read only tensors that it makes itself
    or that stay alive and are changed in place. `state` lists those that it changes.
    """

    def __init__(self, function: Callable[[], Tensor], state: Sequence[Tensor]) -> None:
        self._function = function  # keeps alive everything in its closure
        stream = torch.cuda.Stream()
        with undone(state):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(WARM_UP_CALLS):
                    function()
            torch.cuda.current_stream().wait_stream(stream)
        self._graph = torch.cuda.CUDAGraph()
        # thread_local: NCCL's watchdog thread may go on making CUDA calls during the capture.
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._output = function()

    def __call__(self) -> Tensor:
        self._graph.replay()
        return self._output
