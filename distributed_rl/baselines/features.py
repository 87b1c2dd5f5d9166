"""Feature vectors, stored sparsely: for each state, a few indices and the amount of each."""

import math
from itertools import product
from typing import Any

import numba
import numpy as np
from scipy import sparse

from distributed_rl import games
from distributed_rl.baselines.environment import MAX_STATES, Observations, random_play
from distributed_rl.baselines.settings import BaselineConfig
from distributed_rl.errors import InputError

MAX_DIMENSIONS = 32
MAX_BYTES_OF_RAM = 4096
MAX_FOURIER_TERMS = 10_000
MAX_TILES_PER_TILING = 262_139  # a prime; a larger grid is hashed into this many
RANGE_PROBE_STEPS = 2000
Bank = tuple[np.ndarray, np.ndarray]  # indices and amounts, each [rows, active]


class Features:
    """`count` features, `active` of them in any state. `alpha` is divided by `sharers`."""

    def __init__(self, config: BaselineConfig, env: Any, observations: Observations) -> None:
        self.kind = kind = _choose_kind(config, env, observations)
        self.tiles, dimensions = config.tiles, len(observations.low)
        self.low, self.high = observations.low, observations.high
        if kind in ("aggregation", "tiles", "fourier"):
            self.low, self.high = _range(config, env, observations)
        if kind == "table":
            self.count, self.active = math.prod(observations.shape), 1
        elif kind == "own":
            self.matrix = np.array(env.unwrapped.feature_matrix, float)
            self.count = self.active = self.matrix.shape[1]
        elif kind == "ram":
            self.count, self.active = 256 * dimensions, dimensions
        elif kind == "fourier":
            self.count = self.active = (config.fourier_order + 1) ** dimensions
            if self.count > MAX_FOURIER_TERMS:
                raise InputError(
                    f"{config.fourier_order + 1}^{dimensions} Fourier terms is over the limit of "
                    f"{MAX_FOURIER_TERMS:,}; lower fourier_order"
                )
            orders = product(range(config.fourier_order + 1), repeat=dimensions)
            self.frequencies = np.pi * np.array(list(orders)).T
        else:
            self.active = config.tilings if kind == "tiles" else 1
            self.side = config.tiles + (self.active > 1)  # a shifted grid needs one tile more
            self.per_tiling = min(self.side**dimensions, MAX_TILES_PER_TILING)
            self.count = self.active * self.per_tiling
        self.sharers = 1 if kind == "own" else self.active

        self.first_weights = np.full(self.count, config.initial_value / self.active)
        if kind == "fourier":
            self.first_weights = config.initial_value * np.eye(1, self.count)[0]
        elif kind == "own":
            level = np.full(len(self.matrix), config.initial_value)
            fitted = np.linalg.lstsq(self.matrix, level)[0]
            self.first_weights[:] = getattr(env.unwrapped, "initial_weights", fitted)

    def empty(self, rows: int) -> Bank:
        return np.zeros((rows, self.active), np.int64), np.zeros((rows, self.active))

    def write(self, points: np.ndarray, indices: np.ndarray, amounts: np.ndarray) -> None:
        """Fills a row for each point. For a table or own features, those must be all the points."""
        if self.kind in ("aggregation", "tiles"):
            grid = (self.tiles, self.side, self.per_tiling)
            _write_tiles(points, self.low, self.high, *grid, indices, amounts)
        elif self.kind == "table":
            indices[:, 0], amounts[:] = np.arange(self.count), 1
        elif self.kind == "ram":
            indices[:], amounts[:] = np.arange(0, self.count, 256) + points.astype(np.uint8), 1
        elif self.kind == "own":
            indices[:], amounts[:] = np.arange(self.count), self.matrix
        else:
            unit = ((points - self.low) / (self.high - self.low)).clip(0, 1)
            indices[:], amounts[:] = np.arange(self.count), np.cos(unit @ self.frequencies)

    def bank(self, points: np.ndarray) -> Bank:
        bank = self.empty(len(points))
        self.write(np.ascontiguousarray(points), *bank)
        return bank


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
            indices[row, tiling], amounts[row, tiling] = tiling * per_tiling + cell, 1.0


def _choose_kind(config: BaselineConfig, env: Any, observations: Observations) -> str:
    dimensions, shape = len(observations.low), observations.shape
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
        advice = "features=tiles" if dimensions <= MAX_DIMENSIONS else "`drl train`"
        advice = "features=ram" if games.is_atari(config.env) else advice
        raise InputError(
            f"features={kind} needs {need}, but {config.env} shows {seen}; use {advice}"
        )
    return kind


def _range(config: BaselineConfig, env: Any, observations: Observations) -> tuple[Any, Any]:
    """The user's, or else the space's; where that is unbounded, what random play met."""
    bounds = np.array([observations.low, observations.high])
    bounds += 0.5 * observations.whole * np.array([[-1], [1]])
    for side, given in enumerate((config.low, config.high)):
        if len(given) not in (0, bounds.shape[1]):
            raise InputError(f"low and high each need {bounds.shape[1]} numbers for {config.env}")
        bounds[side] = given or bounds[side]
    if (unbounded := np.abs(bounds) > 1e9).any():
        met = np.array([observations.read(step[3]) for step in random_play(env, RANGE_PROBE_STEPS)])
        bounds = np.where(unbounded, [met.min(axis=0), met.max(axis=0)], bounds)
    bounds[1] += bounds[0] == bounds[1]
    if not (bounds[0] < bounds[1]).all():
        raise InputError(f"low={bounds[0].tolist()} must be below high={bounds[1].tolist()}")
    return bounds[0], bounds[1]
