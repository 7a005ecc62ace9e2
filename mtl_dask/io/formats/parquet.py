"""Parquet files: the footer tells the types and row groups, and rows stream in batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mtl_dask.core.block import BLOCK_BYTES
from mtl_dask.core.schema import is_row_number
from mtl_dask.io.formats.delta import DeltaFile
from mtl_dask.io.formats.input_file import InputFile
from mtl_dask.io.formats.pieces import FilePiece, SurveyedFile
from mtl_dask.io.tables import is_category, is_wide_integer

#: Spark's and Hive's timestamps would wrap round outside 1677 to 2262 as nanoseconds.
_open = partial(pq.ParquetFile, coerce_int96_timestamp_unit="us")


def survey_parquet(file: InputFile) -> SurveyedFile:
    with file.open() as raw:
        reader = _open(raw)
        metadata, fields = reader.metadata, reader.schema_arrow
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    empty = _empty_columns(groups)
    types = {field.name: pa.null() if field.name in empty else field.type for field in fields}
    places = {column.path: number for number, column in enumerate(metadata.schema)}

    def chunks(name: str) -> list[pq.ColumnChunkMetaData]:
        return [group.column(places[name]) for group in groups]

    read_types = [kind for name, kind in types.items() if not is_row_number(name)]
    row_bytes = max(1, 8 * len(read_types) - 4 * read_types.count(pa.float32()))
    batch = max(1, BLOCK_BYTES // row_bytes)
    # Arrow reads text as a dictionary several times as fast, but not from the delta encodings.
    text = [
        name
        for name, kind in types.items()
        if is_category(kind)
        and not any("DELTA" in "".join(chunk.encodings) for chunk in chunks(name))
    ]
    wide = frozenset(
        name
        for name, kind in types.items()
        if pa.types.is_decimal(kind) and is_wide_integer(kind, _extremes(chunks(name)))
    )
    pieces, first, rows = [], 0, 0
    for stop, group in enumerate(groups, 1):
        rows += group.num_rows
        if rows and (stop == len(groups) or rows + groups[stop].num_rows > batch):
            even = -(-rows // -(-rows // batch))
            # Without a buffer a whole row group is held, however large, but is copied less.
            buffer = (0 if rows <= batch else 2**18) if file.folder.is_local else 2**21
            read = partial(_read, file, range(first, stop), even, buffer, text)
            pieces.append(FilePiece(read, rows, rows * row_bytes))
            first, rows = stop, 0
    survey = SurveyedFile(file, tuple(fields.names), pieces, types, wide=wide)
    return _as_in_table(survey, file) if isinstance(file, DeltaFile) else survey


def _extremes(chunks: Sequence[pq.ColumnChunkMetaData]) -> list[Any]:
    known = [each for chunk in chunks if (each := chunk.statistics) and each.has_min_max]
    return [end for statistics in known for end in (statistics.min, statistics.max)]


def _as_in_table(survey: SurveyedFile, file: DeltaFile) -> SurveyedFile:
    """With the columns that its Delta table has now, under their present names."""
    stored, types = {}, {}
    for own, field in file.fields.items():
        types[field.name] = field.type if field.name in file.constants else pa.null()
        if own in survey.types and field.name not in file.constants:
            stored[field.name] = own
            # Only the table says that Spark's timestamps are in UTC.
            is_time = pa.types.is_timestamp(field.type)
            types[field.name] = field.type if is_time else survey.types[own]
    pieces = [
        replace(piece, read=partial(_read_in_table, piece.read, stored, types, file.constants))
        for piece in survey.pieces
    ]
    wide = frozenset(name for name, own in stored.items() if own in survey.wide)
    return SurveyedFile(file, tuple(types), pieces, types, wide=wide)


def _read_in_table(
    read: Callable[[Sequence[str]], Iterator[pa.Table]],
    stored: Mapping[str, str],
    types: Mapping[str, pa.DataType],
    constants: Mapping[str, pa.Scalar],
    columns: Sequence[str],
) -> Iterator[pa.Table]:
    def column(table: pa.Table, name: str) -> pa.Array:
        if name not in stored:
            return pa.repeat(constants.get(name), len(table))
        values, kind = table[stored[name]], types[name]
        return values.cast(kind, safe=False) if pa.types.is_timestamp(kind) else values

    for table in read([stored[name] for name in columns if name in stored]):
        yield pa.table({name: column(table, name) for name in columns})


def _empty_columns(groups: Sequence[pq.RowGroupMetaData]) -> set[str]:
    """Those without a value, whose type is only what the writer guessed."""

    def is_empty(group: pq.RowGroupMetaData, column: int) -> bool:
        statistics = group.column(column).statistics
        return not group.num_rows or bool(statistics and statistics.null_count == group.num_rows)

    return {
        groups[0].column(column).path_in_schema
        for column in range(groups[0].num_columns if groups else 0)
        if all(is_empty(group, column) for group in groups)
    }


def _read(
    file: InputFile,
    groups: range,
    batch: int,
    buffer: int,
    text: Sequence[str],
    columns: Sequence[str],
) -> Iterator[pa.Table]:
    with file.open() as raw:
        reader = _open(
            raw,
            read_dictionary=text,
            buffer_size=buffer,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        for rows in reader.iter_batches(batch, groups, columns, use_threads=False):
            yield pa.Table.from_batches([rows])
