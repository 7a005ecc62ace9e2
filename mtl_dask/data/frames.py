"""Row blocks from pandas, polars, Arrow and Dask frames."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import Any

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
from dask.base import is_dask_collection

from mtl_dask.block import BLOCK_BYTES, Block, Matrix, as_numbers
from mtl_dask.by_column import ByColumn
from mtl_dask.data import arrays
from mtl_dask.data.source import Part, Source
from mtl_dask.data.tables import require_columns, table_block, table_schema
from mtl_dask.errors import DataError
from mtl_dask.schema import Roles, Schema
from mtl_dask.threads import slices

#: Below this many rows, handling each column costs more than copying the values.
SHORT_ROWS = 4096


def is_frame(X: Any) -> bool:
    # Asked of the type: a lazy polars frame would plan its query to answer.
    return hasattr(type(X), "columns") and getattr(X, "ndim", 2) == 2


def column_names(frame: Any) -> list[str]:
    if hasattr(type(frame), "collect_schema"):
        return list(frame.collect_schema().names())
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return list(frame.column_names)
    return [str(name) for name in frame.columns.tolist()]


def frame_source(frame: Any, columns: Roles | Schema, **beside: Any) -> Source:
    """The rows of a frame, with `y`, `task` or `weight` from arrays of the same length.

    Given a schema, the frame must have its columns; given roles, it defines the schema.
    Rows are matched by position, never by index.
    """
    sides = {name: array for name, array in beside.items() if array is not None}
    if is_dask_collection(frame):
        return _dask_source(frame, columns, sides)
    held = _hold(frame, columns, sides)
    parts = []
    for rows in arrays.memory_slices(held.rows, held.nbytes):
        count = rows.stop - rows.start
        parts.append(Part(partial(held.blocks, [rows]), count, count))
    return Source(_with_sides(held.schema, held.sides, beside.get("y")), parts, in_memory=True)


@dataclass(frozen=True)
class _Held:
    """A frame in memory, from which blocks are cut as they are needed."""

    schema: Schema
    rows: int
    table: pa.Table
    #: The numeric features, where pandas has them as NumPy arrays already.
    numbers: Matrix | None
    sides: Mapping[str, Any]

    @property
    def nbytes(self) -> int:
        extra = 0 if self.numbers is None else self.numbers.nbytes
        return int(self.table.get_total_buffer_size() + extra)

    def blocks(self, pieces: list[slice], origin: str = "") -> Iterator[Block]:
        schema = self.schema if self.numbers is None else replace(self.schema, numeric=())
        for rows in pieces:
            fields = {name: array[rows] for name, array in self.sides.items()}
            if "weight" in fields:
                fields["weight"] = as_numbers(fields["weight"], "the sample weight")
            if self.numbers is not None:
                fields["X"] = as_numbers(self.numbers[rows], "X")
            block = table_block(self.table[rows], schema, origin)
            yield replace(block, positions=range(rows.start, rows.stop), **fields)


def _hold(frame: Any, columns: Roles | Schema, sides: Mapping[str, Any]) -> _Held:
    names, numbers = column_names(frame), None
    wanted = _wanted(names, columns)
    require_columns(wanted, names)
    if isinstance(frame, pd.DataFrame):
        schema, table, numbers = _from_pandas(frame, names, wanted, columns)
    else:
        if hasattr(type(frame), "collect_schema"):
            frame = frame.lazy().select(wanted).collect()
        table = pa.table(frame).select(wanted)
        schema = columns if isinstance(columns, Schema) else table_schema(table.schema, columns)
    sides = {
        name: arrays.as_array(array.compute() if is_dask_collection(array) else array)
        for name, array in sides.items()
    }
    arrays.require_same_length({"X": frame, **sides})
    return _Held(schema, frame.shape[0], table, numbers, sides)


def _wanted(names: list[str], columns: Roles | Schema) -> list[str]:
    if isinstance(columns, Schema):
        return list(columns.columns)
    if columns.features is None:
        return names
    single = [name for name in (columns.task, columns.weight, columns.offset) if name is not None]
    named = (*columns.features, *columns.categorical, *columns.target, *columns.keep, *single)
    return list(dict.fromkeys(named))


def _from_pandas(
    frame: pd.DataFrame, names: list[str], wanted: list[str], columns: Roles | Schema
) -> tuple[Schema, pa.Table, Matrix | None]:
    position, dtypes = {name: number for number, name in enumerate(names)}, frame.dtypes.tolist()
    converted = {
        name: _as_arrow(frame.iloc[:, position[name]], name)
        for name in wanted
        if not (isinstance(dtype := dtypes[position[name]], np.dtype) and dtype.kind in "fiub")
    }
    schema = columns
    if not isinstance(schema, Schema):
        kinds = {name: converted[name].type if name in converted else pa.int8() for name in wanted}
        schema = table_schema(pa.schema(kinds), schema)
    places, numbers, rest = [position[name] for name in schema.numeric], None, schema
    if places and converted.keys().isdisjoint(schema.numeric):
        numbers, rest = _numbers_at(frame, places), replace(schema, numeric=())
    for name in set(rest.columns) - converted.keys():
        converted[name] = pa.array(frame.iloc[:, position[name]].to_numpy())
    return schema, pa.table(converted), numbers


def _numbers_at(frame: pd.DataFrame, places: list[int]) -> Matrix:
    run = range(places[0], places[-1] + 1)
    numbers = frame.iloc[:, slice(run.start, run.stop) if places == list(run) else places]
    dtypes = set(numbers.dtypes)
    if len(frame) < SHORT_ROWS:
        return np.ascontiguousarray(numbers.to_numpy("f4" if dtypes == {np.dtype("f4")} else "f8"))
    # A frame that wraps a row-major array needs no copy, though each of its columns would.
    if len(dtypes) == 1 and not numbers.iloc[:, 0].to_numpy().flags.contiguous:
        return numbers.to_numpy()
    return ByColumn([column.to_numpy() for _, column in numbers.items()])


def _as_arrow(series: pd.Series, name: str) -> pa.Array:
    if isinstance(getattr(series.dtype, "categories", None), pd.IntervalIndex | pd.PeriodIndex):
        series = series.cat.rename_categories(str)
    try:
        return pa.array(series.infer_objects(), from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise DataError(f"column {name!r} cannot be read as one type: {error}") from error


def _with_sides(schema: Schema, sides: Mapping[str, Any], y: Any) -> Schema:
    fields = arrays.side_schema(sides)
    if is_frame(y):
        fields["target"] = tuple(column_names(y))
    return replace(schema, **fields)


def _dask_source(frame: Any, columns: Roles | Schema, sides: Mapping[str, Any]) -> Source:
    from dask.dataframe.dask_expr._expr import are_co_aligned

    schema = _hold(frame._meta_nonempty, columns, {}).schema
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
    graph, keys = arrays.chunk_graph(collections)
    read = partial(_read_partition, schema, tuple(sides))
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
    return arrays.with_known_chunks(arrays.as_dask_array(arrays.as_array(array)))


def _read_partition(
    schema: Schema, names: tuple[str, ...], number: int, *inputs: Any
) -> Iterator[Block]:
    partition, *chunks = inputs[0] if isinstance(inputs[0], tuple) else inputs
    held = _hold(partition, schema, dict(zip(names, chunks, strict=True)))
    rows = len(partition) * BLOCK_BYTES // max(held.nbytes, 1)
    return held.blocks(slices(len(partition), rows), f"partition {number}")
