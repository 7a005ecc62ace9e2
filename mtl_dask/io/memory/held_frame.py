"""A pandas, polars or Arrow frame in memory, with as little copied as its layout allows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dask.base import is_dask_collection

from mtl_dask.core.block import Block, as_numbers
from mtl_dask.core.by_column import SHORT_ROWS, ByColumn
from mtl_dask.core.matrices import Matrix
from mtl_dask.core.schema import Roles, Schema, require_columns
from mtl_dask.core.zones import require_comparable, zone_of
from mtl_dask.engine.dask_chunks import is_zarr
from mtl_dask.errors import DataError
from mtl_dask.io.memory import arrays
from mtl_dask.io.tables import in_zones, is_wide_integer, table_block, table_schema


def column_names(frame: Any) -> list[str]:
    if hasattr(type(frame), "collect_schema"):
        return list(frame.collect_schema().names())
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return list(frame.column_names)
    return [str(name) for name in frame.columns.tolist()]


@dataclass(frozen=True)
class HeldFrame:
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


def hold(frame: Any, columns: Roles | Schema, sides: Mapping[str, Any]) -> HeldFrame:
    names, numbers = column_names(frame), None
    wanted = names if columns.features is None else list(columns.columns)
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
    sides = {name: arrays.zarr_reader(a)[:] if is_zarr(a) else a for name, a in sides.items()}
    for name, zone in schema.zones:
        if name in schema.features and name in table.column_names:
            require_comparable(name, zone_of(table[name].type), zone)
    table = in_zones(_wide_ids_as_text(table, schema), schema)
    arrays.require_same_length({"X": frame, **sides})
    return HeldFrame(schema, frame.shape[0], table, numbers, sides)


def _wide_ids_as_text(table: pa.Table, schema: Schema) -> pa.Table:
    for name in {schema.task, *schema.categorical, *schema.keep} - {None}:
        if (place := table.schema.get_field_index(name)) < 0:
            continue
        values = table[name]
        ends = pc.min_max(values).as_py().values() if pa.types.is_decimal(values.type) else ()
        if is_wide_integer(values.type, list(ends)):
            table = table.set_column(place, name, values.cast(pa.string()))
    return table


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
        kinds = {n: pa.bool_() if dtypes[position[n]].kind == "b" else pa.int8() for n in wanted}
        kinds |= {name: values.type for name, values in converted.items()}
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
