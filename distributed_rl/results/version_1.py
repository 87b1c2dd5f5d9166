"""Reads what release 0.1.0 stored in another form than today's."""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from distributed_rl import games
from distributed_rl.runs import checkpoint

logger = logging.getLogger(__name__)


def episodes_in_results(run: Path) -> Iterator[dict[str, Any]]:
    """The run's own episodes in its eval/*.json, as lines of eval/episodes.jsonl.

    Such a file pools every run that was evaluated with this one. Today's files only repeat what is
    on record, and say so with a `format_version`.
    """
    for file in sorted(run.glob("eval/*.json")):
        try:
            document = json.loads(file.read_bytes())
            if "format_version" not in document:
                yield from list(_episodes(document, run))
        except (OSError, ValueError, KeyError, TypeError, IndexError) as error:
            logger.warning("Skipped %s: %r", file, error)


def _episodes(document: dict[str, Any], run: Path) -> Iterator[dict[str, Any]]:
    saved = document["checkpoints"]
    protocol = dict(document["protocol"])
    count = protocol.pop("episodes")
    shared = {"protocol": protocol, "seed": protocol.pop("seed"), "planned": count}
    hashes = _hashes(run)
    for index in _own([Path(each["path"]) for each in saved], run):
        step = saved[index]["step"]
        trained_on = saved[index]["trained_on"]
        if "history" in document:  # each checkpoint has a result of its own
            result = document["history"][index]
            row = 0
        else:
            result = document
            row = index
        for game, scores in result["games"].items():
            policy = {"step": step, "weights": hashes.get(step, "")}
            policy["held_out"] = games.is_held_out(game, trained_on)
            yield from _split(scores, row, count, shared | policy | {"game": game})
            if scores["random"]:
                policy = {"step": 0, "weights": "random", "held_out": False}
                yield from _split(scores["random"], 0, count, shared | policy | {"game": game})


def _split(
    scores: dict[str, Any], row: int, count: int, shared: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """Only the number of episodes that a time limit ended was stored. They are the longest."""
    returns = scores["returns"]
    lengths = scores["lengths"]
    truncated = set(np.argsort(lengths)[::-1][: scores["capped"]].tolist())
    for number, place in enumerate(range(row * count, (row + 1) * count)):
        episode = {"episode": number, "score": returns[place], "length": lengths[place]}
        yield shared | episode | {"truncated": place in truncated}


def _own(paths: list[Path], run: Path) -> list[int]:
    """Which of these checkpoints are the run's. It may have moved, so the ends of paths decide."""
    homes = [path.parents[1] if path.parent.name == "checkpoints" else path for path in paths]
    homes = [home.parent if home.name == checkpoint.BEST else home for home in homes]
    matching = [_shared_ending(home, run) for home in homes]
    own = [index for index, length in enumerate(matching) if length == max(matching)]
    if len({homes[index] for index in own}) > 1:
        raise ValueError("it pools several runs, and none of them has this folder's name")
    return own


def _shared_ending(first: Path, second: Path) -> int:
    """How many of their last parts two paths have in common."""
    count = 0
    for one, other in zip(reversed(first.parts), reversed(second.parts), strict=False):
        if one != other:
            break
        count += 1
    return count


def _hashes(run: Path) -> dict[int, str]:
    """Of the weights that the run still has, by step."""
    found = {}
    for path in run / checkpoint.BEST, *checkpoint.all_in(run):
        with contextlib.suppress(checkpoint.DamagedError):
            found[checkpoint.record_of(path).counters.steps] = checkpoint.weights_hash(path)
    return found
