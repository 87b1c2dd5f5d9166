"""A copy of a run folder at an fsspec URL, so that the run outlives its machine.

The copy has the run folder's layout, and `mirror.json`. That names the run, and lists the folders
that have arrived whole: nothing else counts.
"""

import contextlib
import json
import logging
import os
import re
import secrets
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec

from distributed_rl.config.loading import read_stored
from distributed_rl.errors import InputError, RunError
from distributed_rl.runs import checkpoint, files
from distributed_rl.runs.folder import RunFolder

logger = logging.getLogger(__name__)

INDEX_FILE = "mirror.json"
ID_FILE = ".run-id"
_STEP_FOLDER = re.compile(r"(checkpoints|replay)/step-(\d+)")
_PIECES = "replay/pieces"
_LOCAL_ONLY = re.compile(r"\..*|damaged-.*|wandb")

Stamps = dict[str, list[int]]
"""By file: its size and the time of its last change."""
Listing = dict[str, Stamps]
"""By folder."""
Held = dict[Path, bytes]


class Mirror:
    """Uploads on a thread. Whoever makes one holds the folder's lock, and has called `restore`."""

    def __init__(self, folder: RunFolder, url: str) -> None:
        self._folder = folder
        self._store = _Store(url)
        self._thread = ThreadPoolExecutor(1, "mirror")
        self._writer: str | None = None
        self._next: Future[None] | None = None
        self.push()

    def push(self) -> None:
        """Asks for an upload and returns at once. After a failure, the next one catches up."""
        if self._next is None or self._next.running() or self._next.done():
            self._next = self._thread.submit(self._try_upload)

    def close(self) -> None:
        """Waits until the mirror has everything, or raises."""
        self._thread.shutdown(cancel_futures=True)
        with _reported(RunError, f"{self._folder.path} is whole, but not in {self._store.url}"):
            self._upload()

    def _try_upload(self) -> None:
        try:
            self._upload()
        except Exception as error:  # each fsspec backend has its own
            logger.warning("The mirror %s is behind: %s", self._store.url, error)

    def _upload(self) -> None:
        store = self._store
        index = self._claim()
        theirs = index["folders"]
        ours, held = _list_and_hold_newest(self._folder.path, theirs)
        for name in sorted(ours, key=_upload_order):
            if theirs.get(name) == ours[name]:
                continue
            if not _STEP_FOLDER.fullmatch(name):
                ours[name] = self._upload_files(name, ours[name], theirs.get(name, {}), held)
                # Pieces that are gone here stay listed, until the replay that needs them is not.
                theirs[name] = theirs.get(name, {}) | ours[name]
            else:
                if theirs.pop(name, None):
                    store.write_index(index)
                    store.prune(keep=theirs)  # it may have lost a file
                if self._upload_files(name, ours[name], {}, held) != ours[name]:
                    del ours[name]  # a newer checkpoint has displaced it
                    continue
                theirs[name] = ours[name]
            store.write_index(index)
        if theirs != ours:
            store.write_index(index | {"folders": ours})
        store.prune(keep=ours)
        if not all(path.exists() for path in held if path.parent.parent.name == "checkpoints"):
            logger.warning("The mirror %s is behind: the link is too slow.", store.url)

    def _upload_files(self, folder: str, ours: Stamps, theirs: Stamps, held: Held) -> Stamps:
        """Those of `ours` that the mirror now has: all but any that were deleted meanwhile."""
        write = self._store.write if _STEP_FOLDER.fullmatch(folder) else self._store.replace
        arrived = {}
        for file, stamp in ours.items():
            if theirs.get(file) != stamp:
                path = self._folder.path / folder / file
                try:
                    data = held.get(path) or path.read_bytes()
                except FileNotFoundError:
                    continue
                write(f"{folder}/{file}", data)
            arrived[file] = stamp
        return arrived

    def _claim(self) -> dict[str, Any]:
        """The index. Of two machines that have the same run, the later to start gets the mirror."""
        index = self._store.index_for(self._folder)
        if self._writer is None:
            index["writer"] = secrets.token_hex(8)
            self._store.write_index(index)
            self._writer = index["writer"]
        elif index.get("writer", self._writer) != self._writer:
            raise RunError("another process has resumed the run from it")
        return index | {"writer": self._writer}


def check_url(url: str) -> None:
    """The URL goes into config.yaml, checkpoints and logs, so it must hold no secret."""
    if re.search(r"://[^/@]*:.*@|\?", url):
        raise InputError(
            "mirror must hold no password or query: give credentials in the environment"
        )


def stored_settings(url: str) -> dict[str, Any]:
    """The settings of the run at `url`, less those about its old machine. Empty if it has none."""
    with _opened(url) as store:
        if not store.index()["folders"]:
            return {}
        stored = read_stored(store.read("config.yaml"), "its config.yaml")
    return {key: value for key, value in stored.items() if key not in ("run_dir", "address")}


def restore(folder: RunFolder, url: str) -> None:
    """Brings the run down if `folder`, whose lock the caller holds, lacks it or is behind.

    Refuses a mirror that cannot be written, or that holds anything but this run.
    """
    with _opened(url) as store:
        if store.is_inside(folder.path):
            raise InputError("it is inside the run folder")
        index = store.index_for(folder)
        theirs = index["folders"]
        if not theirs:
            return store.write_index(index)
        local = [_step(f"checkpoints/{path.name}") for path in checkpoint.all_in(folder.path)]
        if folder.holds_run() and max(map(_step, theirs)) <= max(local, default=0):
            return
        logger.info("Fetching the run from %s.", url)
        # The newest checkpoint comes last, so that a fetch that was cut short is made again.
        for name in sorted(theirs, key=lambda name: (name != ".", _step(name))):
            _fetch(store, folder.path, name, theirs[name])


def _fetch(store: "_Store", run: Path, name: str, stamps: Stamps) -> None:
    def download(file: str, path: Path) -> None:
        path.write_bytes(store.read(f"{name}/{file}"))
        os.utime(path, ns=(stamps[file][1],) * 2)  # so that it is not uploaded again

    if _STEP_FOLDER.fullmatch(name):
        with files.atomic(run / name) as scratch:
            scratch.mkdir()
            for file in stamps:
                download(file, scratch / file)
    else:
        for file in sorted(stamps, key=lambda file: file != "config.yaml"):
            with files.atomic(run / name / file) as scratch:
                download(file, scratch)


def _list(run: Path) -> Listing:
    listing: Listing = {}
    for parent, folders, names in os.walk(run):
        folders[:] = [folder for folder in folders if not _LOCAL_ONLY.fullmatch(folder)]
        folder = Path(parent).relative_to(run).as_posix()
        stamps = {}
        for name in (name for name in names if not name.startswith(".")):
            with contextlib.suppress(FileNotFoundError):  # deleted meanwhile
                stat = Path(parent, name).stat()
                stamps[name] = [stat.st_size, stat.st_mtime_ns]
        if stamps and Path(parent).exists():
            listing[folder] = stamps
    return listing


def _list_and_hold_newest(run: Path, theirs: Listing) -> tuple[Listing, Held]:
    """Also reads the newest checkpoint and record of replay, if the mirror lacks them. On a slow
    link they are deleted before their turn comes."""
    while True:
        ours = _list(run)
        newest = max(ours, key=_step, default="")
        wanted = [name for name in ours if name == newest or name.startswith("replay/step-")]
        missing = [name for name in wanted if ours[name] != theirs.get(name)]
        paths = [run / name / file for name in missing for file in ours[name]]
        with contextlib.suppress(FileNotFoundError):
            return ours, {path: path.read_bytes() for path in paths}


def _upload_order(name: str) -> tuple:
    """What a checkpoint needs goes before it: the history, and replay. Then the newest first."""
    return name != ".", name != _PIECES, not name.startswith("replay/"), -_step(name)


def _step(name: str) -> int:
    """A checkpoint's step; 0 for any other folder."""
    match = _STEP_FOLDER.fullmatch(name)
    return int(match[2]) if match and match[1] == "checkpoints" else 0


@contextlib.contextmanager
def _reported(kind: type[Exception], what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each fsspec backend has its own
        raise kind(f"{what}: {error}") from None


@contextlib.contextmanager
def _opened(url: str) -> Iterator["_Store"]:
    check_url(url)
    with _reported(InputError, f"cannot use mirror={url}"):
        yield _Store(url)


class _Store:
    """The files at a URL."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._fs, root = fsspec.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)
        self._root = PurePosixPath(root)

    def is_inside(self, path: Path) -> bool:
        return "file" in self._fs.protocol and self._root.is_relative_to(path)

    def index(self) -> dict[str, Any]:
        try:
            index = json.loads(self.read(INDEX_FILE))
        except FileNotFoundError:
            if any(not name.startswith(".") for name in self._names(".")):
                raise InputError("it is not empty and holds no run; choose another") from None
            return {"folders": {}}
        paths = [PurePosixPath(d, file) for d, names in index["folders"].items() for file in names]
        if any(path.is_absolute() or ".." in path.parts for path in paths):
            raise InputError(f"its {INDEX_FILE} names a file outside the run folder")
        return index

    def index_for(self, folder: RunFolder) -> dict[str, Any]:
        """The index, unless it is another run's. A folder with no run takes the mirror's id."""
        index = self.index()
        id_file = folder.path / ID_FILE
        if index["folders"] and not folder.holds_run():
            files.write_text(id_file, index["run"])
        elif not id_file.exists():
            files.write_text(id_file, secrets.token_hex(16))
        run = id_file.read_text(encoding="utf-8")
        if index["folders"] and index["run"] != run:
            raise InputError(f"it holds another run than {folder.path} does")
        return index | {"run": run}

    def write_index(self, index: dict[str, Any]) -> None:
        self.replace(INDEX_FILE, json.dumps(index).encode())

    def read(self, name: str) -> bytes:
        return self._fs.cat_file(str(self._root / name))

    def write(self, name: str, data: bytes) -> None:
        path = self._root / name
        if not self._fs.async_impl:  # object stores have no folders: this would make a bucket
            self._fs.makedirs(str(path.parent), exist_ok=True)
        self._fs.pipe_file(str(path), data)

    def replace(self, name: str, data: bytes) -> None:
        """A write that happens whole or not at all, as any write to an object store does."""
        if self._fs.async_impl:
            return self.write(name, data)
        self.write(".partial", data)
        self._fs.makedirs(str((self._root / name).parent), exist_ok=True)
        self._fs.mv(str(self._root / ".partial"), str(self._root / name))

    def prune(self, keep: Listing) -> None:
        """Deletes old checkpoints and replay, and any whose upload was cut short."""
        for parent in "checkpoints", "replay":
            for name in (f"{parent}/{child}" for child in self._names(parent)):
                if _STEP_FOLDER.fullmatch(name) and name not in keep:
                    self._fs.rm(str(self._root / name), recursive=True)
        for piece in set(self._names(_PIECES)) - set(keep.get(_PIECES, ())):
            if re.fullmatch(r"\d+-\d+\.safetensors", piece):
                self._fs.rm(str(self._root / _PIECES / piece))

    def _names(self, folder: str) -> list[str]:
        try:
            paths = self._fs.ls(str(self._root / folder), detail=False)
        except FileNotFoundError:
            return []
        return [PurePosixPath(p).name for p in paths if PurePosixPath(p) != self._root / folder]
