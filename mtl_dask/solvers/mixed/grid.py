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

from mtl_dask.core.threads import slices, thread_map
from mtl_dask.kernels.batched import solve_ridge
from mtl_dask.kernels.eigen import eigh
from mtl_dask.model import Coefficients
from mtl_dask.moments import Cells, Moments
from mtl_dask.solvers.mixed.problem import Structure
from mtl_dask.solvers.mixed.standardization import Standardization

#: Rounding in the largest eigenvalue reaches the smallest, so the scales must be this close.
WIDEST_RATIO = 1e6
#: Tasks are taken in batches whose arrays have about this many entries, and stay in cache.
BATCH_ENTRIES = 2**17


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
    #: The columns on which tasks have coefficients of their own.
    random: np.ndarray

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
        place = np.insert(np.arange(cells.width), n, 0)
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

    def coefficients(self, residuals: np.ndarray, deviations: np.ndarray) -> Coefficients:
        """In the features' own order and units, of tasks with these (tasks, random, …)."""
        n = len(self.order)
        total = np.repeat(-residuals[None, : n + 1], len(deviations), axis=0)
        total[:, self.random] += deviations
        slopes = total[:, :n].mT * self.scale[:n]
        intercepts = total[:, n] + self.centre[n + 1 :] @ residuals[n + 1 :]
        intercepts -= slopes @ self.centre[:n]
        return Coefficients(slopes.take(np.argsort(self.order), axis=2), intercepts)


class _Spectra(NamedTuple):
    """For each of a batch of tasks: e, Vᵀ and the rows aᵢ."""

    tasks: slice
    values: np.ndarray
    vectors: np.ndarray
    rows: np.ndarray

    def deviations(self, grid: Grid, residuals: np.ndarray) -> np.ndarray:
        """(tasks, eigenvectors, candidates × outputs)."""
        found = _times(self.rows * np.sqrt(self.values)[:, :, None], residuals)
        found /= self.values[:, :, None] + grid.ridges
        return found


class DiagonalisedTasks:
    """The tasks of one partition, from one cell with targets for each."""

    def __init__(self, grid: Grid, moments: Moments) -> None:
        self.grid, self.tasks, self._total = grid, moments.tasks[moments.task], grid.total(moments)
        size = BATCH_ENTRIES // (len(grid.random) * max(len(grid.scale), len(grid.ridges)))
        batches = slices(len(moments.cells), size) if len(moments.cells) else []
        self._batches = thread_map(partial(self._diagonalise, moments), batches)

    def complements(self) -> np.ndarray:
        """For each ρ, the products that the tasks leave to the shared model."""
        random, width = self.grid.random, len(self.grid.scale)
        sums = np.zeros((len(self.grid.rhos) + 1, width, width))
        for run in slices(len(self._batches), 64) if self._batches else []:
            sums += sum(thread_map(self._weighted_products, self._batches[run]))
        sums += np.tril(sums, -1).mT
        # The rows aᵢ hold all of a random column's products: subtracting would leave rounding.
        unexplained = self._total - sums[-1]
        unexplained[random] = unexplained[:, random] = 0
        return sums[:-1] + unexplained

    def coefficients(self, residuals: np.ndarray) -> list[Coefficients]:
        """Batch by batch."""

        def of_batch(batch: _Spectra) -> Coefficients:
            deviations = batch.vectors.mT @ batch.deviations(self.grid, residuals)
            return self.grid.coefficients(residuals, deviations)

        return thread_map(of_batch, self._batches)

    def squared_errors(self, residuals: np.ndarray, other: Moments, cell: np.ndarray) -> np.ndarray:
        """On other rows, given each task's cell among those, or -1."""
        grid = self.grid

        def change(batch: _Spectra) -> np.ndarray:
            own = cell[batch.tasks]
            vectors = batch.vectors * (own >= 0)[:, None, None]
            rotated = vectors @ grid.products(other.cells[own], other.origin, grid.random)
            deviations = batch.deviations(grid, residuals)
            gradient = rotated[..., grid.random] @ vectors.mT @ deviations
            gradient -= _times(rotated, 2 * residuals)
            return np.einsum("tik,tik->k", gradient, deviations)

        of_shared = np.einsum("ik,ik->k", grid.total(other) @ residuals, residuals)
        return of_shared + sum(thread_map(change, self._batches if len(other.cells) else []))

    def _diagonalise(self, moments: Moments, tasks: slice) -> _Spectra:
        random = self.grid.random
        products = self.grid.products(moments.cells[tasks], moments.origin, random)
        values, vectors = eigh(products[..., random])
        # Collinear columns leave eigenvalues of mere rounding, which a small ρ would magnify.
        real = values > 4 * len(random) * np.finfo(float).eps * values.max(axis=1, keepdims=True)
        values = np.where(real, values, 1.0)
        rows = vectors @ products / np.sqrt(values)[:, :, None]
        rows[..., random] = vectors * np.sqrt(values)[:, :, None]
        return _Spectra(tasks, values, vectors, rows * real[:, :, None])

    def _weighted_products(self, batch: _Spectra) -> np.ndarray:
        """The lower triangle of Σ ρ/(eᵢ + ρ) aᵢaᵢᵀ for each ρ, and last that of Σ aᵢaᵢᵀ."""
        columns = np.ascontiguousarray(batch.rows.reshape(batch.values.size, -1).T)
        weights = 1 / (1 + np.append(1 / self.grid.rhos, 0.0)[:, None] * batch.values.ravel())
        sums = np.zeros((len(weights), len(columns), len(columns)))
        for j, column in enumerate(columns):
            sums[:, j, : j + 1] = weights @ (columns[: j + 1] * column).T
        return sums


def _times(batch: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """As one product, which is quicker than one for each task."""
    return (batch.reshape(-1, len(matrix)) @ matrix).reshape(*batch.shape[:2], -1)
