"""Turns an environment's observations into frames, the arrays that replay stores.

A frame is one array whatever the observation, so that replay need not know of parts. A plain image
or vector is its own frame. Any other frame is the bytes of its parts, one after another.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from operator import getitem
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from distributed_rl.config.env import MIN_IMAGE_SIDE
from distributed_rl.errors import InputError

MASK_KEY = "action_mask"
MIN_GRID_SIDE = 3
ALIGNMENT = 4  # of each part, so that its bytes can be read as float32 where they lie

Kind = Literal["image", "grid", "vector"]
Path = tuple[str | int, ...]
Convert = Callable[[Any], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Part:
    name: str
    """Its keys in the `Dict`s and `Tuple`s around it, joined by dots. Empty if there are none."""
    kind: Kind
    shape: tuple[int, ...]
    """An image or a grid is [channels, height, width]."""
    dtype: Literal["uint8", "int8", "float32"]

    def __str__(self) -> str:
        return f"{self.name or 'observation'}: {self.kind} {'×'.join(map(str, self.shape))}"

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def places(parts: tuple[Part, ...]) -> list[slice]:
    """Where each part's bytes are in a frame."""
    found = []
    start = 0
    for part in parts:
        found.append(slice(start, start + part.bytes))
        start += _aligned(part.bytes)
    return found


class Reader(NamedTuple):
    """How one part is taken from an observation.

    `convert` does it for one value. The fields after `note` say what it does, for `restored`, which
    undoes it, and for the policy's torch module, which does it to a batch.
    """

    path: Path
    space: Space
    part: Part
    convert: Convert
    note: str = ""
    """What becomes of the values, for the user."""
    scale: np.ndarray | None = None
    """What the values are divided by."""
    bounds: tuple[float, float] | None = None
    """The values that become an image's 0 and 255."""
    channels_last: bool = False

    @property
    def is_one_hot(self) -> bool:
        return isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete)

    def restored(self, converted: np.ndarray) -> np.ndarray:
        """The inverse of `convert`, for a batch: [batch, *part.shape] to [batch, *space.shape]."""
        shape = self.space.shape or ()
        values = converted
        if self.is_one_hot:
            choices = one_hot_choices(self.space)
            codes = np.split(converted, np.cumsum([len(each) for each in choices])[:-1], 1)
            picked = [each[code.argmax(1)] for each, code in zip(choices, codes, strict=True)]
            values = np.stack(picked, 1)
        if self.scale is not None:
            values = values.reshape(len(values), -1) * self.scale.ravel()
        if self.bounds:
            low, high = self.bounds
            values = low + values / 255 * (high - low)
        if self.channels_last:
            values = np.moveaxis(values.reshape(-1, shape[-1], *shape[-3:-1]), 1, -1)
        if values.dtype.kind == "f" and np.dtype(self.space.dtype).kind != "f":
            values = np.rint(values)
        return values.reshape(len(converted), *shape).astype(self.space.dtype, copy=False)


class Encoder:
    def __init__(self, space: Space, in_parts: bool = True) -> None:
        """Without `in_parts`, all but a plain image is flattened into one vector."""
        leaves = dict(_leaves(space, ()))
        self.space = space
        self.leaves = leaves
        self.has_mask = (MASK_KEY,) in leaves
        read = _reader if in_parts else _flat_reader
        found = {path: read(path, leaf) for path, leaf in leaves.items()}
        if in_parts:
            found.pop((MASK_KEY,), None)
        self.readers = [reader for reader in found.values() if reader]
        self.left_out = {_name(p): type(leaves[p]).__name__ for p in found if not found[p]}
        if not self.readers:
            raise InputError(f"its observations have no numbers of a fixed shape: {space}")

        parts = tuple(reader.part for reader in self.readers)
        self.parts = parts if in_parts and not _is_plain(self.readers[0]) else ()
        """Empty for a frame that is one plain image or vector."""
        self._whole = None if self.parts or self.readers[0].path else self.readers[0]
        self._places = places(self.parts)
        if self.parts:
            self.frame_shape: tuple[int, ...] = (_aligned(self._places[-1].stop),)
        else:
            self.frame_shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])

    def __call__(self, observation: Any) -> np.ndarray:
        """The frame. Raises `InputError` for an observation that does not fit its space."""
        if self._whole:  # the usual case, and one where a step may take only microseconds
            return _converted(self._whole, observation)
        return self.join(self.pick(observation))

    def pick(self, observation: Any) -> list[Any]:
        """A value for each of `readers`."""
        try:
            return [value_at(observation, reader.path) for reader in self.readers]
        except (KeyError, IndexError, TypeError) as error:
            raise InputError(f"an observation that lacks a part: {error!r:.80}") from None

    def join(self, values: Sequence[Any]) -> np.ndarray:
        """The frame, from a value for each of `readers`."""
        arrays = list(map(_converted, self.readers, values))
        if not self.parts:
            return np.concatenate(arrays) if arrays[1:] else arrays[0]
        frame = np.zeros(self.frame_shape, np.uint8)
        for array, place in zip(arrays, self._places, strict=True):
            frame[place] = array.ravel().view(np.uint8)
        return frame

    def split(self, frames: np.ndarray) -> list[np.ndarray]:
        """The inverse of `join`, for [batch, *frame_shape]: a batch for each of `readers`."""
        parts = [reader.part for reader in self.readers]
        if self.parts:
            arrays = [
                frames[:, place].view(part.dtype).reshape(-1, *part.shape)
                for part, place in zip(parts, self._places, strict=True)
            ]
        else:
            arrays = np.split(frames, np.cumsum([part.shape[0] for part in parts])[:-1], 1)
        return list(map(Reader.restored, self.readers, arrays))

    def nest(self, values: Mapping[Path, Any]) -> Any:
        """Puts values in the `Dict`s and `Tuple`s of an observation.

        A `Dict` lacks the parts that have no value, and a `Tuple` has None in their place.
        """

        def nested(space: Space, path: Path) -> Any:
            if isinstance(space, spaces.Dict):
                inner = {key: nested(each, (*path, key)) for key, each in space.spaces.items()}
                return {key: value for key, value in inner.items() if value is not None}
            if isinstance(space, spaces.Tuple):
                return tuple(nested(each, (*path, key)) for key, each in enumerate(space.spaces))
            return values.get(path)

        return nested(self.space, ())


def value_at(observation: Any, path: Path) -> Any:
    return reduce(getitem, path, observation)


def one_hot_choices(space: Any) -> list[np.ndarray]:
    """For each number of a `Discrete` or a `MultiDiscrete`, the values that it can take."""
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    lowest = np.ravel(space.start).tolist()
    return [np.arange(low, low + size) for low, size in zip(lowest, sizes, strict=True)]


def _converted(reader: Reader, value: Any) -> np.ndarray:
    try:
        array = reader.convert(value)
        if array.shape != reader.part.shape:
            raise ValueError(f"its shape is {np.shape(value)}, not {reader.space.shape}")
        # Their sum of squares takes a third of the time that `np.isfinite` does.
        if reader.part.dtype == "float32" and not math.isfinite((flat := array.ravel()).dot(flat)):
            worst = np.abs(flat).argmax()
            raise ValueError(f"entry {worst} is {flat[worst]}")
    except (ValueError, TypeError, IndexError) as error:
        name = f"[{reader.part.name!r}]" if reader.path else ""
        raise InputError(f"a bad observation{name}: {error}") from None
    return array


def _is_plain(reader: Reader) -> bool:
    """Whether it is the whole observation, and just as `_flat_reader` would give it."""
    flat = None if reader.path else _flat_reader((), reader.space)
    return flat is not None and (flat.part, flat.note) == (reader.part, reader.note)


def _leaves(space: Space, path: Path) -> Iterator[tuple[Path, Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, each in inner:
            yield from _leaves(each, (*path, key))
    else:
        yield path, space


def _reader(path: Path, space: Space) -> Reader | None:
    if isinstance(space, spaces.Box):
        return (_map_reader(path, space) or _box_reader(path, space)) if space.low.size else None
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _one_hot_reader(path, space)
    if isinstance(space, spaces.MultiBinary):
        return _reader(path, spaces.Box(0, 1, space.shape, np.uint8))
    return None


def _flat_reader(path: Path, space: Space) -> Reader | None:
    if not path and isinstance(space, spaces.Box) and space.dtype == np.uint8:
        reader = _map_reader(path, spaces.Box(0, 255, space.shape, np.uint8))
        if reader and reader.part.kind == "image" and len(space.shape) <= 3:
            return reader
        reader = _box_reader(path, space)
        part = dataclasses.replace(reader.part, shape=(space.low.size,))
        return reader._replace(part=part, convert=lambda value: reader.convert(value).ravel())
    try:
        part = Part(_name(path), "vector", (spaces.flatdim(space),), "float32")
    except (ValueError, NotImplementedError):  # it has no fixed size
        return None
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _one_hot_reader(path, space)
    if isinstance(space, spaces.Box):
        note = "flattened" if len(space.shape) > 1 else ""
        return Reader(path, space, part, lambda value: np.asarray(value, np.float32).ravel(), note)
    return Reader(path, space, part, lambda value: np.asarray(spaces.flatten(space, value), "f4"))


def _one_hot_reader(path: Path, space: spaces.Discrete | spaces.MultiDiscrete) -> Reader:
    ends = np.cumsum([len(each) for each in one_hot_choices(space)]).tolist()
    lowest = np.ravel(space.start).tolist()
    ranges = list(zip([0, *ends], ends, lowest, strict=False))

    def convert(value: Any) -> np.ndarray:
        one_hot = np.zeros(ends[-1], np.float32)
        numbers = [value] if type(value) is int else np.asarray(value).ravel().tolist()
        for number, (start, end, low) in zip(numbers, ranges, strict=True):
            if not 0 <= number - low < end - start:
                raise ValueError(f"{value} is not in {space}")
            one_hot[start + int(number) - low] = 1
        return one_hot

    part = Part(_name(path), "vector", (ends[-1],), "float32")
    return Reader(path, space, part, convert, "one-hot")


def _box_reader(path: Path, space: spaces.Box) -> Reader:
    part = Part(_name(path), "vector", space.shape or (1,), "float32")
    if space.dtype != np.uint8:
        return Reader(path, space, part, lambda value: np.array(value, np.float32, ndmin=1))
    scale = np.maximum(space.high, 1).astype(np.float32).reshape(part.shape)
    note = "scaled to [0, 1]" if scale.max() > 1 else ""
    return Reader(
        path,
        space,
        part,
        lambda value: np.reshape(value, part.shape).astype(np.float32) / scale,
        note,
        scale=scale,
    )


def _map_reader(path: Path, space: spaces.Box) -> Reader | None:
    """For a `Box` with a height and a width, which convolutions suit."""
    if not 2 <= len(space.shape) <= 4:
        return None
    is_last = _has_channels_last(space.shape[-3:])

    def arranged(value: Any, dtype: Any) -> np.ndarray:
        array = np.asarray(value, dtype)
        if array.shape != space.shape:
            raise ValueError(f"its shape is {array.shape}, not {space.shape}")
        array = np.moveaxis(array, -1, -3) if is_last else array
        return array.reshape(-1, *array.shape[-2:])  # a stack's frames become channels

    reader = partial(Reader, path, space, channels_last=is_last)
    shape = arranged(space.low, space.dtype).shape
    side = min(shape[1:])
    low = float(space.low.min())
    high = float(space.high.max())
    if side >= MIN_IMAGE_SIDE and space.dtype == np.uint8 and high > 1:
        image = Part(_name(path), "image", shape, "uint8")
        return reader(image, lambda value: arranged(value, np.uint8))
    if side >= MIN_IMAGE_SIDE and 0 < high - low <= 255:
        image = Part(_name(path), "image", shape, "uint8")
        note = f"[{low:g}, {high:g}] in 256 levels"
        return reader(
            image, lambda value: _levels(arranged(value, "f4"), low, high), note, bounds=(low, high)
        )
    is_float = np.issubdtype(space.low.dtype, np.floating)
    is_table = len(space.shape) == 2 and is_float and side < MIN_IMAGE_SIDE  # a row for each thing
    if side < MIN_GRID_SIDE or is_table:
        return None
    dtype: Any = "float32"
    if not is_float and (0 <= low <= high <= 255 or -128 <= low <= high <= 127):
        dtype = "uint8" if low >= 0 else "int8"
    grid = Part(_name(path), "grid", shape, dtype)
    return reader(grid, lambda value: arranged(value, dtype))


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    if len(shape) < 3 or min(shape[1:]) >= MIN_IMAGE_SIDE:
        return False
    first, middle, last = shape
    if min(first, middle) >= MIN_IMAGE_SIDE:
        return True
    if (first == middle) != (middle == last):  # the square is the board
        return first == middle
    return last <= first


def _levels(image: np.ndarray, low: float, high: float) -> np.ndarray:
    levels = np.rint((image - low) * np.float32(255 / (high - low)))
    if not (levels.min() >= 0 and levels.max() <= 255):
        raise ValueError(
            f"its values run from {image.min():g} to {image.max():g}, "
            f"and its space from {low:g} to {high:g}"
        )
    return levels.astype(np.uint8)


def _name(path: Path) -> str:
    return ".".join(map(str, path))


def _aligned(size: int) -> int:
    return math.ceil(size / ALIGNMENT) * ALIGNMENT
