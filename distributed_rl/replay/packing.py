"""LZ4 for frames. A packed frame is a `bytes` object, and an array of them has dtype object.

Each is a block of LZ4's frame format, so any choice of them, joined, unpacks in one call.
"""

import dataclasses
import math
from collections.abc import Sequence

import lz4.block
import lz4.frame
import numpy as np

from distributed_rl.envs.spec import Spec

_STORED_RAW = 1 << 31  # the format's flag, in a block's size, for "not compressed"
_END_MARK = bytes(4)
_CACHE_BYTES = 1 << 20  # unpacked at once, so that they are still in a core's cache when copied
_BLOCK_LIMITS = {
    1 << 16: lz4.frame.BLOCKSIZE_MAX64KB,
    1 << 18: lz4.frame.BLOCKSIZE_MAX256KB,
    1 << 20: lz4.frame.BLOCKSIZE_MAX1MB,
    1 << 22: lz4.frame.BLOCKSIZE_MAX4MB,
}
MAX_FRAME_BYTES = max(_BLOCK_LIMITS)


def is_packed(frames: np.ndarray) -> bool:
    return frames.dtype == object


def pack(frames: np.ndarray, spec: Spec) -> np.ndarray:
    """[..., *frame_shape] to [...] of bytes. Vectors are too small to gain, and stay as is."""
    if is_packed(frames) or not spec.pixels:
        return frames
    rows = np.ascontiguousarray(frames).reshape(-1, spec.frame_bytes)
    packed = np.array([_block(row.data) for row in rows], object)
    return packed.reshape(frames.shape[: -len(spec.frame_shape)])


def unpack(frames: np.ndarray, spec: Spec) -> np.ndarray:
    """The inverse of `pack`."""
    if not is_packed(frames):
        return frames
    data = _unpacked(frames.ravel().tolist(), frames.size, spec)
    return data.reshape(*frames.shape, *spec.frame_shape)


@dataclasses.dataclass(frozen=True)
class PackedRows:
    """Rows of packed frames in one buffer, which passes between processes with no copy."""

    data: np.ndarray
    edges: np.ndarray
    """[rows + 1]: where in `data` each row begins, and where the last one ends."""
    frames: tuple[int, ...]
    """The shape of a row, in frames."""
    spec: Spec

    @staticmethod
    def of(packed: np.ndarray, spec: Spec) -> "PackedRows":
        data, sizes = to_arrays(packed)
        ends = sizes.reshape(len(sizes), -1).sum(1).cumsum()
        return PackedRows(data, np.concatenate([[0], ends]), packed.shape[1:], spec)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.frames, *self.spec.frame_shape

    @property
    def dtype(self) -> np.dtype:
        return self.spec.dtype

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, rows: slice) -> "PackedRows":
        return PackedRows(self.data, self.edges[rows.start : rows.stop + 1], self.frames, self.spec)

    def unpack_into(self, out: np.ndarray) -> None:
        """It lets go of the GIL for nearly all of its time."""
        step = max(1, _CACHE_BYTES // (math.prod(self.frames) * self.spec.frame_bytes))
        for first in range(0, len(self), step):
            out[first : first + step] = unpack_rows([self[first : first + step]])


def unpack_rows(pieces: Sequence[PackedRows]) -> np.ndarray:
    """All of them, joined."""
    blocks = [piece.data[piece.edges[0] : piece.edges[-1]].data for piece in pieces]
    count = sum(map(len, pieces)) * math.prod(pieces[0].frames)
    return _unpacked(blocks, count, pieces[0].spec).reshape(-1, *pieces[0].shape[1:])


def to_arrays(packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Packed frames as plain arrays, for a file: all their bytes, and the size of each."""
    blocks = packed.ravel().tolist()
    sizes = np.fromiter(map(len, blocks), np.int32, len(blocks)).reshape(packed.shape)
    return np.frombuffer(b"".join(blocks), np.uint8), sizes


def from_arrays(data: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The inverse of `to_arrays`."""
    joined = data.tobytes()
    ends = np.cumsum(sizes).tolist()
    blocks = [joined[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    return np.array(blocks, object).reshape(sizes.shape)


def _unpacked(blocks: Sequence[bytes | memoryview], count: int, spec: Spec) -> np.ndarray:
    """The `count` frames of the blocks, flat."""
    header = lz4.frame.compress_begin(
        lz4.frame.create_compression_context(),
        source_size=count * spec.frame_bytes,
        block_size=next(code for size, code in _BLOCK_LIMITS.items() if size >= spec.frame_bytes),
        block_linked=False,
    )
    data = lz4.frame.decompress(b"".join([header, *blocks, _END_MARK]), return_bytearray=True)
    return np.frombuffer(data, spec.dtype)


def _block(frame: memoryview) -> bytes:
    data = lz4.block.compress(frame, store_size=False)
    if len(data) >= len(frame):
        return (len(frame) | _STORED_RAW).to_bytes(4, "little") + frame
    return len(data).to_bytes(4, "little") + data
