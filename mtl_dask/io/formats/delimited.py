"""CSV and TSV files, read as cells of text. A large plain file is read in ranges of lines."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mtl_dask.errors import DataError
from mtl_dask.io.formats import pieces
from mtl_dask.io.formats.input_file import InputFile
from mtl_dask.io.formats.names import loose
from mtl_dask.io.formats.options import ReadOptions

_DELIMITERS = ",;\t|"
#: The header is looked for in this many lines.
_TOP_LINES = 50
#: The longest row that is sure to be read. A wide header allows more.
ROW_BYTES = 2**20


@dataclass(frozen=True)
class TextFile:
    file: InputFile
    options: ReadOptions
    delimiter: str
    #: An empty name is that of a row number or a trailing delimiter, and is not read.
    header: tuple[str, ...]
    #: Where the rows begin, in bytes of UTF-8.
    start: int
    #: False where lines end in a bare carriage return.
    has_newlines: bool

    def ranges(self) -> Sequence[slice | None]:
        """The pieces that can be read side by side. None is the whole file, as a stream."""
        plain = self.file.codec is None and self.options.encoding == "utf-8"
        splits = plain and self.has_newlines and self.file.size > pieces.RANGE_BYTES
        return pieces.line_ranges(self.file, self.start) if splits else [None]


def find_header(wanted: Sequence[str], options: ReadOptions, file: InputFile) -> TextFile:
    """The header is the first row that holds the most of the wanted names, under any delimiter.

    Going by names, unlike going by the shape of rows, never takes rows of data for a title.
    """
    with file.open_text(options.encoding) as stream:
        top = b""
        while top.count(b"\n") + top.count(b"\r") < 2 and (more := stream.read(2**16 + len(top))):
            top += more
        top += stream.read(2**12 + len(top) // 2)
    if b"\0" in top:
        raise file.not_text(options.encoding)
    text = top.decode(errors="surrogateescape")
    lines, keys = list(islice(io.StringIO(text, newline=""), _TOP_LINES)), set(map(loose, wanted))
    best = None
    for delimiter in options.delimiter or _DELIMITERS:
        rows = csv.reader([line.lstrip("\ufeff") for line in lines], delimiter=delimiter)
        for names in _until_error(rows):
            found = len(keys.intersection(map(loose, names)))
            score = (found, sum(map(bool, names)))
            if best is None or score > best[0]:
                best = (score, delimiter, names, rows.line_num)
            if keys and found == len(keys):
                break
    if best is None or not best[0][1]:
        raise DataError(f"{file} is empty")
    _, delimiter, names, count = best
    try:
        start = len("".join(lines[:count]).encode())
    except UnicodeError as error:
        raise file.not_text(options.encoding) from error
    header = tuple(name.strip() for name in names)
    return TextFile(file, options, delimiter, header, start, lines[count - 1].endswith("\n"))


def _until_error(rows: Iterator[list[str]]) -> Iterator[list[str]]:
    # Under the wrong delimiter, a wide header is one cell longer than the csv module allows.
    try:
        yield from rows
    except csv.Error:
        return


def read_cells(
    text: TextFile, span: slice | None, narrow: bool, columns: Sequence[str]
) -> Iterator[pa.Table]:
    """Unless `narrow`, all columns are converted, since only all of them show a row to be blank."""

    def joined(batches: Sequence[pa.RecordBatch]) -> pa.Table:
        table = pa.Table.from_batches(batches)
        return table if narrow else without_blank_rows(table).select(columns)

    with text.file.open_text(text.options.encoding) as stream:
        if span is None:
            stream.read(text.start)
        else:
            lines = pieces.read_lines(stream, span)
            if np.count_nonzero(np.frombuffer(lines, np.uint8) == ord('"')) % 2:
                raise DataError(f"a range of {text.file} ends inside quotes")
            stream = pa.BufferReader(lines)
        batches, nbytes = [], 0
        for batch in parse(text, stream, columns if narrow else ()):
            batches.append(batch)
            nbytes += batch.get_total_buffer_size()
            if nbytes >= 2 * pieces.RANGE_BYTES:
                yield joined(batches)
                batches, nbytes = [], 0
        if batches:
            yield joined(batches)


def parse(
    text: TextFile, stream: pa.NativeFile, columns: Sequence[str]
) -> Iterator[pa.RecordBatch]:
    """Of the given columns, or of all if none are given."""

    def uneven(row: pyarrow.csv.InvalidRow) -> str:
        return "error" if row.text.replace(text.delimiter, "").strip() else "skip"

    try:
        yield from pyarrow.csv.open_csv(
            stream,
            pyarrow.csv.ReadOptions(
                use_threads=False, column_names=text.header, block_size=ROW_BYTES + 64 * text.start
            ),
            pyarrow.csv.ParseOptions(
                delimiter=text.delimiter, newlines_in_values=True, invalid_row_handler=uneven
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(text.header, pa.string()),
                include_columns=columns,
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid as error:
        if "invalid UTF8" in str(error):
            raise text.file.not_text(text.options.encoding) from error
        if "straddl" in str(error):
            raise DataError(
                f"a row of {text.file} is longer than {ROW_BYTES // 2**20} MiB, the limit for "
                "text, or a quote is never closed: correct the file, or save it as Parquet"
            ) from error
        if match := re.search(r"Row #(\d+): Expected (\d+) columns, got (\d+): (.*)", str(error)):
            row, expected, got, line = match.groups()
            raise DataError(
                f"row {int(row) - 1} of {text.file} has {got} cells, but the header has {expected} "
                f"with delimiter {text.delimiter!r}: {line[:60]!r}"
            ) from error
        if "Empty CSV file" not in str(error):
            raise


def without_blank_rows(table: pa.Table) -> pa.Table:
    """Spreadsheets save an empty row as a row of delimiters."""
    if not all(column.null_count for column in table.columns):
        return table
    return table.filter(reduce(pc.or_, (column.is_valid() for column in table.columns)))
