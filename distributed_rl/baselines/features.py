"""Feature vectors, stored sparsely: for each state, a few indices and the amount of each."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numba
import numpy as np
from scipy import sparse

from distributed_rl import games
from distributed_rl.baselines.baseline_config import BaselineConfig
from distributed_rl.baselines.environment import MAX_STATES, Observations, random_play
from distributed_rl.errors import InputError

MAX_DIMENSIONS = 32
MAX_BYTES_OF_RAM = 4096
MAX_FOURIER_TERMS = 10_000
MAX_TILES_PER_TILING = 262_139  # a prime; a larger grid is hashed into this many
RANGE_PROBE_STEPS = 2000
KINDS_WITH_RANGE = ("aggregation", "tiles", "fourier")
Bank = tuple[np.ndarray, np.ndarray]  # indices and amounts, each [rows, active]


class TileGrid(NamedTuple):
    tiles: int  # along each dimension of the range
    side: int  # along each dimension of a tiling
    per_tiling: int


@dataclass(frozen=True)
class Features:
    """`count` features, of which `active` are in any one state."""

    kind: str
    count: int
    active: int
    low: np.ndarray
    high: np.ndarray
    first_weights: np.ndarray
    grid: TileGrid | None = None
    """For aggregation and tiles."""
    frequencies: np.ndarray | None = None
    """[dimensions, count], for the Fourier basis."""
    own_matrix: np.ndarray | None = None
    """[states, count], for the environment's own features."""

    @property
    def step_size_divisor(self) -> int:
        return 1 if self.kind == "own" else self.active

    def empty(self, rows: int) -> Bank:
        return np.zeros((rows, self.active), np.int64), np.zeros((rows, self.active))

    def write(self, points: np.ndarray, indices: np.ndarray, amounts: np.ndarray) -> None:
        """Fills a row for each point. For a table or own features, those must be all the points."""
        if self.grid is not None:
            _write_tiles(points, self.low, self.high, *self.grid, indices, amounts)
        elif self.frequencies is not None:
            unit = ((points - self.low) / (self.high - self.low)).clip(0, 1)
            indices[:] = np.arange(self.count)
            amounts[:] = np.cos(unit @ self.frequencies)
        elif self.own_matrix is not None:
            indices[:] = np.arange(self.count)
            amounts[:] = self.own_matrix
        elif self.kind == "ram":
            indices[:] = np.arange(0, self.count, 256) + points.astype(np.uint8)
            amounts[:] = 1
        else:
            indices[:, 0] = np.arange(self.count)
            amounts[:] = 1

    def bank(self, points: np.ndarray) -> Bank:
        bank = self.empty(len(points))
        self.write(np.ascontiguousarray(points), *bank)
        return bank


def make_features(config: BaselineConfig, env: Any, observations: Observations) -> Features:
    """The kind that `config` asks for, with first weights that give its `initial_value`."""
    kind = _choose_kind(config, env, observations)
    low = observations.low
    high = observations.high
    if kind in KINDS_WITH_RANGE:
        low, high = _range(config, env, observations)
    if kind == "own":
        return _own_features(config, env.unwrapped, low, high)
    if kind == "fourier":
        return _fourier_features(config, low, high)

    grid = None
    if kind == "table":
        active = 1
        count = math.prod(observations.shape)
    elif kind == "ram":
        active = len(low)
        count = 256 * active
    else:
        active = config.tilings if kind == "tiles" else 1
        side = config.tiles + 1 if active > 1 else config.tiles  # a shifted grid needs one more
        grid = TileGrid(config.tiles, side, min(side ** len(low), MAX_TILES_PER_TILING))
        count = active * grid.per_tiling
    first_weights = np.full(count, config.initial_value / active)
    return Features(kind, count, active, low, high, first_weights, grid=grid)


def _own_features(config: BaselineConfig, core: Any, low: np.ndarray, high: np.ndarray) -> Features:
    matrix = np.array(core.feature_matrix, float)
    states, count = matrix.shape
    fitted = np.linalg.lstsq(matrix, np.full(states, config.initial_value))[0]
    first_weights = np.full(count, getattr(core, "initial_weights", fitted), float)
    return Features("own", count, count, low, high, first_weights, own_matrix=matrix)


def _fourier_features(config: BaselineConfig, low: np.ndarray, high: np.ndarray) -> Features:
    orders = config.fourier_order + 1
    count = orders ** len(low)
    if count > MAX_FOURIER_TERMS:
        raise InputError(
            f"{orders}^{len(low)} Fourier terms is over the limit of {MAX_FOURIER_TERMS:,}; "
            "lower fourier_order"
        )
    frequencies = np.pi * np.array(list(product(range(orders), repeat=len(low)))).T
    first_weights = np.zeros(count)
    first_weights[0] = config.initial_value  # the constant term
    return Features("fourier", count, count, low, high, first_weights, frequencies=frequencies)


def as_matrix(indices: np.ndarray, amounts: np.ndarray, count: int) -> Any:
    """[rows, count]: dense when every feature is active, else sparse."""
    rows, active = indices.shape
    if active == count:
        return amounts
    starts = np.arange(rows + 1) * active
    return sparse.csr_array((amounts.ravel(), indices.ravel(), starts), (rows, count))


@numba.njit(cache=True)
def _write_tiles(
    points: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    tiles: int,
    side: int,
    per_tiling: int,
    indices: np.ndarray,
    amounts: np.ndarray,
) -> None:
    """Tiling t is shifted by t × (1, 3, 5, …) / tilings of a tile, to avoid diagonal artefacts."""
    tilings = indices.shape[1]
    for row in range(len(points)):
        for tiling in range(tilings):
            cell = 0
            for axis in range(len(low)):
                unit = (points[row, axis] - low[axis]) / (high[axis] - low[axis])
                shift = tiling * (2 * axis + 1) % tilings / tilings
                place = int(min(max(unit, 0.0), 1.0) * tiles + shift)
                cell = (cell * side + min(place, side - 1)) % per_tiling
            indices[row, tiling] = tiling * per_tiling + cell
            amounts[row, tiling] = 1.0


def _choose_kind(config: BaselineConfig, env: Any, observations: Observations) -> str:
    dimensions = len(observations.low)
    shape = observations.shape
    own = np.shape(getattr(env.unwrapped, "feature_matrix", ()))
    is_bytes = observations.whole and observations.low.min() >= 0 and observations.high.max() < 256
    needs = {
        "own": (len(own) == 2 and own[0] == math.prod(shape), "a feature_matrix, a row a state"),
        "table": (bool(shape), f"at most {MAX_STATES:,} distinct observations"),
        "tiles": (dimensions <= MAX_DIMENSIONS, f"at most {MAX_DIMENSIONS} numbers"),
        "ram": (is_bytes and dimensions <= MAX_BYTES_OF_RAM, f"at most {MAX_BYTES_OF_RAM} bytes"),
    }
    kind: str = config.features
    if kind == "auto":
        kind = next((kind for kind, (fits, _) in needs.items() if fits), "tiles")
    fits, need = needs.get(kind, needs["tiles"])
    if not fits:
        seen = f"{dimensions:,} {'whole' if observations.whole else 'real'} numbers"
        if games.is_atari(config.env):
            advice = "features=ram"
        elif dimensions <= MAX_DIMENSIONS:
            advice = "features=tiles"
        else:
            advice = "`drl train`"
        raise InputError(
            f"features={kind} needs {need}, but {config.env} shows {seen}; use {advice}"
        )
    return kind


def _range(config: BaselineConfig, env: Any, observations: Observations) -> tuple[Any, Any]:
    """The user's, or else the space's; where that is unbounded, what random play saw."""
    bounds = np.array([observations.low, observations.high])
    if observations.whole:
        bounds += [[-0.5], [0.5]]
    for side, given in enumerate((config.low, config.high)):
        if len(given) not in (0, bounds.shape[1]):
            raise InputError(f"low and high each need {bounds.shape[1]} numbers for {config.env}")
        bounds[side] = given or bounds[side]
    is_unbounded = np.abs(bounds) > 1e9
    if is_unbounded.any():
        steps = random_play(env, RANGE_PROBE_STEPS)
        seen = np.array([observations.read(step.next_observation) for step in steps])
        bounds = np.where(is_unbounded, [seen.min(axis=0), seen.max(axis=0)], bounds)
    is_constant = bounds[0] == bounds[1]
    bounds[1, is_constant] += 1
    if not (bounds[0] < bounds[1]).all():
        raise InputError(f"low={bounds[0].tolist()} must be below high={bounds[1].tolist()}")
    return bounds[0], bounds[1]
