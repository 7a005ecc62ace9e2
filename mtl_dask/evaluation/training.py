"""The training rows as an iterative solver needs them: surveyed, weighted and dealt into folds."""

from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from mtl_dask.block import Block
from mtl_dask.data.columns import signed_columns
from mtl_dask.data.passes import Passes, Reader
from mtl_dask.data.source import Source
from mtl_dask.data.survey import FOLD, survey
from mtl_dask.errors import DataError
from mtl_dask.evaluation.folds import row_fold
from mtl_dask.labels import LabelCodes
from mtl_dask.limits import memory_limit
from mtl_dask.solvers.newton.questions import Frame, Inquiry, Oracle, together
from mtl_dask.solvers.newton.squares import MomentOracle
from mtl_dask.solvers.targets import ClassWeight, class_factors

Result = TypeVar("Result")

#: Up to this many features, squared loss is fitted from moments, in one pass.
MOMENT_FEATURES = 400
#: Stored data up to this size is read once and kept.
HELD_BYTES = 2**26
#: From this many rows on, one held-out fold tells candidates apart.
PLENTY_OF_ROWS = 200_000


class Training:
    """Surveys a source of encoded features. `centred` and `scaled` shape the solver's frame."""

    def __init__(
        self,
        source: Source,
        classify: bool,
        class_weight: ClassWeight = None,
        folds: int = 1,
        centred: bool = True,
        scaled: bool = True,
    ) -> None:
        source = source.map(partial(_with_fold, folds)) if folds > 1 else source
        self.classes: np.ndarray | None = None
        labelled, surveyed = classify and len(source.schema.target) == 1, source
        if classify and not labelled:
            source, self.classes = signed_columns(source)
            surveyed = source.map(_without_offset)
        complete = not classify and len(source.schema.numeric) <= MOMENT_FEATURES
        found = survey(surveyed, labelled, folds, complete)
        moments, self.deviation = found.moments, found.deviation
        self.tasks, self.task_rows = moments.tasks, np.bincount(moments.task, moments.rows)
        self.observations = moments.observations
        self.columns_are_tasks = len(source.schema.target) > 1
        self.folds = np.unique(moments.fold).tolist()
        if len(self.folds) == 1 or moments.rows.sum() >= PLENTY_OF_ROWS:
            self.folds = self.folds[: min(1, len(self.folds) - 1)]

        weight, factors = moments.cells.weight[:, None], None
        if labelled:
            self.classes = moments.classes
            if len(self.classes) < 2:
                raise DataError(f"y holds only one class, {self.classes.tolist()[0]!r}")
            totals = np.zeros((len(self.tasks), len(self.classes)))
            np.add.at(totals, (moments.task, moments.label), moments.cells.weight)
            if (factors := _class_factors(totals, self.classes, class_weight)) is not None:
                weight = weight * factors[moments.task, moments.label, None]
            moments = moments.one_vs_rest()
        n = moments.n_features
        level, spread = (values[n:] for values in moments.mean_and_deviation())
        #: The size of a large change in the target.
        self.reach = float(spread.max())
        level = np.zeros(len(level)) if classify else level + moments.origin[n:]
        mean = moments.cells.mean[:, n:] + (moments.origin[n:] - level)
        if self.classes is not None and not labelled:
            sides = weight[..., None] * np.dstack([1 - mean, 1 + mean]) / 2
            factors = _class_factors(sides.sum(axis=0), self.classes, class_weight)
            if factors is not None:
                sides *= factors
                weight = sides.sum(axis=2)
                mean = (sides[..., 1] - sides[..., 0]) / weight
        #: (folds, tasks, outputs): the sum of the weights, and of the weighted targets.
        self._weight, self._total = np.zeros((2, folds, len(self.tasks), len(level)))
        np.add.at(self._weight, (moments.fold, moments.task), weight)
        np.add.at(self._total, (moments.fold, moments.task), weight * mean)

        varies = self.deviation > 0
        gain = np.divide(1, self.deviation, out=0.0 * varies, where=varies)
        self.frame = Frame(found.centre, gain, level)
        if not scaled:
            self.frame = self.frame._replace(gain=np.ones(len(gain)))
        if not centred:
            # Without an intercept to repeat, a constant feature is a feature like any other.
            gain = np.where(varies, self.frame.gain, 1.0)
            self.frame = Frame(np.zeros(len(gain)), gain, 0 * level)
        self.oracle: Oracle
        self._each: Any
        if complete:
            self.oracle, self._each = MomentOracle(moments, self.frame), map
            return
        reader = Reader(
            LabelCodes("task", self.tasks) if source.schema.task is not None else None,
            LabelCodes("class", self.classes) if labelled else None,
            factors,
            np.where(np.abs(found.centre) * gain > 300, self.frame.centre, 0.0),
            self.frame.level,
        )
        nbytes = found.nbytes + 16 * self.task_rows.sum() * len(level)
        hold = nbytes <= HELD_BYTES or (source.in_memory and nbytes <= memory_limit() / 4)
        self.oracle = passes = Passes(source, reader, self.frame, hold)
        self._each = passes.each

    @property
    def shape(self) -> tuple[int, int, int]:
        """That of a point."""
        return len(self.tasks) + 1, len(self.frame.level), len(self.frame.gain) + 1

    @property
    def passes(self) -> int:
        """How often the rows have been gone through, the survey included."""
        return 1 + self.oracle.passes

    def weight(self, fold: int | None = None) -> np.ndarray:
        """(tasks, outputs): the weight of the rows outside a fold."""
        return np.delete(self._weight, [] if fold is None else fold, axis=0).sum(axis=0)

    def mean(self, fold: int | None = None) -> np.ndarray:
        """(tasks, outputs): their mean target."""
        total = np.delete(self._total, [] if fold is None else fold, axis=0).sum(axis=0)
        return total / np.maximum(self.weight(fold), np.finfo(float).tiny)

    def run(self, inquiries: list[Inquiry[Result]]) -> list[Result]:
        return together(self.oracle.answer, inquiries, self._each)


def _class_factors(
    totals: np.ndarray, classes: np.ndarray, class_weight: ClassWeight
) -> np.ndarray | None:
    """From the (tasks, classes) weights. Balancing keeps each task's total."""
    if class_weight == "balanced":
        present = totals > 1e-12 * totals.sum(axis=1, keepdims=True)
        share = totals.sum(axis=1, keepdims=True) / present.sum(axis=1, keepdims=True)
        return np.divide(share, totals, out=np.ones(totals.shape), where=present)
    if not class_weight:
        return None
    return np.broadcast_to(class_factors(classes, class_weight), totals.shape)


def _with_fold(folds: int, block: Block) -> Block:
    return replace(block, columns={FOLD: row_fold(block, folds)})


def _without_offset(block: Block) -> Block:
    return replace(block, offset=None)
