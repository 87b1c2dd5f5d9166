"""Every episode that a run's checkpoints were scored on. docs/run-folder.md gives the format."""

import collections
import itertools
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from distributed_rl.results import version_1
from distributed_rl.runs import files

RANDOM = "random"
"""In place of a hash of weights: the policy that acts at random."""

logger = logging.getLogger(__name__)


class Series(NamedTuple):
    """The episodes that one policy plays of one game, under one protocol and from one seed."""

    step: int
    weights: str
    """Their hash: after a crash, a run may pass a step again with other weights."""
    game: str
    held_out: bool
    protocol: str
    """From `freeze`."""
    seed: int
    code: str = ""
    """A hash of the user's own code that was played, if any was."""

    def of_any_code(self) -> Self:
        return self._replace(code="", seed=0)

    def at_random(self) -> Self:
        return self._replace(step=0, weights=RANDOM, held_out=False)


class EpisodeRecord(NamedTuple):
    score: float
    length: int
    truncated: bool
    planned: int
    """How many episodes the evaluation that played it had asked for."""
    info: dict[str, float] | None = None
    """The numbers in the `info` of its last step."""


def freeze(protocol: Mapping[str, Any]) -> str:
    return json.dumps(protocol, sort_keys=True)


class Records:
    """Lines are only ever appended, each in one write, so several processes may add to them."""

    def __init__(self, run: Path) -> None:
        self._file = run / "eval" / "episodes.jsonl"
        self._is_writable = True
        self.episodes: dict[Series, dict[int, EpisodeRecord]] = collections.defaultdict(dict)
        """By their number in the series."""
        self._latest_code: dict[Series, str] = {}
        protocol = None
        frozen = ""
        for line in self._lines(run):
            try:
                if line["protocol"] != protocol:
                    frozen = freeze(line["protocol"])
                    protocol = line["protocol"]
                self._note(line | {"protocol": frozen})
            except (KeyError, TypeError, ValueError) as error:
                logger.warning("Skipped a damaged record in %s: %r", self._file, error)

    def has_latest_code(self, series: Series) -> bool:
        """Whether these weights have not been scored on the game with other code since."""
        return self._latest_code.get(series.of_any_code()) == series.code

    def missing(self, series: Series, count: int) -> list[int]:
        return [number for number in range(count) if number not in self.episodes[series]]

    def first(self, series: Series, count: int) -> list[EpisodeRecord]:
        return [self.episodes[series][number] for number in range(count)]

    def finished(self, series: Series) -> list[EpisodeRecord]:
        """Those of the largest evaluation that came to its end.

        Short episodes end first, so what an unfinished evaluation has played is biased.
        """
        played = self.episodes.get(series, {})
        unbroken = next(number for number in itertools.count() if number not in played)
        whole = [record.planned for record in played.values() if record.planned <= unbroken]
        return self.first(series, max(whole, default=0))

    def add(self, series: Series, number: int, record: EpisodeRecord) -> None:
        self._remember(series, number, record)
        if not self._is_writable:
            return
        line = series._asdict() | {"protocol": json.loads(series.protocol), "episode": number}
        line |= {key: value for key, value in record._asdict().items() if value is not None}
        if not series.code:
            del line["code"]
        try:
            self._append(json.dumps(line).encode())
        except OSError as error:
            self._is_writable = False
            logger.warning("Episodes are not kept in %s: %s.", self._file.parent, error.strerror)

    def _append(self, line: bytes) -> None:
        self._file.parent.mkdir(exist_ok=True)
        with self._file.open("a+b") as file:
            last_byte = os.pread(file.fileno(), 1, max(0, file.tell() - 1))
            is_torn = last_byte not in (b"", b"\n")  # by a full disk, or a crash of the machine
            if is_torn:
                line = b"\n" + line
            file.write(line + b"\n")

    def _lines(self, run: Path) -> Iterator[dict[str, Any]]:
        yield from version_1.episodes_in_results(run)
        yield from files.read_json_lines(self._file)

    def _note(self, line: dict[str, Any]) -> None:
        line.setdefault("code", "")
        series = Series(*(line[name] for name in Series._fields))
        info = {key: float(value) for key, value in dict(line.get("info", {})).items()}
        record = EpisodeRecord(
            score=float(line["score"]),
            length=int(line["length"]),
            truncated=bool(line["truncated"]),
            planned=int(line["planned"]),
            info=info or None,
        )
        self._remember(series, int(line["episode"]), record)

    def _remember(self, series: Series, number: int, record: EpisodeRecord) -> None:
        self.episodes[series][number] = record
        self._latest_code[series.of_any_code()] = series.code
