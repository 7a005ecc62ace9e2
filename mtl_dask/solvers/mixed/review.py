"""One light pass after a fit, for what its predictions make of each level's rows.

It gives each task's noise. Under a log link, where a mean is not the inverse link of a mean, it
also brings the predictions to their total, gives a new level the known levels' mean, and bounds
how far beyond the training rows a prediction may go.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.engine.scan import scan
from mtl_dask.model.effects import Effects
from mtl_dask.model.families import Family, bounded_exp
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.dispersion import row_dof
from mtl_dask.solvers.mixed.learner import Learner
from mtl_dask.solvers.mixed.noise import LEAST_DOF, noise_multiples, shared_gap
from mtl_dask.solvers.mixed.predictor import Predictor
from mtl_dask.solvers.mixed.solution import Solution, predictor_of
from mtl_dask.solvers.mixed.terms import SHARED

#: A prediction, and what a level adds to it, go at most this factor beyond those in training.
REACH = 3.0


class _Levels(NamedTuple):
    """Under a log link. Each array has an entry for each sorted level of a grouping."""

    weight: np.ndarray
    #: The weighted sums of the predictions, and of what they would be without the level.
    predicted: np.ndarray
    without: np.ndarray
    #: The least and the greatest that the level adds to a row's predictor.
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def empty(cls, count: int) -> Self:
        return cls._make([*np.zeros((3, count)), np.full(count, np.inf), np.full(count, -np.inf)])

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        *sums, low, high = np.stack(parts, axis=1)
        return cls._make([*np.sum(sums, axis=1), low.min(axis=0), high.max(axis=0)])

    def add(self, effects: Effects, block: Block, codes: np.ndarray, weighted: np.ndarray) -> None:
        """`weighted` is each row's prediction times its weight."""
        np.add.at(self.weight, codes, block.weights)
        np.add.at(self.predicted, codes, weighted)
        if len(effects.columns):
            added = effects.scores(block.X, codes)[:, 0]
            np.minimum.at(self.low, codes, added)
            np.maximum.at(self.high, codes, added)
            np.add.at(self.without, codes, weighted * bounded_exp(-added))

    def applied_to(self, effects: Effects, averaged: bool) -> Effects:
        without, bounds = self.without, None
        if len(effects.columns):
            ranges = np.vstack([np.column_stack([self.low, self.high]), [0, 0]])
            bounds = ranges + np.log([1 / REACH, REACH])
        else:
            without = self.predicted * bounded_exp(-effects.coefficients.intercepts[:-1, 0])
        variance = effects.variance.copy()
        if averaged:
            # The Gaussian's own mean would rest on a tail that the levels need not have.
            without = without * bounded_exp(-variance[:-1, 0] / 2)
            means = np.array([self.predicted, without]) @ (1 / self.weight)
            variance[-1] = 2 * np.subtract(*np.log(means + 1e-300))
        return replace(effects, variance=variance, bounds=bounds)


class Review(NamedTuple):
    #: For each sorted innermost level: its deviance, the degrees of freedom of that before any are
    #: spent on the fit, its rows that are not zero, and what its predictions' weighted sum lacks.
    errors: np.ndarray
    dof: np.ndarray
    nonzero: np.ndarray
    gaps: np.ndarray
    #: The least and the greatest link of a prediction, less its offset.
    low: float
    high: float
    levels: dict[str, _Levels]

    @classmethod
    def of(cls, learner: Learner, family: Family, design: Design) -> "Review":
        reader = _Reader(
            family,
            predictor_of([learner], [learner.estimate]),
            learner.system.main.groupings[0].name,
            bool(learner.variances.learned.any()),
            learner.dispersion[0],
            design.rows.schema.frequency_weights,
        )
        return scan(design.rows, reader, cls.merge, "Checking")

    @classmethod
    def merge(cls, parts: Sequence["Review"]) -> "Review":
        *sums, low, high, levels = zip(*parts, strict=True)
        merged = {name: _Levels.merge([each[name] for each in levels]) for name in levels[0]}
        return cls._make([*np.sum(sums, axis=1), min(low), max(high), merged])

    def noise(self, learner: Learner) -> np.ndarray | None:
        """In the learner's order. A task's drift counts toward it, as it does in forecasts."""
        task = learner.system.main.groupings[0]
        evidence, place = learner.evidence[task.name], np.argsort(np.argsort(task.labels))
        precision = 1.0 if learner.precision is None else learner.precision
        errors = self.errors[place] + evidence.drift_squares / precision
        spent = evidence.level_edf - evidence.drift_edf
        mean_square = errors / np.maximum(self.dof[place] - spent, LEAST_DOF)
        # Among zeros, a deviance is only as steady as the rows above zero are many.
        dof = np.minimum(self.dof, self.nonzero)[place] - spent
        return noise_multiples(mean_square * dof, dof, learner.precision)

    def applied_to(self, solution: Solution, balances: bool) -> Solution:
        """Under a log link. Unless it `balances`, the shared intercept stays as it was fitted."""
        shift = 0.0
        if balances and solution.averaged:
            predicted = self.levels[solution.noise_group].predicted.sum()
            shift = np.log1p(shared_gap(self.gaps) / predicted)
        predictor = solution.predictor.shifted(shift)
        effects = dict(predictor.effects)
        for name, levels in self.levels.items():
            effects[name] = levels.applied_to(effects[name], solution.averaged)
        bounds = float(self.low + shift - np.log(REACH)), float(self.high + shift + np.log(REACH))
        return replace(solution, predictor=replace(predictor, effects=effects), bounds=bounds)


@dataclass(frozen=True)
class _Reader:
    family: Family
    predictor: Predictor
    innermost: str
    averaged: bool
    dispersion: float
    frequency_weights: bool

    def __call__(self, blocks: Iterator[Block]) -> Review:
        family, effects = self.family, self.predictor.effects
        errors, dof, nonzero, gaps = np.zeros((4, len(effects[self.innermost].labels)))
        groups = effects.keys() - {SHARED} if family.link == "log" else ()
        levels = {name: _Levels.empty(len(effects[name].labels)) for name in groups}
        low, high = np.inf, -np.inf
        for block in filter(len, map(Block.counted, blocks)):
            eta, variance, codes = self.predictor(block)
            link = family.averaged(eta, variance * self.averaged)[:, 0]
            low, high = min(low, link.min()), max(high, link.max())
            link = link if block.offset is None else link + block.offset
            y, mean, weight = block.y[:, 0], family.mean(link), block.weights
            np.add.at(errors, codes[self.innermost], weight * family.deviance(y, mean))
            counts = weight if self.frequency_weights else np.ones(len(y))
            np.add.at(dof, codes[self.innermost], counts * self._dof(y, link, weight / counts))
            np.add.at(
                nonzero, codes[self.innermost], counts * ((y > 0) | (family.link == "identity"))
            )
            np.add.at(gaps, codes[self.innermost], weight * (y - mean))
            for name, own in levels.items():
                own.add(effects[name], block, codes[name], weight * mean)
        return Review(errors, dof, nonzero, gaps, low, high, levels)

    def _dof(self, y: np.ndarray, link: np.ndarray, precision: np.ndarray) -> np.ndarray | float:
        if self.family.link == "identity":
            return 1.0
        return row_dof(self.family, y, link, precision / self.dispersion)
