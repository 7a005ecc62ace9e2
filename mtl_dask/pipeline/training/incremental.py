"""A window's summary and moments, at a cost that follows the rows that are new.

Pieces are the leaves of a binary tree over days, and then files. A node is cached under a digest
of its pieces, so nothing is ever subtracted or invalidated: a changed file gives the nodes above
it new names. A night reads one leaf, and merges a number of nodes logarithmic in the window.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from mtl_dask.core import progress
from mtl_dask.core.threads import thread_map
from mtl_dask.engine import executor
from mtl_dask.engine.source import Source
from mtl_dask.estimators.passes import OnePass
from mtl_dask.moments.statistics import Statistics
from mtl_dask.pipeline.registry.workdir import RELEASE, digest
from mtl_dask.pipeline.training.cache import Cache
from mtl_dask.pipeline.training.cached_moments import MomentsAggregator
from mtl_dask.pipeline.training.cached_survey import SurveyAggregator
from mtl_dask.pipeline.training.holdout import Holdout, LatestPeriod
from mtl_dask.pipeline.training.window import Piece, WindowRows, as_datetime
from mtl_dask.selection.ageing import age_factor
from mtl_dask.storage.model_files import WORKDIR_VERSION

Total = TypeVar("Total")
Pieces = Sequence[Piece]

_FILE_BITS = 32


class Aggregator(Protocol[Total]):
    """Adds something up over rows, and caches it."""

    #: All that it follows from, beside the rows.
    name: str

    def scan(self, source: Source) -> Total: ...

    def merge(self, parts: Sequence[Total]) -> Total: ...

    def scaled(self, total: Total, factor: float) -> Total: ...

    def projected_bytes(self, rows: int) -> int: ...

    def put(self, cache: Cache, name: str, total: Total, at_most: int) -> None: ...

    def get(self, cache: Cache, name: str, pieces: Pieces) -> Total | None: ...


class Totals:
    def __init__(self, window: WindowRows, cache: Cache, share: float) -> None:
        """`share` is about how many of the rows the latest period is to have."""
        self._window, self._cache = window, cache
        self._newest = max(piece.last for piece in window.pieces)
        self._nodes, self._needed = list(_nodes(window.pieces)), set[str]()
        self._surveys = SurveyAggregator(window.schema, window.time)
        self.survey = self._total(self._surveys, "Surveying", window.pieces)[0]
        self.rows_accumulated = 0
        self.is_dated = window.time is not None
        self.period: LatestPeriod | None = None
        self._periods = [window.pieces]
        if window.time and share and len(self.survey.days) > 1:
            first, last = window.latest_days(self.survey.days, share)
            self.period = LatestPeriod(window.time, *map(as_datetime, (first, last)))
            self._periods = [window.within(0, first - 1), window.within(first, last)]

    def period_sources(self) -> tuple[Source, Source]:
        """The rows before the latest period, and those in it."""
        earlier, latest = (self._window.source(p, self._window.as_of) for p in self._periods)
        return earlier, latest

    def statistics(self, one_pass: OnePass, holdout: Holdout) -> tuple[Statistics, Statistics]:
        """Those of the window, and of its rows before the latest period."""
        survey_of = partial(self._node, self._surveys, 1, lambda pieces, scanned: None)
        aggregator = MomentsAggregator(one_pass, holdout, self.survey.tasks, survey_of)
        totals = [self._total(aggregator, "Accumulating", pieces) for pieces in self._periods]
        periods = [total for total, _ in totals]
        # A segment that lies in both periods is counted in both.
        read = min(sum(read for _, read in totals), _rows(self._window.pieces))
        self.rows_accumulated = max(self.rows_accumulated, read)
        return aggregator.merge(periods), periods[0]

    def tidy(self) -> None:
        """Drop what no later window can use."""
        self._cache.keep_only(self._needed)

    def _total(
        self, aggregator: Aggregator[Total], description: str, pieces: Pieces
    ) -> tuple[Total, int]:
        """The pieces' total as of the window's date, and the rows that were read for it."""
        window, read = self._window, list[int]()
        self._needed |= {self._name(aggregator, node) for node in self._nodes}
        with progress.track(description, len(pieces)) as advance:

            def done(pieces: Pieces, scanned: bool) -> None:
                advance(len(pieces))
                read.append(_rows(pieces) * scanned)

            with progress.silenced():
                threads = executor.parallelism(executor.current_client())
                total = self._node(aggregator, threads, done, pieces)
        return self._aged(aggregator, total, pieces, window.as_of), sum(read)

    def _node(
        self,
        aggregator: Aggregator[Total],
        threads: int,
        done: Callable[[Pieces, bool], None],
        pieces: Pieces,
    ) -> Total:
        """The pieces' total, with weights as they are on the last of their days."""
        name, last = self._name(aggregator, pieces), max(piece.last for piece in pieces)
        if (total := aggregator.get(self._cache, name, pieces)) is not None:
            done(pieces, False)
            return total
        children = _children(pieces)
        if any(aggregator.projected_bytes(_rows(child)) < _nbytes(child) for child in children):

            def child_total(child: Pieces) -> Total:
                share = round(threads * _rows(child) / _rows(pieces))
                return self._aged(
                    aggregator, self._node(aggregator, share, done, child), child, last
                )

            each = thread_map if threads > 1 else map
            total = aggregator.merge(list(each(child_total, children)))
        else:
            total = aggregator.scan(self._window.source(pieces, aged_to=last))
            done(pieces, True)
        if name in self._needed and self._will_last(pieces):
            aggregator.put(self._cache, name, total, at_most=_nbytes(pieces))
        return total

    def _aged(self, aggregator: Aggregator[Total], total: Total, pieces: Pieces, day: int) -> Total:
        factor = age_factor(day - max(piece.last for piece in pieces), self._window.half_life)
        return total if factor == 1 else aggregator.scaled(total, factor)

    def _will_last(self, pieces: Pieces) -> bool:
        """A node at either end of the window has other pieces tomorrow, so is not worth keeping."""
        days = [piece.last for piece in pieces]
        span = 2 ** (min(days) ^ max(days)).bit_length()
        start = min(days) // span * span
        return span == 1 or (start >= self._window.first_day and start + span <= self._newest + 1)

    def _name(self, aggregator: Aggregator[Any], pieces: Pieces) -> str:
        keys = sorted((piece.key, piece.name) for piece in pieces)
        return digest(WORKDIR_VERSION, RELEASE, self._window.reading, aggregator.name, keys)


def _children(pieces: Pieces) -> list[list[Piece]]:
    """Split at the highest bit in which the pieces' places differ. A leaf has no children."""
    places = [p.last << _FILE_BITS | zlib.crc32(p.name.encode(errors="replace")) for p in pieces]
    if not (bits := (min(places) ^ max(places)).bit_length()):
        return []
    sides: list[list[Piece]] = [[], []]
    for piece, place in zip(pieces, places, strict=True):
        sides[place >> (bits - 1) & 1].append(piece)
    return sides


def _nodes(pieces: Pieces) -> Iterator[Pieces]:
    yield pieces
    for child in _children(pieces):
        yield from _nodes(child)


def _rows(pieces: Pieces) -> int:
    return sum(piece.segment.rows for piece in pieces)


def _nbytes(pieces: Pieces) -> int:
    return sum(piece.segment.nbytes for piece in pieces)
