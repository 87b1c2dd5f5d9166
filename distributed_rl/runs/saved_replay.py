"""Replay on disk, written as it grows. docs/run-folder.md describes the format.

A segment never changes, so it is written once, in a piece with others, and known by its number. At
each checkpoint a small record says which segments were in replay, and with what priorities. A piece
is deleted when neither the last record nor replay itself has any of its segments.
"""

import contextlib
import functools
import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydantic

from distributed_rl.envs.spec import Spec
from distributed_rl.replay import packing
from distributed_rl.replay.segments import Segments
from distributed_rl.runs import checkpoint, files
from distributed_rl.runs.checkpoint import DamagedError

logger = logging.getLogger(__name__)

RECORD_FILE = "replay.json"
PRIORITIES_FILE = "priorities.safetensors"
FACT_PREFIX = "fact."
PIECE_BYTES = 2**24  # held in memory until there is this much, or a checkpoint
PIECES_IN_REPLAY = 16  # at least, so that the oldest, partly evicted, wastes little of the disk

Priorities = tuple[np.ndarray, np.ndarray]
"""The numbers of some segments, and their priorities, [segments, slots]."""


class Piece(NamedTuple):
    first: int
    last: int
    sha256: str

    @property
    def file(self) -> str:
        return f"{self.first}-{self.last}.safetensors"


class Contents(NamedTuple):
    numbers: Sequence[int] = ()
    """Of the segments in replay, oldest first."""
    next_number: int = 0


class ReplayIndex(NamedTuple):
    """What a record says. One of format version 1 names no pieces."""

    format_version: int
    pieces: Sequence[Piece] = ()
    numbers: np.ndarray = np.zeros(0, np.int64)
    """Of the segments in replay."""


class Numbered(NamedTuple):
    segments: Segments
    numbers: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Numbered":
        return Numbered(self.segments.take(rows), self.numbers[rows])


class SavedReplay:
    """Whoever calls a method that writes holds the run folder's lock."""

    def __init__(self, run: Path, spec: Spec, capacity_segments: int) -> None:
        self._folder = run / "replay"
        self._spec = spec
        self._piece_segments = max(1, capacity_segments // PIECES_IN_REPLAY)
        self._pieces: list[Piece] = []
        self._unwritten: list[Numbered] = []
        self._unwritten_bytes = 0
        self._write_at_bytes = PIECE_BYTES
        self._recorded: set[Piece] = set()
        self._priorities: dict[int, np.ndarray] = {}
        self._held: list[int] = []
        self._read_piece = functools.lru_cache(2)(self._read_or_skip)

    def open(self, step: int) -> Contents:
        """What replay held at `step`, or as near to it as any was saved.

        Replay of format version 1 is written anew, and its old files go at the next checkpoint.
        """
        found = checkpoint.step_folders(self._folder)
        for path in sorted(found, key=lambda path: abs(checkpoint.step_of(path) - step)):
            try:
                record = checkpoint.read_record(path / RECORD_FILE)
                if record["format_version"] == 1:
                    return self._take_over(_read_version_1(path, record["sha256"]))
                pieces, arrays = _read_listed(path, record)
            except (DamagedError, KeyError, TypeError) as error:
                logger.warning("Cannot use the replay in %s: %s", path, error)
                continue
            self._pieces = pieces
            self._recorded = set(pieces)
            self._priorities = dict(zip(arrays["known"].tolist(), arrays["priority"], strict=True))
            numbers = arrays["numbers"].tolist()
            return Contents(numbers, max([-1, *numbers, *(piece.last for piece in pieces)]) + 1)
        return Contents()

    def append(self, segments: Segments, numbers: Sequence[int], oldest: int) -> None:
        """`oldest` is the lowest number still in replay."""
        packed = segments._replace(frames=packing.pack(segments.frames, self._spec))
        copy = Numbered(packed, np.array(numbers)).take(np.arange(len(numbers)))  # not Ray's memory
        self._unwritten.append(copy)
        self._unwritten_bytes += _bytes_of(copy.segments)
        if self._unwritten_bytes < self._write_at_bytes:
            return
        self._forget_before(min([oldest, *self._held[:1]]))
        if self._unwritten_bytes >= PIECE_BYTES / 2:  # else replay is small, and can wait
            with contextlib.suppress(OSError):  # the next checkpoint tries again, and reports it
                self._write_pieces()
        self._write_at_bytes = self._unwritten_bytes + PIECE_BYTES

    def hold(self, numbers: list[int]) -> None:
        """Notes what is in replay now, for `record`."""
        self._held = numbers

    def record(self, step: int, priorities: Iterable[Priorities]) -> None:
        """Makes what is held the replay of `step`. That of earlier steps stays until `tidy`."""
        self._forget_before(self._held[0] if self._held else 0)
        self._write_pieces()
        for numbers, rows in priorities:
            self._priorities.update(zip(numbers.tolist(), rows.copy(), strict=True))
        self._priorities = {n: self._priorities[n] for n in self._held if n in self._priorities}
        arrays: checkpoint.Arrays = {
            "numbers": np.array(self._held, np.int64),
            "known": np.array(list(self._priorities), np.int64),
            "priority": np.array(list(self._priorities.values()), np.float32),
        }
        with files.atomic(self._folder / f"step-{step}") as scratch:
            scratch.mkdir()
            record = {
                "format_version": checkpoint.FORMAT_VERSION,
                "pieces": self._pieces,
                "sha256": checkpoint.write_arrays(scratch / PRIORITIES_FILE, arrays),
            }
            (scratch / RECORD_FILE).write_text(json.dumps(record), encoding="utf-8")
        self._recorded |= set(self._pieces)

    def tidy(self, step: int) -> None:
        """Once the checkpoint of `step` is safe, deletes all that its replay does not need."""
        self._recorded = set(self._pieces)
        self._held = []
        needed = {f"step-{step}", "pieces", *(piece.file for piece in self._pieces)}
        for path in [*self._folder.iterdir(), *self._folder.glob("pieces/*")]:
            if path.name not in needed:
                files.remove(path)

    def make_room(self) -> None:
        """After a failed write, deletes the pieces that only the last record still has. Otherwise a
        disk with room for one replay might never take another record."""
        for piece in self._recorded - set(self._pieces):
            files.remove(self._folder / "pieces" / piece.file)
        self._recorded &= set(self._pieces)

    def read(self, numbers: Sequence[int]) -> Numbered | None:
        """Those of the segments that are whole, oldest first, with the priorities last recorded."""
        low = min(numbers)
        high = max(numbers)
        pieces = (self._read_piece(p) for p in self._pieces if p.first <= high and p.last >= low)
        sources = [*filter(None, pieces), *self._unwritten]
        parts = [each.take(np.isin(each.numbers, numbers)) for each in sources]
        if not any(len(part.numbers) for part in parts):
            return None
        found = _joined(parts)
        for row, number in enumerate(found.numbers.tolist()):
            found.segments.priority[row] = self._priorities.get(
                number, found.segments.priority[row]
            )
        return found

    def read_in_pieces(self, numbers: Sequence[int]) -> Iterator[Numbered]:
        """Like `read`, with little in memory at once, and with every fact that each has."""
        spans = [(piece.first, piece.last) for piece in self._pieces]
        spans += [(each.numbers.min(), each.numbers.max()) for each in self._unwritten]
        for first, last in spans:
            within = [number for number in numbers if first <= number <= last]
            found = self.read(within) if within else None
            if found:
                yield found

    def _take_over(self, pieces: Iterable[Segments]) -> Contents:
        count = 0
        for segments in pieces:
            self.append(segments, range(count, count + len(segments.priority)), oldest=0)
            count += len(segments.priority)
        return Contents(range(count), count)

    def _forget_before(self, oldest: int) -> None:
        self._unwritten = [each for each in self._unwritten if each.numbers.max() >= oldest]
        self._unwritten_bytes = sum(_bytes_of(each.segments) for each in self._unwritten)
        for piece in self._pieces:
            if piece.last < oldest and piece not in self._recorded:
                files.remove(self._folder / "pieces" / piece.file)
        self._pieces = [piece for piece in self._pieces if piece.last >= oldest]

    def _write_pieces(self) -> None:
        while self._unwritten:
            # Joining keeps only the facts that all parts have, and those of version 1 have none.
            _, alike = next(itertools.groupby(self._unwritten, lambda e: set(e.segments.facts)))
            sizes = np.cumsum([len(each.numbers) for each in alike])
            count = max(1, int(np.searchsorted(sizes, self._piece_segments, side="right")))
            segments, numbers = _joined(self._unwritten[:count])
            arrays = _to_arrays(segments) | {"numbers": numbers}
            piece = Piece(int(numbers[0]), int(numbers[-1]), sha256="")
            with files.atomic(self._folder / "pieces" / piece.file) as scratch:
                piece = piece._replace(sha256=checkpoint.write_arrays(scratch, arrays))
            self._pieces.append(piece)
            self._unwritten_bytes -= sum(
                _bytes_of(each.segments) for each in self._unwritten[:count]
            )
            del self._unwritten[:count]

    def _read_or_skip(self, piece: Piece) -> Numbered | None:
        try:
            return _read_piece(self._folder, piece)
        except DamagedError as error:
            logger.warning("%s; going on with the rest of replay", error)
            return None


def newest_index(run: Path) -> ReplayIndex | None:
    """For a reader, who needs no lock. None if the run has saved no replay."""
    while found := checkpoint.step_folders(run / "replay"):
        try:
            record = checkpoint.read_record(found[-1] / RECORD_FILE)
            if record["format_version"] == 1:
                return ReplayIndex(1)
            pieces, arrays = _read_listed(found[-1], record)
            return ReplayIndex(record["format_version"], pieces, arrays["numbers"])
        except DamagedError:
            if found[-1].exists():  # else the run has just replaced it with a newer one
                raise
    return None


def stream(run: Path, index: ReplayIndex) -> Iterator[Segments]:
    """The segments that were in replay, a piece at a time, with the priorities they came with.

    A run that goes on deletes its oldest pieces, and so does one on a full disk. Those are skipped.
    """
    gone = 0
    for piece in index.pieces:
        try:
            segments, numbers = _read_piece(run / "replay", piece)
        except DamagedError:
            if (run / "replay" / "pieces" / piece.file).exists():
                raise
            gone += 1
            continue
        is_held = np.isin(numbers, index.numbers)
        yield segments if is_held.all() else segments.take(is_held)
    if gone and gone == len(index.pieces):
        raise DamagedError(f"the files in {run / 'replay' / 'pieces'} have been deleted")
    if gone:
        logger.warning("Left out %d piece(s) of replay that had been deleted from %s.", gone, run)


def _read_listed(path: Path, record: dict[str, Any]) -> tuple[list[Piece], checkpoint.Arrays]:
    """The pieces that the record in the folder `path` lists, and the arrays beside it."""
    try:
        pieces = pydantic.TypeAdapter(list[Piece]).validate_python(record["pieces"])
        return pieces, checkpoint.read_arrays(path / PRIORITIES_FILE, record["sha256"])
    except (KeyError, pydantic.ValidationError):
        raise DamagedError(f"{path / RECORD_FILE} is damaged: it lists no pieces") from None


def _read_piece(folder: Path, piece: Piece) -> Numbered:
    arrays = checkpoint.read_arrays(folder / "pieces" / piece.file, piece.sha256)
    numbers = arrays.pop("numbers")
    return Numbered(_from_arrays(arrays), numbers)


def _read_version_1(path: Path, hashes: list[str]) -> Iterator[Segments]:
    """Its pieces hold the same derived columns, and no facts."""
    for number, sha256 in enumerate(hashes):
        try:
            yield _from_arrays(checkpoint.read_arrays(path / f"{number}.safetensors", sha256))
        except DamagedError as error:
            logger.warning("%s; going on with the rest of replay", error)


def _joined(parts: Sequence[Numbered]) -> Numbered:
    numbers = np.concatenate([part.numbers for part in parts])
    joined = Numbered(Segments.join([part.segments for part in parts]), numbers)
    return joined.take(numbers.argsort())


def _bytes_of(segments: Segments) -> int:
    columns = [*segments.columns().values(), *segments.facts.values()]
    packed = sum(map(len, segments.frames.flat)) if packing.is_packed(segments.frames) else 0
    return packed + sum(column.nbytes for column in columns)


def _to_arrays(segments: Segments) -> checkpoint.Arrays:
    arrays = segments.columns() | {FACT_PREFIX + name: a for name, a in segments.facts.items()}
    if packing.is_packed(segments.frames):
        arrays["frames"], arrays["frame_sizes"] = packing.to_arrays(segments.frames)
    return arrays


def _from_arrays(arrays: checkpoint.Arrays) -> Segments:
    if "frame_sizes" in arrays:
        arrays["frames"] = packing.from_arrays(arrays["frames"], arrays.pop("frame_sizes"))
    names = [name for name in arrays if name.startswith(FACT_PREFIX)]
    facts = {name.removeprefix(FACT_PREFIX): arrays.pop(name) for name in names}
    return Segments(**arrays, facts=facts)
