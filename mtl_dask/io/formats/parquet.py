"""Parquet files: the footer tells the types and row groups, and rows stream in batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import ceil
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from mtl_dask.core.block import BLOCK_BYTES
from mtl_dask.core.schema import is_row_number
from mtl_dask.errors import DataError
from mtl_dask.io.formats.delta import DeltaFile
from mtl_dask.io.formats.input_file import InputFile
from mtl_dask.io.formats.pieces import FilePiece, SurveyedFile
from mtl_dask.io.tables import is_category, is_wide_integer

#: A file up to this size costs about as much to open as to decode, so it is decoded at once and
#: held, unless that would take so many times its size.
HELD_FILE_BYTES, HELD_GROWTH = 2**18, 4
_FIELD_ID = b"PARQUET:field_id"

_open = partial(
    pq.ParquetFile,
    # Spark's and Hive's timestamps would wrap round outside 1677 to 2262 as nanoseconds.
    coerce_int96_timestamp_unit="us",
    pre_buffer=False,
    page_checksum_verification=True,
)


def survey_parquet(file: InputFile, hold: Callable[[str], object] | None = None) -> SurveyedFile:
    """Of a small file, the columns that `hold` is true of are read too, at the same opening."""
    with file.open() as raw:
        if file.size > HELD_FILE_BYTES:
            hold = None
        survey = _survey(file, pa.BufferReader(raw.read_buffer()) if hold else raw, hold)
    return _as_in_table(survey, file) if isinstance(file, DeltaFile) else survey


def _survey(
    file: InputFile, raw: pa.NativeFile, hold: Callable[[str], object] | None
) -> SurveyedFile:
    reader = _open(raw)
    metadata, fields = reader.metadata, reader.schema_arrow
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    layout = _layout(fields.remove_metadata().serialize().to_pybytes(), _empty_columns(groups))
    types, row_bytes = layout.types, layout.row_bytes
    batch = max(1, BLOCK_BYTES // row_bytes)
    # Arrow reads text as a dictionary several times as fast, but not from the delta encodings.
    text = [
        name
        for name, chunks in _chunks(metadata, layout.text)
        if not any("DELTA" in "".join(chunk.encodings) for chunk in chunks)
    ]
    wide = frozenset(
        name
        for name, chunks in _chunks(metadata, layout.decimals)
        if is_wide_integer(types[name], _extremes(chunks))
    )
    pieces, first, rows = [], 0, 0
    for stop, group in enumerate(groups, 1):
        rows += group.num_rows
        if rows and (stop == len(groups) or rows + groups[stop].num_rows > batch):
            even = ceil(rows / ceil(rows / batch))
            # Without a buffer a whole row group is held, however large, but is copied less.
            buffer = (0 if rows <= batch else 2**18) if file.folder.is_local else 2**21
            read = partial(_read, file, range(first, stop), even, buffer, text)
            pieces.append(FilePiece(read, rows, rows * row_bytes))
            first, rows = stop, 0
    decoded = max(metadata.num_rows * row_bytes, sum(group.total_byte_size for group in groups))
    if hold and len(pieces) == 1 and decoded <= min(HELD_GROWTH * file.size, BLOCK_BYTES):
        reader = _open(raw, metadata=metadata, read_dictionary=text) if text else reader
        names = list(filter(hold, types))
        table = reader.read(None if len(names) == len(types) else names, use_threads=False)
        pieces = [replace(pieces[0], read=partial(_read_held, file, table, names, pieces[0].read))]
    return SurveyedFile(
        file, layout.header, pieces, types, wide=wide, names_by_id=layout.names_by_id
    )


class _Layout(NamedTuple):
    header: tuple[str, ...]
    types: Mapping[str, pa.DataType]
    row_bytes: int
    text: list[str]
    decimals: list[str]
    names_by_id: Mapping[int, str]


@lru_cache(maxsize=16)
def _layout(schema: bytes, empty: frozenset[str]) -> _Layout:
    """Most files of a folder share one. Bytes are the key since Arrow is slow to hash a schema."""
    fields = pa.ipc.read_schema(pa.py_buffer(schema))
    types = {field.name: pa.null() if field.name in empty else field.type for field in fields}
    read_types = [kind for name, kind in types.items() if not is_row_number(name)]
    return _Layout(
        tuple(fields.names),
        types,
        max(1, 8 * len(read_types) - 4 * read_types.count(pa.float32())),
        [name for name, kind in types.items() if is_category(kind)],
        [name for name, kind in types.items() if pa.types.is_decimal(kind)],
        {int(f.metadata[_FIELD_ID]): f.name for f in fields if _FIELD_ID in (f.metadata or ())},
    )


def _chunks(
    metadata: pq.FileMetaData, names: Sequence[str]
) -> Iterator[tuple[str, list[pq.ColumnChunkMetaData]]]:
    """Each of these columns, with its chunk in each row group."""
    places = {column.path: number for number, column in enumerate(metadata.schema if names else ())}
    groups = range(metadata.num_row_groups)
    return ((name, [metadata.row_group(k).column(places[name]) for k in groups]) for name in names)


def _extremes(chunks: Sequence[pq.ColumnChunkMetaData]) -> list[Any]:
    known = [each for chunk in chunks if (each := chunk.statistics) and each.has_min_max]
    return [end for statistics in known for end in (statistics.min, statistics.max)]


def _as_in_table(survey: SurveyedFile, file: DeltaFile) -> SurveyedFile:
    """With the columns that its Delta table has now, under their present names."""
    stored, types = {}, {}
    for key, field in file.fields.items():
        if isinstance(key, int) and not survey.names_by_id:
            raise DataError(f"{file} has no field ids, by which its Delta table finds columns")
        own = survey.names_by_id.get(key) if isinstance(key, int) else key
        types[field.name] = field.type if field.name in file.constants else pa.null()
        if own is not None and own in survey.types and field.name not in file.constants:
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


def _empty_columns(groups: Sequence[pq.RowGroupMetaData]) -> frozenset[str]:
    """Those without a value, whose type is only what the writer guessed."""
    empty = list(range(groups[0].num_columns if groups else 0))
    for group in groups:
        if rows := group.num_rows:
            empty = [j for j in empty if (s := group.column(j).statistics) and s.null_count == rows]
    return frozenset(groups[0].column(j).path_in_schema for j in empty)


def _read_held(
    file: InputFile,
    table: pa.Table,
    held: Sequence[str],
    read: Callable[[Sequence[str]], Iterator[pa.Table]],
    columns: Sequence[str],
) -> Iterator[pa.Table]:
    if not set(columns).issubset(held):
        return read(columns)
    file.require_unchanged()
    return iter([table])


def _read(
    file: InputFile,
    groups: range,
    batch: int,
    buffer: int,
    text: Sequence[str],
    columns: Sequence[str],
) -> Iterator[pa.Table]:
    with file.open() as raw:
        reader = _open(raw, read_dictionary=text, buffer_size=buffer)
        for rows in reader.iter_batches(batch, groups, columns, use_threads=False):
            yield pa.Table.from_batches([rows])
