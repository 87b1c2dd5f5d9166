"""The two ways a command fails."""

import contextlib
import difflib
import errno
from collections.abc import Iterable, Iterator

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""What a write meets on a full disk, over a quota, or over a limit on a file's size."""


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
    """The error for a misspelt name, with the nearest real one."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    nearest = [key for key in by_lowercase if key.endswith(f".{name.lower()}")]
    nearest += difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.5)
    hint = f"; did you mean {by_lowercase[nearest[0]]!r}?" if nearest else ""
    return InputError(f"unknown {kind} {name!r}{hint}")
