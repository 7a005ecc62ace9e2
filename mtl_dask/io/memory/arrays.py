"""Row blocks from NumPy, SciPy sparse, zarr and Dask arrays."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from dask.base import is_dask_collection

from mtl_dask.core.block import BLOCK_BYTES, Block, as_numbers
from mtl_dask.core.by_column import SHORT_ROWS, ByColumn
from mtl_dask.core.matrices import Matrix, checked_csr
from mtl_dask.core.schema import Schema, positional_names
from mtl_dask.core.threads import slices, thread_count
from mtl_dask.engine.dask_chunks import as_dask_array, chunk_graph, is_zarr, with_known_chunks
from mtl_dask.engine.source import Part, Source
from mtl_dask.errors import DataError
from mtl_dask.io.formats.zarr_chunks import fast_reader
from mtl_dask.io.memory.packing import Packing, Unpacked, unmasked

#: Below this, a second thread costs more than it saves.
SMALL_BYTES = 2**22


def array_source(X: Any, y: Any = None, task: Any = None, weight: Any = None) -> Source:
    """The rows of arrays that may each be of another type, and chunked in any way."""
    if np.isscalar(weight):
        return with_one_weight(array_source(X, y, task), weight)
    given = {"X": X, "y": y, "task": task, "weight": weight}
    arrays = {name: as_array(array) for name, array in given.items() if array is not None}
    schema = array_schema(arrays)
    if any(map(is_dask_collection, arrays.values())):
        return _dask_source(arrays, schema)
    require_same_length(arrays)
    if any(map(is_zarr, arrays.values())):
        return Source(schema, zarr_parts(arrays))
    X = arrays["X"]
    nbytes = X.data.nbytes if sp.issparse(X) else X.nbytes
    parts = [
        Part(partial(_read_rows, arrays, [rows]), rows.stop - rows.start, rows.stop - rows.start)
        for rows in memory_slices(X.shape[0], nbytes)
    ]
    return Source(schema, parts, in_memory=True)


def with_one_weight(source: Source, weight: Any) -> Source:
    """The same weight for every row."""
    value = float(as_numbers(np.asarray(weight), "the sample weight"))
    return source.map(partial(_weighted, value), replace(source.schema, weight="weight"))


def _weighted(weight: float, block: Block) -> Block:
    return replace(block, weight=np.full(len(block), weight))


def memory_slices(rows: int, nbytes: int) -> list[slice]:
    """Cut rows held in memory into blocks, equally many for each thread."""
    threads = thread_count() if nbytes > SMALL_BYTES else 1
    count = threads * max(1, round(nbytes / (BLOCK_BYTES * threads)))
    return slices(rows, -(-rows // count))


def as_array(array: Any) -> Any:
    """One of the kinds of array that blocks are cut from."""
    if sp.issparse(array):
        return checked_csr(array)
    if hasattr(type(array), "dims"):
        # xarray wraps the array that holds the values.
        return as_array(array.data)
    if is_dask_collection(array):
        return array.to_dask_array() if hasattr(array, "to_dask_array") else array
    if is_zarr(array):
        return array
    if isinstance(getattr(array, "dtype", None), pd.CategoricalDtype | pd.StringDtype):
        codes, labels = pd.factorize(array)
        return pd.Categorical.from_codes(codes, np.asarray(labels))
    return np.asarray(unmasked(array))


def require_same_length(arrays: Mapping[str, Any]) -> None:
    lengths = {name: array.shape[0] for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise DataError(f"the arrays have inconsistent numbers of samples: {counts}")


def side_schema(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Check the arrays that stand beside X, and return the schema fields that they fill."""
    for name in arrays.keys() - {"X"}:
        if arrays[name].ndim not in ((1, 2) if name == "y" else (1,)):
            raise DataError(f"{name} has shape {arrays[name].shape}, not one value for each row")
    fields: dict[str, Any] = {name: name for name in ("task", "weight") if name in arrays}
    if (y := arrays.get("y")) is not None:
        fields["target"] = ("y",) if y.ndim == 1 else positional_names("y", y.shape[1])
    return fields


def array_schema(arrays: Mapping[str, Any]) -> Schema:
    X = arrays["X"]
    if X.ndim != 2:
        raise DataError(
            f"X must have rows and columns, not shape {X.shape}. "
            "Reshape your data with X.reshape(-1, 1) if it has one feature"
        )
    if np.isnan(X.shape[1]):
        raise DataError("X has an unknown number of columns: call X.compute_chunk_sizes()")
    return Schema(positional_names("x", X.shape[1]), **side_schema(arrays))


def array_block(arrays: Mapping[str, Any], start: int, origin: str = "") -> Block:
    X = arrays["X"]
    # Objects wait until a task column has been taken out of them.
    X = X if X.dtype == object else _in_its_layout(as_numbers(X, "X"))
    weight = as_numbers(arrays["weight"], "the sample weight") if "weight" in arrays else None
    positions = range(start, start + X.shape[0])
    return Block(X, arrays.get("y"), arrays.get("task"), weight, origin=origin, positions=positions)


def _in_its_layout(X: Matrix) -> Matrix:
    """An array that came out of a frame usually lies in memory column by column."""
    by_column = isinstance(X, np.ndarray) and X.strides[0] == X.itemsize < X.strides[1]
    return ByColumn(list(X.T)) if by_column and X.size and len(X) >= SHORT_ROWS else X


def _read_rows(arrays: Mapping[str, Any], pieces: list[slice], origin: str = "") -> Iterator[Block]:
    """Read the narrow arrays once, and X a piece at a time."""
    start, stop = pieces[0].start, pieces[-1].stop
    narrow = {name: array[start:stop] for name, array in arrays.items() if name != "X"}
    for rows in pieces:
        piece = {name: a[rows.start - start : rows.stop - start] for name, a in narrow.items()}
        yield array_block(piece | {"X": arrays["X"][rows]}, rows.start, origin)


def zarr_parts(arrays: Mapping[str, Any], origin: str = "") -> list[Part]:
    """Parts that follow X's chunks, so that each of those is decoded once."""
    rows, columns = arrays["X"].shape
    row_bytes = max(1, columns * arrays["X"].dtype.itemsize)
    heights = {name: array.chunks[0] for name, array in arrays.items() if is_zarr(array)}
    arrays = {name: zarr_reader(a) if is_zarr(a) else a for name, a in arrays.items()}
    chunk = heights.get("X", 1)
    step = chunk * max(1, 2 * SMALL_BYTES // (chunk * row_bytes))
    pieces = [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
    # A part spans the narrow arrays' longer chunks, as far as parts stay plentiful.
    span = max(1, min(max(heights.values()) // step, len(pieces) // 16))
    parts = []
    for first in range(0, len(pieces), span):
        group = pieces[first : first + span]
        start, stop = group[0].start, group[-1].stop
        read = partial(_read_rows, arrays, group, origin)
        parts.append(Part(read, (stop - start) * row_bytes, stop - start))
    return parts


def zarr_reader(array: Any) -> Any:
    """Gives the values that a slice of a zarr array's rows stands for."""
    packing = Packing.of(array)
    return fast_reader(array) if packing is None else Unpacked(fast_reader(array), packing)


def as_lazy(array: Any) -> Any:
    """A Dask array of the values that an array stands for."""
    packing = Packing.of(array) if is_zarr(array) else None
    lazy = as_dask_array(array)
    return lazy if packing is None else lazy.map_blocks(packing.unpack, dtype=np.float64)


def _dask_source(arrays: Mapping[str, Any], schema: Schema) -> Source:
    lazy = {name: as_lazy(array) for name, array in arrays.items()}
    if len(lazy) > 1:
        lazy = {name: with_known_chunks(array) for name, array in lazy.items()}
        require_same_length(lazy)
    heights = lazy["X"].chunks[0]
    aligned = [array.rechunk((heights, -1)[: array.ndim]) for array in lazy.values()]
    graph, keys = chunk_graph(aligned)
    row_bytes = len(schema.numeric) * lazy["X"].dtype.itemsize
    parts, start = [], 0
    for number, height in enumerate(heights):
        known = not np.isnan(height)
        read = partial(_read_chunks, tuple(lazy), start, "" if known else f"chunk {number}")
        nbytes = height * row_bytes if known else BLOCK_BYTES
        parts.append(Part(read, nbytes, height if known else None, keys[number]))
        start += height if known else 0
    return Source(schema, parts, graph)


def _read_chunks(names: tuple[str, ...], start: int, origin: str, *chunks: Any) -> Iterator[Block]:
    yield array_block(dict(zip(names, map(_checked_chunk, chunks), strict=True)), start, origin)


def _checked_chunk(chunk: Any) -> Any:
    if hasattr(chunk, "tocsr"):
        return checked_csr(chunk if sp.issparse(chunk) else chunk.tocsr())
    return unmasked(chunk)
