"""Local files, copied into memory.

None is mapped: a mapped file holds a descriptor, and kills the process if it is truncated or, on
NFS, deleted.
"""

import os
from pathlib import Path

import pyarrow as pa
from fastcrc.crc32 import iscsi as crc32c

CHECKSUM_BYTES = 4
_PIECE_BYTES = 2**20


def read_file(path: Path, start: int = 0, count: int | None = None) -> memoryview:
    """A file's bytes from `start`, or as many of `count` as it has."""
    with path.open("rb") as file:
        buffer = _buffer(os.fstat(file.fileno()).st_size - start if count is None else count)
        file.seek(start)
        return buffer[: file.readinto(buffer)].toreadonly()


def read_with_checksum(path: Path) -> tuple[memoryview, int]:
    """A file that ends in a CRC-32C, and the one that the bytes before it really have.

    Each piece is summed while it is still in the cache, which pays for much of the copy.
    """
    with path.open("rb") as file:
        buffer, checksum = _buffer(os.fstat(file.fileno()).st_size), 0
        body, filled = buffer[:-CHECKSUM_BYTES], 0
        while count := file.readinto(body[filled : filled + _PIECE_BYTES]):
            checksum = crc32c(body[filled : filled + count], checksum)
            filled += count
        filled += file.readinto(buffer[filled:])
    return buffer[:filled].toreadonly(), checksum


def _buffer(size: int) -> memoryview:
    # Arrow's pool reuses memory. Fresh pages would cost as much again as the copy.
    return memoryview(pa.allocate_buffer(size) if size > 0 else bytearray()).cast("B")
