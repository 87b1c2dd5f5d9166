"""The two ways a command fails."""

import contextlib
import difflib
import errno
import re
from collections.abc import Iterable, Iterator

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""What a write meets on a full disk, over a quota, or over a limit on a file's size."""
MIN_NEARNESS = 0.78
MIN_ABBREVIATION = 4


class InputError(ValueError):
    """A mistake in what the user gave us: one line, no traceback, exit status 2."""


class BadDataError(InputError):
    """An environment gave what nothing can be learned from. Making it anew would not help."""


class RunError(RuntimeError):
    """A run that started and could not go on: exit status 1."""


class DivergedError(RunError):
    """The learner's state is no longer worth saving."""


class Stopped(KeyboardInterrupt):
    """A signal ended a job of several runs. What they had done is saved."""

    def __init__(self, signal: str) -> None:
        super().__init__(signal)
        self.signal = signal


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:500]


@contextlib.contextmanager
def blamed_on(what: str) -> Iterator[None]:
    """Makes whatever a user's own code raises in the block an `InputError`."""
    try:
        yield
    except Exception as error:
        raise InputError(f"{what}: {one_line(error)}") from error


def unknown(kind: str, name: str, choices: Iterable[str]) -> InputError:
    """The error for a misspelt name, with the real one if any is near."""
    scored = [(_nearness(name.lower(), choice.lower()), choice) for choice in choices]
    (nearness, _), nearest = max(scored, key=lambda pair: pair[0], default=((0, 0), ""))
    hint = f"; did you mean {nearest!r}?" if nearness >= MIN_NEARNESS else ""
    return InputError(f"unknown {kind} {name!r}{hint}")


def _nearness(name: str, choice: str) -> tuple[float, float]:
    """That of their last words, since all of a group's settings begin alike; then of the whole."""
    whole = difflib.SequenceMatcher(None, name, choice).ratio()
    word = name.rpartition(".")[2]
    other = choice.rpartition(".")[2]
    if word == other or re.sub(r"[._-]", "", name) == re.sub(r"[._-]", "", choice):
        return 1, whole
    nearness = difflib.SequenceMatcher(None, word, other).ratio()
    is_shuffled = sorted(word) == sorted(other)
    shorter, longer = sorted([word, other], key=len)
    is_abbreviated = len(shorter) >= MIN_ABBREVIATION and longer.startswith(shorter)
    return max(nearness, MIN_NEARNESS) if is_shuffled or is_abbreviated else nearness, whole
