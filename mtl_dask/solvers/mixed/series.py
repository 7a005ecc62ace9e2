"""Each innermost level's weight and mean row in every period in which it has rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from mtl_dask.core.block import Block, as_numbers
from mtl_dask.core.labels import LabelCodes
from mtl_dask.core.matrices import dense
from mtl_dask.engine.partitions import Partitions
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Part, Source
from mtl_dask.core.schema import Schema
from mtl_dask.features.periods import TIME, Periods
from mtl_dask.moments import Cells
from mtl_dask.moments.scanning import scan_moments
from mtl_dask.solvers.mixed.design import Design, group_column
from mtl_dask.solvers.mixed.hierarchy import Hierarchy
from mtl_dask.solvers.mixed.time_columns import GROUP_PERIODS

#: Old periods are merged until the means, and the model's table of levels by periods, are so small.
MEAN_BYTES, TABLE_ENTRIES = 2**29, 2**22


class TooManyLevelsError(Exception):
    """Their series would not fit in this process."""


class _Sums(NamedTuple):
    #: Sorted: a level's code times the number of periods, plus a period's.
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
        periods, levels = _affordable(periods, hierarchy), hierarchy.groupings[0]
        order = np.r_[hierarchy.order, hierarchy.n_features]
        reader = _Reader(design.task, LabelCodes(levels.name, levels.labels), periods)
        add_up = partial(reader.add_up, order, hierarchy.centre[order])
        keys, weight, sums = scan(design.rows, add_up, _merge, "Reading periods")
        level, period = np.divmod(keys, len(periods))
        mean = np.divide(sums, weight[:, None], out=sums)
        (cells,) = hierarchy.cells.gathered()
        gaps = (mean - cells.mean[level]) * np.sqrt(weight)[:, None]
        within = with_products(hierarchy, gaps, level, -1.0)
        bounds = np.searchsorted(level, np.arange(len(cells) + 1))
        return cls(periods, bounds, level, period, weight, mean, within)

    @property
    def has_repeats(self) -> bool:
        """Whether periods have several rows, so that their effects can be told from the noise."""
        return bool(self.within.groupings[0].observations.sum() > 1.2 * len(self.level))


def with_products(
    hierarchy: Hierarchy, rows: np.ndarray, level: np.ndarray, sign: float
) -> Hierarchy:
    """With the products of each level's rows, taken about zero, added to its scatter or removed."""
    (cells,) = hierarchy.cells.gathered()
    omitted, names = cells.omitted, tuple(map(str, range(hierarchy.n_features)))
    pieces = Block(rows[:, :-1], rows[:, -1:], level).split(2**15)
    parts = [Part(partial(iter, [piece]), len(piece), len(piece)) for piece in pieces]
    source = Source(Schema(names, task="level", target=("y",)), parts, in_memory=True)
    found = scan_moments(source, shared_only=tuple(range(omitted)), pooled=True)
    # Joined to a cell of zeros that outweighs them, rows add their plain products to its scatter.
    products = Cells.zeros(len(cells), cells.width, omitted)
    products.weight[:] = 1e200
    products.add(
        replace(found.cells, mean=found.cells.mean + found.origin), found.tasks[found.task]
    )
    scatter = hierarchy.omitted_scatter
    if shared := found.shared:
        mean = shared.cells.mean[0] + shared.origin
        scatter = scatter + sign * (shared.cells.matrices()[0] + len(rows) * np.outer(mean, mean))
    changed = replace(cells, scatter=cells.scatter + sign * products.scatter)
    return replace(hierarchy, cells=Partitions([changed]), omitted_scatter=scatter)


def _affordable(periods: Periods, hierarchy: Hierarchy) -> Periods:
    rows, entries = hierarchy.groupings[0].rows, MEAN_BYTES // (8 * hierarchy.total.width)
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

    def add_up(self, order: np.ndarray, centre: np.ndarray, blocks: Iterator[Block]) -> _Sums:
        total, waiting = _Sums(np.empty(0, np.intp), np.empty(0), np.empty((0, len(order)))), []
        for block in filter(len, map(Block.counted, blocks)):
            level = self.levels.find(group_column(self.task, self.levels.role, block), block)
            block.require(level >= 0, f"the data changed during the fit: {self.levels.role} is new")
            keys = level * len(self.periods) + self.periods.training_codes(block.columns[TIME])
            y = as_numbers(block.y, "the target").reshape(len(block), -1)[:, 0]
            y = y if block.offset is None else y - block.offset
            rows = np.column_stack([dense(block.X), y]).take(order, axis=1) - centre
            waiting.append(_added(keys, block.weights, rows, block.weights))
            if sum(len(each.keys) for each in waiting) > len(total.keys) + 2**18:
                total, waiting = _merge([total, *waiting]), []
        return _merge([total, *waiting])


def _merge(parts: Sequence[_Sums]) -> _Sums:
    if len(parts) == 1:
        return parts[0]
    keys, weight, sums = map(np.concatenate, zip(*parts, strict=True))
    return _added(keys, weight, sums, np.ones(len(keys)))


def _added(keys: np.ndarray, weight: np.ndarray, rows: np.ndarray, factor: np.ndarray) -> _Sums:
    distinct, codes = np.unique(keys, return_inverse=True)
    by_key = sp.csr_array((factor, (codes, np.arange(len(keys)))), (len(distinct), len(keys)))
    return _Sums(distinct, np.bincount(codes, weight), by_key @ rows)
