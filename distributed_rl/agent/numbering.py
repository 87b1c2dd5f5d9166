"""The compiled loops of `patches.py`. They handle integers only.

Indices are unsigned, which spares each a test for "counted from the end", and the shape of a window
comes as a tuple of offsets, so that the compiler unrolls it. That makes them three times as fast.
"""

import numba
import numpy as np
from numpy import uint32, uint64

compiled = numba.njit(nogil=True, cache=True)

EMPTY = -1
"""A free slot of a table, or a cell outside the image."""
MIXER = uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio
GRACE_IMAGES = 2  # the first images are new throughout, however much later ones repeat them
MIN_SLICE_IMAGES = 32  # fewer repeat too little of each other
MAX_THREADS: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
Offsets = tuple[uint32, ...]


def number_windows(
    images: np.ndarray, corners: np.ndarray, offsets: Offsets, most_each: float, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Gives equal windows one number, counting up from 0.

    `images` is [batch, channels, cells]. A window is the cells at a corner plus each offset, in
    every channel. Returns the numbers, [batch, corners], and the distinct windows,
    [distinct, channels, offsets]. Once there are more than `most_each` of them for each image seen
    so far, it gives up and returns none.

    Each thread takes a slice of the batch, and slices share no numbers.
    """
    numbers = np.empty((len(images), len(corners)), np.int32)
    slices = min(threads, len(images) // MIN_SLICE_IMAGES, MAX_THREADS)
    if slices < 2:
        return numbers, _number(images, corners, offsets, most_each, numbers)
    numba.set_num_threads(slices)
    edges = np.arange(slices + 1) * len(images) // slices
    windows = _number_slices(images, corners, offsets, most_each, numbers, edges)
    counts = [len(part) for part in windows]
    if not all(counts):
        return numbers, windows[0][:0]
    for part in range(1, slices):
        numbers[edges[part] : edges[part + 1]] += sum(counts[:part])
    return numbers, np.concatenate(windows)


@numba.njit(nogil=True, cache=True, parallel=True)
def _number_slices(
    images: np.ndarray,
    corners: np.ndarray,
    offsets: Offsets,
    most_each: float,
    numbers: np.ndarray,
    edges: np.ndarray,
) -> list[np.ndarray]:
    windows = [np.empty((0, 0, 0), images.dtype)] * (len(edges) - 1)
    for part in numba.prange(len(windows)):
        start = edges[part]
        end = edges[part + 1]
        windows[part] = _number(images[start:end], corners, offsets, most_each, numbers[start:end])
    return windows


@compiled
def _number(
    images: np.ndarray, corners: np.ndarray, offsets: Offsets, most_each: float, numbers: np.ndarray
) -> np.ndarray:
    """Fills in `numbers`, and returns the distinct windows.

    A hash only says where to look. Two windows share a number only after all their cells have been
    compared, so one is never taken for another.
    """
    batch, channels, cells = images.shape
    most = int(min(numbers.size, most_each * batch + len(corners)))
    windows = np.empty((most + 1, channels, len(offsets)), images.dtype)
    table = np.full(2 ** int(np.log2(most) + 1.5), EMPTY, np.int32)  # never over 71% full
    changed = np.ones(cells, np.int32)
    count = uint32(0)
    for image in range(batch):
        if image:
            _mark_changes(images[image], images[image - 1], changed)
        for place, corner in enumerate(corners):
            change = 0
            for k in range(len(offsets)):
                change |= changed[corner + offsets[k]]
            if not change:  # most windows are as in the image before
                numbers[image, place] = numbers[image - 1, place]
                continue

            digest = uint64(0)
            for channel in range(channels):
                for k in range(len(offsets)):
                    cell = images[image, channel, corner + offsets[k]]
                    windows[count, channel, k] = cell
                    digest = (digest + uint64(uint32(cell))) * MIXER
            slot = (digest >> uint64(32)) * uint64(len(table)) >> uint64(32)
            while table[slot] != EMPTY:
                other = uint32(table[slot])
                difference = 0
                for channel in range(channels):
                    for k in range(len(offsets)):
                        difference |= windows[count, channel, k] ^ windows[other, channel, k]
                if not difference:
                    break
                slot = (slot + uint64(1)) & uint64(len(table) - 1)
            else:
                table[slot] = count
                count = uint32(count + 1)
            numbers[image, place] = table[slot]
        if count > most_each * min(batch, image + 1 + GRACE_IMAGES):
            return windows[:0]
    return windows[:count]


@compiled
def _mark_changes(now: np.ndarray, before: np.ndarray, changed: np.ndarray) -> None:
    changed[:] = 0
    for channel in range(len(now)):
        for cell in range(len(changed)):
            changed[cell] |= now[channel, cell] ^ before[channel, cell]


@compiled
def list_terms(windows: np.ndarray, sums: int) -> tuple[np.ndarray, np.ndarray]:
    """For each window, [windows, taps], its rows in a table of [cells × taps], and where each
    window's list starts. Lists past the last window, up to `sums`, are empty."""
    count, taps = windows.shape
    terms = np.empty(windows.size, np.int32)
    starts = np.empty(sums + 1, np.int32)
    end = uint32(0)
    for window in range(count):
        starts[window] = end
        for tap in range(taps):
            terms[end] = windows[window, tap] * taps + tap
            end = uint32(end + (windows[window, tap] != EMPTY))
    starts[count:] = end
    return terms[:end], starts


@compiled
def transpose(terms: np.ndarray, starts: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """From the rows that each sum has, to the sums that each of `rows` rows is in."""
    ends = np.zeros(rows + 1, np.int32)
    for place in range(len(terms)):
        ends[uint32(terms[place])] += 1
    for row in range(rows):
        ends[row + 1] += ends[row]
    sums = np.empty_like(terms)
    for number in range(len(starts) - 1):
        for place in range(uint32(starts[number]), uint32(starts[number + 1])):
            term = uint32(terms[place])
            ends[term] -= 1
            sums[uint32(ends[term])] = number
    return sums, ends
