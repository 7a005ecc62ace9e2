"""The training rows as an iterative solver needs them: surveyed, weighted and dealt into folds."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.core.labels import LabelCodes, require_two_classes
from mtl_dask.core.limits import memory_limit
from mtl_dask.engine.label_columns import signed_columns
from mtl_dask.engine.source import Source
from mtl_dask.model import Coefficients
from mtl_dask.moments import Moments
from mtl_dask.selection.folds import in_row_folds
from mtl_dask.solvers.mixed.targets import ClassWeight, class_factors, class_totals
from mtl_dask.solvers.sparse.passes import Passes, Reader
from mtl_dask.solvers.sparse.requests import Oracle, Scaling
from mtl_dask.solvers.sparse.squares import MomentOracle
from mtl_dask.solvers.sparse.survey import FAR, Survey, survey

#: Up to this many features, squared loss is fitted from moments, in one pass.
MOMENT_FEATURES = 400
#: Stored data up to this size is read once and kept.
HELD_BYTES = 2**26
#: From this many rows on, one held-out fold tells candidates apart.
PLENTY_OF_ROWS = 200_000


class CellTargets(NamedTuple):
    """For each cell of a survey and each output: the weight, and the mean target less `level`."""

    weight: np.ndarray
    mean: np.ndarray
    level: np.ndarray
    #: See `Reader.class_factors`.
    class_factors: np.ndarray | None = None


class Training:
    """Surveys a source of encoded features. The solver sees them scaled, and perhaps `centred`."""

    def __init__(
        self,
        source: Source,
        classify: bool,
        class_weight: ClassWeight,
        folds: int,
        centred: bool,
    ) -> None:
        self.columns_are_tasks = len(source.schema.target) > 1
        self.classes: np.ndarray | None = None
        complete = not classify and len(source.schema.numeric) <= MOMENT_FEATURES
        source = in_row_folds(source, folds)
        if not classify:
            found = survey(source, False, folds, complete)
            targets = _numbers(found.moments)
        elif self.columns_are_tasks:
            source, self.classes = signed_columns(source)
            found = survey(source.map(_without_offset), False, folds, complete)
            targets = _signs(found.moments, self.classes, class_weight)
        else:
            found = survey(source, True, folds, complete)
            self.classes, targets = found.moments.classes, _labels(found.moments, class_weight)

        moments = found.moments
        self.tasks, self.task_rows = moments.tasks, moments.task_rows
        self.observations, self.deviation = moments.observations, found.deviation
        self.centre = found.centre
        #: The size of a large change in a numeric target.
        self.reach = float(moments.mean_and_deviation()[1][moments.n_features :].max(initial=0))
        #: Those to hold out. A single one would leave nothing to fit on.
        self.folds: list[int] = np.unique(moments.fold).tolist() if np.ptp(moments.fold) else []
        if moments.rows.sum() >= PLENTY_OF_ROWS:
            self.folds = self.folds[:1]
        #: (folds, tasks, outputs): the sum of the weights, and of the weighted targets.
        self._weight, self._total = np.zeros((2, folds, len(self.tasks), len(targets.level)))
        np.add.at(self._weight, (moments.fold, moments.task), targets.weight)
        np.add.at(self._total, (moments.fold, moments.task), targets.weight * targets.mean)

        self.scaling = _scaling(found, targets.level, centred)
        self.oracle: Oracle = (
            MomentOracle(moments, self.scaling)
            if complete
            else self._passes(source, found.nbytes, targets.class_factors if class_weight else None)
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        """That of a point."""
        return len(self.tasks), len(self.scaling.level), len(self.scaling.scale) + 1

    @property
    def passes(self) -> int:
        """How often the rows have been gone through, the survey included."""
        return 1 + self.oracle.passes

    def point(self, coefficients: Coefficients) -> np.ndarray:
        """From a model's. The solver has the columns of a 2-D y as the outputs of one task."""
        coefficients = coefficients.of_tasks(slice(-1))
        if self.columns_are_tasks:
            coefficients = Coefficients(*(array.swapaxes(0, 1) for array in coefficients))
        return self.scaling.point(coefficients)

    def weight(self, fold: int | None = None) -> np.ndarray:
        """(tasks, outputs): the weight of the rows outside a fold."""
        return np.delete(self._weight, [] if fold is None else fold, axis=0).sum(axis=0)

    def mean(self, fold: int | None = None) -> np.ndarray:
        """(tasks, outputs): their mean target."""
        total = np.delete(self._total, [] if fold is None else fold, axis=0).sum(axis=0)
        return total / np.maximum(self.weight(fold), np.finfo(float).tiny)

    def _passes(self, source: Source, nbytes: int, factors: np.ndarray | None) -> Passes:
        labelled = self.classes is not None and not self.columns_are_tasks
        far = np.abs(self.scaling.centre) * self.scaling.scale > FAR
        reader = Reader(
            LabelCodes("task", self.tasks) if source.schema.task is not None else None,
            LabelCodes("class", self.classes) if labelled else None,
            factors,
            np.where(far, self.scaling.centre, 0.0),
            self.scaling.level,
        )
        nbytes += 16 * int(self.task_rows.sum()) * self.shape[1]
        hold = nbytes <= HELD_BYTES or (source.in_memory and nbytes <= memory_limit() / 4)
        return Passes(source, reader, self.scaling, hold)


def _scaling(found: Survey, level: np.ndarray, centred: bool) -> Scaling:
    varies = found.deviation > 0
    # Without an intercept to repeat, a constant feature is a feature like any other.
    scale = np.where(varies, 1.0, 0.0 if centred else 1.0)
    np.divide(1, found.deviation, out=scale, where=varies)
    return Scaling(found.centre * centred, scale, level * centred)


def _numbers(moments: Moments) -> CellTargets:
    n = moments.n_features
    mean = moments.mean_and_deviation()[0][n:]
    level = moments.origin[n:] + mean
    return CellTargets(moments.cells.weight[:, None], moments.cells.mean[:, n:] - mean, level)


def _labels(moments: Moments, class_weight: ClassWeight) -> CellTargets:
    require_two_classes(moments.classes)
    totals = class_totals(moments.task, moments.label, moments.cells.weight, moments)
    factors = class_factors(totals, moments.classes, class_weight, keep_totals=True)
    weight = moments.cells.weight * factors[moments.task, moments.label]
    signs = moments.signs()[moments.label]
    return CellTargets(weight[:, None], signs, np.zeros(signs.shape[1]), factors)


def _signs(moments: Moments, classes: np.ndarray, class_weight: ClassWeight) -> CellTargets:
    """From the moments of a 2-D y of ±1, whose means say how each column's weight is split."""
    mean = (moments.cells.mean + moments.origin)[:, moments.n_features :]
    sides = moments.cells.weight[:, None, None] * np.dstack([1 - mean, 1 + mean]) / 2
    factors = class_factors(sides.sum(axis=0), classes, class_weight, keep_totals=True)
    sides *= factors
    weight = sides.sum(axis=2)
    return CellTargets(weight, np.diff(sides)[..., 0] / weight, np.zeros(mean.shape[1]), factors)


def _without_offset(block: Block) -> Block:
    return replace(block, offset=None)
