"""The rows of a store that a run trains on: which days, and with what weight."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.engine.source import Part, Source
from mtl_dask.errors import DataError
from mtl_dask.io.formats.patterns import split_pattern
from mtl_dask.io.store import Manifest, Segment, store_source
from mtl_dask.io.store.reading import no_stored_rows
from mtl_dask.pipeline.config import inputs
from mtl_dask.pipeline.config.spec import Pipeline
from mtl_dask.pipeline.registry.workdir import digest
from mtl_dask.pipeline.training.intake import Intake
from mtl_dask.selection.ageing import age_factor
from mtl_dask.selection.periods import first_of_latest
from mtl_dask.selection.row_ids import with_file_row_ids

#: Older rows weigh less than 1e-19, and are left out.
HALF_LIVES = 64
#: The latest days are scored every night, so they hold about this many rows at most.
LATEST_ROWS = 200_000
_EPOCH = date(1970, 1, 1).toordinal()


@dataclass(frozen=True)
class Piece:
    """The rows of a segment on some days, which are ordinals. Undated rows are of day 0."""

    segment: Segment
    #: A digest of the segment's values, which a file that is only touched or moved keeps.
    content: str
    #: Its file's path below the data's source, which the ids of its rows follow from.
    name: str
    first: int = 0
    last: int = 0
    excluded: tuple[int, ...] = ()

    @property
    def key(self) -> tuple[str, int, int, tuple[int, ...]]:
        return self.content, self.first, self.last, self.excluded

    def within(self, first: int, last: int, excluded: Iterable[int] = ()) -> list[Self]:
        """What is left of it on those days: one piece, or none."""
        first, last = max(first, self.first), min(last, self.last)
        inside = sorted({day for day in (*self.excluded, *excluded) if first <= day <= last})
        piece = replace(self, first=first, last=last, excluded=tuple(inside))
        return [piece] if last - first + 1 > len(inside) else []


class Days(NamedTuple):
    first: int
    last: int
    excluded: tuple[int, ...]

    def hold(self, days: np.ndarray) -> np.ndarray:
        return (self.first <= days) & (days <= self.last) & ~np.isin(days, self.excluded)

    def outside(self, piece: Piece) -> list[Piece]:
        """What a piece has on other days than these."""
        inside = [(day, day) for day in self.excluded if self.first <= day <= self.last]
        spans = [(piece.first, self.first - 1), *inside, (self.last + 1, piece.last)]
        return [part for span in spans for part in piece.within(*span)]


class WindowRows:
    """The pieces in a pipeline's window, and any choice of them as a source."""

    def __init__(self, pipeline: Pipeline, intake: Intake, as_of: date, by_date: bool) -> None:
        """`by_date` says that the date was asked for, and is not merely today's."""
        self.intake, self.as_of = intake, as_of.toordinal()
        self.half_life = pipeline.window.half_life_days
        manifest = intake.manifest
        if not manifest.rows:
            raise no_stored_rows(intake.store, manifest)
        self.time = _dated_by(pipeline, manifest, by_date)
        self.first_day = first_day(pipeline, as_of)
        names = _file_names(pipeline, manifest.files)
        dated = self.time is not None
        self.pieces = [_whole(manifest, s, names[s.file], dated) for s in manifest.segments]
        self.has_later_rows = any(piece.last > self.as_of for piece in self.pieces)
        #: Of each file's name and rows, by that name.
        self.digests = _digests(self.pieces)
        excluded = tuple(sorted({day.toordinal() for day in pipeline.window.exclude}))
        self.days = Days(self.first_day, self.as_of, excluded) if self.time else Days(0, 0, ())
        self.pieces = [part for piece in self.pieces for part in piece.within(*self.days)]
        if not self.pieces:
            raise no_rows(pipeline, as_of)
        segments = [piece.segment for piece in self.pieces]
        # One source for all, since the files together settle each column's type.
        stored = store_source(
            intake.store, manifest, segments, inputs.roles(pipeline), grouped=True
        )
        self._source = inputs.training_rows(pipeline, stored)
        self._parts = {s.id: part for s, part in zip(segments, stored.parts, strict=True)}
        self.schema = self._source.schema
        numeric = set(self.schema.numeric)
        types = {
            (name, alias)
            for layout in {manifest.files[segment.file].layout for segment in segments}
            for name, alias in layout.types
            if name not in numeric and alias != "null"
        }
        #: With a piece's key, all that its blocks follow from.
        self.reading = digest(self.schema, sorted(types), self.half_life)

    def source(self, pieces: Sequence[Piece], aged_to: int | None = None) -> Source:
        """With `aged_to`, rows have the weight of their age on that day."""
        parts = [self._cut(self._parts[piece.segment.id], piece, aged_to) for piece in pieces]
        parts = [with_file_row_ids(part, p.name) for part, p in zip(parts, pieces, strict=True)]
        return replace(self._source, parts=parts)

    def within(self, first: int, last: int) -> list[Piece]:
        return [part for piece in self.pieces for part in piece.within(first, last)]

    def latest_days(self, rows_by_day: Mapping[int, int], share: float) -> tuple[int, int]:
        """The first and last of the latest days, which hold about a share of the rows.

        They start after a file that they would cut, if later days allow: a cut file is read again.
        """
        days, rows = np.array(sorted(rows_by_day.items())).T
        wanted = first_of_latest(rows, min(share, LATEST_ROWS / rows.sum()))
        starts, ends = np.array([(piece.first, piece.last) for piece in self.pieces]).T
        uncut = (day for day in days[wanted:] if not ((starts < day) & (day <= ends)).any())
        return int(next(uncut, days[wanted])), int(days[-1])

    def _cut(self, part: Part, piece: Piece, aged_to: int | None = None) -> Part:
        """A part's rows on a piece's days."""
        if self.time is None:
            return part
        decay = None if aged_to is None or not self.half_life else (aged_to, self.half_life)
        days = Days(piece.first, piece.last, piece.excluded)
        whole = days == (*_days_of(piece.segment), ()) and self.time not in piece.segment.nulls
        if whole and not decay:
            return part
        read = partial(_read, part.read, self.time, days, decay)
        return replace(part, read=read, rows=part.rows if whole else None)


def window_days(pipeline: Pipeline) -> float:
    """How many days a run sees."""
    window = pipeline.window
    lengths = [window.days, window.half_life_days and math.ceil(HALF_LIVES * window.half_life_days)]
    return min(filter(None, lengths), default=math.inf)


def first_day(pipeline: Pipeline, as_of: date) -> int:
    return as_of.toordinal() + 1 - int(min(as_of.toordinal(), window_days(pipeline)))


def no_rows(pipeline: Pipeline, as_of: date) -> DataError:
    first = first_day(pipeline, as_of)
    start = f"from {date.fromordinal(first)} " if first > 1 else "up "
    return DataError(f"the data has no rows {start}to {as_of}: see --as-of and window")


def as_datetime(day: int) -> np.datetime64:
    return np.datetime64(day - _EPOCH, "D")


def days_in(block: Block, time: str) -> np.ndarray:
    """Each row's day. A missing one is far below any other."""
    return np.asarray(block.columns[time]).astype("datetime64[D]").view(np.int64) + _EPOCH


def _dated_by(pipeline: Pipeline, manifest: Manifest, by_date: bool) -> str | None:
    """The column of dates. A column of numbers is carried along, but places no row in time."""
    if (time := pipeline.data.time) is None:
        return None
    if not any(segment.time_range for segment in manifest.segments):
        raise DataError(f"the time column {time!r} has no values")
    for segment in manifest.segments:
        if time in segment.nulls and pipeline.data.incomplete != "skip":
            raise DataError(
                f"column {time!r} has no value in {segment.nulls[time]:,} row(s) of "
                f"{segment.file}: set incomplete to 'skip' to leave such rows out"
            )
        if segment.time_range and not isinstance(segment.time_range[0], str):
            if by_date or pipeline.goes_by_dates:
                raise DataError(f"column {time!r} of {segment.file} holds numbers, not dates")
            return None
    return time


def _file_names(pipeline: Pipeline, addresses: Iterable[str]) -> dict[str, str]:
    """Paths below the data's source, which stay the same when the data moves as a whole."""
    roots = {
        str(split_pattern(inputs.folder(pipeline, place))[0]) for place in pipeline.data.source
    }
    names = {}
    for address in addresses:
        root = above = address.rpartition("/")[0]
        while root and root not in roots:
            root = root.rpartition("/")[0]
        names[address] = address.removeprefix(root or above)
    counts = Counter(names.values())
    return {address: name if counts[name] == 1 else address for address, name in names.items()}


def _digests(pieces: Sequence[Piece]) -> dict[str, int]:
    contents = defaultdict(list)
    for piece in pieces:
        contents[piece.name].append(piece.content)
    return {name: int(digest(name, each)[:15], 16) for name, each in contents.items()}


def _whole(manifest: Manifest, segment: Segment, name: str, dated: bool) -> Piece:
    layout = manifest.files[segment.file].layout
    content = digest(layout, sorted(segment.columns.items()), sorted(segment.arrays.items()))
    first, last = _days_of(segment) if dated else (0, 0)
    return Piece(segment, content, name, first, last)


def _days_of(segment: Segment) -> tuple[int, int]:
    ends = np.array(segment.time_range or ("NaT", "NaT"), "datetime64[us]")
    first, last = ends.astype("datetime64[D]").view(np.int64) + _EPOCH
    return int(first), int(last)


def _read(
    read: Callable[[], Iterable[Block]],
    time: str,
    days: Days,
    decay: tuple[int, float] | None,
) -> Iterator[Block]:
    for block in read():
        day = days_in(block, time)
        if not (inside := days.hold(day)).all():
            block, day = block.take(inside), day[inside]
        if decay:
            aged_to, half_life = decay
            weight = age_factor(aged_to - day, half_life)
            block = replace(block, weight=weight if block.weight is None else weight * block.weight)
        yield block
