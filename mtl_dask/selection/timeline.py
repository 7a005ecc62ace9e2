"""The rows of any stretch of time, read from only the parts that have some."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pandas as pd

from mtl_dask.core import progress
from mtl_dask.core.block import Block, Column
from mtl_dask.core.limits import memory_limit
from mtl_dask.core.matrices import column_of
from mtl_dask.core.schema import require_columns
from mtl_dask.engine import executor
from mtl_dask.engine.scan import run_graph, scan
from mtl_dask.engine.source import Part, Source, chained
from mtl_dask.errors import DataError, SettingsError, require_rows
from mtl_dask.features.time_codes import require_no_time_codes
from mtl_dask.selection.origins import Calendar
from mtl_dask.selection.periods import MOST_TIMES, times_of
from mtl_dask.selection.row_ids import with_row_ids
from mtl_dask.solvers.mixed.design import HELD_BYTES

#: The key in `Block.columns` of each row's time, as a `Calendar` has it.
ROW_TIME = "row:time"


@dataclass
class Timeline:
    source: Source
    calendar: Calendar
    #: For each part: its rows, by time.
    counts: Sequence[pd.Series]
    #: The rows from the first cut to the last are in memory, in blocks that span no cut.
    cuts: Sequence[float] = ()
    held: Sequence[Block] = ()

    @classmethod
    def of(cls, source: Source, time: str) -> Self:
        """One pass. The time may be a feature, or a column that is kept."""
        schema = source.schema
        if time == schema.task:
            raise SettingsError(f"{time!r} is the task, so it cannot be the time too")
        require_columns([time], tuple(dict.fromkeys(schema.features + schema.keep)))
        position = schema.numeric.index(time) if time in schema.numeric else None
        column, source = partial(_column, time, position), with_row_ids(source.in_any_order())
        graph, keys = run_graph(source, [[part] for part in source.parts], partial(_count, column))
        client = None if source.in_memory else executor.current_client()
        with progress.track("Reading times", len(keys)) as advance:
            found = executor.compute(graph, keys, client, dict.fromkeys(keys, 1), advance)
        counts, kinds = [own for own, _ in found], {kind for _, own in found for kind in own}
        require_rows(len(kinds))
        if len(kinds) > 1:
            raise DataError(f"column {time!r} holds both dates and numbers")
        times = np.unique(np.concatenate([own.index.to_numpy() for own in counts]))
        _require_periods(times)
        require_no_time_codes(time, times)
        return cls(source.map(partial(_with_time, column)), Calendar.of(times, *kinds), counts)

    def rows_between(self, after: float, until: float) -> int:
        return sum(self._rows_by_part(after, until))

    def between(self, after: float, until: float) -> Source:
        """The rows after one time, up to and including another. Held rows need those as cuts."""
        if self.holds(after, until):
            blocks = [each for each in self.held if after < each.columns[ROW_TIME][0] <= until]
            parts = [Part(partial(_viewed, block), len(block), len(block)) for block in blocks]
            return Source(self.source.schema, parts, in_memory=True)
        counts = zip(self.source.parts, self._rows_by_part(after, until), strict=True)
        parts = [replace(part, rows=rows) for part, rows in counts if rows]
        return replace(self.source.filter(partial(_is_between, after, until)), parts=parts)

    def holds(self, after: float, until: float) -> bool:
        return bool(self.cuts) and self.cuts[0] <= after and until <= self.cuts[-1]

    def has_room(self, after: float, until: float) -> bool:
        """Whether those rows can be held. A cluster's stay where they are."""
        source = self.source
        if not source.in_memory and executor.current_client():
            return False
        size = self.rows_between(after, until) * 8 * (len(source.schema.columns) + 3)
        return size <= HELD_BYTES or (source.in_memory and size <= memory_limit() // 4)

    def hold(self, cuts: Sequence[float]) -> None:
        """Keep as many of the first stretches between sorted cuts as there is room for.

        One pass then serves them all, however the rows are ordered.
        """
        self.cuts, self.held = (), ()
        if len(cuts := [cut for cut in cuts if self.has_room(cuts[0], cut)]) > 1:
            rows = self.between(cuts[0], cuts[-1])
            self.held = scan(rows, partial(_split, np.array(cuts)), chained, "Loading")
            self.cuts = cuts

    def _rows_by_part(self, after: float, until: float) -> list[int]:
        def rows(counts: pd.Series) -> int:
            first, stop = counts.index.searchsorted([after, until], side="right")
            return int(counts.to_numpy()[first:stop].sum())

        return list(map(rows, self.counts))


def _viewed(block: Block) -> list[Block]:
    """A view, so that a frame's columns do not stay in memory a second time as rows."""
    return [block.take(slice(None))]


def _column(name: str, position: int | None, block: Block) -> Column:
    return block.columns[name] if position is None else column_of(block.X, position)


def _as_numbers(times: np.ndarray) -> np.ndarray:
    days = times.astype("datetime64[D]").view(np.int64) if times.dtype.kind == "M" else times
    return days.astype(np.float64)


def _count(column: partial[Column], blocks: Iterator[Block]) -> tuple[pd.Series, set[bool]]:
    """The rows of each time, and whether the times are dates."""
    counts, kinds = pd.Series([], np.empty(0), np.int64), set()
    for block in blocks:
        kinds.add((times := times_of(block, column)).dtype.kind == "M")
        block.require(np.isfinite(times), "the time is infinite")
        own = pd.Series(times).value_counts(sort=False)
        own.index = _as_numbers(own.index.to_numpy())
        counts = pd.concat([counts, own]).groupby(level=0).sum()
        _require_periods(counts.index)
    return counts, kinds


def _require_periods(times: np.ndarray | pd.Index) -> None:
    if len(times) > MOST_TIMES:
        raise DataError(
            f"there are over {MOST_TIMES:,} different times: give dates, or numbers of periods"
        )


def _with_time(column: partial[Column], block: Block) -> Block:
    return replace(block, columns={**block.columns, ROW_TIME: _as_numbers(times_of(block, column))})


def _is_between(after: float, until: float, block: Block) -> np.ndarray:
    times = block.columns[ROW_TIME]
    return (after < times) & (times <= until)


def _split(cuts: np.ndarray, blocks: Iterator[Block]) -> list[Block]:
    pieces = []
    for block in blocks:
        times = block.columns[ROW_TIME]
        first, last = cuts.searchsorted([times.min(), times.max()])
        if first == last:
            pieces.append(block)
            continue
        ends = zip(cuts[first - 1 : last], cuts[first : last + 1], strict=True)
        pieces += [block.take(_is_between(after, until, block)) for after, until in ends]
    return list(filter(len, pieces))
