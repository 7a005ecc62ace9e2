"""A stream of tables as one local Parquet file, CSV file or zarr group."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from mtl_dask.errors import DataError, SettingsError
from mtl_dask.io.tables import as_column, is_category

Writer = Callable[[Path, pa.Schema, Iterable[pa.Table]], None]

ZARR_FORMAT = "mtl-dask scores"
#: Of a row group or a chunk.
GROUP_ROWS = 2**18
SAMPLE_ROWS = 2**13


def as_arrow(values: Any) -> pa.ChunkedArray:
    """A column whose type does not depend on which levels its block happens to hold."""
    array = values if isinstance(values, pa.ChunkedArray) else pa.array(values)
    array = pa.chunked_array([array]) if isinstance(array, pa.Array) else array
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    return array.cast(pa.string()) if is_category(array.type) else array


def write_parquet(path: Path, fields: pa.Schema, tables: Iterable[pa.Table]) -> None:
    groups = _regrouped(tables)
    first = next(groups)
    repeated = [name for name in fields.names if _repeats(first[name][:SAMPLE_ROWS])]
    with pq.ParquetWriter(path, fields, use_dictionary=repeated) as writer:
        for table in chain([first], groups):
            writer.write_table(table)


def _repeats(sample: pa.ChunkedArray) -> bool:
    """Whether a dictionary is worth its hashing, which can take longer than all else."""
    if pa.types.is_integer(sample.type):
        return bool(2 * pc.count_distinct(sample).as_py() < len(sample))
    return not pa.types.is_floating(sample.type)


def write_csv(
    path: Path,
    fields: pa.Schema,
    tables: Iterable[pa.Table],
    delimiter: str = ",",
    compression: str | None = None,
) -> None:
    names = _as_text(pa.array(fields.names)).to_pylist()
    renamed = pa.schema(zip(names, map(_flat_type, fields), strict=True))
    options = pyarrow.csv.WriteOptions(delimiter=delimiter)
    with (
        pa.output_stream(path, compression) as stream,
        pyarrow.csv.CSVWriter(stream, renamed, write_options=options) as writer,
    ):
        for table in tables:
            columns = [_as_text(c) if c.type == pa.string() else c for c in _flat(table)]
            writer.write_table(pa.table(columns, schema=renamed))


def _flat_type(field: pa.Field) -> pa.DataType:
    """A column's type in a format that has only numbers, dates and text."""
    if pa.types.is_nested(field.type):
        raise SettingsError(f"column {field.name!r} holds {field.type}: write Parquet")
    return pa.string() if field.type == pa.uuid() else field.type


def _flat(table: pa.Table) -> Iterator[pa.ChunkedArray]:
    for field, column in zip(table.schema, table.columns, strict=True):
        same = _flat_type(field) == field.type
        yield column if same else as_arrow(as_column(column)).cast(pa.string())


def _as_text(cells: pa.Array) -> pa.Array:
    """A spreadsheet would run a cell such as =1+1, quoted or not, unless an apostrophe leads."""
    formula = pc.match_substring_regex(cells, r"^([\t\r]|\s*[-=+@])")
    if not pc.any(formula).as_py():
        return cells
    formula = pc.and_not(formula, pc.match_substring_regex(cells, r"^-\d+(\.\d+)?$"))
    return pc.if_else(formula, pc.binary_join_element_wise("'", cells, ""), cells)


def write_zarr(path: Path, fields: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """One array for each column."""
    import zarr
    from zarr.codecs import BloscCodec

    for name in fields.names:
        if "/" in name or name.startswith((".", "__")) or name == "zarr.json":
            raise SettingsError(f"a zarr array cannot be called {name!r}: write Parquet or CSV")
    group = zarr.open_group(
        path, mode="w-", attributes={"format": ZARR_FORMAT, "columns": fields.names}
    )
    arrays = {}
    for table in _regrouped(tables):
        for name, column in zip(fields.names, _flat(table), strict=True):
            values = _as_numpy(column, name)
            if name not in arrays:
                arrays[name] = group.create_array(
                    name,
                    shape=(0,),
                    chunks=(GROUP_ROWS,),
                    dtype=str if values.dtype == object else values.dtype,
                    compressors=BloscCodec(cname="lz4", shuffle="shuffle"),
                )
            arrays[name].append(values)


def _as_numpy(column: pa.ChunkedArray, name: str) -> np.ndarray:
    if column.type == pa.string():
        return column.fill_null("").to_numpy()
    values = as_column(column)
    if not isinstance(values, np.ndarray):
        raise DataError(f"zarr cannot hold column {name!r}, which has gaps: write Parquet or CSV")
    return values


def _regrouped(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Tables of GROUP_ROWS rows each, but for the last."""
    held: list[pa.Table] = []
    rows = 0
    for table in tables:
        held.append(table)
        rows += table.num_rows
        while rows >= GROUP_ROWS:
            joined = pa.concat_tables(held)
            yield joined[:GROUP_ROWS]
            held, rows = [joined[GROUP_ROWS:]], rows - GROUP_ROWS
    if rows:
        yield pa.concat_tables(held)


_WRITERS: dict[str, Writer] = {
    ".parquet": write_parquet,
    ".pq": write_parquet,
    ".csv": write_csv,
    ".csv.gz": partial(write_csv, compression="gzip"),
    ".tsv": partial(write_csv, delimiter="\t"),
    ".zarr": write_zarr,
}


def writer_for(name: str) -> Writer:
    for suffix, writer in _WRITERS.items():
        if name.lower().endswith(suffix):
            return writer
    raise SettingsError(f"the name of the output {name!r} must end in one of {', '.join(_WRITERS)}")
