"""Rows of a zarr array, decoded in the calling thread where it is local. Damage is named.

zarr passes every chunk through one event-loop thread and copies it twice, which takes longer
than accumulating it. The common layouts are simple enough to read by the format's specification.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from gzip import BadGzipFile
from itertools import product
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np

from mtl_dask.errors import MtlDaskError, StorageError, first_line
from mtl_dask.storage.reading import CHECKSUM_BYTES, read_file, read_with_checksum

_COMPRESSORS = {"zstd", "blosc", "gzip", "zlib", "lz4"}
#: What the codecs raise.
_DAMAGE = (ValueError, RuntimeError, EOFError, zlib.error, BadGzipFile)


def fast_reader(array: Any) -> Any:
    """A `ChunkReader` where the array's layout allows one, else zarr's own reading."""
    from zarr.storage import LocalStore

    metadata = array.metadata.to_dict()
    if metadata["zarr_format"] == 2:
        plain = not metadata["filters"] and metadata["order"] == "C" and array.dtype.isnative
        codecs = [metadata["compressor"]["id"]] if metadata["compressor"] else []
    else:
        first, *others = metadata["codecs"]
        endian = first.get("configuration", {}).get("endian", "little")
        plain = first["name"] == "bytes" and endian == "little" and array.dtype.isnative
        plain &= metadata["chunk_grid"]["name"] == "regular"
        codecs = [codec["name"] for codec in others]
    checksummed = codecs[-1:] == ["crc32c"]
    compressors = codecs[:-1] if checksummed else codecs
    plain &= isinstance(array.store, LocalStore) and array.dtype.kind in "biuf"
    if not plain or len(compressors) > 1 or not _COMPRESSORS.issuperset(compressors):
        return ZarrReader.of(array, codecs)
    return ChunkReader(
        Path(array.store.root, array.path).absolute(),
        array.metadata.encode_chunk_key,
        array.shape,
        array.chunks,
        array.dtype,
        array.fill_value or 0,
        numcodecs.get_codec({"id": compressors[0]}) if compressors else None,
        checksummed,
    )


@dataclass(frozen=True)
class ZarrReader:
    array: Any

    @classmethod
    def of(cls, array: Any, codecs: list[str]) -> "ZarrReader":
        if codecs[-1:] == ["blosc"]:
            from mtl_dask.io.formats.checked_store import with_checked_chunks

            array = with_checked_chunks(array, require_whole_blosc)
        return cls(array)

    def __getitem__(self, rows: slice) -> np.ndarray:
        try:
            return self.array[rows]
        except MtlDaskError:
            raise
        except _DAMAGE as error:
            place = f"the zarr array {self.array.path!r}, in rows {rows.start} to {rows.stop},"
            raise StorageError(f"{place} is damaged: {first_line(error)}") from error


def require_whole_blosc(stored: np.ndarray) -> None:
    """Blosc reads as many bytes as its header says, however many there are."""
    if len(stored) < 16 or len(stored) < int.from_bytes(stored[12:16].tobytes(), "little"):
        raise ValueError("it is cut short")


@dataclass(frozen=True)
class ChunkReader:
    folder: Path
    key: Callable[[tuple[int, ...]], str]
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: np.dtype
    fill_value: Any
    compressor: Any
    checksummed: bool

    def __getitem__(self, rows: slice) -> np.ndarray:
        box = [range(*rows.indices(self.shape[0])), *map(range, self.shape[1:])]
        axes = [_overlaps(wanted, size) for wanted, size in zip(box, self.chunks, strict=True)]
        pieces = [tuple(zip(*piece, strict=True)) for piece in product(*axes)]
        if len(pieces) == 1:
            index, within_chunk, _ = pieces[0]
            return self._read(index, within_chunk)
        result = np.empty([len(wanted) for wanted in box], self.dtype)
        for index, within_chunk, within_result in pieces:
            result[within_result] = self._read(index, within_chunk)
        return result

    def _read(self, index: tuple[int, ...], within: tuple[slice, ...]) -> np.ndarray:
        path = self.folder / self.key(index)
        try:
            if self.compressor or self.checksummed:
                return self._decoded(path)[within]
            return self._plain_rows(path, within[0])[:, *within[1:]]
        except FileNotFoundError:
            # zarr leaves out chunks that hold only the fill value, but never a whole array.
            if not self.folder.is_dir():
                raise StorageError(f"{self.folder} is not there") from None
            return np.full(self.chunks, self.fill_value, self.dtype)[within]
        except _DAMAGE as error:
            raise StorageError(f"chunk {path} is damaged: {error}") from error

    def _plain_rows(self, path: Path, rows: slice) -> np.ndarray:
        """Only the wanted rows, since one long chunk may serve many parts."""
        count, row_bytes = rows.stop - rows.start, math.prod(self.chunks[1:]) * self.dtype.itemsize
        if (size := path.stat().st_size) != self.chunks[0] * row_bytes:
            raise ValueError(f"it has {size} bytes, not {self.chunks[0] * row_bytes}")
        stored = read_file(path, rows.start * row_bytes, count * row_bytes)
        return np.frombuffer(stored, self.dtype).reshape(count, *self.chunks[1:])

    def _decoded(self, path: Path) -> np.ndarray:
        stored = np.frombuffer(_verified(path) if self.checksummed else read_file(path), np.uint8)
        if isinstance(self.compressor, numcodecs.Blosc):
            require_whole_blosc(stored)
        if self.compressor:
            stored = np.frombuffer(self.compressor.decode(stored), np.uint8)
        return stored.view(self.dtype).reshape(self.chunks)


def _verified(path: Path) -> memoryview:
    stored, checksum = read_with_checksum(path)
    if checksum != int.from_bytes(stored[-CHECKSUM_BYTES:], "little"):
        raise ValueError("its checksum differs")
    return stored[:-CHECKSUM_BYTES]


def _overlaps(wanted: range, size: int) -> list[tuple[int, slice, slice]]:
    """Each chunk along an axis that holds wanted positions; where they lie in it, and in all."""
    overlaps = []
    for index in range(wanted.start // size, -(-wanted.stop // size)):
        start, stop = max(wanted.start, index * size), min(wanted.stop, (index + 1) * size)
        within_chunk = slice(start - index * size, stop - index * size)
        overlaps.append((index, within_chunk, slice(start - wanted.start, stop - wanted.start)))
    return overlaps
