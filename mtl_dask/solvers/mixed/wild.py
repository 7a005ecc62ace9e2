"""Weigh down the tasks whose target varies far more than the others' does.

Weights that followed a fit's residuals would silence just the tasks that it fits worst. These come
before any fit, from each task's deviance about its own mean. They scale a task's rows and its prior
alike, which leaves its own effects as free as any task's, and bounds what it can do to the shared
coefficients and the variances.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.core.labels import LabelCodes
from mtl_dask.model.families import Family
from mtl_dask.moments import Cells, Moments
from mtl_dask.solvers.mixed.design import Design, group_column
from mtl_dask.solvers.mixed.dispersion import row_dof
from mtl_dask.solvers.mixed.hierarchy import Hierarchy
from mtl_dask.solvers.mixed.noise import LEAST_DOF, posterior_variances
from mtl_dask.solvers.mixed.terms import Terms

#: A task is wild once its variance is this many times the tasks' upper quartile, to which it is
#: then weighed down.
WILD = 100.0
#: More wild tasks than both of these are the tail of the data itself, and none is weighed down.
MOST_WILD, MOST_WILD_SHARE = 3, 0.01


@dataclass(frozen=True)
class TaskWeights:
    #: The innermost grouping's sorted labels, and the factor on each one's rows.
    levels: LabelCodes
    factors: np.ndarray

    @classmethod
    def of_cells(cls, hierarchy: Hierarchy) -> Self | None:
        """With no link. None where no task is wild."""
        levels = hierarchy.groupings[0]
        squares = np.concatenate(hierarchy.cells.map(_target_squares))
        return cls._of(levels.name, levels.labels, squares, levels.observations - 1, 0.0)

    @classmethod
    def of_rows(cls, design: Design, family: Family) -> Self | None:
        """Under a log link, by one light pass."""
        assert design.typical_target is not None
        group, pivot = design.chains[0][0], design.typical_target.clip(min=1e-100)
        schema = replace(design.rows.schema, numeric=(), target=("the target",) * 3)
        rows = replace(design, source=design.rows.map(partial(_columns, family, pivot), schema))
        statistics = rows.scan(Terms(0, (group,), ()), (group,))
        found = statistics.partitions.map(partial(_deviances, family, pivot))
        labels, deviances, dof = map(np.concatenate, zip(*found, strict=True))
        least = family.least_dispersion * family.has_dispersion
        return cls._of(group, labels, deviances, dof, least)

    @classmethod
    def _of(
        cls, group: str, labels: np.ndarray, squares: np.ndarray, dof: np.ndarray, least: float
    ) -> Self | None:
        if (variances := posterior_variances(squares, dof)) is None:
            return None
        quartile = np.quantile(variances[(squares > 0) & (dof > LEAST_DOF)], 0.75, method="lower")
        share = max(quartile, least) / variances
        if not 0 < np.sum(share < 1 / WILD) <= max(MOST_WILD, MOST_WILD_SHARE * len(share)):
            return None
        order = np.argsort(labels)
        factors = np.where(share < 1 / WILD, share, 1.0)
        return cls(LabelCodes(group, labels[order]), factors[order])

    def of_levels(self, labels: np.ndarray) -> np.ndarray:
        """The factors in the order of all the labels."""
        return self.factors[np.argsort(np.argsort(labels))]

    def applied_to(self, design: Design) -> Design:
        rows = design.rows.map(partial(self._weighted, design.task))
        return replace(design, source=rows, statistics=None)

    def _weighted(self, task: str, block: Block) -> Block:
        block = block.counted()
        codes = self.levels.find(group_column(task, self.levels.role, block), block)
        return replace(block, weight=block.weights * self.factors[codes])


def _target_squares(cells: Cells) -> np.ndarray:
    """What is left of a constant's is rounding error."""
    squares = cells.scatter[:, -1]
    return squares * (squares > 1e-24 * cells.weight * cells.mean[:, -1] ** 2)


def _columns(family: Family, pivot: np.ndarray, block: Block) -> Block:
    """The target as a rate, its deviance about any one value, and whether it is above zero."""
    y = block.y if block.offset is None else block.y * np.exp(-block.offset[:, None])
    weight = block.weight
    if block.offset is not None:
        weight = block.weights * family.curvature(np.exp(block.offset))
    columns = np.hstack([y, family.deviance(y, pivot), y > 0])
    return replace(block, X=np.empty((len(block), 0)), y=columns, weight=weight, offset=None)


def _deviances(family: Family, pivot: np.ndarray, moments: Moments) -> tuple[np.ndarray, ...]:
    """Each task's label, its deviance about its own mean, and the degrees of freedom of that."""
    weight, count = moments.cells.weight, moments.cell_observations
    mean, about_pivot, positive = (moments.cells.mean + moments.origin).T
    mean = np.maximum(mean, 1e-100)
    deviance = about_pivot - family.deviance(mean, pivot)
    deviance *= deviance > 1e-12 * about_pivot
    dof = count * positive
    if family.least_dispersion:
        dof = count * row_dof(family, mean, np.log(mean), weight / count)
    return moments.tasks[moments.task], weight * deviance, dof - 1
