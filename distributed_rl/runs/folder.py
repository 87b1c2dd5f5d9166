"""The run folder: its settings, its history of metrics, and the lock on both."""

import contextlib
import json
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from distributed_rl.config.fields import Section
from distributed_rl.config.loading import to_yaml
from distributed_rl.errors import InputError
from distributed_rl.runs import files

Row = dict[str, Any]


class RunFolder:
    """Anyone may read one at any time; only the holder of `lock()` writes."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config_file = self.path / "config.yaml"
        self.metrics_file = self.path / "metrics.jsonl"

    @classmethod
    def fresh(cls, label: str) -> "RunFolder":
        """A name under runs/ that no other run has."""
        label = re.sub(r"[^\w-]+", "_", label)[:40]
        return cls(f"runs/{label}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")

    def holds_run(self) -> bool:
        return self.config_file.is_file()

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Makes the folder if need be. Refuses one in use, or one with other things in it."""
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            made = [path for path in (self.path, *self.path.parents) if not path.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            if not self.holds_run() and any(self.path.glob("[!.]*")):
                raise InputError(f"{self.path} is not empty and holds no run; choose another")
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"another process is writing to {self.path}") from None
        except OSError as error:
            raise InputError(f"cannot use {self.path} as a run folder: {error.strerror}") from None
        try:
            yield
        finally:
            if made and not any(self.path.glob("[!.]*")):  # refused before it began: leave no trace
                with contextlib.suppress(OSError):
                    Path(lock.lock_file).unlink()
                    for path in made:
                        path.rmdir()
            lock.release()

    def write_config(self, settings: Section) -> None:
        files.write_text(self.config_file, to_yaml(settings))

    def append(self, row: Mapping[str, Any]) -> None:
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def rows(self) -> list[Row]:
        """The history, without a last line that is still being written."""
        return [self._parse(line) for line in self._lines()]

    def last_row(self) -> Row:
        """Empty if there is none."""
        return self._parse((self._lines() or ["{}"])[-1])

    def rewind(self, step: int) -> None:
        """Moves rows after `step`, which a resume is about to play again, to abandoned.jsonl."""
        kept: list[str] = []
        abandoned: list[str] = []
        for line in self._lines():
            (kept if self._parse(line)["global_step"] <= step else abandoned).append(line + "\n")
        if abandoned:
            with (self.path / "abandoned.jsonl").open("a", encoding="utf-8") as file:
                file.writelines(abandoned)
        files.write_text(self.metrics_file, "".join(kept))

    def _lines(self) -> list[str]:
        if not self.metrics_file.exists():
            return []
        text = self.metrics_file.read_text(encoding="utf-8", errors="replace")
        return [line for line in text.split("\n")[:-1] if line.strip()]

    def _parse(self, line: str) -> Row:
        try:
            return json.loads(line)
        except ValueError:
            raise InputError(f"{self.metrics_file} has a damaged line: {line!r:.60}") from None
