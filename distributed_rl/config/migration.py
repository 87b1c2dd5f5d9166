"""Brings settings that an earlier release stored up to date, before they are validated.

To rename or drop a setting, or to change what it means, raise `FORMAT_VERSION` and add a step.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from distributed_rl.errors import InputError

FORMAT_VERSION = 2
"""Of everything in a run folder: settings, checkpoints and saved replay."""

Values = dict[str, Any]
"""Settings by dotted key. One that is absent takes its default."""


def _unset_old_defaults(values: Values) -> None:
    """Version 1 stored defaults like choices. These would keep a run from the shorter period, and
    stack its vectors."""
    for key, default in ("checkpoint.period_minutes", 5.0), ("env.frame_stack", 4):
        if values.get(key) == default:
            del values[key]


STEPS: dict[int, Callable[[Values], None]] = {1: _unset_old_defaults}
"""By the version that each starts from."""


def migrate(values: Mapping[str, Any], version: int) -> Values:
    migrated = dict(values)
    for earlier in range(version, FORMAT_VERSION):
        STEPS[earlier](migrated)
    return migrated


def refuse_newer(version: int, place: str | Path) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{place} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade distributed-rl"
        )


def version_line() -> str:
    """The first line of a stored config.yaml. As a comment, it is no setting."""
    return f"# format_version: {FORMAT_VERSION}\n"


def stated_version(data: bytes) -> int | None:
    """What the first line of a config file gives. Version 1 and a user's own files have none."""
    match = re.match(rb"# format_version: ([1-9]\d{0,8})\s", data)
    return int(match[1]) if match else None
