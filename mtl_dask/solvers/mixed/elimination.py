"""The one elimination: integrate out the coefficients that each of some levels has for itself.

A level's rows are a cell of moments: weight W, mean m and scatter S. Its slopes have the prior
precision R, and its intercept the prior variance d. With A = S + R over its random columns, what
its rows still say about the coefficients above it, their Schur complement, is a cell again:

    scatter R A⁻¹ S,    mean m − mᵀA⁻¹S,    weight 1 / (1/W + mᵀA⁻¹m + d)

Such cells add up by parent and can be eliminated in turn. Means never enter a matrix that is
factorised, so offsets cost no accuracy.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from mtl_dask.kernels.batched import solve_packed
from mtl_dask.kernels.compilation import frozen, inlined, kernel
from mtl_dask.moments import Cells
from mtl_dask.moments.cells import packed_size

#: A⁻¹S = I − A⁻¹R, whose diagonal loses its digits once the second term passes this.
NEARLY_ONE = 0.99
#: A slope is held at zero by an observation with this many times the weight of all its others.
PINNING = 1e8


@dataclass(frozen=True)
class Prior:
    """That of one grouping's levels."""

    #: Of the random columns' slopes and, last, the intercept, as multiples of the noise variance.
    variances: np.ndarray
    #: For each level: a factor on its rows' weights, and one on its variances.
    precision: np.ndarray | None = None
    spread: np.ndarray | None = None
    #: (levels, random columns): the total slopes that are held at zero.
    pinned: np.ndarray | None = None
    #: Correlated coefficients are this matrix times independent ones, which have the variances.
    rotation: np.ndarray | None = None

    def of_levels(self, levels: slice | np.ndarray) -> Self:
        own = {name: getattr(self, name) for name in ("precision", "spread", "pinned")}
        return replace(self, **{name: v[levels] for name, v in own.items() if v is not None})


class Elimination:
    """A batch of levels. Their columns are: shared-only features, the `random` ones, targets."""

    def __init__(self, cells: Cells, random: slice, prior: Prior, start: int = 0) -> None:
        """`start` is the first level's position in its partition."""
        ones = np.ones(len(cells))
        self.cells, self.random, self.prior = cells, random, prior
        self.levels = slice(start, start + len(cells))
        self.precision = ones if prior.precision is None else prior.precision
        self.spread = ones if prior.spread is None else prior.spread
        # Rows keep their weights, and the prior changes by as much the other way.
        stretch = self.precision * self.spread
        self.intercept_variance = prior.variances[-1] * stretch
        ridges = 1 / np.multiply.outer(stretch, prior.variances[:-1])

        positions, mean = cells.positions, cells.mean[:, random]
        self._positions, self._scatter = frozen(positions, np.intp), frozen(cells.scatter)
        positions = positions[random]
        if prior.pinned is not None and prior.pinned.any():
            scatter, diagonal = cells.scatter.copy(), positions[:, random].diagonal()
            scatter[:, diagonal] += prior.pinned * PINNING * (scatter[:, diagonal] + ridges)
            self._scatter = frozen(scatter)
        self._cross = self._scatter.take(np.delete(positions, random, axis=1), axis=1)
        sides = np.concatenate([self._cross, mean[:, :, None]], axis=2)
        self.solved = solve_packed(self._scatter, positions[:, random], ridges, sides, invert=True)

        #: A⁻¹m, and the variance that the slopes leave in the fitted value at the mean.
        self.mean_solution = self.solved.solutions[..., -1]
        self.slope_variance = np.einsum("ti,ti->t", mean, self.mean_solution)
        #: The weight, before `precision`, with which the mean row observes the levels above.
        self.effective_weight = 1 / (
            1 / cells.weight + self.slope_variance + self.intercept_variance
        )
        #: That row, and the diagonal of A⁻¹S.
        self.mean, self.slope_edf = np.empty(cells.mean.shape), np.empty(mean.shape)
        _mean_rows(*self._arguments, frozen(cells.mean), self.mean, self.slope_edf)

    @property
    def _arguments(self) -> tuple[np.ndarray, np.ndarray, int, tuple[np.ndarray, ...]]:
        solved = self.solved.solutions, self.solved.ridges, self.solved.inverses
        return self._scatter, self._positions, self.random.start, solved

    @property
    def log_determinant(self) -> float:
        """Of the covariance of the levels' rows, given the coefficients above."""
        slopes = np.log(self.solved.pivots / self.solved.ridges).sum()
        return float(slopes + np.log(self.cells.weight / self.effective_weight).sum())

    def complement(self) -> Cells:
        """The Schur complements. They omit the shared-only columns' square."""
        size = packed_size(self.cells.width) - packed_size(self.random.start)
        scatter = np.empty((len(self.cells), size))
        _complements(*self._arguments, self.slope_edf, frozen(self.precision), scatter)
        return Cells(self.effective_weight * self.precision, self.mean, scatter)

    def shared_only_products(self) -> np.ndarray:
        """That square, summed over the levels and taken about zero, less what the cells omit."""
        first = self.random.start
        kept = (
            self.precision
            @ self._scatter[:, : packed_size(first) - packed_size(self.cells.omitted)]
        )
        positions = self._positions[:first, :first]
        products = np.append(kept, 0.0)[np.maximum(positions, -1)]
        cross = (
            self._cross
            if self.prior.precision is None
            else self._cross * self.precision[:, None, None]
        )
        left, right = (each.reshape(-1, each.shape[2]) for each in (cross, self.solved.solutions))
        products -= (left.T @ right)[:first, :first]
        mean = self.mean[:, :first]
        return products + (mean.T * (self.effective_weight * self.precision)) @ mean

    @cached_property
    def loadings(self) -> np.ndarray:
        """(levels, slopes and intercept, columns): the ridge regression of each column in a level.

        The columns are the features, a constant one, and the targets.
        """
        loadings = np.empty((len(self.cells), len(self.prior.variances), self.cells.width + 1))
        mean_row = self.mean, self.effective_weight, self.intercept_variance
        _loadings(*self._arguments, self.slope_edf, *mean_row, loadings)
        return loadings

    def covariances(self) -> np.ndarray:
        """Of each level's slopes and intercept, given the coefficients above."""
        size, solution = len(self.prior.variances), self.mean_solution
        weighted = solution * self.effective_weight[:, None]
        covariances = np.empty((len(self.cells), size, size))
        covariances[:, :-1, :-1] = self.solved.inverses - weighted[:, :, None] * solution[:, None]
        covariances[:, -1, :-1] = covariances[:, :-1, -1] = (
            -weighted * self.intercept_variance[:, None]
        )
        unexplained = self.effective_weight * (1 / self.cells.weight + self.slope_variance)
        covariances[:, -1, -1] = self.intercept_variance * unexplained
        return covariances / self.precision[:, None, None]


@inlined
def _regression(
    solved: tuple[np.ndarray, ...], t: int, i: int, first: int, out: np.ndarray
) -> None:
    """Row i of A⁻¹S over all features, but for its diagonal entry."""
    solutions, ridges, inverses = solved
    for j in range(first):
        out[j] = solutions[t, i, j]
    for j in range(min(ridges.shape[1], len(out) - first)):
        out[first + j] = -inverses[t, i, j] * ridges[t, j]


@kernel
def _mean_rows(
    scatter: np.ndarray,
    positions: np.ndarray,
    first: int,
    solved: tuple[np.ndarray, ...],
    mean: np.ndarray,
    out: np.ndarray,
    edf: np.ndarray,
) -> None:
    solutions, ridges, inverses = solved
    size, others = ridges.shape[1], solutions.shape[2] - 1
    for t in range(len(out)):
        for j in range(others):
            column = j + size * (j >= first)
            total = mean[t, column]
            for i in range(size):
                total -= mean[t, first + i] * solutions[t, i, j]
            out[t, column] = total
        for i in range(size):
            out[t, first + i] = ridges[t, i] * solutions[t, i, others]
            total = 1 - inverses[t, i, i] * ridges[t, i]
            if total < 1 - NEARLY_ONE:
                total = 0.0
                for j in range(size):
                    total += inverses[t, i, j] * scatter[t, positions[first + i, first + j]]
            edf[t, i] = total


@kernel
def _complements(
    scatter: np.ndarray,
    positions: np.ndarray,
    first: int,
    solved: tuple[np.ndarray, ...],
    edf: np.ndarray,
    precision: np.ndarray,
    out: np.ndarray,
) -> None:
    solutions, ridges, _ = solved
    size = ridges.shape[1]
    for t in range(len(out)):
        start = 0
        for i in range(size):
            row = out[t, start : start + first + i + 1]
            _regression(solved, t, i, first, row)
            row[first + i] = edf[t, i]
            for j in range(len(row)):
                row[j] *= ridges[t, i] * precision[t]
            start += len(row)
        for target in range(first + size, len(positions)):
            for j in range(target + 1):
                if first <= j < first + size:
                    total = ridges[t, j - first] * solutions[t, j - first, target - size]
                else:
                    total, side = scatter[t, positions[target, j]], j - size * (j >= first)
                    for i in range(size):
                        total -= scatter[t, positions[target, first + i]] * solutions[t, i, side]
                out[t, start + j] = total * precision[t]
            start += target + 1


@kernel
def _loadings(
    scatter: np.ndarray,
    positions: np.ndarray,
    first: int,
    solved: tuple[np.ndarray, ...],
    edf: np.ndarray,
    mean: np.ndarray,
    weight: np.ndarray,
    intercept_variance: np.ndarray,
    out: np.ndarray,
) -> None:
    solutions, size = solved[0], edf.shape[1]
    n, mean_row = first + size, np.ones(out.shape[2])
    for t in range(len(out)):
        for j in range(mean.shape[1]):
            mean_row[j + (j >= n)] = mean[t, j]
        for i in range(size):
            row, share = out[t, i], weight[t] * solutions[t, i, -1]
            _regression(solved, t, i, first, row)
            row[first + i], row[n] = edf[t, i], 0.0
            for j in range(n + 1, len(row)):
                row[j] = solutions[t, i, j - size - 1]
            for j in range(len(row)):
                row[j] += share * mean_row[j]
        for j in range(len(mean_row)):
            out[t, size, j] = weight[t] * intercept_variance[t] * mean_row[j]
