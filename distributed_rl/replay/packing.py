"""LZ4 for frames. A packed frame is a `bytes` object, and an array of them has dtype object.

Each is a block of LZ4's frame format, so any choice of them, joined, unpacks in one call.
"""

import lz4.block
import lz4.frame
import numpy as np

from distributed_rl.envs.spec import Spec

_STORED_RAW = 1 << 31  # the format's flag, in a block's size, for "not compressed"
_END_MARK = bytes(4)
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
    header = lz4.frame.compress_begin(
        lz4.frame.create_compression_context(),
        source_size=frames.size * spec.frame_bytes,
        block_size=next(code for size, code in _BLOCK_LIMITS.items() if size >= spec.frame_bytes),
        block_linked=False,
    )
    stream = b"".join([header, *frames.ravel().tolist(), _END_MARK])
    data = lz4.frame.decompress(stream, return_bytearray=True)
    return np.frombuffer(data, spec.dtype).reshape(*frames.shape, *spec.frame_shape)


def to_arrays(packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Packed frames as plain arrays, for a file: all their bytes, and the size of each."""
    blocks = packed.ravel().tolist()
    sizes = np.array([len(block) for block in blocks], np.int32).reshape(packed.shape)
    return np.frombuffer(b"".join(blocks), np.uint8), sizes


def from_arrays(data: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The inverse of `to_arrays`."""
    joined, ends = data.tobytes(), np.cumsum(sizes).tolist()
    blocks = [joined[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    return np.array(blocks, object).reshape(sizes.shape)


def _block(frame: memoryview) -> bytes:
    data = lz4.block.compress(frame, store_size=False)
    if len(data) >= len(frame):
        return (len(frame) | _STORED_RAW).to_bytes(4, "little") + frame
    return len(data).to_bytes(4, "little") + data
