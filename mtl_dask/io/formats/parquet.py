"""Parquet files: the footer tells the types and row groups, and rows stream in batches."""

from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from mtl_dask.core.block import BLOCK_BYTES
from mtl_dask.io.formats.input_file import InputFile
from mtl_dask.io.formats.pieces import FilePiece, SurveyedFile
from mtl_dask.io.tables import is_category


def survey_parquet(file: InputFile) -> SurveyedFile:
    with file.open() as raw:
        reader = pq.ParquetFile(raw)
        metadata, fields = reader.metadata, reader.schema_arrow
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    empty = _empty_columns(groups)
    # pandas saves an index without a name as a column, which is no feature.
    types = {
        field.name: pa.null() if field.name in empty else field.type
        for field in fields
        if not field.name.startswith(("__index_level_", "__null_dask_index__"))
    }
    row_bytes = max(1, 8 * len(types) - 4 * list(types.values()).count(pa.float32()))
    batch = max(1, BLOCK_BYTES // row_bytes)
    text = [name for name, kind in types.items() if is_category(kind)]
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
    return SurveyedFile(file, tuple(name for name in fields.names if name in types), pieces, types)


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
        reader = pq.ParquetFile(
            raw,
            read_dictionary=text,
            buffer_size=buffer,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        for rows in reader.iter_batches(batch, groups, columns, use_threads=False):
            yield pa.Table.from_batches([rows])
