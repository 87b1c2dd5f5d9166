"""Captures a function as one CUDA graph, which removes the cost of launching its kernels."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

WARM_UP_CALLS = 2


@contextlib.contextmanager
def undone(state: Sequence[Tensor]) -> Iterator[None]:
    """Puts every tensor's values back, in place, when the block ends."""
    saved = [tensor.detach().clone() for tensor in state]
    try:
        yield
    finally:
        for tensor, values in zip(state, saved, strict=True):
            tensor.detach().copy_(values)


def wait_for_gpu() -> None:
    """Asleep. Torch's own waits spin, and take a core from the emulators."""
    done = torch.cuda.Event(blocking=True)
    done.record()
    done.synchronize()


class Captured:
    """Calling it replays `function`, and returns the same output tensor, refilled.

    A graph holds addresses, not tensors. So `function` may read only tensors that it makes itself
    or that stay alive and are changed in place. `state` lists those that it changes.
    """

    def __init__(self, function: Callable[[], Tensor], state: Sequence[Tensor]) -> None:
        """Raises `RuntimeError` if the function cannot be captured."""
        self._function = function  # keeps alive everything in its closure
        self._graph = torch.cuda.CUDAGraph()
        with undone(state), _side_stream():
            for _ in range(WARM_UP_CALLS):
                function()
            with _refusing_to_wait():
                function()
        try:
            self._output = _capture(self._graph, function)
        except RuntimeError as error:
            # Until a capture ends well, torch takes every random draw for part of the failed one.
            _capture(torch.cuda.CUDAGraph(), lambda: torch.zeros(1, device="cuda"))
            raise error.__context__ or error from None  # the first error names the cause

    def __call__(self) -> Tensor:
        self._graph.replay()
        return self._output


def _capture(graph: torch.cuda.CUDAGraph, function: Callable[[], Tensor]) -> Tensor:
    # Ours is the outer stream, since a failed `torch.cuda.graph` leaves its own in place.
    # thread_local: NCCL's watchdog thread may go on making CUDA calls during the capture.
    with _side_stream() as stream:  # noqa: SIM117
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            return function()


@contextlib.contextmanager
def _side_stream() -> Iterator[torch.cuda.Stream]:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            yield stream
    finally:
        torch.cuda.synchronize()


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Waiting for the GPU is what most often breaks a capture. Here it raises, and says where."""
    with warnings.catch_warnings(action="ignore"):  # that it may miss some waits
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
