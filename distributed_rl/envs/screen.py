"""Scales Atari screens down. Few pixels change in a step, so only those are computed again."""

import functools

import cv2
import numba
import numpy as np


class Scaler:
    """Bit for bit `cv2.resize(np.maximum(first, second), INTER_AREA)`, with the channels first."""

    def __init__(self, shape: tuple[int, ...], side: int) -> None:
        """`shape` is a screen's: [height, width], or [height, width, 3] in colour."""
        height, width, channels = (*shape, 1)[:3]
        self._screen = np.zeros((height, width * channels), np.uint8)
        self._frame = np.zeros((channels, side, side), np.uint8)
        self._shrinks = side <= min(height, width)
        if self._shrinks:
            columns, column_weights = _taps(width, side)
            self._taps = (*_taps(height, side), columns * np.uint32(channels), column_weights)

    def __call__(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        if not self._shrinks:  # to enlarge, OpenCV interpolates by another rule
            size = self._frame.shape[1:]
            frame = cv2.resize(np.maximum(first, second), size, interpolation=cv2.INTER_AREA)
            return np.moveaxis(np.atleast_3d(frame), -1, 0)
        shape = self._screen.shape
        _update(first.reshape(shape), second.reshape(shape), self._screen, self._frame, *self._taps)
        return self._frame.copy()


@functools.cache
def _taps(length: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Along one axis, the pixels that each output covers and OpenCV's weights: [side, taps]."""
    identity = np.eye(length, dtype=np.float32)
    weights = cv2.resize(identity, (length, side), interpolation=cv2.INTER_AREA)
    covered = np.argsort(weights == 0, axis=1, stable=True)[:, : (weights > 0).sum(1).max()]
    return covered.astype(np.uint32), np.take_along_axis(weights, covered, axis=1)


@numba.njit(nogil=True, cache=True)
def _update(
    first: np.ndarray,
    second: np.ndarray,
    screen: np.ndarray,
    frame: np.ndarray,
    rows: np.ndarray,
    row_weights: np.ndarray,
    columns: np.ndarray,
    column_weights: np.ndarray,
) -> None:
    """Brings `screen` and `frame` up to date. The sums are in OpenCV's order, to round alike."""
    changed = np.empty_like(screen)
    for y in range(len(screen)):
        for x in range(screen.shape[1]):
            pixel = max(first[y, x], second[y, x])
            changed[y, x] = pixel ^ screen[y, x]
            screen[y, x] = pixel

    stale = np.empty(screen.shape[1], np.uint8)
    for y in range(len(rows)):
        stale[:] = 0
        any_stale = np.uint8(0)
        for down in range(rows.shape[1]):
            line = changed[rows[y, down]]
            for x in range(len(stale)):
                stale[x] |= line[x]
                any_stale = np.uint8(any_stale | line[x])
        if not any_stale:
            continue
        for channel in range(len(frame)):
            for x in range(len(columns)):
                is_stale = 0
                for across in range(columns.shape[1]):
                    is_stale |= stale[columns[x, across] + np.uint32(channel)]
                if not is_stale:
                    continue
                total = np.float32(0)
                for down in range(rows.shape[1]):
                    in_line = np.float32(0)
                    for across in range(columns.shape[1]):
                        pixel = screen[rows[y, down], columns[x, across] + np.uint32(channel)]
                        in_line += np.float32(pixel) * column_weights[x, across]
                    total += in_line * row_weights[y, down]
                frame[channel, y, x] = np.rint(total)
