"""One pass of iteratively reweighted least squares: each row's working target and weight.

Columns behind the target carry what else the pass must add up: the residual, whose scatter tells
each task's noise, the deviance, and the terms of the family's own parameter.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mtl_dask.core.block import Block, as_numbers
from mtl_dask.core.labels import LabelCodes, positive_classes
from mtl_dask.model.families import Family, Working
from mtl_dask.moments import Moments
from mtl_dask.moments.statistics import Statistics
from mtl_dask.solvers.mixed.predictor import Predictor

#: A working residual is at most this, and its weight grows to keep their product. The fixed point
#: stays the same, and a row far from its mean cannot throw a step far past the optimum.
LONGEST_RESIDUAL = 50.0


@dataclass(frozen=True)
class Targets:
    """Turns a block's y into a column for each output."""

    family: Family
    classes: LabelCodes | None = None
    #: (tasks, classes), or one row for all tasks: a factor on the rows' weights.
    class_factors: np.ndarray | None = None
    tasks: LabelCodes | None = None

    def __call__(self, block: Block) -> Block:
        if self.classes is None:
            y = as_numbers(block.y, "the target").astype(np.float64, copy=False).ravel()
            block.require_finite(y, ["the target"])
            name, support = self.family.name, self.family.support
            problem = f"the {name} family needs a target that is {support}; not so"
            block.require(self.family.supports(y), problem)
            return replace(block, y=y[:, None])
        block = block.counted()
        label, known = self.classes.find(block.y, block), self.classes.labels
        block.require(label >= 0, "the data changed during the fit: there is a new class")
        if self.class_factors is not None:
            task = 0 if self.tasks is None else self.tasks.find(block.task, block)
            block = replace(block, weight=block.weights * self.class_factors[task, label])
        return replace(block, y=np.eye(len(known))[:, positive_classes(known)].take(label, axis=0))


@dataclass(frozen=True)
class Starting:
    """The first pass fits a guess of the predictor, under the rows' own weights."""

    family: Family
    typical: np.ndarray
    output: int

    def __call__(self, block: Block) -> Block:
        guess = self.family.start(block.y, self.typical)[:, self.output]
        if block.offset is not None and self.family.link in ("logit", "softmax"):
            return replace(block, y=guess, offset=None)
        return replace(block, y=guess)


@dataclass(frozen=True)
class Reweighting:
    family: Family
    predictor: Predictor
    output: int
    #: Whether the mean is averaged over the posterior.
    averaged: bool
    #: A grouping, and the factor on the weights of each of its sorted levels.
    noise_group: str = ""
    precision: np.ndarray | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        shape = self.family.shape_terms(Working(*np.ones((3, 1))), 0.0)
        return ("the target", "the residual", "the deviance", *["the dispersion"] * len(shape))

    def __call__(self, block: Block) -> Block:
        block = block.counted()
        eta, variance, codes = self.predictor(block)
        whole = eta if block.offset is None else eta + block.offset[:, None]
        working = self.family.working(block.y, whole, variance if self.averaged else 0.0)
        shape = self.family.shape_terms(working, variance)
        own = slice(self.output, self.output + 1)
        deviance = self.family.deviance(block.y[:, own], working.mean[:, own])
        weight, residual = working.weight[:, own], working.residual[:, own]
        if self.family.link != "identity" and np.abs(residual).max(initial=0) > LONGEST_RESIDUAL:
            excess = np.maximum(np.abs(residual) / LONGEST_RESIDUAL, 1)
            weight, residual = weight * excess, residual / excess
        y = np.hstack([eta[:, own] + residual, residual, deviance / weight, *shape])
        weight = weight[:, 0] if block.weight is None else weight[:, 0] * block.weight
        if self.precision is not None:
            weight = weight * self.precision.take(codes[self.noise_group])
        return replace(block, y=y, weight=weight, offset=None)


class Tally(NamedTuple):
    """What a pass found of the predictor that it started from."""

    #: For each task, in the order of the partitions: its residuals' scatter about their mean.
    task_errors: np.ndarray
    squares: float
    deviance: float
    shape: np.ndarray

    @classmethod
    def of(cls, statistics: Statistics) -> "Tally":
        errors, squares, sums = zip(*statistics.partitions.map(_sums), strict=True)
        total = np.sum(sums, axis=0)
        return cls(np.concatenate(errors), float(sum(squares)), float(total[0]), total[1:])


def _sums(moments: Moments) -> tuple[np.ndarray, float, np.ndarray]:
    cells, residual = moments.cells, moments.n_features + 1
    mean = cells.mean[:, residual:] + moments.origin[residual:]
    errors = cells.scatter[:, cells.positions[residual, residual]]
    return errors, errors.sum() + cells.weight @ mean[:, 0] ** 2, cells.weight @ mean[:, 1:]
