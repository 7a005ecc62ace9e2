"""Rows of a local zarr array, decoded in the calling thread and copied as little as possible.

zarr passes every chunk through one event-loop thread and copies it twice, which takes longer
than accumulating it. The common layouts are simple enough to read by the format's specification.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from mtl_dask.errors import StorageError
from mtl_dask.storage.disk import mapped

_COMPRESSORS = {"zstd", "blosc", "gzip", "zlib", "lz4"}


def fast_reader(array: Any) -> Any:
    """A `ChunkReader` where the array's layout allows one, else the array itself."""
    from zarr.storage import LocalStore

    if not isinstance(array.store, LocalStore) or array.dtype.kind not in "biuf":
        return array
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
    compressors = codecs[: len(codecs) - checksummed]
    if not plain or len(compressors) > 1 or not _COMPRESSORS.issuperset(compressors):
        return array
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
            return self._chunk(index)[within_chunk]
        result = np.empty([len(wanted) for wanted in box], self.dtype)
        for index, within_chunk, within_result in pieces:
            result[within_result] = self._chunk(index)[within_chunk]
        return result

    def _chunk(self, index: tuple[int, ...]) -> np.ndarray:
        path = self.folder / self.key(index)
        try:
            # zarr replaces a chunk's file and never edits it.
            return self._decode(np.frombuffer(mapped(path), np.uint8))
        except FileNotFoundError:
            # zarr leaves out chunks that hold only the fill value, but never a whole array.
            if not self.folder.is_dir():
                raise StorageError(f"{self.folder} is not there") from None
            return np.full(self.chunks, self.fill_value, self.dtype)
        except (ValueError, RuntimeError, EOFError) as error:
            raise StorageError(f"chunk {path} is damaged: {error}") from error

    def _decode(self, stored: np.ndarray) -> np.ndarray:
        if self.checksummed:
            stored, checksum = stored[:-4], int.from_bytes(stored[-4:].tobytes(), "little")
            if crc32c(stored.data) != checksum:
                raise ValueError("its checksum differs")
        if self.compressor:
            stored = np.frombuffer(self.compressor.decode(stored), np.uint8)
        return stored.view(self.dtype).reshape(self.chunks)


def _overlaps(wanted: range, size: int) -> list[tuple[int, slice, slice]]:
    """Each chunk along an axis that holds wanted positions; where they lie in it, and in all."""
    overlaps = []
    for index in range(wanted.start // size, -(-wanted.stop // size)):
        start, stop = max(wanted.start, index * size), min(wanted.stop, (index + 1) * size)
        within_chunk = slice(start - index * size, stop - index * size)
        overlaps.append((index, within_chunk, slice(start - wanted.start, stop - wanted.start)))
    return overlaps
