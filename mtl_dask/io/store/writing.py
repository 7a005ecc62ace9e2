"""Write a block of rows as a segment."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from fastcrc.crc32 import iscsi as crc32c

from mtl_dask.core.block import Block, Column
from mtl_dask.core.schema import Schema
from mtl_dask.errors import DataError
from mtl_dask.io.store.segment import GROUP, SPARSE_ARRAYS, Array, Segment, chunk_name
from mtl_dask.kernels.compilation import frozen_floats, kernel
from mtl_dask.kernels.vectors import prefetch_row
from mtl_dask.storage.folder import Bytes, Fill


def write_segment(fill: Fill, name: str, block: Block, schema: Schema, time: str | None) -> Segment:
    """Write a block with its rows grouped by task, under a name that no one else uses."""
    order = _task_order(block)
    positions = block.positions
    if isinstance(positions, range):
        positions = np.arange(positions.start, positions.stop)
    assert positions is not None
    chunks, nulls = {"position": _chunk(positions[order])}, {}
    if sp.issparse(block.X):
        X = block.X[order]
        chunks |= dict(zip(SPARSE_ARRAYS, map(_chunk, (X.data, X.indices, X.indptr)), strict=True))
    else:
        chunks["X"] = _blank_chunk(block.X.dtype, block.X.shape)
        gaps = _gather(frozen_floats(block.X), order, chunks["X"].values)
        nulls = {schema.numeric[j]: int(gaps[j]) for j in np.flatnonzero(gaps)}
    arrays, objects = {}, {"zarr.json": GROUP}
    columns, attributes = {}, dict[str, dict[str, Any]]()
    for column, (array, values) in _side_columns(block, schema).items():
        if count := int(pd.isna(values).sum()):
            nulls[column] = count
        values, levels = _codes(values, column)
        chunks[array], columns[column] = _chunk(values[order]), array
        attributes[array] = {"column": column} | ({} if levels is None else {"levels": levels})
    written: dict[str, Bytes] = {}
    for array, chunk in chunks.items():
        values, own = chunk.values, attributes.get(array, {})
        objects[f"{array}/zarr.json"] = metadata = _metadata(values, own)
        written[chunk_name(array, values.ndim)] = chunk.buffer.data
        levels_crc = crc32c(metadata) if "levels" in own else None
        arrays[array] = Array(values.dtype.str, list(values.shape), chunk.seal(), levels_crc)
    fill(f"segments/{name}", {**written, **objects})
    nbytes = sum(chunk.values.nbytes for chunk in chunks.values())
    span = None if time is None else _time_range(block.columns[time])
    return Segment(name, block.origin, len(block), nbytes, arrays, columns, nulls, span)


def _task_order(block: Block) -> np.ndarray:
    if block.task is None:
        return np.arange(len(block))
    codes, labels = pd.factorize(block.task, use_na_sentinel=False)
    # NumPy sorts narrow integers by radix.
    return np.argsort(codes.astype(np.min_scalar_type(len(labels))), kind="stable")


def _side_columns(block: Block, schema: Schema) -> dict[str, tuple[str, Column]]:
    """Each column that is not in X, with the name of its array."""
    columns = {name: (f"column{i}", v) for i, (name, v) in enumerate(block.columns.items())}
    for role in ("task", "weight", "offset"):
        if (name := getattr(schema, role)) is not None:
            columns[name] = (role, getattr(block, role))
    if block.y is not None and block.y.ndim == 2:
        columns |= {name: (f"y{i}", block.y[:, i]) for i, name in enumerate(schema.target)}
    elif schema.target:
        columns[schema.target[0]] = ("y", block.y)
    return columns


def _codes(values: Column, name: str) -> tuple[np.ndarray, list[Any] | None]:
    """Numbers and dates as they are; anything else as codes, and the levels that they index."""
    if isinstance(values, pd.Categorical) and values.categories.dtype.kind == "M":
        values = np.asarray(values)
    if values.dtype.kind in "biufM":
        return values.astype("M8[us]") if values.dtype.kind == "M" else values, None
    codes, found = pd.factorize(values.astype(str) if values.dtype.kind == "S" else values)
    levels = found.tolist()
    if levels and not isinstance(levels[0], str | int | float):
        raise DataError(f"column {name!r} holds {type(levels[0]).__name__}, which cannot be stored")
    return codes.astype(np.int32), levels


def _time_range(times: Column) -> tuple[Any, Any] | None:
    known = np.asarray(times[~pd.isna(times)])
    if not len(known):
        return None
    ends = np.array([known.min(), known.max()])
    first, last = (ends.astype(str) if ends.dtype.kind == "M" else ends).tolist()
    return first, last


class _Chunk(NamedTuple):
    """An array that lies in the bytes of its chunk, ahead of the checksum, so is never copied."""

    buffer: np.ndarray
    values: np.ndarray

    def seal(self) -> int:
        checksum = crc32c(self.buffer[:-4].data)
        self.buffer[-4:].view("<u4")[0] = checksum
        return int(checksum)


def _blank_chunk(dtype: np.dtype, shape: tuple[int, ...]) -> _Chunk:
    buffer = np.empty(int(np.prod(shape)) * dtype.itemsize + 4, np.uint8)
    return _Chunk(buffer, buffer[:-4].view(dtype.newbyteorder("<")).reshape(shape))


def _chunk(values: np.ndarray) -> _Chunk:
    chunk = _blank_chunk(values.dtype, values.shape)
    chunk.values[...] = values
    return chunk


def _metadata(values: np.ndarray, attributes: Mapping[str, Any]) -> bytes:
    dates = {"name": "numpy.datetime64", "configuration": {"unit": "us", "scale_factor": 1}}
    shape = [max(size, 1) for size in values.shape]
    document = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": values.shape,
        "data_type": dates if values.dtype.kind == "M" else values.dtype.name,
        "fill_value": False if values.dtype == bool else 0,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
        "attributes": attributes,
    }
    return json.dumps(document).encode()


@kernel
def _gather(X: np.ndarray, order: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Copy the rows in the given order, and count the NaNs of each column on the way."""
    gaps = np.zeros(X.shape[1], np.int32)
    for row in range(len(order)):
        prefetch_row(X, order[min(row + 8, len(order) - 1)])
        source, target = X[order[row]], out[row]
        for j in range(len(source)):
            target[j] = source[j]
            gaps[j] += source[j] != source[j]
    return gaps
