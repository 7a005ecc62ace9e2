"""Each innermost level's weight and mean row in every period in which it has rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block, as_numbers
from mtl_dask.core.labels import LabelCodes
from mtl_dask.core.matrices import dense
from mtl_dask.core.threads import slices, thread_map
from mtl_dask.engine.executor import current_client
from mtl_dask.engine.partitions import Partitions
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import chained
from mtl_dask.features.periods import TIME, Periods
from mtl_dask.kernels.compilation import frozen, kernel
from mtl_dask.moments import Cells
from mtl_dask.moments.kernel import add_rows
from mtl_dask.moments.scanning import whole_budget
from mtl_dask.solvers.mixed.design import Design, group_column
from mtl_dask.solvers.mixed.hierarchy import Hierarchy
from mtl_dask.solvers.mixed.time_columns import GROUP_PERIODS

#: Old periods are merged until the means, and the model's table of levels by periods, are so small.
MEAN_BYTES, TABLE_ENTRIES = 2**29, 2**22
#: Levels are worked on in batches of about so many values, which stay in cache.
BATCH_VALUES = 2**17


class TooManyLevelsError(Exception):
    """Their series would not fit in this process."""


class _Sums(NamedTuple):
    #: A level's code times the number of periods, plus a period's.
    keys: np.ndarray
    weight: np.ndarray
    sums: np.ndarray


@dataclass(frozen=True)
class Series:
    """Its entries go by level and then by period. Those of level t are bounds[t]:bounds[t + 1]."""

    periods: Periods
    bounds: np.ndarray
    level: np.ndarray
    period: np.ndarray
    weight: np.ndarray
    #: In the columns of the hierarchy's cells.
    mean: np.ndarray
    #: The hierarchy with only the scatter that lies within periods.
    within: Hierarchy

    @classmethod
    def of(cls, design: Design, hierarchy: Hierarchy, periods: Periods) -> Self:
        """One pass."""
        periods, levels = _affordable(periods, hierarchy, design), hierarchy.groupings[0]
        known = LabelCodes(levels.name, levels.labels)
        reader = _Reader(design.task, known, periods, hierarchy.order, hierarchy.centre)
        ((keys, weight, mean),) = scan(design.rows, reader, _joined, "Reading periods")
        level, period = np.divmod(keys, len(periods))
        mean /= weight[:, None]
        bounds = np.searchsorted(level, np.arange(len(levels.labels) + 1))
        (cells,) = hierarchy.cells.gathered()
        zeros = Partitions[Cells]([replace(cells, scatter=np.zeros(cells.scatter.shape))])
        empty = replace(hierarchy, cells=zeros, omitted_scatter=0 * hierarchy.omitted_scatter)
        series = cls(periods, bounds, level, period, weight, mean, empty)
        if len(keys) == levels.rows.sum():
            return series

        def gaps(levels: slice) -> np.ndarray:
            own = series.entries(levels)
            return (mean[own] - cells.mean[level[own]]) * np.sqrt(weight[own, None])

        between, omitted = series.with_products(gaps)
        within = Partitions[Cells]([replace(cells, scatter=cells.scatter - between)])
        omitted = hierarchy.omitted_scatter - omitted
        return replace(series, within=replace(hierarchy, cells=within, omitted_scatter=omitted))

    def entries(self, levels: slice) -> slice:
        return slice(self.bounds[levels.start], self.bounds[levels.stop])

    def bounds_within(self, levels: slice) -> np.ndarray:
        return frozen(self.bounds[levels.start : levels.stop + 1] - self.bounds[levels.start])

    def with_products(
        self, rows_of: Callable[[slice], np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The cells' scatter and the omitted one, plus the products of a row for each entry."""
        (cells,) = self.within.cells.gathered()
        scatter, width = np.empty(cells.scatter.shape), cells.width

        def add(levels: slice) -> np.ndarray:
            rows, bounds = frozen(rows_of(levels)), self.bounds_within(levels).astype(np.int32)
            scatter[levels] = cells.scatter[levels]
            # Joined to a mean of zero that outweighs them, rows add their plain products.
            heavy = np.full(len(bounds) - 1, 1e200), np.zeros((len(bounds) - 1, width))
            nothing = frozen(rows[:, :0]), frozen(np.empty(0))
            order = np.arange(len(rows), dtype=np.uint32), bounds
            add_rows(
                rows, *nothing, *order, np.zeros(width), cells.omitted, *heavy, scatter[levels]
            )
            return rows[:, : cells.omitted].T @ rows[:, : cells.omitted]

        batches = slices(len(cells), BATCH_VALUES * len(cells) // self.mean.size)
        return scatter, sum(thread_map(add, batches), self.within.omitted_scatter)

    @property
    def has_repeats(self) -> bool:
        """Whether periods have several rows, so that their effects can be told from the noise."""
        return bool(self.within.groupings[0].observations.sum() > 1.2 * len(self.level))


def _affordable(periods: Periods, hierarchy: Hierarchy, design: Design) -> Periods:
    client = None if design.rows.in_memory else current_client()
    budget = min(MEAN_BYTES, whole_budget(client)) if client else MEAN_BYTES
    rows, entries = hierarchy.groupings[0].rows, int(budget // (8 * hierarchy.total.width))
    most = TABLE_ENTRIES // len(rows)
    if np.minimum(rows, len(periods)).sum() > entries:
        most = min(most, entries // len(rows))
    if hierarchy.cells.client or most < min(len(periods), GROUP_PERIODS):
        raise TooManyLevelsError
    return periods.merged(most)


@dataclass(frozen=True)
class _Reader:
    task: str
    levels: LabelCodes
    periods: Periods
    order: np.ndarray
    centre: np.ndarray

    def __call__(self, blocks: Iterator[Block]) -> list[_Sums]:
        parts: list[_Sums] = []
        for block in filter(len, map(Block.counted, blocks)):
            parts.append(self._of_block(block))
            if sum(len(each.keys) for each in parts[1:]) > len(parts[0].keys) + 2**17:
                parts = [_merged(parts)]
        return parts

    def _of_block(self, block: Block) -> _Sums:
        level = self.levels.find(group_column(self.task, self.levels.role, block), block)
        block.require(level >= 0, f"the data changed during the fit: {self.levels.role} is new")
        keys = level * len(self.periods) + self.periods.training_codes(block.columns[TIME])
        entry, keys = pd.factorize(keys)
        sums, weights = np.zeros((len(keys), len(self.centre))), block.weights
        arrays = frozen(self.order), frozen(self.centre), frozen(weights), frozen(entry)
        _add_by_entry(frozen(dense(block.X), float), *arrays, sums)
        y = as_numbers(block.y, "the target").reshape(len(block), -1)[:, 0] - self.centre[-1]
        sums[:, -1] = np.bincount(
            entry, weights * (y if block.offset is None else y - block.offset)
        )
        return _Sums(keys, np.bincount(entry, weights), sums)


def _merged(parts: Sequence[_Sums]) -> _Sums:
    """In the order of the keys."""
    keys = np.unique(np.concatenate([part.keys for part in parts]))
    weight, sums = np.zeros(len(keys)), np.zeros((len(keys), parts[0].sums.shape[1]))
    columns = frozen(np.arange(sums.shape[1])), frozen(np.zeros(sums.shape[1]))
    for part in parts:
        entry = np.searchsorted(keys, part.keys)
        weight[entry] += part.weight
        _add_by_entry(frozen(part.sums), *columns, frozen(np.ones(len(entry))), frozen(entry), sums)
    return _Sums(keys, weight, sums)


def _joined(runs: Sequence[list[_Sums]]) -> list[_Sums]:
    parts = chained(runs)
    return [_merged(parts)] if parts else []


@kernel
def _add_by_entry(
    X: np.ndarray,
    order: np.ndarray,
    centre: np.ndarray,
    weight: np.ndarray,
    entry: np.ndarray,
    sums: np.ndarray,
) -> None:
    for row in range(len(X)):
        for j in range(len(order)):
            sums[entry[row], j] += weight[row] * (X[row, order[j]] - centre[order[j]])
