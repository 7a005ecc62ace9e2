"""Runs of zeros that are too long to be chance: a task was closed, and sold nothing.

On a log scale such a run is a fall of any size, which would make every task's level seem restless.
So its rows are left out of the fit, and a prediction is the mean while open times the chance of
being open.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from mtl_dask.core import labels
from mtl_dask.core.block import Block
from mtl_dask.core.labels import LabelCodes
from mtl_dask.core.limits import require_memory
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source
from mtl_dask.features.periods import TIME, Periods
from mtl_dask.model.drift import Drift
from mtl_dask.solvers.mixed.design import group_column
from mtl_dask.solvers.mixed.forecasts import HORIZONS, horizon_starts
from mtl_dask.solvers.mixed.series import TABLE_ENTRIES
from mtl_dask.solvers.mixed.time_columns import GROUP_PERIODS

#: What a task's rows show of a period.
NO_ROWS, ZEROS, SOME = range(3)
#: A run is a closure if chance would give a task fewer than so many that are as long.
CHANCE = 0.02
#: A task whose zeros come back after a cycle of the calendar this often has hours, not closures.
RECURRING = 0.8
#: The chance of being open in a period that was closed.
CLOSED = 1e-6


class _Runs(NamedTuple):
    """Each run of zeros: its task, its first and last period, and how many of those have rows."""

    task: np.ndarray
    first: np.ndarray
    last: np.ndarray
    length: np.ndarray

    @classmethod
    def of(cls, shown: np.ndarray) -> Self:
        task, period = np.nonzero(shown)
        is_zero = shown[task, period] == ZEROS
        goes_on = is_zero[1:] & is_zero[:-1] & (task[1:] == task[:-1])
        starts = np.flatnonzero(is_zero & ~np.append(False, goes_on))
        ends = np.flatnonzero(is_zero & ~np.append(goes_on, False))
        return cls(task[starts], period[starts], period[ends], ends - starts + 1)

    def take(self, chosen: np.ndarray) -> Self:
        return type(self)(*(values[chosen] for values in self))


@dataclass(frozen=True)
class Closures:
    tasks: LabelCodes
    periods: Periods
    #: (sorted tasks, periods)
    shown: np.ndarray
    is_closed: np.ndarray
    runs: _Runs

    @classmethod
    def of(cls, rows: Source, task: str, periods: Periods, cycles: Sequence[float]) -> Self | None:
        """One pass over rows with their targets. `cycles` are the lengths of the calendar's."""
        known, shown = scan(rows, partial(_read, task, periods), _merged, "Reading periods")
        runs, selling = _Runs.of(shown), (shown == SOME).sum(axis=1)
        # If zeros came by chance, they would follow each other as often as they follow a sale.
        rate = (np.bincount(runs.task, minlength=len(known)) + 0.5) / (selling + 1)
        expected = selling[runs.task] * rate[runs.task].clip(max=1) ** runs.length
        runs = runs.take((expected < CHANCE) & (selling[runs.task] > 0))
        for cycle in cycles:
            runs = runs.take(~_recur(runs, shown, periods, cycle)[runs.task])
        if not len(runs.task):
            return None
        edges = np.zeros((len(known), len(periods) + 1), np.int8)
        edges[runs.task, runs.first] = 1
        edges[runs.task, runs.last + 1] = -1
        is_closed = edges.cumsum(axis=1, dtype=np.int8)[:, :-1] > 0
        return cls(LabelCodes(task, known), periods, shown, is_closed, runs)

    def left_out(self, block: Block) -> Block:
        """With no weight on the rows of closures."""
        block = block.counted()
        task = self.tasks.find(group_column(self.tasks.role, self.tasks.role, block), block)
        is_closed = self.is_closed[task, self.periods.training_codes(block.columns[TIME])]
        return replace(block, weight=block.weights * ~is_closed)

    def table(self, name: str) -> Drift:
        """The log of each task's chance of being open, in the history and at each horizon."""
        count = len(self.tasks.labels)
        periods = self.periods.merged(max(TABLE_ENTRIES // count, GROUP_PERIODS))
        firsts = np.searchsorted(self.periods.bounds, periods.bounds[:-1])
        history = np.add.reduceat(~self.is_closed, firsts, axis=1, dtype=float) / periods.sizes
        chances = np.hstack([history, self._chances_ahead()])
        values = np.log(np.vstack([chances, np.ones(chances.shape[1])]).clip(min=CLOSED))
        none = np.zeros((count + 1, 1))
        starts = np.append(periods.bounds[1:], horizon_starts(periods))
        return Drift(self.tasks.role, name, False, periods, starts, values[..., None], none, none)

    def _chances_ahead(self) -> np.ndarray:
        """(tasks, horizons). Zeros before a task's first sale say nothing of its closing."""
        count, is_open = len(self.shown), (self.shown != NO_ROWS) & ~self.is_closed
        runs = self.runs.take(self.runs.first > is_open.argmax(axis=1)[self.runs.task])
        if not len(runs.task):
            return np.ones((count, len(HORIZONS)))
        opened = is_open.sum(axis=1)
        closings = np.bincount(runs.task, minlength=count)
        # Half a closure at the pooled rate stands in for those that a task has not had yet.
        rate = (closings + 0.5) / (opened + 0.5 * opened.sum() / closings.sum())
        share = 1 / (1 + rate * runs.length.mean())
        fading = np.exp(-np.outer(rate / (1 - share), HORIZONS))
        chances = share[:, None] + (1 - share[:, None]) * fading

        last_open = is_open.shape[1] - 1 - is_open[:, ::-1].argmax(axis=1)
        has_ended = runs.last < last_open[runs.task]
        ongoing = runs.take(~has_ended)
        # The longer a closure has lasted, the longer it is likely to: its length is Pareto.
        lasted = 1 + self.periods.ages[ongoing.first, None]
        still = (lasted / (lasted + HORIZONS)) ** _reopening_power(runs, has_ended)
        chances[ongoing.task] *= 1 - still
        return chances


def _reopening_power(runs: _Runs, has_ended: np.ndarray) -> float:
    """The Pareto's, with one reopening for a prior. Tasks that close together count once."""
    _, distinct = np.unique([runs.first, runs.last], axis=1, return_index=True)
    exposure = np.log(runs.length[distinct] / runs.length.min()).sum()
    return float((has_ended[distinct].sum() + 1) / (exposure + 1))


def _recur(runs: _Runs, shown: np.ndarray, periods: Periods, cycle: float) -> np.ndarray:
    """For each task: whether the middles of its runs have other zeros one cycle away."""
    middle = periods.bounds[(runs.first + runs.last) // 2] + periods.length / 2
    seen, zeros = np.zeros((2, len(shown)))
    for times in (middle - cycle, middle + cycle):
        period = periods.training_codes(times)
        is_inside = (periods.bounds[0] <= times) & (times < periods.bounds[-1])
        is_other = is_inside & ((period < runs.first) | (period > runs.last))
        found = shown[runs.task, period] * is_other
        seen += np.bincount(runs.task, found != NO_ROWS, len(shown))
        zeros += np.bincount(runs.task, found == ZEROS, len(shown))
    return zeros > RECURRING * seen


def _read(task: str, periods: Periods, blocks: Iterator[Block]) -> tuple[np.ndarray, np.ndarray]:
    known, shown = LabelCodes(task), np.zeros((0, len(periods)), np.int8)
    for block in filter(len, map(Block.counted, blocks)):
        codes = known.encode(group_column(task, task, block), block)
        if (count := len(known.labels)) > len(shown):
            what = f"The zeros of {count:,} tasks in {len(periods):,} periods"
            require_memory(4 * count * len(periods), what, "Use a shorter window, or drift=False.")
            shown = np.pad(shown, ((0, count - len(shown)), (0, 0)))
        period = periods.training_codes(block.columns[TIME])
        np.maximum.at(
            shown, (codes, period), np.where(block.y[:, 0] > 0, SOME, ZEROS).astype(np.int8)
        )
    return known.labels, shown


def _merged(parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    known, codes = labels.union([own for own, _ in parts], "task")
    shown = np.zeros((len(known), parts[0][1].shape[1]), np.int8)
    for own, (_, table) in zip(codes, parts, strict=True):
        shown[own] = np.maximum(shown[own], table)
    return known, shown
