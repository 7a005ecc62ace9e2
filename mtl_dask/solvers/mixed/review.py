"""What a fit's predictions leave of each task's rows: its noise, and what its total lacks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.engine.scan import scan
from mtl_dask.model.families import Family
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.dispersion import dof_columns
from mtl_dask.solvers.mixed.learner import Learner
from mtl_dask.solvers.mixed.noise import posterior_variances, shared_gap
from mtl_dask.solvers.mixed.predictor import Predictor
from mtl_dask.solvers.mixed.solution import Solution, predictor_of

#: Under a log link, predictions go at most this factor beyond those of the training rows.
REACH = float(__import__('os').environ.get('REACH', 10.0))


class Review(NamedTuple):
    """The arrays have an entry for each innermost level, in the order of the partitions."""

    #: The deviance and its degrees of freedom, before any are spent on the fit.
    errors: np.ndarray
    dof: np.ndarray
    #: The weighted sums of the targets and of their predictions.
    actual: np.ndarray
    predicted: np.ndarray
    #: The least and the greatest link of a prediction, less its offset.
    low: float
    high: float
    #: For each grouping that has slopes: (2, sorted levels), the same of what its levels add.
    ranges: dict[str, np.ndarray]

    @classmethod
    def of(cls, learner: Learner, family: Family, design: Design) -> "Review":
        """One pass."""
        levels = learner.system.main.groupings[0]
        reader = _Reader(
            family,
            predictor_of([learner], [learner.estimate]),
            levels.name,
            bool(learner.variances.learned.any()),
            learner.dispersion[0],
            design.rows.schema.frequency_weights,
        )
        found = scan(design.rows, reader, cls.merge, "Checking")
        place = np.argsort(np.argsort(levels.labels))
        return cls(*(sums[place] for sums in found[:4]), found.low, found.high, found.ranges)

    @classmethod
    def merge(cls, parts: Sequence["Review"]) -> "Review":
        *sums, low, high, ranges = zip(*parts, strict=True)
        stacked = {name: np.array([each[name] for each in ranges]) for name in ranges[0]}
        widest = {name: np.array([a[:, 0].min(0), a[:, 1].max(0)]) for name, a in stacked.items()}
        return cls(*(np.sum(each, axis=0) for each in sums), min(low), max(high), widest)

    def noise(self, learner: Learner) -> np.ndarray | None:
        """A task's drift counts toward it, so that forecasts share one scale with the noise."""
        evidence = learner.evidence[learner.system.main.groupings[0].name]
        precision = 1.0 if learner.precision is None else learner.precision
        errors = self.errors + evidence.drift_squares / precision
        return posterior_variances(errors, self.dof - evidence.level_edf + evidence.drift_edf)


def reviewed(solution: Solution, review: Review, balances: bool) -> Solution:
    """Under a log link: with bounds, and if it `balances` with the total of the rows."""
    shift = 0.0
    if balances and solution.averaged:
        shift = np.log1p(shared_gap(review.actual - review.predicted) / review.predicted.sum())
    bounds = review.low + shift - np.log(REACH), review.high + shift + np.log(REACH)
    predictor = solution.predictor.shifted(shift)
    effects = dict(predictor.effects)
    for name, ranges in review.ranges.items():
        own = np.vstack([ranges.T, [0, 0]]) + np.log([1 / REACH, REACH])
        effects[name] = replace(effects[name], bounds=own)
    return replace(solution, predictor=replace(predictor, effects=effects), bounds=bounds)


@dataclass(frozen=True)
class _Reader:
    family: Family
    predictor: Predictor
    group: str
    averaged: bool
    dispersion: float
    frequency_weights: bool

    def __call__(self, blocks: Iterator[Block]) -> Review:
        sums = np.zeros((4, len(self.predictor.effects[self.group].labels)))
        low, high, family = np.inf, -np.inf, self.family
        tables = self.predictor.effects.values()
        sloped = [each for each in tables if each.group and len(each.columns) and family.link == "log"]
        ranges = {e.group: np.outer([np.inf, -np.inf], np.ones(len(e.labels))) for e in sloped}
        for block in filter(len, map(Block.counted, blocks)):
            eta, variance, codes = self.predictor(block)
            for each in sloped:
                added = each.scores(block.X, codes[each.group])[:, 0]
                np.minimum.at(ranges[each.group][0], codes[each.group], added)
                np.maximum.at(ranges[each.group][1], codes[each.group], added)
            link = family.averaged(eta, variance * self.averaged)[:, 0]
            low, high = min(low, link.min()), max(high, link.max())
            link = link if block.offset is None else link + block.offset
            y, mean, weight = block.y[:, 0], family.mean(link), block.weights
            counts = weight if self.frequency_weights else np.ones(len(y))
            dof = counts
            if family.link == "log":
                dof = counts * dof_columns(family, y, link, weight / counts / self.dispersion)[0]
            columns = weight * family.deviance(y, mean), dof, weight * y, weight * mean
            for total, column in zip(sums, columns, strict=True):
                np.add.at(total, codes[self.group], column)
        return Review(*sums, low, high, ranges)
