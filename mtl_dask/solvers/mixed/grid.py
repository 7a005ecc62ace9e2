"""The isotropic model at many (ν, λ) at once.

A row is [features, 1, targets], scaled so that all penalties are equal. A task's products of its
random columns are diagonalised once, as V diag(e) Vᵀ. With the rows aᵢ = vᵢᵀ [random × all] / √eᵢ,
eliminating the task under any ρ takes  Σᵢ eᵢ/(eᵢ + ρ) aᵢaᵢᵀ  from the products of all columns, so
every further ρ costs matrix products alone.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from mtl_dask.core.threads import even_slices, slices, thread_count, thread_map
from mtl_dask.kernels.batched import solve_ridge
from mtl_dask.kernels.compilation import inlined, kernel
from mtl_dask.kernels.eigen import eigh
from mtl_dask.kernels.vectors import ALL, LANES, Vector, first_lanes, load, repeated, store
from mtl_dask.model import Coefficients
from mtl_dask.moments import Cells, Moments
from mtl_dask.moments.cells import packed_positions, packed_size
from mtl_dask.solvers.mixed.problem import Structure
from mtl_dask.solvers.mixed.standardization import Standardization

#: Rounding in the largest eigenvalue reaches the smallest, so the scales must be this close.
WIDEST_RATIO = 1e6
#: Tasks are taken in batches whose arrays have about this many entries, and stay in cache.
BATCH_ENTRIES = 2**17
#: Candidates are scored so many at a time, in four registers.
_BLOCK = 4 * LANES


@dataclass(frozen=True)
class Grid:
    """The candidates, and the coordinates in which they are solved."""

    nus: np.ndarray
    #: The distinct ρ, and which of them each candidate has.
    rhos: np.ndarray
    which: np.ndarray
    free_intercept: bool
    #: The feature at each position in the cells.
    order: np.ndarray
    #: For each column of a row: what is taken from it, and what it is then multiplied by.
    centre: np.ndarray
    scale: np.ndarray
    #: The columns on which tasks have coefficients of their own, and the others.
    random: np.ndarray
    fixed: np.ndarray

    @classmethod
    def of(
        cls, pooled: Moments, structure: Structure, nus: np.ndarray, rhos: np.ndarray
    ) -> Self | None:
        """From all training rows, unweighted by class. None if their scales are too far apart."""
        n, order, free = pooled.n_features, pooled.order, structure.free_intercept
        mean, deviation = pooled.mean_and_deviation()
        mean, variance = mean + pooled.origin, Standardization.of(pooled).variance[order]
        shared_only = np.isin(order, structure.shared_only)
        # A free intercept makes up for the centring of anything that has no task's slope.
        centre = mean[:n] * (structure.standardize | (shared_only & free))
        scale = variance ** (-0.5 * structure.standardize)
        largest = (((mean[:n] - centre) ** 2 + deviation[:n] ** 2) * scale**2).max(initial=1)
        if largest > WIDEST_RATIO * (variance * scale**2).min(initial=1):
            return None
        targets = mean[n:] * free if pooled.n_targets else 0 * pooled.signs()[0]
        return cls(
            *(nus, *np.unique(rhos, return_inverse=True), free, order),
            np.r_[centre, 0.0, targets],
            np.r_[scale, np.ones(len(targets) + 1)],
            np.append(np.flatnonzero(~shared_only), n),
            np.r_[np.flatnonzero(shared_only), n + 1 + np.arange(len(targets))],
        )

    @property
    def outputs(self) -> int:
        return len(self.scale) - len(self.order) - 1

    @property
    def ridges(self) -> np.ndarray:
        """The ρ of each output of each candidate."""
        return self.rhos[self.which].repeat(self.outputs)

    def products(self, cells: Cells, origin: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """(cells, these columns, all columns): the weighted sums of their products."""
        n = len(self.order)
        place = np.r_[:n, 0, n : cells.width]
        mean = (cells.mean[:, place] + (origin[place] - self.centre)) * self.scale
        mean[:, n], scale = 1.0, self.scale * (np.arange(len(place)) != n)
        products = cells.scatter.take(
            cells.positions[np.ix_(place[columns], place)], 1, mode="clip"
        )
        products *= np.outer(scale[columns], scale)
        products += (mean[:, columns] * cells.weight[:, None])[:, :, None] * mean[:, None]
        return products

    def total(self, moments: Moments) -> np.ndarray:
        """Those of all columns over all rows."""
        if not len(moments.cells):
            return np.zeros((len(self.scale),) * 2)
        return self.products(moments.total(), moments.origin, np.arange(len(self.scale)))[0]

    def residuals(self, complements: np.ndarray) -> np.ndarray:
        """(columns, candidates × outputs): a row times these is its error by the shared models."""
        n, outputs = len(self.order), self.outputs
        mean = complements[:, n] / complements[:, n, n, None] * self.free_intercept
        centred = complements[:, :n] - complements[:, :n, n, None] * mean[:, None]
        # Multiplied through by ν, every system has the same ridge.
        systems = centred[self.which] * self.nus[:, None, None]
        slopes = solve_ridge(systems, np.ones(n), systems[..., n + 1 :])
        mean = mean[self.which, None]
        intercepts = mean[..., n + 1 :] - mean[..., :n] @ slopes
        targets = np.broadcast_to(np.eye(outputs), (len(slopes), outputs, outputs))
        residuals = np.concatenate([-slopes, -intercepts, targets], axis=1)
        return residuals.swapaxes(0, 1).reshape(len(self.scale), -1)

    def coefficients(self, residuals: np.ndarray, own: np.ndarray | None = None) -> Coefficients:
        """In the features' order and units: the shared ones, or given tasks' `own` residuals."""
        n, total = len(self.order), -residuals[None]
        if own is not None:
            total = total.repeat(len(own), axis=0)
            total[:, self.random] = -own
        slopes = total[:, :n].mT * self.scale[:n]
        intercepts = total[:, n] + self.centre[n + 1 :] @ residuals[n + 1 :]
        intercepts -= slopes @ self.centre[:n]
        return Coefficients(slopes.take(np.argsort(self.order), axis=2), intercepts)


class _Spectra(NamedTuple):
    """For each of a batch of tasks: e, Vᵀ, and Vᵀ [random × fixed]."""

    tasks: slice
    values: np.ndarray
    vectors: np.ndarray
    cross: np.ndarray


class DiagonalisedTasks:
    """The tasks of one partition, from one cell with targets for each."""

    def __init__(self, grid: Grid, moments: Moments) -> None:
        self.grid, self.tasks, self._total = grid, moments.tasks[moments.task], grid.total(moments)
        size = BATCH_ENTRIES // (2 * len(grid.random) * len(grid.scale))
        batches = slices(len(moments.cells), size) if len(moments.cells) else []
        self._batches = thread_map(partial(self._diagonalise, moments), batches)

    def complements(self) -> np.ndarray:
        """For each ρ, the products that the tasks leave to the shared model."""
        random, fixed = self.grid.random, self.grid.fixed
        place = np.argsort(np.r_[random, fixed])
        runs = even_slices(len(self._batches), thread_count())
        packed = np.sum(thread_map(self._weighted_products, [self._batches[r] for r in runs]), 0)
        sums = packed[:, packed_positions(len(place))[np.ix_(place, place)]]
        # The rows aᵢ hold all of a random column's products: subtracting would leave rounding.
        unexplained = self._total - sums[-1]
        unexplained[random] = unexplained[:, random] = 0
        return sums[:-1] + unexplained

    def coefficients(self, residuals: np.ndarray) -> list[Coefficients]:
        """Batch by batch."""
        grid = self.grid

        def of_batch(batch: _Spectra) -> Coefficients:
            own = batch.vectors @ (residuals[grid.random] * grid.ridges)
            own -= batch.cross @ residuals[grid.fixed]
            own /= batch.values[:, :, None] + grid.ridges
            return grid.coefficients(residuals, batch.vectors.mT @ own)

        return thread_map(of_batch, self._batches)

    def squared_errors(self, residuals: np.ndarray, other: Moments, cell: np.ndarray) -> np.ndarray:
        """On other rows, given each task's cell among those, or -1."""
        grid, random, fixed = self.grid, self.grid.random, self.grid.fixed
        count = residuals.shape[1]
        sides = np.vstack([residuals[random] * grid.ridges, -residuals[fixed], grid.ridges])
        sides = np.pad(sides, ((0, 0), (0, -count % _BLOCK)), mode="edge")

        def of_batch(batch: _Spectra) -> np.ndarray:
            own, errors = cell[batch.tasks], np.zeros((1, sides.shape[1]))
            rotated = batch.vectors @ grid.products(other.cells[own], other.origin, random)
            squares = batch.vectors @ rotated.take(random, axis=2).mT
            _add_errors(*batch[1:], squares, rotated.take(fixed, axis=2), own >= 0, sides, errors)
            return errors[0, :count]

        # What the batches leave out: new tasks, and every task's products of fixed columns.
        products = grid.total(other.select(~np.isin(np.arange(len(other.cells)), cell)))
        products[np.ix_(fixed, fixed)] = grid.total(other)[np.ix_(fixed, fixed)]
        of_shared = np.einsum("ik,ik->k", products @ residuals, residuals)
        return of_shared + sum(thread_map(of_batch, self._batches if len(other.cells) else []))

    def _diagonalise(self, moments: Moments, tasks: slice) -> _Spectra:
        random = self.grid.random
        products = self.grid.products(moments.cells[tasks], moments.origin, random)
        values, vectors = eigh(products.take(random, axis=2))
        # Collinear columns leave eigenvalues of mere rounding, which a small ρ would magnify.
        real = values > 4 * len(random) * np.finfo(float).eps * values.max(axis=1, keepdims=True)
        cross = vectors @ products.take(self.grid.fixed, axis=2) * real[:, :, None]
        return _Spectra(tasks, values * real, np.ascontiguousarray(vectors), cross)

    def _weighted_products(self, batches: list[_Spectra]) -> np.ndarray:
        """Packed, with the random columns first: Σ ρ/(eᵢ + ρ) aᵢaᵢᵀ for each ρ, then Σ aᵢaᵢᵀ."""
        size, inverses = packed_size(len(self.grid.scale)), np.append(1 / self.grid.rhos, 0.0)
        sums = np.zeros((len(inverses), size))
        outer = np.empty((max(2**15 // size, 32), size + LANES))
        for _, values, vectors, cross in batches:
            roots = np.sqrt(values)[:, :, None]
            rows = np.dstack([vectors * roots, cross / np.where(roots > 0, roots, 1.0)])
            rows = rows.reshape(values.size, -1)
            weights = 1 / (1 + values.reshape(-1, 1) * inverses)
            for piece in slices(len(rows), len(outer)):
                _outer_products(rows[piece], outer)
                sums += weights[piece].T @ outer[: len(rows[piece]), :size]
        return sums


@kernel
def _outer_products(rows: np.ndarray, out: np.ndarray) -> None:
    """Packed. What spills past the diagonal is overwritten by the next row."""
    for row in range(len(rows)):
        for i in range(rows.shape[1]):
            start, factor = i * (i + 1) // 2, rows[row, i]
            for j in range(0, i + 1, LANES):
                store(out, row, start + j, ALL, load(rows, row, j, first_lanes(i + 1 - j)) * factor)


@kernel
def _add_errors(
    values: np.ndarray,
    vectors: np.ndarray,
    cross: np.ndarray,
    other_squares: np.ndarray,
    other_cross: np.ndarray,
    has_rows: np.ndarray,
    sides: np.ndarray,
    errors: np.ndarray,
) -> None:
    """The quadratic form of the tasks' other rows, in the residuals of `coefficients`."""
    _, size, fixed = cross.shape
    own = np.empty((size, _BLOCK))
    for t in range(len(values)):
        if not has_rows[t]:
            continue
        for at in range(0, sides.shape[1], _BLOCK):
            for i in range(size):
                sums = _add_multiples(_zeros(), vectors, t, i, size, sides, 0, at)
                sums = _add_multiples(sums, cross, t, i, fixed, sides, size, at)
                for k in range(4):
                    divisor = load(sides, size + fixed, at + k * LANES, ALL) + values[t, i]
                    store(own, i, k * LANES, ALL, sums[k] / divisor)
            for i in range(size):
                below = _add_multiples(_zeros(), other_squares, t, i, i, own, 0, 0)
                beside = _add_multiples(_zeros(), other_cross, t, i, fixed, sides, size, at)
                for k in range(4):
                    each, column = load(own, i, k * LANES, ALL), at + k * LANES
                    slope = (below[k] - beside[k]) * 2.0 + each * other_squares[t, i, i]
                    store(errors, 0, column, ALL, load(errors, 0, column, ALL) + each * slope)


@inlined
def _zeros() -> tuple[Vector, ...]:
    return repeated(0.0), repeated(0.0), repeated(0.0), repeated(0.0)


@inlined
def _add_multiples(
    sums: tuple[Vector, ...],
    factors: np.ndarray,
    t: int,
    i: int,
    count: int,
    rows: np.ndarray,
    first: int,
    at: int,
) -> tuple[Vector, ...]:
    """Add factors[t, i, :count] @ rows[first:], for one block of columns."""
    a, b, c, d = sums
    for j in range(count):
        factor = factors[t, i, np.uint64(j)]
        a += load(rows, first + j, at, ALL) * factor
        b += load(rows, first + j, at + LANES, ALL) * factor
        c += load(rows, first + j, at + 2 * LANES, ALL) * factor
        d += load(rows, first + j, at + 3 * LANES, ALL) * factor
    return a, b, c, d
