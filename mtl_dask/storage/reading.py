"""Local files, copied into memory.

None is mapped: a mapped file holds a descriptor, and kills the process if it is truncated or, on
NFS, deleted.
"""

import os
import threading
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
from fastcrc.crc32 import iscsi as crc32c

CHECKSUM_BYTES = 4
_PIECE_BYTES = 2**20
#: A direct read's address and length are multiples of this.
_SECTOR_BYTES = 4096
_thread = threading.local()


def bypass_page_cache() -> None:
    """In this thread, checksummed files go straight from the disk to our memory, where they can.

    Filling the page cache costs as much as the work on the rows, and is in vain if they do not fit.
    """
    _thread.reads_directly = hasattr(os, "O_DIRECT")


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
    if getattr(_thread, "reads_directly", False):
        # Some file systems refuse. An error that is the file's own comes again below.
        with suppress(OSError):
            stored = _read_directly(path)
            return stored, crc32c(stored[:-CHECKSUM_BYTES])
    with path.open("rb") as file:
        buffer, checksum = _buffer(os.fstat(file.fileno()).st_size), 0
        body, filled = buffer[:-CHECKSUM_BYTES], 0
        while count := file.readinto(body[filled : filled + _PIECE_BYTES]):
            checksum = crc32c(body[filled : filled + count], checksum)
            filled += count
        filled += file.readinto(buffer[filled:])
    return buffer[:filled].toreadonly(), checksum


def _read_directly(path: Path) -> memoryview:
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        length = -(-size // _SECTOR_BYTES) * _SECTOR_BYTES
        memory = pa.allocate_buffer(length + _SECTOR_BYTES)
        buffer = memoryview(memory).cast("B")[-memory.address % _SECTOR_BYTES :][:length]
        if file.readinto(buffer) != size:
            raise OSError(f"{path} was read only in part")
    return buffer[:size].toreadonly()


def _buffer(size: int) -> memoryview:
    # Arrow's pool reuses memory. Fresh pages would cost as much again as the copy.
    return memoryview(pa.allocate_buffer(size) if size > 0 else bytearray()).cast("B")
