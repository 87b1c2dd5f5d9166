"""`load_replay`: a run's saved replay as one-step transitions, in the environment's own terms."""

import logging
import math
import numbers
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distributed_rl.envs import observations
from distributed_rl.envs.game_view import GameView, stack_axis, view_of
from distributed_rl.envs.observations import MASK_KEY
from distributed_rl.errors import InputError
from distributed_rl.replay import packing
from distributed_rl.replay.segments import BLANK, Segments
from distributed_rl.runs import checkpoint, saved_replay
from distributed_rl.runs.activity import SWEEP_FILE
from distributed_rl.runs.lookup import find_checkpoint, run_of

logger = logging.getLogger(__name__)

VERSION_1 = "format version 1, which kept n-step returns and not each step's own reward and ending"

_Parts = dict[observations.Path, np.ndarray]


class Transitions(dict[str, Any]):
    """A batch. `batch.reward` is `batch["reward"]`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class _Steps(NamedTuple):
    """As replay stores them. Stacks overlap, so each frame is here once, and is decoded once."""

    frames: np.ndarray
    masks: np.ndarray
    """[frames, outputs]: which of the network's outputs were legal at each frame."""
    stacks: np.ndarray
    """[steps, stack + 1]: the frames of the observation, and then the one that the step led to."""
    is_blank: np.ndarray
    """[steps, stack + 1]: whether that place is before the episode's start."""
    output: np.ndarray
    """[steps], as are the rest."""
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


def load_replay(
    run: str | os.PathLike, batch_size: int = 256, action_masks: bool = False
) -> Iterator[Transitions]:
    """Each step that was in replay at the run's last checkpoint, once, oldest first.

    A batch has `observation`, `action`, `reward`, `next_observation`, `terminated` and `truncated`.
    With `action_masks` it also has `action_mask` and `next_action_mask`. The last may be short.
    """
    if not isinstance(batch_size, numbers.Integral) or batch_size < 1:
        raise InputError(f"batch_size={batch_size!r} must be a whole number, and at least 1")
    folder = run_of(find_checkpoint(Path(run)))
    record = checkpoint.latest_record(folder)
    index = saved_replay.newest_index(folder)
    if record is None or index is None:
        reason = ""
        if record and not record.config.checkpoint.save_replay:
            reason = ": it was trained with checkpoint.save_replay=false"
        elif (folder.absolute().parent / SWEEP_FILE).exists():
            reason = ": a sweep deletes it at the end, unless given --checkpoint.save_replay=true"
        raise InputError(f"{folder} has no saved replay{reason}")
    if index.format_version == 1:
        raise InputError(f"the replay in {folder} is of {VERSION_1}")
    decoder = StepDecoder(record, action_masks)
    pieces = _with_facts(saved_replay.stream(folder, index), folder)
    return map(decoder, _batches(pieces, int(batch_size), record))


def _with_facts(pieces: Iterable[Segments], folder: Path) -> Iterator[Segments]:
    """A run that began in format version 1 may still have some of the replay from then."""
    kept = left_out = 0
    for segments in pieces:
        if "raw_reward" in segments.facts:
            kept += segments.steps
            yield segments
        else:
            left_out += segments.steps
    if left_out and not kept:
        raise InputError(f"the replay in {folder} is of {VERSION_1}")
    if left_out:
        logger.warning("Left out %s steps of %s.", f"{left_out:,}", VERSION_1)


def _batches(
    pieces: Iterable[Segments], size: int, record: checkpoint.CheckpointRecord
) -> Iterator[_Steps]:
    gathered: list[_Steps] = []
    missing = size
    for segments in pieces:
        masks = segments.action_mask
        places = np.argwhere(segments.priority)
        while len(places):
            taken = places[:missing]
            places = places[missing:]
            gathered.append(_gather(segments, masks, taken, record))
            missing -= len(taken)
            if not missing:
                yield _joined(gathered)
                gathered = []
                missing = size
    if gathered:
        yield _joined(gathered)


def _gather(
    segments: Segments, masks: np.ndarray, places: np.ndarray, record: checkpoint.CheckpointRecord
) -> _Steps:
    """`places` is [steps, 2]: a segment and a slot."""
    rows, slots = places.T
    stacks = segments.stacks[rows, slots, 0]
    following = stacks[:, -1] + 1
    columns = np.column_stack([stacks, following])
    is_blank = columns == BLANK
    columns = np.where(is_blank, following[:, None], columns)
    width = segments.frames.shape[1]
    distinct, order = np.unique(rows[:, None] * width + columns, return_inverse=True)
    where = np.divmod(distinct, width)
    return _Steps(
        frames=packing.unpack(segments.frames[where], record.spec),
        masks=masks[where],
        stacks=order.reshape(columns.shape),
        is_blank=is_blank,
        output=segments.action[rows, slots],
        reward=segments.facts["raw_reward"][rows, following],
        terminated=segments.facts["terminated"][rows, following],
        truncated=segments.facts["truncated"][rows, following],
    )


def _joined(parts: list[_Steps]) -> _Steps:
    if len(parts) == 1:
        return parts[0]
    joined = _Steps(*map(np.concatenate, zip(*parts, strict=True)))
    offsets = np.cumsum([0, *(len(part.frames) for part in parts[:-1])])
    stacks = [part.stacks + offset for part, offset in zip(parts, offsets, strict=True)]
    return joined._replace(stacks=np.concatenate(stacks))


class StepDecoder:
    """From frames and the network's outputs back to observations and actions."""

    def __init__(self, record: checkpoint.CheckpointRecord, with_masks: bool) -> None:
        config = record.config
        spec = record.spec
        games = config.games[:1] if spec.atari else config.games  # all Atari screens are alike
        views = [view_of(game, config.env, spec) for game in games]
        self._view = max(views, key=lambda view: len(view.actions))
        self._spaces = self._view.array_spaces()
        self._choices = np.array(self._view.actions.choices)
        self._is_atari = spec.atari
        self._is_stacked = bool(stack_axis(config.env, spec))
        self._with_masks = with_masks
        if with_masks and spec.atari:
            raise InputError("action_masks=True is not for Atari games, which have no masks")
        for game, view in zip(games, views, strict=True):
            if not _is_decoded_as(view, self._view):
                raise InputError(
                    f"replay does not say which game a step is from, and the spaces of {game} "
                    f"are not those of {games[views.index(self._view)]}"
                )

    def __call__(self, steps: _Steps) -> Transitions:
        parts = self._parts(steps)
        now, later = (slice(-1), slice(1, None)) if self._is_stacked else (0, 1)
        batch = Transitions(
            observation=self._observations(parts, steps, now),
            action=self._actions(steps),
            reward=steps.reward,
            next_observation=self._observations(parts, steps, later),
            terminated=steps.terminated,
            truncated=steps.truncated,
        )
        if self._with_masks:
            batch["action_mask"] = steps.masks[steps.stacks[:, -2]]
            batch["next_action_mask"] = steps.masks[steps.stacks[:, -1]]
        return batch

    def _observations(self, parts: _Parts, steps: _Steps, places: slice | int) -> Any:
        arrays = {path: part[steps.stacks[:, places]] for path, part in parts.items()}
        for array in arrays.values():
            array[steps.is_blank[:, places]] = 0
        return self._view.encoder.nest(arrays)

    def _parts(self, steps: _Steps) -> _Parts:
        """Each is [frames, ...]."""
        encoder = self._view.encoder
        arrays = encoder.split(steps.frames)
        found = {reader.path: each for reader, each in zip(encoder.readers, arrays, strict=True)}
        if encoder.has_mask and (MASK_KEY,) not in found:
            found[MASK_KEY,] = self._own_masks(steps.masks)
        parts = {}
        for path, space in self._spaces.items():
            shape = (len(steps.frames), *(space.shape or ()))
            parts[path] = found[path].reshape(shape).astype(space.dtype, copy=False)
        return parts

    def _own_masks(self, legal: np.ndarray) -> np.ndarray:
        """A `Dict`'s own masks are not in the frames. An entry is 1 if a legal action needs it."""
        size = math.prod(self._spaces[MASK_KEY,].shape or ())
        entries = self._view.actions.mask_entries(size)
        if len(entries) == 1:
            return legal
        return legal @ (entries[..., None] == np.arange(size)).any(0)

    def _actions(self, steps: _Steps) -> np.ndarray:
        if not self._is_atari:
            return self._choices[steps.output]
        # Each game numbers the joystick actions that it has, in their order.
        return steps.masks.cumsum(1)[steps.stacks[:, -2], steps.output] - 1


def _is_decoded_as(view: GameView, other: GameView) -> bool:
    """Whether `other` would give this game's observations and actions too."""

    def form(each: GameView) -> list[Any]:
        """All that decoding depends on. Most bounds of a `Box` do not matter."""
        facts: list[Any] = [np.array(each.actions.choices[: len(view.actions)]).tolist()]
        for reader in each.encoder.readers:
            scale = None if reader.scale is None else reader.scale.tolist()
            space = reader.space if reader.is_one_hot else reader.space.shape
            facts += [reader.path, space, reader.bounds, scale]
        return facts

    return form(view) == form(other)
