"""The rows that a model sees at each origin, and totals of them that read each row once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError
from mtl_dask.selection.ageing import age_factor
from mtl_dask.selection.origins import Origin
from mtl_dask.selection.timeline import ROW_TIME, Timeline

Total = TypeVar("Total")


class TrainingWindow(NamedTuple):
    #: How far back from an origin its model sees, and the age at which a row's weight is half.
    length: float = np.inf
    half_life: float | None = None


@dataclass(frozen=True)
class RollingWindows:
    timeline: Timeline
    window: TrainingWindow
    #: For each origin's time: the time after which its rows start.
    starts: dict[float, float]

    @classmethod
    def of(cls, timeline: Timeline, origins: Sequence[Origin], window: TrainingWindow) -> Self:
        calendar = timeline.calendar
        starts = {o.time: max(o.time - window.length, calendar.times[0] - 1) for o in origins}
        for time, start in starts.items():
            if not timeline.rows_between(start, time):
                label = calendar.labels([time]).astype(str)[0]
                raise DataError(f"the window that ends at the origin {label} has no rows")
        history = cls(timeline, window, starts)
        if timeline.has_room(history.cuts[0], np.inf):
            timeline.hold(history.cuts)
        return history

    @property
    def cuts(self) -> list[float]:
        return sorted({*self.starts, *self.starts.values(), np.inf})

    def ahead_of(self, origin: Origin) -> Source:
        """The rows that it forecasts. They are held if they can be, as the next fit adds them."""
        if not self.timeline.holds(*origin):
            self.timeline.hold([cut for cut in self.cuts if cut >= origin.time])
        return self.timeline.between(*origin)

    def at(self, origin: float) -> Source:
        return self.between(self.starts[origin], origin)

    def between(self, after: float, until: float) -> Source:
        """With the weights that the rows have at the end."""
        rows = self.timeline.between(after, until)
        return rows.map(partial(_aged, self.window, until)) if self.window.half_life else rows


class _Stretch(NamedTuple, Generic[Total]):
    after: float
    until: float
    total: Total


@dataclass
class RunningTotal(Generic[Total]):
    """Something that adds up over rows. Nothing is ever subtracted."""

    history: RollingWindows
    scan: Callable[[Source], Total]
    merge: Callable[[Sequence[Total]], Total]
    #: With every weight multiplied by a factor.
    scaled: Callable[[Total, float], Total]
    _stretches: list[_Stretch[Total]] = field(default_factory=list)

    def at(self, origin: float) -> Total:
        """Origins come in order."""
        history, start = self.history, self.history.starts[origin]
        stretches = [each for each in self._stretches if each.after >= start]
        known, starts = stretches[-1].until if stretches else start, {*history.starts.values()}
        cuts = [known, *sorted(cut for cut in starts if known < cut < origin), origin]
        for after, until in pairwise(cuts):
            if (rows := history.between(after, until)).parts:
                stretches.append(_Stretch(after, until, self.scan(rows)))
        factors = [age_factor(origin - each.until, history.window.half_life) for each in stretches]
        total = self.merge(
            [
                each.total if factor == 1 else self.scaled(each.total, factor)
                for each, factor in zip(stretches, factors, strict=True)
            ]
        )
        self._stretches = stretches if max(starts) > start else [_Stretch(start, origin, total)]
        return total


def _aged(window: TrainingWindow, to: float, block: Block) -> Block:
    factors = age_factor(to - block.columns[ROW_TIME], window.half_life)
    return replace(block, weight=block.weights * factors)
