"""One pass of iteratively reweighted least squares: each row's working target and weight.

Columns behind the target carry what else the pass must add up: the residual, the deviance, and
what the family's dispersion or shape is learned from.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.model.families import Family, NegativeBinomial
from mtl_dask.moments import Moments
from mtl_dask.moments.statistics import Statistics
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.dispersion import least_loss, row_dof, shape_columns
from mtl_dask.solvers.mixed.predictor import Predictor
from mtl_dask.solvers.mixed.terms import Terms

#: A working residual is at most this, and its weight grows to keep their product. The fixed point
#: stays the same, and a row far from its mean cannot throw a step far past the optimum.
LONGEST_RESIDUAL = 50.0
#: What a row adds up beside its working target. They are all functions of the target.
RESIDUAL, SKEW, DEVIANCE, DOF = "residual", "skew", "deviance", "dof"
SHAPE = ("loss below", "loss above", "information")


@dataclass(frozen=True)
class Starting:
    """The first pass fits a guess of the predictor, with the same curvature for every row."""

    family: Family
    typical: np.ndarray
    output: int

    @property
    def weight(self) -> float:
        """A dispersion that has units has those of the later passes' weights."""
        if self.family.least_dispersion:
            return 1.0
        return float(self.family.curvature(self.typical)[self.output]) or 1.0

    def __call__(self, block: Block) -> Block:
        guess = self.family.start(block.y, self.typical)[:, self.output]
        if self.weight != 1:
            block = replace(block, weight=self.weight * block.weights)
        if block.offset is not None and self.family.link in ("logit", "softmax"):
            return replace(block, y=guess, offset=None)
        return replace(block, y=guess)


@dataclass(frozen=True)
class Reweighting:
    family: Family
    predictor: Predictor
    output: int
    #: Whether the deviance is averaged over the posterior.
    averaged: bool
    #: The present one. None where neither it nor a shape is to be learned.
    dispersion: float | None
    frequency_weights: bool
    longest: float = LONGEST_RESIDUAL

    @property
    def columns(self) -> tuple[str, ...]:
        further: tuple[str, ...] = ()
        if self.dispersion and isinstance(self.family, NegativeBinomial):
            further = SHAPE
        elif self.dispersion and self.family.has_dispersion:
            further = (DOF,)
        return (RESIDUAL, SKEW, DEVIANCE, *further)

    def applied_to(self, design: Design) -> Design:
        return design.mapped(self, ("the target",) * (1 + len(self.columns)))

    def __call__(self, block: Block) -> Block:
        block, family = block.counted(), self.family
        eta, level_variance, _ = self.predictor(block)
        # A new level's can be below zero, where it only stands for a mean.
        variance = level_variance.clip(min=0) if self.averaged else 0.0
        whole = eta if block.offset is None else eta + block.offset[:, None]
        own = slice(self.output, self.output + 1)
        working = np.broadcast_arrays(*family.working(block.y, whole, variance))
        weight, residual, deviance, skew = (each[:, own] for each in working)
        if np.abs(residual).max(initial=0) > self.longest:
            excess = np.maximum(np.abs(residual) / self.longest, 1)
            weight, residual = weight * excess, residual / excess
        given = 1.0 if block.weight is None else block.weights[:, None]
        sums = [deviance]
        if self.dispersion and isinstance(family, NegativeBinomial):
            loss = deviance + least_loss(family, block.y)
            sums = [loss, *shape_columns(family, block.y, whole, variance)]
        elif self.dispersion and family.has_dispersion:
            # Unlike its deviance, a row's degrees of freedom do not scale with its precision.
            precision = 1.0 if self.frequency_weights else given
            log_mean = family.averaged(whole, variance)
            sums.append(row_dof(family, block.y, log_mean, precision / self.dispersion) / precision)
        y = np.hstack([eta[:, own] + residual, residual, skew, *(each / weight for each in sums)])
        return replace(block, y=y, weight=(weight * given)[:, 0], offset=None)


class Tally(NamedTuple):
    """What a pass found of the predictor that it started from."""

    #: The working residuals' weighted squares.
    squares: float
    #: The weighted sum of each further column.
    sums: dict[str, float]


def tallied(rows: Design, terms: Terms, columns: Sequence[str]) -> tuple[Statistics, Tally]:
    """The moments of the features and the working target, and what else the pass added up."""
    statistics = rows.scan(terms, rows.chains[0])
    squares, sums = zip(*statistics.partitions.map(_sums), strict=True)
    tally = Tally(float(sum(squares)), dict(zip(columns, np.sum(sums, axis=0), strict=True)))
    return statistics.view(partial(Moments.leading, width=terms.n_features + 1)), tally


def _sums(moments: Moments) -> tuple[float, np.ndarray]:
    cells, residual = moments.cells, moments.n_features + 1
    mean = cells.mean[:, residual:] + moments.origin[residual:]
    scatter = cells.scatter[:, cells.positions[residual, residual]].sum()
    return scatter + cells.weight @ mean[:, 0] ** 2, cells.weight @ mean
