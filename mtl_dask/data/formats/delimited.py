"""CSV and TSV files, read as cells of text. A large plain file is read in ranges of lines."""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mtl_dask.data.formats import pieces
from mtl_dask.data.formats.listing import InputFile
from mtl_dask.data.formats.names import loose
from mtl_dask.data.formats.options import ReadOptions
from mtl_dask.data.formats.pieces import Piece, Survey
from mtl_dask.data.formats.text import Use, tally
from mtl_dask.errors import DataError

_DELIMITERS = ",;\t|"
#: The header is looked for in this many lines.
_TOP_LINES = 50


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


@dataclass(frozen=True)
class Tallied:
    piece: Piece
    tallies: dict[str, Counter[str]]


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


def survey_text(
    texts: Sequence[TextFile], uses: Sequence[Mapping[str, Use]], hold: bool
) -> list[Survey]:
    """Count the rows and tally the columns of each file. With `hold`, keep the cells too."""

    def survey(spans: Mapping[int, Sequence[slice | None]]) -> dict[int, list[Tallied | None]]:
        numbers = [number for number in spans for _ in spans[number]]
        jobs = [(texts[n], uses[n], span) for n in spans for span in spans[n]]
        found: dict[int, list[Tallied | None]] = {number: [] for number in spans}
        results = pieces.spread(partial(_tally_piece, hold), jobs, "Surveying", hold)
        for number, result in zip(numbers, results, strict=True):
            found[number].append(result)
        return found

    found = survey({number: text.ranges() for number, text in enumerate(texts)})
    # A range may have begun inside quotes. From the top, that cannot happen, and rows are counted.
    found |= survey({number: [None] for number in found if None in found[number]})
    surveys = []
    for text, results in zip(texts, found.values(), strict=True):
        tallies: dict[str, Counter[str]] = defaultdict(Counter)
        for result in filter(None, results):
            for name, counts in result.tallies.items():
                tallies[name].update(counts)
        filled = [result.piece for result in results if result and result.piece.rows]
        surveys.append(Survey(text.file, tuple(filter(None, text.header)), filled, {}, tallies))
    return surveys


def _tally_piece(
    hold: bool, job: tuple[TextFile, Mapping[str, Use], slice | None]
) -> Tallied | None:
    text, uses, span = job
    tallies: dict[str, Counter[str]] = {name: Counter() for name in uses}
    held, rows, nbytes = [], 0, 0
    try:
        for table in _read(text, span, list(uses)):
            rows, nbytes = rows + table.num_rows, nbytes + table.nbytes
            for name, use in uses.items():
                tallies[name].update(tally(table[name], use, text.options))
            if hold:
                held.append(table)
    except DataError:
        if span is None:
            raise
        return None
    read = partial(_held, held) if hold else partial(_read, text, span)
    return Tallied(Piece(read, rows, nbytes), tallies)


def _held(tables: Sequence[pa.Table], columns: Sequence[str]) -> Iterator[pa.Table]:
    return (table.select(columns) for table in tables)


def _read(text: TextFile, span: slice | None, columns: Sequence[str]) -> Iterator[pa.Table]:
    with text.file.open_text(text.options.encoding) as stream:
        if span is None:
            stream.read(text.start)
        else:
            lines = pieces.read_lines(stream, span)
            if np.count_nonzero(np.frombuffer(lines, np.uint8) == ord('"')) % 2:
                raise DataError(f"a range of {text.file} ends inside quotes")
            stream = pa.BufferReader(lines)
        batches, nbytes = [], 0
        for batch in _batches(text, stream):
            batches.append(batch)
            nbytes += batch.get_total_buffer_size()
            if nbytes >= 2 * pieces.RANGE_BYTES:
                yield _without_blank_rows(batches).select(columns)
                batches, nbytes = [], 0
        if batches:
            yield _without_blank_rows(batches).select(columns)


def _batches(text: TextFile, stream: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    def uneven(row: pyarrow.csv.InvalidRow) -> str:
        return "error" if row.text.replace(text.delimiter, "").strip() else "skip"

    try:
        yield from pyarrow.csv.open_csv(
            stream,
            pyarrow.csv.ReadOptions(
                use_threads=False, column_names=text.header, block_size=2**20 + 64 * text.start
            ),
            pyarrow.csv.ParseOptions(
                delimiter=text.delimiter, newlines_in_values=True, invalid_row_handler=uneven
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(text.header, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid as error:
        if "invalid UTF8" in str(error):
            raise text.file.not_text(text.options.encoding) from error
        if match := re.search(r"Row #(\d+): Expected (\d+) columns, got (\d+): (.*)", str(error)):
            row, expected, got, line = match.groups()
            raise DataError(
                f"row {int(row) - 1} of {text.file} has {got} cells, but the header has {expected} "
                f"with delimiter {text.delimiter!r}: {line[:60]!r}"
            ) from error
        if "Empty CSV file" not in str(error):
            raise


def _without_blank_rows(batches: Sequence[pa.RecordBatch]) -> pa.Table:
    """Spreadsheets save an empty row as a row of delimiters."""
    table = pa.Table.from_batches(batches)
    if not all(column.null_count for column in table.columns):
        return table
    return table.filter(reduce(pc.or_, (column.is_valid() for column in table.columns)))
