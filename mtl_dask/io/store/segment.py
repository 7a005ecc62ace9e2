"""A segment: one block of rows as a zarr group, in which each array is a single chunk.

The chunks are read and written here, not through zarr, which takes a lost chunk for zeros.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from fastcrc.crc32 import iscsi as crc32c

from mtl_dask.core.block import Column
from mtl_dask.core.matrices import Matrix, checked_csr
from mtl_dask.errors import StorageError, require_intact
from mtl_dask.storage.folder import Folder
from mtl_dask.storage.reading import CHECKSUM_BYTES

GROUP = json.dumps({"zarr_format": 3, "node_type": "group"}).encode()
SPARSE_ARRAYS = ("X_data", "X_indices", "X_indptr")


class Array(NamedTuple):
    """What the manifest says of an array."""

    dtype: str
    shape: list[int]
    crc32c: int
    #: Of zarr.json, where the array holds codes whose levels are listed there.
    levels_crc32c: int | None = None


@dataclass(frozen=True)
class Segment:
    #: Never reused, and the rows behind it never change. It begins with the time of its ingest.
    id: str
    #: The address of the file that the rows came from.
    file: str
    rows: int
    nbytes: int
    arrays: Mapping[str, Array] = field(repr=False)
    #: The array that holds each column that is not in X.
    columns: Mapping[str, str] = field(repr=False)
    #: How many values each column lacks, where it lacks any.
    nulls: Mapping[str, int]
    #: The first and last value of the time column: ISO 8601 text for dates, else numbers.
    time_range: tuple[Any, Any] | None


def chunk_name(array: str, dimensions: int) -> str:
    return f"{array}/c" + ".0" * dimensions


def read_array(store: Folder, segment: Segment, array: str) -> Column:
    """An array of a segment, checked against the manifest. Codes come as a Categorical."""
    dtype, shape, checksum, levels_checksum = segment.arrays[array]
    name = f"segments/{segment.id}/{chunk_name(array, len(shape))}"
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize + CHECKSUM_BYTES
    with _required(store, name):
        stored, found = store.view_with_checksum(name)
    data = np.frombuffer(stored, np.uint8)
    if len(data) != size:
        raise StorageError(f"{store}/{name} is damaged: it has {len(data)} bytes, not {size}")
    body, recorded = data[:-CHECKSUM_BYTES], data[-CHECKSUM_BYTES:].view("<u4")[0]
    require_intact(store / name, (found, recorded), (checksum, checksum))
    values = body.view(dtype).reshape(shape)
    if levels_checksum is None:
        return values
    name = f"segments/{segment.id}/{array}/zarr.json"
    with _required(store, name):
        metadata = store.read(name)
    require_intact(store / name, crc32c(metadata), levels_checksum)
    levels = json.loads(metadata)["attributes"]["levels"]
    index = pd.Index(levels, object if not levels or isinstance(levels[0], str) else None)
    return pd.Categorical.from_codes(values, index, validate=False)


def read_matrix(store: Folder, segment: Segment, width: int) -> Matrix:
    if "X" in segment.arrays:
        return read_array(store, segment, "X")
    # SciPy sorts indices in place, so it needs arrays that it may write to.
    arrays = tuple(read_array(store, segment, array).copy() for array in SPARSE_ARRAYS)
    return checked_csr(sp.csr_array(arrays, shape=(segment.rows, width)))


@contextmanager
def _required(store: Folder, name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise StorageError(f"{store}/{name} is missing") from error
