"""Row blocks from pandas, polars, Arrow and Dask frames."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.base import is_dask_collection

from mtl_dask.block import BLOCK_BYTES, Block, as_numbers
from mtl_dask.data import arrays
from mtl_dask.data.source import Part, Source
from mtl_dask.data.tables import require_columns, table_block, table_schema
from mtl_dask.errors import DataError
from mtl_dask.schema import Roles, Schema


def is_frame(X: Any) -> bool:
    return hasattr(X, "columns")


def column_names(frame: Any) -> list[str]:
    if hasattr(frame, "collect_schema"):
        return list(frame.collect_schema().names())
    return [str(name) for name in getattr(frame, "column_names", None) or frame.columns]


def frame_source(frame: Any, columns: Roles | Schema, **beside: Any) -> Source:
    """The rows of a frame, with `y`, `task` or `weight` from arrays of the same length.

    Given a schema, the frame must have its columns; given roles, it defines the schema.
    """
    sides = {name: array for name, array in beside.items() if array is not None}
    if is_dask_collection(frame):
        return _dask_source(frame, columns, sides)
    table = _as_table(frame, columns)
    sides = {name: arrays.as_array(array) for name, array in sides.items()}
    sides = {name: np.asarray(a) if is_dask_collection(a) else a for name, a in sides.items()}
    arrays.require_same_length({"X": table, **sides})
    schema = columns if isinstance(columns, Schema) else table_schema(table.schema, columns)
    require_columns(schema.columns, table.column_names)
    parts = []
    for rows in arrays.memory_slices(table.num_rows, table.get_total_buffer_size()):
        count = rows.stop - rows.start
        parts.append(Part(partial(_read_slice, table, schema, sides, rows), count, count))
    return Source(_with_sides(schema, sides, beside.get("y")), parts, in_memory=True)


def _as_table(frame: Any, columns: Roles | Schema) -> pa.Table:
    names = column_names(frame)
    wanted = names
    if isinstance(columns, Schema):
        wanted = list(columns.columns)
    elif columns.features is not None:
        single = (columns.task, columns.weight, columns.offset)
        named = (*columns.features, *columns.target, *columns.keep, *filter(None, single))
        wanted = list(dict.fromkeys(named))
    require_columns(wanted, names)
    if hasattr(frame, "collect_schema"):
        frame = frame.lazy().select(wanted).collect()
    if not isinstance(frame, pd.DataFrame):
        return pa.table(frame)
    table, needed = {}, set(wanted)
    for name, (_, series) in zip(names, frame.items(), strict=True):
        if name in needed:
            table[name] = _as_arrow(series, name)
    return pa.table(table)


def _as_arrow(series: pd.Series, name: str) -> pa.Array:
    try:
        # Floats keep NaN in place of a null mask, which would cost a pass and a copy.
        is_float = series.dtype in (np.float32, np.float64)
        return pa.array(series.to_numpy() if is_float else series, from_pandas=not is_float)
    except pa.ArrowException as error:
        raise DataError(f"column {name!r} cannot be read as one type: {error}") from error


def _with_sides(schema: Schema, sides: Mapping[str, Any], y: Any) -> Schema:
    fields = arrays.side_schema(sides)
    if is_frame(y):
        fields["target"] = tuple(column_names(y))
    return replace(schema, **fields)


def _attach(block: Block, sides: dict[str, Any]) -> Block:
    if "weight" in sides:
        sides["weight"] = as_numbers(sides["weight"], "the sample weight")
    return replace(block, **sides)


def _read_slice(
    table: pa.Table, schema: Schema, sides: Mapping[str, Any], rows: slice
) -> Iterator[Block]:
    block = table_block(table[rows], schema, start=rows.start)
    yield _attach(block, {name: array[rows] for name, array in sides.items()})


def _dask_source(frame: Any, columns: Roles | Schema, sides: Mapping[str, Any]) -> Source:
    from dask.dataframe.dask_expr._expr import are_co_aligned

    if isinstance(columns, Roles):
        columns = table_schema(_as_table(frame._meta_nonempty, columns).schema, columns)
    require_columns(columns.columns, column_names(frame))
    if len(columns.columns) < len(frame.columns):
        frame = frame[[name for name in frame.columns if str(name) in columns.columns]]
    lazy = dict(sides)
    if not all(hasattr(a, "expr") and are_co_aligned(frame.expr, a.expr) for a in sides.values()):
        # Nothing says that the partitions match, so count their rows.
        heights = tuple(frame.map_partitions(len).compute())
        for name, array in sides.items():
            lazy[name] = arrays.with_known_chunks(arrays.as_dask_array(arrays.as_array(array)))
        arrays.require_same_length({"X": np.empty((sum(heights), 0)), **lazy})
        lazy = {name: array.rechunk((heights, -1)[: array.ndim]) for name, array in lazy.items()}
        frame = frame.map_partitions(_unchanged, meta=frame._meta)
    graph, keys = arrays.chunk_graph([frame, *lazy.values()])
    parts = [
        Part(partial(_read_partition, columns, tuple(lazy), number), BLOCK_BYTES, inputs=inputs)
        for number, inputs in enumerate(keys)
    ]
    examples = {name: getattr(array, "_meta", array) for name, array in lazy.items()}
    return Source(_with_sides(columns, examples, sides.get("y")), parts, graph)


def _unchanged(partition: pd.DataFrame) -> pd.DataFrame:
    return partition


def _read_partition(
    schema: Schema, names: tuple[str, ...], number: int, partition: pd.DataFrame, *chunks: Any
) -> Iterator[Block]:
    sides = {name: arrays.as_array(chunk) for name, chunk in zip(names, chunks, strict=True)}
    arrays.require_same_length({"X": partition, **sides})
    yield _attach(table_block(_as_table(partition, schema), schema, f"partition {number}"), sides)
