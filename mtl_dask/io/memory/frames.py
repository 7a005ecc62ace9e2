"""Row blocks from pandas, polars, Arrow and Dask frames."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Any

import dask
import numpy as np
import pandas as pd
from dask.base import is_dask_collection

from mtl_dask.core.block import BLOCK_BYTES, Block
from mtl_dask.core.schema import Roles, Schema
from mtl_dask.core.threads import slices
from mtl_dask.engine.dask_chunks import chunk_graph, with_known_chunks
from mtl_dask.engine.source import Part, Source
from mtl_dask.errors import DataError
from mtl_dask.features.roles import conformed
from mtl_dask.io.memory import arrays
from mtl_dask.io.memory.held_frame import column_names, hold

#: How `str` writes a date or a decimal.
_CONVERTED = re.compile(r"\d{4}-\d\d-\d\d( \d\d:.*)?|-?\d+\.\d+")


def is_frame(X: Any) -> bool:
    # Asked of the type: a lazy polars frame would plan its query to answer.
    return hasattr(type(X), "columns") and getattr(X, "ndim", 2) == 2


def frame_source(frame: Any, columns: Roles | Schema, **beside: Any) -> Source:
    """The rows of a frame, with `y`, `task` or `weight` from arrays of the same length.

    Given a schema, the frame must have its columns; given roles, it defines the schema.
    Rows are matched by position, never by index.
    """
    if isinstance(columns, Schema) and columns.derived:
        return conformed(frame_source(frame, columns.underived(), **beside), columns)
    if np.isscalar(weight := beside.get("weight")):
        source = frame_source(frame, columns, **beside | {"weight": None})
        return arrays.with_one_weight(source, weight)
    sides = {name: array for name, array in beside.items() if array is not None}
    if is_dask_collection(frame):
        return _dask_source(frame, columns, sides)
    held = hold(frame, columns, sides)
    parts = []
    for rows in arrays.memory_slices(held.rows, held.nbytes):
        count = rows.stop - rows.start
        parts.append(Part(partial(held.blocks, [rows]), count, count))
    return Source(_with_sides(held.schema, held.sides, beside.get("y")), parts, in_memory=True)


def _with_sides(schema: Schema, sides: Mapping[str, Any], y: Any) -> Schema:
    fields = arrays.side_schema(sides)
    if is_frame(y):
        fields["target"] = tuple(column_names(y))
    return replace(schema, **fields)


def _dask_source(frame: Any, columns: Roles | Schema, sides: Mapping[str, Any]) -> Source:
    from dask.dataframe.dask_expr._expr import are_co_aligned

    schema = hold(frame._meta_nonempty, columns, {}).schema
    if len(wanted := set(schema.columns)) < len(frame.columns):
        frame = frame[[name for name in frame.columns if str(name) in wanted]]
    lazy, heights = dict(sides), None
    if all(hasattr(a, "expr") and are_co_aligned(frame.expr, a.expr) for a in sides.values()):
        # One expression, or Dask would read the files twice and might group them differently.
        options = {"meta": frame._meta, "enforce_metadata": False, "align_dataframes": False}
        collections = [frame.map_partitions(_together, *sides.values(), **options)]
    else:
        # Nothing says that the partitions match, so count their rows.
        heights = dask.compute(*map(dask.delayed(len), frame.to_delayed()))
        lazy = {name: _as_lazy_array(array) for name, array in sides.items()}
        arrays.require_same_length({"X": np.empty((sum(heights), 0)), **lazy})
        collections = [frame, *(a.rechunk((heights, -1)[: a.ndim]) for a in lazy.values())]
    graph, keys = chunk_graph(collections)
    # Text that is a category by its type alone.
    texts = [
        name
        for name, dtype in frame.dtypes.items()
        if isinstance(dtype, pd.StringDtype)
        and str(name) in schema.categorical
        and str(name) not in columns.categorical
    ]
    read = partial(_read_partition, schema, tuple(sides), texts)
    parts = [
        Part(partial(read, number), BLOCK_BYTES, heights and heights[number], inputs)
        for number, inputs in enumerate(keys)
    ]
    return Source(_with_sides(schema, lazy, sides.get("y")), parts, graph)


def _together(*partitions: Any) -> Any:
    return partitions if len(partitions) > 1 else partitions[0]


def _as_lazy_array(array: Any) -> Any:
    if hasattr(array, "expr") and not isinstance(getattr(array, "dtype", None), np.dtype | None):
        # Dask arrays cannot hold pandas' own types.
        as_objects = methodcaller("to_numpy", object, na_value=np.nan)
        array = array.map_partitions(as_objects, meta=np.empty(0, object))
    return with_known_chunks(arrays.as_lazy(arrays.as_array(array)))


def _require_unconverted(name: Any, column: pd.Series) -> None:
    """Dask turns a column of Python objects into text, which would pass for a category."""
    first = column.iloc[:1000].dropna().tolist()
    if first and all(map(_CONVERTED.fullmatch, first)):
        raise DataError(
            f"column {name!r} holds text such as {first[0]!r}, as Dask makes of Python dates and "
            "decimals: convert it with dd.to_datetime or dd.to_numeric, or list it as categorical"
        )


def _read_partition(
    schema: Schema, names: tuple[str, ...], texts: list[Any], number: int, *inputs: Any
) -> Iterator[Block]:
    partition, *chunks = inputs[0] if isinstance(inputs[0], tuple) else inputs
    for name in texts:
        _require_unconverted(name, partition[name])
    held = hold(partition, schema, dict(zip(names, chunks, strict=True)))
    rows = len(partition) * BLOCK_BYTES // max(held.nbytes, 1)
    return held.blocks(slices(len(partition), rows), f"partition {number}")
