"""The first pass over CSV files, which counts their rows and tallies their columns."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.csv

from mtl_dask.errors import DataError
from mtl_dask.io.formats import pieces
from mtl_dask.io.formats.delimited import TextFile, parse, read_cells, without_blank_rows
from mtl_dask.io.formats.pieces import FilePiece, SurveyedFile
from mtl_dask.io.formats.text import Use, is_numeric, numbers_tally, tally
from mtl_dask.io.formats.total_row import is_total_label, require_no_total


class _MayBeBlankError(Exception):
    """A row is empty in all the columns that were looked at."""


@dataclass(frozen=True)
class Tallied:
    piece: FilePiece
    tallies: dict[str, Counter[str]]
    #: The label of the last row, if it is one such as Total.
    total: str | None


def survey_text(
    texts: Sequence[TextFile], uses: Sequence[Mapping[str, Use]], hold: bool
) -> list[SurveyedFile]:
    """Count the rows and tally the columns of each file. With `hold`, keep the cells too."""

    def survey(spans: Mapping[int, Sequence[slice | None]]) -> dict[int, list[Tallied | None]]:
        numbers = [number for number in spans for _ in spans[number]]
        jobs = [(texts[n], uses[n], span) for n in spans for span in spans[n]]
        found: dict[int, list[Tallied | None]] = {number: [] for number in spans}
        results = pieces.parallel_map(partial(_tally_piece, hold), jobs, "Surveying", hold)
        for number, result in zip(numbers, results, strict=True):
            found[number].append(result)
        return found

    found = survey({number: text.ranges() for number, text in enumerate(texts)})
    # A range may have begun inside quotes. From the top, that cannot happen, and rows are counted.
    found |= survey({number: [None] for number in found if None in found[number]})
    surveys = []
    for text, used, results in zip(texts, uses, found.values(), strict=True):
        tallies: dict[str, Counter[str]] = defaultdict(Counter)
        for result in filter(None, results):
            for name, counts in result.tallies.items():
                tallies[name].update(counts)
        with_rows = [result for result in results if result and result.piece.rows]
        filled = [result.piece for result in with_rows]
        if with_rows and (label := with_rows[-1].total):
            require_no_total(text, filled, used, label)
        surveys.append(
            SurveyedFile(text.file, tuple(filter(None, text.header)), filled, {}, tallies)
        )
    return surveys


def _tally_piece(
    hold: bool, job: tuple[TextFile, Mapping[str, Use], slice | None]
) -> Tallied | None:
    text, uses, span = job
    try:
        if not hold and pieces.text_bytes(text.file) > pieces.RANGE_BYTES:
            with suppress(_MayBeBlankError):
                return _tally(text, span, uses, _numeric_columns(text, uses), hold)
        return _tally(text, span, uses, None, hold)
    except DataError:
        if span is None:
            raise
        return None


def _numeric_columns(text: TextFile, uses: Mapping[str, Use]) -> set[str]:
    """Those that the first rows settle, so that a survey need not convert them."""
    with text.file.open_text(text.options.encoding) as stream:
        top = stream.read(2**16 + 16 * text.start)[text.start :]
    # The last line may be cut inside quotes. A real fault is found again by the survey.
    with suppress(DataError):
        for batch in parse(text, pa.BufferReader(top[: top.rfind(b"\n") + 1]), ()):
            return {n for n, use in uses.items() if is_numeric(pa.chunked_array([batch[n]]), use)}
    return set()


def _tally(
    text: TextFile,
    span: slice | None,
    uses: Mapping[str, Use],
    settled: set[str] | None,
    hold: bool,
) -> Tallied:
    """With `settled` columns, only the others are looked at, and blank rows cannot be told."""
    tallies: dict[str, Counter[str]] = {name: Counter() for name in uses}
    needed = [name for name in uses if name not in (settled or ())] or list(uses)[:1]
    held, rows, narrow, total = [], 0, settled is not None, None
    labels = [name for name in needed if uses.get(name) in ("id", "level", "feature")]
    for table in read_cells(text, span, narrow, needed):
        if narrow and without_blank_rows(table).num_rows < table.num_rows:
            raise _MayBeBlankError
        rows += table.num_rows
        if table.num_rows:
            cells = (table[name][-1].as_py() for name in labels)
            total = next(filter(is_total_label, cells), None)
        for name, use in uses.items():
            looked = name in needed
            tallies[name].update(
                tally(table[name], use, text.options) if looked else numbers_tally(table.num_rows)
            )
        if hold:
            held.append(table)
    read = partial(_held, held) if hold else partial(read_cells, text, span, narrow)
    nbytes = span.stop - span.start if span else pieces.text_bytes(text.file)
    return Tallied(FilePiece(read, rows, nbytes), tallies, total)


def _held(tables: Sequence[pa.Table], columns: Sequence[str]) -> Iterator[pa.Table]:
    return (table.select(columns) for table in tables)
