"""Integrate out each innermost level's random walk and transient effects, by a Kalman filter.

The walk ends at zero, so a level's intercept is its latest value. Filtering all the columns of its
series leaves a cell of moments again: the innovations add to the scatter within periods, and the
filtered state is the mean row. The disturbance smoother then gives the walk, and the evidence on
its variance. Both take time in proportion to the periods.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mtl_dask.engine.partitions import Partitions
from mtl_dask.kernels.compilation import frozen
from mtl_dask.model.products import Coefficients, row_scores
from mtl_dask.moments import Cells
from mtl_dask.solvers.mixed.elimination import Prior
from mtl_dask.solvers.mixed.factorization import Deviations
from mtl_dask.solvers.mixed.kalman import filter_columns, gains_of, smooth_columns
from mtl_dask.solvers.mixed.series import Series

#: The uncertainty of other coefficients enters the traces through at least so many probes, and
#: exactly while that takes no more than so many entries.
PROBES, EXACT_ENTRIES = 24, 2**22


class WalkSums(NamedTuple):
    """For some levels. The last axis has the walk, and then the transient effects."""

    #: (levels, 2): u²/τ, and the edf given all other coefficients and not given them.
    squares: np.ndarray
    local_edf: np.ndarray
    edf: np.ndarray
    #: (2, 2): σ² times twice the average information for the logs of the variances.
    information: np.ndarray


class Walks:
    def __init__(self, series: Series, variances: np.ndarray, prior: Prior) -> None:
        """Given the variances of a step and of a transient effect, and the levels' own prior."""
        self.series, ones = series, np.ones(len(series.bounds) - 1)
        self._precision = ones if prior.precision is None else prior.precision
        stretch = self._precision * (ones if prior.spread is None else prior.spread)
        self._walk, self._transient = np.outer(variances, stretch)
        ages, level = series.periods.ages[series.period], series.level
        next_ages = np.append(ages[1:], 0.0)
        next_ages[series.bounds[1:] - 1] = 0
        #: (2, entries): the variance of the step after each, and that of its transient effect.
        self._variances = np.stack(
            [
                self._walk[level] * (ages - next_ages),
                self._transient[level] / series.periods.sizes[series.period],
            ]
        )
        self._noise = 1 / series.weight + self._variances[1]
        (self._gain, self._whitening), self._end_weight, self._information = gains_of(
            frozen(series.bounds), frozen(self._noise), frozen(self._variances[0])
        )
        (cells,) = series.within.cells.gathered()
        state = np.empty(cells.mean.shape)

        def innovations(levels: slice) -> np.ndarray:
            found, state[levels] = self._filter(series.mean[series.entries(levels)], levels)
            return found

        scatter, omitted = series.with_products(innovations)
        cells = Cells(self._end_weight, state, scatter)
        #: What is left for the levels' other coefficients.
        self.hierarchy = replace(series.within, cells=Partitions([cells]), omitted_scatter=omitted)
        whitening = self._whitening[self._whitening > 0]
        self.log_determinant = float(
            np.log(series.weight).sum() - 2 * np.log(whitening).sum() - np.log(cells.weight).sum()
        )

    def sums(self, found: Deviations) -> WalkSums:
        """The first direction is the posterior mean, and any others a root of the covariance."""
        levels, (entries, bounds) = (
            found.elimination.levels,
            self._entries(found.elimination.levels),
        )
        total = found.with_own_root()
        directions = np.pad(found.directions, ((0, 0), (0, total.shape[2] - found.total.shape[2])))
        probes = _probes(total.shape[2], max(PROBES, EXACT_ENTRIES // len(self._noise)), levels)
        residuals = self._residuals(found, directions @ probes, total @ probes)
        scores, variances = self._smooth(residuals, levels), self._variances[:, entries]
        precision = self._precision[self.series.level[entries]]

        def by_level(values: np.ndarray) -> np.ndarray:
            return np.add.reduceat(values * variances, bounds[:-1], axis=1).T

        local = by_level(self._information[:, entries])
        inherited = by_level(precision * np.einsum("kij,kij->ki", scores[..., 1:], scores[..., 1:]))
        own = scores[1, :, 0]
        fitted = np.column_stack([residuals[:, 0] - self._noise[entries] * own, variances[1] * own])
        whitened = self._filter(fitted, levels)[0]
        information = (whitened.T * precision) @ whitened
        squares = by_level(precision * scores[..., 0] ** 2)
        return WalkSums(squares, local, local - inherited, information)

    def values(self, found: Deviations) -> np.ndarray:
        """(levels, 2, periods): the posterior mean of the walk and of the transient effects."""
        levels, periods, series = found.elimination.levels, self.series.periods, self.series
        entries, bounds = self._entries(levels)
        scores = np.zeros((len(bounds) - 1, len(periods)))
        own = self._smooth(self._residuals(found, found.directions, found.total), levels)[1, :, 0]
        scores[series.level[entries] - levels.start, series.period[entries]] = own
        falls = scores.cumsum(axis=1) * -np.diff(periods.ages, append=0)
        walk = self._walk[levels, None] * falls[:, ::-1].cumsum(axis=1)[:, ::-1]
        return np.stack([walk, self._transient[levels, None] * scores / periods.sizes], axis=1)

    def _entries(self, levels: slice) -> tuple[slice, np.ndarray]:
        return self.series.entries(levels), self.series.bounds_within(levels)

    def _residuals(
        self, found: Deviations, directions: np.ndarray, total: np.ndarray
    ) -> np.ndarray:
        """(entries, directions): what all other coefficients leave of each period's mean."""
        levels, random = found.elimination.levels, found.elimination.random
        entries, _ = self._entries(levels)
        mean, n = self.series.mean[entries], random.stop
        shared = mean @ np.delete(directions, n, axis=0)
        own = Coefficients(total[:, :-1].mT.copy(), total[:, -1] - directions[n])
        return shared - row_scores(mean[:, random], self.series.level[entries] - levels.start, own)

    def _filter(self, values: np.ndarray, levels: slice) -> tuple[np.ndarray, np.ndarray]:
        """The whitened innovations of each column, and its last state."""
        entries, bounds = self._entries(levels)
        innovations, state = np.empty(values.shape), np.zeros((len(bounds) - 1, values.shape[1]))
        filter_columns(
            bounds,
            frozen(self._gain[entries]),
            frozen(self._whitening[entries]),
            frozen(values),
            innovations,
            state,
        )
        return innovations, state

    def _smooth(self, residuals: np.ndarray, levels: slice) -> np.ndarray:
        """(2, entries, columns): each step and transient effect, over its variance."""
        (entries, bounds), scores = self._entries(levels), np.empty((2, *residuals.shape))
        innovations, state = self._filter(residuals, levels)
        state *= -self._end_weight[levels, None]
        smooth_columns(
            bounds,
            frozen(self._gain[entries]),
            frozen(self._whitening[entries]),
            frozen(innovations),
            state,
            scores,
        )
        return scores


def _probes(directions: int, count: int, levels: slice) -> np.ndarray:
    """Keeps the first direction, and adds the others with random signs into `count` sums."""
    rest = np.arange(1, directions)
    probes = np.zeros((directions, min(directions, count + 1)))
    probes[0, 0] = 1
    signs = np.random.default_rng(levels.start).choice([-1.0, 1.0], len(rest))
    probes[rest, 1 + (rest - 1) % count] = signs
    return probes
