"""An environment's actions as the network's outputs, and its masks as masks of those."""

import functools
import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from distributed_rl.errors import InputError

MAX_COMBINATIONS = 1024  # the network has an output for each, and replay a byte at every step


class Actions:
    """`MultiDiscrete` and `MultiBinary` are their product, with the last choice varying fastest."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self.choices: list[Any]
        """For each output, what the environment is given."""
        if isinstance(space, spaces.Discrete):
            self._sizes = [int(space.n)]
            self.choices = list(range(int(space.start), int(space.start + space.n)))
            return
        if isinstance(space, spaces.MultiDiscrete):
            self._sizes = space.nvec.ravel().tolist()
            start = space.start
        elif isinstance(space, spaces.MultiBinary):
            self._sizes = [2] * math.prod(space.shape)
            start = np.zeros(space.shape, int)
        else:
            kind = "continuous" if isinstance(space, spaces.Box) else "of another kind"
            raise InputError(
                f"its actions are {kind}, not Discrete, MultiDiscrete or MultiBinary: {space}"
            )
        count = math.prod(self._sizes)
        if count > MAX_COMBINATIONS:
            raise InputError(
                f"its actions have {count:,} combinations, and the limit is {MAX_COMBINATIONS:,}"
            )
        combinations = np.array(list(np.ndindex(*self._sizes))).reshape(count, *space.shape)
        self.choices = list((combinations + start).astype(space.dtype))

    def __len__(self) -> int:
        return len(self.choices)

    def __getitem__(self, output: int) -> Any:
        choice = self.choices[output]
        return choice if type(choice) is int else choice.copy()  # an environment may change it

    def __str__(self) -> str:
        product = f" ({' × '.join(map(str, self._sizes))})" if len(self._sizes) > 1 else ""
        return f"{len(self):,} actions{product}"

    def legal(self, mask: Any) -> np.ndarray:
        """bool [actions], from a mask of each choice in turn, or else of the combinations."""
        if isinstance(mask, (tuple, list)) and len(mask) and np.ndim(mask[0]):
            mask = np.concatenate(mask, axis=None)  # Gymnasium's form: one for each choice
        given = np.asarray(mask).ravel()
        if not _is_binary(given):
            raise InputError(f"an action mask that is not all 0 and 1: {given.tolist()!s:.80}")
        mask = given.astype(bool)
        entries = self.mask_entries(len(mask))
        return mask if len(entries) == 1 else mask[entries].all(0)

    def mask_entries(self, size: int) -> np.ndarray:
        """[choices or 1, actions]: the entries of a mask of this size that each action needs."""
        if size not in self._mask_entries:
            sizes = " or ".join(map(str, sorted(self._mask_entries)))
            raise InputError(f"an action mask of {size} entries, not {sizes}")
        return self._mask_entries[size]

    @functools.cached_property
    def _mask_entries(self) -> dict[int, np.ndarray]:
        starts = np.cumsum([0, *self._sizes[:-1]])
        of_choices = np.indices(self._sizes).reshape(len(starts), -1) + starts[:, None]
        return {len(self): np.arange(len(self))[None], sum(self._sizes): of_choices}


def _is_binary(values: np.ndarray) -> bool:
    return values.dtype == bool or set(values.tolist()) <= {0, 1}
