"""The moments of nested groupings, in the coordinates that their priors refer to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mtl_dask.core import labels
from mtl_dask.engine.partitions import Partitions
from mtl_dask.moments import Cells, Moments
from mtl_dask.moments.parents import assign_once
from mtl_dask.moments.statistics import Statistics
from mtl_dask.solvers.mixed.standardization import Standardization


class Grouping(NamedTuple):
    name: str
    labels: np.ndarray
    #: For each level: its code in the next grouping out, or 0 under the outermost.
    parent: np.ndarray
    #: For each level: its rows' weight, their number, and how much evidence they carry.
    weight: np.ndarray
    rows: np.ndarray
    observations: np.ndarray


class NotNestedError(Exception):
    """A grouping that looked nested in the first rows is not."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


@dataclass(frozen=True)
class Hierarchy:
    #: One for each level of the innermost grouping, with means less `centre`.
    cells: Partitions[Cells]
    #: Partition p has the levels from bounds[p] to bounds[p + 1].
    bounds: np.ndarray
    #: From the innermost out.
    groupings: tuple[Grouping, ...]
    #: The feature at each position in the cells. The first `n_shared_only` have no level's slopes.
    order: np.ndarray
    n_shared_only: int
    #: What the model's coordinates leave out of each feature, and then of each target.
    centre: np.ndarray
    #: All rows as one cell, and the sum of the products that the cells omit.
    total: Cells
    omitted_scatter: np.ndarray
    #: For each feature: whether it is known to be constant within every innermost level.
    constant: np.ndarray

    @classmethod
    def of(
        cls,
        statistics: Statistics,
        groups: Sequence[str],
        standardization: Standardization,
        centred: bool,
        free_intercept: bool,
    ) -> "Hierarchy":
        """From one cell with targets for each level of groups[0]."""
        summaries = statistics.partitions.map(_summary)
        pooled = Moments.merge([each.pooled for each in summaries])
        n, order, total = pooled.n_features, pooled.order, pooled.total()
        first = len(pooled.shared_only)
        # A free intercept makes up for the centring of anything that has no level's slopes.
        moved = np.r_[np.full(n, centred), np.full(pooled.n_targets, False)]
        moved[np.r_[:first, n : total.width]] |= free_intercept
        origin = moved * np.r_[standardization.origin[order], pooled.origin[n:]]
        mean = moved * np.r_[standardization.mean[order], total.mean[0, n:]]
        total = replace(total, mean=total.mean + (pooled.origin - origin) - mean)

        omitted = np.arange(pooled.cells.omitted)
        scatter = total.matrices(omitted)[0]
        for each in summaries:
            part = each.pooled.cells
            gap = (part.mean + (each.pooled.origin - origin) - mean - total.mean)[0, omitted]
            scatter -= each.between + part.weight[0] * np.outer(gap, gap)
        within = np.sum([each.within for each in summaries], axis=0)[:n]
        constant = (within <= 1e-12 * total.squares()[0, :n]) & (np.arange(n) >= len(omitted))

        counts, place = [each.counts for each in summaries], np.argsort(order)
        return cls(
            statistics.partitions.view(partial(_cells_about, origin, mean)),
            np.cumsum([0, *(len(each.cells) for each in counts)]),
            _groupings(groups, counts),
            order,
            first,
            (origin + mean)[np.r_[place, n : total.width]],
            total,
            scatter,
            constant[place],
        )

    @property
    def n_features(self) -> int:
        return len(self.order)

    @property
    def random(self) -> slice:
        """The positions in the cells of the features on which levels may have slopes."""
        return slice(self.n_shared_only, self.n_features)

    @cached_property
    def columns(self) -> np.ndarray:
        """The feature at each position, and then the intercept."""
        return np.append(self.order, self.n_features)

    @property
    def random_columns(self) -> np.ndarray:
        """The feature of each coefficient that a level has, the intercept last."""
        return self.columns[self.n_shared_only :]

    @cached_property
    def observations(self) -> float:
        return float(self.groupings[0].observations.sum())

    @property
    def row_weight(self) -> float:
        """The weight of a typical observation."""
        return float(self.total.weight[0] / self.observations)

    def every(self, step: int) -> np.ndarray:
        """The position of every so-manieth innermost level by its label."""
        return np.sort(np.argsort(self.groupings[0].labels)[::step])

    def sample(self, step: int) -> "Hierarchy":
        """Those levels, with their parents, in this process."""
        chosen = self.every(step)
        cells, groupings = gather_cells(self.cells, self.bounds, chosen), []
        for grouping in self.groupings:
            some = Grouping(grouping.name, *(values[chosen] for values in grouping[1:]))
            chosen, parent = np.unique(some.parent, return_inverse=True)
            groupings.append(some._replace(parent=parent))
        share = cells.weight.sum() / self.total.weight[0]
        return replace(
            self,
            cells=Partitions([cells]),
            bounds=np.array([0, len(cells)]),
            groupings=tuple(groupings),
            total=replace(self.total, weight=self.total.weight * share),
        )


def gather_cells(cells: Partitions[Cells], bounds: np.ndarray, chosen: np.ndarray) -> Cells:
    """Those at some sorted positions, in this process."""
    pieces = np.split(chosen, np.searchsorted(chosen, bounds[1:-1]))
    own = [piece - start for piece, start in zip(pieces, bounds, strict=False)]
    parts = [part.arrays for part in cells.map(Cells.__getitem__, own)]
    return Cells(*map(np.concatenate, zip(*parts, strict=True)))


class _Summary(NamedTuple):
    counts: Moments
    pooled: Moments
    #: Each column's scatter within the cells, and the omitted columns' scatter between them.
    within: np.ndarray
    between: np.ndarray


def _summary(moments: Moments) -> _Summary:
    cells, pooled = moments.cells, moments.as_one_task()
    gaps = cells.mean[:, : cells.omitted] - pooled.cells.mean[:, : cells.omitted]
    within = cells.squares().sum(axis=0)
    return _Summary(moments.counts(), pooled, within, (gaps.T * cells.weight) @ gaps)


def _cells_about(origin: np.ndarray, mean: np.ndarray, moments: Moments) -> Cells:
    return replace(moments.cells, mean=moments.cells.mean + ((moments.origin - origin) - mean))


def _groupings(names: Sequence[str], counts: Sequence[Moments]) -> tuple[Grouping, ...]:
    known = labels.concatenate([each.tasks[each.task] for each in counts], names[0])
    sizes = [
        np.concatenate(arrays)
        for arrays in zip(
            *((c.cells.weight, c.rows, c.cell_observations) for c in counts), strict=True
        )
    ]
    groupings, level_of_cell = [], np.arange(len(known))
    for name, outer in pairwise(names):
        if any(outer not in each.parents for each in counts):
            raise NotNestedError(outer)
        found, codes = labels.union([each.parents[outer][each.task] for each in counts], outer)
        parent, outer_of_cell = np.full(len(known), -1), np.concatenate(codes)
        if not assign_once(level_of_cell, outer_of_cell, parent):
            raise NotNestedError(outer)
        groupings.append(Grouping(name, known, parent, *sizes))
        known, level_of_cell = found, outer_of_cell
        sizes = [np.bincount(parent, size) for size in sizes]
    return (*groupings, Grouping(names[-1], known, np.zeros(len(known), np.intp), *sizes))
