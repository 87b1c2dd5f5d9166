"""Mends the files of an offline W&B run that a full disk or a crash cut short.

`wandb sync` stops at a record that is not whole, and leaves out every later part of that run.
A file is a header and then a LevelDB log: blocks of chunks, of which one or more make a record.
"""

import os
import struct
from pathlib import Path

FILE_HEADER_BYTES = 7
BLOCK_BYTES = 32_768
CHUNK_HEADER = struct.Struct("<4xHB")  # a checksum, the length, and the chunk's place in its record
ENDS_RECORD = (1, 4)


def mend(home: Path, run_id: str) -> None:
    """Cuts each part back to its last whole record. One that has none is set aside."""
    for file in list(home.glob(f"offline-run-*/run-{run_id}.wandb")):
        data = file.read_bytes()
        end = _end_of_last_record(data)
        if end == 0:
            file.parent.rename(home / f"empty-{file.parent.name}")
        elif end < len(data):
            os.truncate(file, end)


def _end_of_last_record(data: bytes) -> int:
    end = 0
    position = FILE_HEADER_BYTES
    while position + CHUNK_HEADER.size <= len(data):
        length, place = CHUNK_HEADER.unpack_from(data, position)
        position += CHUNK_HEADER.size + length
        if place in ENDS_RECORD and position <= len(data):
            end = position
        left_in_block = -position % BLOCK_BYTES
        if left_in_block < CHUNK_HEADER.size:
            position += left_in_block
    return end
