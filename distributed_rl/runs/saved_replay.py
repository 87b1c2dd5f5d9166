"""Replay on disk: pieces of segments, oldest first, that fit any number of shards."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from distributed_rl.replay import packing
from distributed_rl.replay.segments import Segments
from distributed_rl.runs import checkpoint, files

RECORD_FILE = "replay.json"


def path_for(run: Path, step: int) -> Path:
    return run / "replay" / f"step-{step}"


def write(path: Path, pieces: Iterable[Segments]) -> None:
    """Saves the pieces, then deletes any replay saved earlier."""
    with files.atomic(path) as scratch:
        scratch.mkdir()
        hashes = []
        for number, piece in enumerate(pieces):
            arrays = piece._asdict()
            if packing.is_packed(piece.frames):
                arrays["frames"], arrays["frame_sizes"] = packing.to_arrays(piece.frames)
            hashes.append(checkpoint.write_arrays(scratch / f"{number}.safetensors", arrays))
        record = {"format_version": checkpoint.FORMAT_VERSION, "sha256": hashes}
        (scratch / RECORD_FILE).write_text(json.dumps(record), encoding="utf-8")
    for other in path.parent.iterdir():
        if other != path:
            files.remove(other)


def read(path: Path) -> Iterator[Segments]:
    for number, sha256 in enumerate(checkpoint.read_record(path / RECORD_FILE)["sha256"]):
        arrays = checkpoint.read_arrays(path / f"{number}.safetensors", sha256)
        if "frame_sizes" in arrays:
            arrays["frames"] = packing.from_arrays(arrays["frames"], arrays.pop("frame_sizes"))
        yield Segments(**arrays)
