"""On a CPU, convolutions compute each distinct patch of a batch once.

Most of an Atari screen is the same all through a batch. So `Patches` holds a batch of feature maps
as its distinct cells, and for each place in each map the number of the cell that is there. The
trunks' own layers run on it, through torch's `__torch_function__`, and give what they would give on
a dense tensor. A convolution has three steps:

1. Multiply each distinct cell by every tap of the kernel, in one matrix product.
2. Number the distinct windows of cell numbers. Equal windows have equal outputs.
3. For each distinct window, add up its cells' products.

Where too little repeats for that to pay, a layer returns a dense tensor, and the rest run as usual.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from distributed_rl.agent import numbering
from distributed_rl.agent.derived import kept_while_frozen
from distributed_rl.agent.linear import linear

MAX_DISTINCT_BLOCKS = 0.25  # as a share of a batch's 4×4 blocks; with more, dense layers are faster
Pair = tuple[int, int]


@dataclasses.dataclass(eq=False)
class Grid:
    """Which cell is where. No weights enter it, so networks that see one batch share its grids."""

    numbers: np.ndarray
    """[batch, height, width]"""
    windows: np.ndarray
    """[distinct, taps]: the cells of the grid below, or the pixels, that each cell is made of."""
    _above: dict[tuple[int, int, int], "Grid"] = dataclasses.field(default_factory=dict)

    def above(self, size: int, stride: int, padding: int = 0) -> "Grid":
        """The grid that has a cell for each square window of this one."""
        key = (size, stride, padding)
        if key not in self._above:
            cells = self.numbers[:, None]
            if padding:
                edges = [(0, 0), (0, 0), (padding, padding), (padding, padding)]
                cells = np.pad(cells, edges, constant_values=numbering.EMPTY)
            self._above[key] = _number(cells, (size, size), (stride, stride))
        return self._above[key]

    @property
    def rows(self) -> int:
        """Rows in a tensor of the cells: a few spare, as oneDNN compiles a kernel for each size."""
        count = len(self.windows)
        step = max(32, 2 ** (count.bit_length() - 5))
        return -(-count // step) * step

    @functools.cached_property
    def padded_windows(self) -> np.ndarray:
        padded = np.zeros((self.rows, self.windows.shape[1]), self.windows.dtype)
        padded[: len(self.windows)] = self.windows
        return padded

    @functools.cached_property
    def sums(self) -> "_Sums":
        """Step 3, for a table with a row for each cell below and each tap."""
        return _Sums(*numbering.list_terms(self.windows, self.rows))


@dataclasses.dataclass(eq=False)
class Patches:
    """Stands for the tensor [batch, channels, height, width] that `dense` gives."""

    grid: Grid
    cells: Tensor
    """[grid.rows, channels]"""
    max_share: float
    """A convolution is dense if it has more distinct cells than this for each of its outputs."""

    def __len__(self) -> int:
        return len(self.grid.numbers)

    @property
    def device(self) -> torch.device:
        return self.cells.device

    @property
    def dtype(self) -> torch.dtype:
        return self.cells.dtype

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _LAYERS:
            return _LAYERS[function](*args, **kwargs or {})
        return function(*map(dense, args), **kwargs or {})


Maps = Any
"""A `Tensor` or `Patches`. Torch's functions take both, which their annotations cannot say."""


def of_blocks(pixels: Tensor, dtype: torch.dtype, max_share: float) -> Patches | None:
    """uint8 [batch, channels, height, width] as `pixel_unshuffle(pixels, 4)`, if it repeats."""
    grid = _number_blocks(pixels)
    if not len(grid.windows):
        return None
    return Patches(grid, torch.from_numpy(grid.padded_windows.view(np.uint8)).to(dtype), max_share)


def of_pixels(pixels: Tensor, dtype: torch.dtype, max_share: float) -> Patches | None:
    """uint8 [batch, channels, height, width] as it is, if it repeats."""
    if not len(_number_blocks(pixels).windows):  # single pixels repeat even in noise
        return None
    grid = _number(pixels.contiguous().numpy(), (1, 1), (1, 1))
    return Patches(grid, torch.from_numpy(grid.padded_windows).to(dtype), max_share)


def dense(maps: Maps) -> Tensor:
    if not isinstance(maps, Patches):
        return maps
    numbers = maps.grid.numbers
    return _take(maps.cells, numbers).view(*numbers.shape, -1).permute(0, 3, 1, 2)


def _number_blocks(pixels: Tensor) -> Grid:
    """Four pixels in a line are compared as one integer."""
    whole_blocks = pixels[..., : pixels.shape[-1] // 4 * 4].contiguous()
    return _number(whole_blocks.numpy().view(np.int32), (4, 1), (4, 1), MAX_DISTINCT_BLOCKS)


def _number(images: np.ndarray, size: Pair, stride: Pair, max_share: float = 1) -> Grid:
    """The windows of [batch, channels, height, width]; none if over `max_share` are distinct."""
    batch, channels, height, width = images.shape
    corners, offsets = _places(height, width, size, stride)
    numbers, windows = numbering.number_windows(
        images.reshape(batch, channels, -1),
        corners.ravel(),
        offsets,
        most_each=max_share * corners.size,
        threads=torch.get_num_threads(),
    )
    return Grid(
        numbers.reshape(batch, *corners.shape), windows.reshape(-1, channels * len(offsets))
    )


@functools.cache
def _places(height: int, width: int, size: Pair, stride: Pair) -> tuple[np.ndarray, tuple]:
    """In a flattened image, where each window starts, and how far on each of its cells is."""
    places = np.arange(height * width, dtype=np.uint32).reshape(height, width)
    corners = places[: height - size[0] + 1 : stride[0], : width - size[1] + 1 : stride[1]]
    return corners.copy(), tuple(places[: size[0], : size[1]].ravel())


def _convolve(
    maps: Patches,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    *_: Any,
) -> Maps:
    """For a square kernel that is a whole number of strides wide, with a stride or with padding."""
    step = stride[0]
    taps = weight.shape[-1] // stride[0]
    # With a stride it is a convolution without one, over blocks of step × step cells.
    grid = maps.grid if step == 1 else maps.grid.above(step, step)
    height, width = (side + 2 * padding[0] - taps + 1 for side in grid.numbers.shape[1:])
    if len(grid.windows) > maps.max_share * len(maps) * height * width:
        return functional.conv2d(dense(maps), weight, bias, stride, padding)
    cells = maps.cells if step == 1 else _take(maps.cells, grid.padded_windows).view(grid.rows, -1)

    products = linear(cells, _by_tap(weight, step, maps.dtype)).view(-1, len(weight))
    grid = grid.above(taps, 1, padding[0])
    outputs = grid.sums.of(products)
    if bias is not None:
        outputs += bias.to(maps.dtype)
    return Patches(grid, outputs, maps.max_share)


@kept_while_frozen
def _by_tap(weight: Tensor, step: int, dtype: torch.dtype) -> Tensor:
    """A kernel as a matrix: [taps × taps × filters, step × step × channels]."""
    filters, channels, size, _ = weight.shape
    taps = size // step
    kernel = weight.to(dtype).view(filters, channels, taps, step, taps, step)
    return kernel.permute(2, 4, 0, 3, 5, 1).reshape(taps * taps * filters, -1)


def _relu(maps: Patches, inplace: bool = False) -> Patches:
    return Patches(maps.grid, functional.relu(maps.cells, inplace), maps.max_share)


def _max_pool(maps: Patches, kernel_size: int, stride: int, padding: int, **_: Any) -> Patches:
    grid = maps.grid.above(kernel_size, stride, padding)
    windows = grid.padded_windows
    # A cell outside the image changes no maximum, and nor does the window's centre once more.
    windows = np.where(windows == numbering.EMPTY, windows[:, [kernel_size**2 // 2]], windows)
    squares = _take(maps.cells, windows).view(grid.rows, kernel_size, kernel_size, -1)
    largest = functional.max_pool2d(squares.permute(0, 3, 1, 2), kernel_size)
    return Patches(grid, largest.flatten(1), maps.max_share)


def _add(maps: Maps, other: Maps) -> Maps:
    """`other` is a bias, [channels, 1, 1], or the maps that `maps` were computed from."""
    if not isinstance(maps, Patches):
        return maps + dense(other)
    if not isinstance(other, Patches):
        return Patches(maps.grid, maps.cells + other.flatten(), maps.max_share)
    beneath = np.zeros(maps.grid.rows, np.int32)
    beneath[maps.grid.numbers] = other.grid.numbers
    return Patches(maps.grid, maps.cells + _take(other.cells, beneath), maps.max_share)


_LAYERS: dict[Callable, Callable] = {
    functional.conv2d: _convolve,
    functional.relu: _relu,
    functional.max_pool2d: _max_pool,
    torch.add: _add,
}


class _Sums(NamedTuple):
    """Sum i is of the rows `terms[starts[i] : starts[i + 1]]`. It is added up in float32."""

    terms: np.ndarray
    starts: np.ndarray

    def of(self, rows: Tensor) -> Tensor:
        if rows.requires_grad:
            return _SumRows.apply(rows, self)
        terms = torch.from_numpy(self.terms)
        starts = torch.from_numpy(self.starts)
        return torch.embedding_bag(rows, terms, starts, include_last_offset=True)[0]


class _SumRows(torch.autograd.Function):
    """A row's gradient is the sum of those of the sums that it is in. Torch's own backward pass
    finds them by a general sort, and adds them in bfloat16."""

    @staticmethod
    def forward(context: Any, rows: Tensor, sums: _Sums) -> Tensor:
        context.sums = sums
        context.rows = len(rows)
        return sums.of(rows.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        terms, starts = context.sums
        transposed = _Sums(*numbering.transpose(terms, starts, context.rows))
        return transposed.of(gradient.contiguous()), None


def _take(rows: Tensor, numbers: np.ndarray) -> Tensor:
    """`rows[numbers.ravel()]`"""
    return _Sums(numbers.ravel(), np.arange(numbers.size + 1, dtype=np.int32)).of(rows)
