"""Turns what shard actors have drawn into batches on the learner's device.

A GPU learns from a batch faster than one thread unpacks it. So threads unpack the next ones into
pinned memory, and a stream of its own copies them, while the GPU is at work.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from distributed_rl.replay.batch import Rows, take
from distributed_rl.replay.packing import PackedRows, unpack_rows

THREADS = 4
BATCHES_AHEAD = 3


class Feeder:
    def __init__(self, batch_size: int, device: torch.device, ahead: bool = False) -> None:
        """With `ahead`, it uses threads on a CPU too."""
        self._batch_size = batch_size
        is_gpu = device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if is_gpu else None
        self._pool = ThreadPoolExecutor(THREADS, "unpack") if is_gpu or ahead else None

    def deal(self, parts: Sequence[Rows]) -> tuple[Iterator[Rows], np.ndarray]:
        """The batches, and for each of their rows in turn, the part that it is from.

        Each part is in random order already, so a batch takes a run of rows from each.
        """
        sources = np.repeat(np.arange(len(parts)), [len(part.key) for part in parts])
        sources = np.sort(sources[torch.randperm(len(sources))].reshape(-1, self._batch_size))
        counts = np.array([np.bincount(row, minlength=len(parts)) for row in sources])
        ends = counts.cumsum(0)
        pieces = (
            [take(part, slice(a, b)) for part, a, b in zip(parts, starts, stops, strict=True)]
            for starts, stops in zip((ends - counts).tolist(), ends.tolist(), strict=True)
        )
        return self._ahead(pieces) if self._pool else map(_joined, pieces), sources.ravel()

    def _ahead(self, pieces: Iterator[list[Rows]]) -> Iterator[Rows]:
        under_way: collections.deque[Callable[[], Rows]] = collections.deque()
        for each in pieces:
            under_way.append(self._start(each))
            if len(under_way) > BATCHES_AHEAD:
                yield under_way.popleft()()
        while under_way:
            yield under_way.popleft()()

    def _start(self, pieces: list[Rows]) -> Callable[[], Rows]:
        """Returns what waits for the batch."""
        assert self._pool is not None
        fields = []
        unpacking = []
        for arrays in zip(*pieces, strict=True):
            shape = (self._batch_size, *arrays[0].shape[1:])
            dtype = _torch_dtype(arrays[0].dtype)
            fields.append(torch.empty(shape, dtype=dtype, pin_memory=self._stream is not None))
            if isinstance(arrays[0], PackedRows):
                unpacking.append(self._pool.submit(_unpack, arrays, fields[-1]))
            else:
                np.concatenate(arrays, out=fields[-1].numpy())
        copy = _later_copy(fields, self._stream) if self._stream is not None else lambda: fields

        def finish() -> Rows:
            for each in unpacking:
                each.result()
            return pieces[0]._make(copy())

        return finish


def _joined(pieces: list[Rows]) -> Rows:
    """For a CPU, whose cores are all at work already."""
    fields = (
        unpack_rows(arrays) if isinstance(arrays[0], PackedRows) else np.concatenate(arrays)
        for arrays in zip(*pieces, strict=True)
    )
    return pieces[0]._make(map(torch.from_numpy, fields))


def _later_copy(pinned: list[Tensor], stream: torch.cuda.Stream) -> Callable[[], list[Tensor]]:
    """Takes the GPU's memory now, so that the copy need wait for no update that is queued later."""
    on_gpu = [torch.empty(field.shape, dtype=field.dtype, device=stream.device) for field in pinned]
    is_free = torch.cuda.current_stream().record_event()

    def copy() -> list[Tensor]:
        stream.wait_event(is_free)
        with torch.cuda.stream(stream):
            for target, source in zip(on_gpu, pinned, strict=True):
                target.copy_(source, non_blocking=True)
        torch.cuda.current_stream().wait_stream(stream)
        return on_gpu

    return copy


def _unpack(pieces: Sequence[PackedRows], out: Tensor) -> None:
    for piece, rows in zip(pieces, out.split([len(piece) for piece in pieces]), strict=True):
        piece.unpack_into(rows.numpy())


@functools.cache
def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)
