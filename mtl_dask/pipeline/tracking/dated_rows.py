"""Which rows with dates no run has seen. It follows from the segments' spans, and reads no row.

Once a segment has been restated or has gone, its rows may turn up again under any file's name, so
its span of time is closed: no row in it is new.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.engine.source import Source
from mtl_dask.pipeline.training.window import Piece, WindowRows, as_datetime

#: Beyond so many closed spans, the earliest become one.
MOST_SPANS = 64
_DAY = 86_400_000_000
_EVER = -(2**62)

#: The first and last time, in microseconds since 1970.
Span = tuple[int, int]


@dataclass(frozen=True)
class SeenTimes:
    #: What has been seen of each segment, by its content.
    segments: Mapping[str, Span] = field(default_factory=dict)
    closed: Sequence[Span] = ()

    @classmethod
    def up_to(cls, day: int) -> Self:
        return cls({}, [(_EVER, _start(day + 1) - 1)])

    def to_document(self) -> dict[str, Any]:
        return vars(self)

    @classmethod
    def from_document(cls, fields: Mapping[str, Any]) -> Self:
        segments = {content: (a, b) for content, (a, b) in fields["segments"].items()}
        return cls(segments, [(first, last) for first, last in fields["closed"]])

    def after(self, window: WindowRows) -> tuple[Self, "NewTimes"]:
        """What will have been seen after this window, and its rows that have not been."""
        spans = {piece.content: _span(piece) for piece in window.pieces}
        gone = [span for content, span in self.segments.items() if content not in spans]
        closed, pieces = _merged([*self.closed, *gone]), {}
        for piece in window.pieces:
            first, last = spans[piece.content]
            if old := self.segments.get(piece.content):
                spans[piece.content] = min(first, old[0]), max(last, old[1])
                if last <= old[1]:
                    continue
            seen = _merged([*closed, (_EVER, old[1])]) if old else closed
            if not any(start <= first and last <= stop for start, stop in seen):
                # A copy of a file has the same content, and counts once.
                pieces[piece.content] = piece, seen
        return type(self)(spans, closed), NewTimes(window, list(pieces.values()))


@dataclass(frozen=True)
class NewTimes:
    window: WindowRows
    #: Those that may have new rows, each with the spans that are not new.
    pieces: Sequence[tuple[Piece, Sequence[Span]]]

    @property
    def first_day(self) -> int | None:
        days = (
            next((_day(stop + 1) for start, stop in seen if start <= _span(piece)[0] <= stop), None)
            or piece.first
            for piece, seen in self.pieces
        )
        return min(days, default=None)

    @property
    def has_times_of_day(self) -> bool:
        return any(time % _DAY for piece, _ in self.pieces for time in _ends(piece))

    def within(self, first: int, last: int) -> Source | None:
        """Those of some days."""
        assert self.window.time is not None
        cut = [(part, seen) for piece, seen in self.pieces for part in piece.within(first, last)]
        if not cut:
            return None
        source = self.window.source([piece for piece, _ in cut])
        parts = [
            replace(part, read=partial(_unseen, part.read, self.window.time, seen), rows=None)
            for part, (_, seen) in zip(source.parts, cut, strict=True)
        ]
        return replace(source, parts=parts)


def _unseen(read: Any, time: str, seen: Sequence[Span]) -> list[Block]:
    edges, blocks = (np.array(seen, np.int64).reshape(-1, 2) + np.array([0, 1])).ravel(), []
    for block in read():
        times = np.asarray(block.columns[time]).astype("datetime64[us]").view(np.int64)
        new = np.searchsorted(edges, times, "right") % 2 == 0
        blocks.append(block if new.all() else block.take(new))
    return blocks


def _ends(piece: Piece) -> list[int]:
    return list(np.array(piece.segment.time_range, "datetime64[us]").view(np.int64).tolist())


def _span(piece: Piece) -> Span:
    first, last = _ends(piece)
    return max(first, _start(piece.first)), min(last, _start(piece.last + 1) - 1)


def _start(day: int) -> int:
    return int(as_datetime(day).astype(np.int64)) * _DAY


def _day(time: int) -> int:
    return time // _DAY - _start(0) // _DAY


def _merged(spans: Sequence[Span]) -> list[Span]:
    merged: list[Span] = []
    for first, last in sorted(spans):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        else:
            merged.append((first, last))
    if len(merged) > MOST_SPANS:
        merged[: 1 - MOST_SPANS] = [(merged[0][0], merged[-MOST_SPANS][1])]
    return merged
