"""The proximal objective as a Gaussian mixed model, for any covariance of the deviations.

    yᵢ = zᵢ·(θ₀ + uₜ) + N(0, σ²/cᵢ),    uₜ ~ N(0, σ² F Fᵀ)

F, the `factor`, is lower triangular over the per-task slopes and, last, the intercept. It may be
singular, so it is never inverted: a task's slopes are F's leading square times a ~ N(0, σ² I).
Each task's scatter is taken in first and its mean row after, so offsets cost no accuracy.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from mtl_dask.core.threads import slices
from mtl_dask.kernels.batched import solve_ridge
from mtl_dask.model import Coefficients
from mtl_dask.moments import Cells
from mtl_dask.solvers.mixed.proximal import BATCH_ENTRIES, MomentProblem

#: As a standard deviation, no prior at all.
FLAT = 1e50


class Tasks(NamedTuple):
    """A batch of tasks over the columns: features, a constant one, targets."""

    weight: np.ndarray
    mean: np.ndarray
    #: The mean of the features with a per-task part, in the factor's coordinates.
    own_mean: np.ndarray
    #: Those features' rows of each scatter matrix.
    own_scatter: np.ndarray
    total_scatter: np.ndarray


class Conditioned:
    """What some tasks' rows say of their own deviations, for any value of θ₀."""

    def __init__(self, tasks: Tasks, own: np.ndarray, factor: np.ndarray) -> None:
        self.tasks, self.own = tasks, own
        self.root, self.intercept_variance = factor[:-1, :-1], factor[-1, -1] ** 2
        self.loads = self.root.T @ tasks.own_scatter
        mean = tasks.own_mean @ self.root + factor[-1, :-1]
        solutions, log_determinants = self.solve(np.dstack([self.loads, mean]))
        #: The within-task ridge of each column on a, and the same of the mean row.
        self.within, self.pull = solutions[..., :-1], solutions[..., -1]
        #: The variance that the slopes still give the fitted value at the task's mean.
        self.doubt = np.einsum("ti,ti->t", mean, self.pull)
        inflation = tasks.weight * (self.doubt + self.intercept_variance)
        #: The share of the mean row's error that the task leaves unexplained.
        self.keep = 1 / (1 + inflation)
        #: The mean row becomes a row that observes θ₀, with this weight.
        self.gain = tasks.weight * self.keep
        self.rows = tasks.mean - np.einsum("ti,tij->tj", self.pull, self.loads)
        self.log_determinant = log_determinants.sum() + np.log1p(inflation).sum()
        self.explained = np.tensordot(self.loads, self.within, ((0, 1), (0, 1)))
        self.normal = tasks.total_scatter - self.explained + (self.gain * self.rows.T) @ self.rows

    def solve(self, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gram = self.root.T @ self.loads.take(self.own, axis=2).swapaxes(1, 2)
        return solve_ridge(gram, np.ones(len(self.own)), sides)

    def deviations(self, residual: np.ndarray, lean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Own slopes and intercepts, where a row times `residual` is its error under θ₀."""
        error = self.gain[:, None] * (self.rows @ residual)
        latent = self.within @ residual + self.pull[:, :, None] * error[:, None, :]
        return self.root @ latent, lean @ latent + self.intercept_variance * error


class Shared(NamedTuple):
    """θ₀, once every deviation is integrated out."""

    #: (columns, outputs): a row times this is its error under θ₀.
    residual: np.ndarray
    #: (columns, rank): times its transpose, θ₀'s covariance over σ². The targets' rows are zero.
    root: np.ndarray
    #: Each output's penalised squared error.
    squares: np.ndarray
    log_determinant: float


@dataclass(frozen=True)
class MixedProblem:
    cells: Cells
    #: As in `MomentProblem`: cell means + shift are θ₀'s coordinates, and + centre the data's own.
    shift: np.ndarray
    centre: np.ndarray
    #: The features with a per-task part, and their shift to the factor's coordinates.
    own: np.ndarray
    own_shift: np.ndarray
    #: θ₀ = basis @ α, and each α has this prior precision, 0 being none.
    basis: np.ndarray
    precision: np.ndarray
    observations: float

    @classmethod
    def of(cls, problem: MomentProblem, nu: float) -> Self:
        """The same objective, which with an infinite ν has no penalty on θ₀."""
        structure, n = problem.structure, len(problem.variance)
        partial_pooling, free = structure.pooling == "partial", structure.free_intercept
        own, shift = problem.own, problem.shift.copy()
        if free:
            shift[:n] = -problem.cells.overall_mean()[:n]
        if not partial_pooling:
            slopes = np.empty((n, 0))
        elif np.isinf(nu):
            slopes = _identified_directions(problem)
        else:
            slopes = np.diag(problem.variance**-0.5)
        intercept = int(free and partial_pooling)
        basis = np.pad(slopes, ((0, 1), (0, intercept)))
        basis[n, slopes.shape[1] :] = 1
        precision = np.pad(np.full(slopes.shape[1], 1 / nu), (0, intercept))
        centre = problem.centre + (problem.shift - shift)
        return cls(
            problem.cells,
            shift,
            centre,
            own,
            problem.shift[own],
            basis,
            precision,
            problem.observations,
        )

    @property
    def n_features(self) -> int:
        return len(self.basis) - 1

    @property
    def freedom(self) -> float:
        """Observations, less unpenalised shared coefficients."""
        return self.observations - np.count_nonzero(self.precision == 0)

    @property
    def own_centre(self) -> np.ndarray:
        """Where the factor's intercept is measured, in the features' own units."""
        return self.centre[self.own] + (self.shift[self.own] - self.own_shift)

    @cached_property
    def row_weight(self) -> float:
        return float(self.cells.weight.sum() / self.observations)

    def lean(self, factor: np.ndarray) -> np.ndarray:
        """How a moves a task's intercept, in the features' own units."""
        return factor[-1, :-1] - self.own_centre @ factor[:-1, :-1]

    def with_cells(self, cells: Cells) -> Self:
        share = cells.weight.sum() / self.cells.weight.sum()
        return replace(self, cells=cells, observations=self.observations * share)

    def batches(self) -> list[slice]:
        return slices(len(self.cells), BATCH_ENTRIES // (self.cells.width + 1) ** 2)

    def tasks(self, cells: Cells) -> Tasks:
        n = self.n_features
        scatter = np.insert(cells.matrices(), n, 0.0, axis=2)
        return Tasks(
            cells.weight,
            np.insert(cells.mean + self.shift, n, 1.0, axis=1),
            cells.mean[:, self.own] + self.own_shift,
            scatter.take(self.own, axis=1),
            np.insert(scatter.sum(axis=0), n, 0.0, axis=0),
        )

    def shared(self, normal: np.ndarray) -> Shared:
        """Solve the sum of every batch's `normal`."""
        fixed = self.n_features + 1
        system = self.basis.T @ normal[:fixed, :fixed] @ self.basis + np.diag(self.precision)
        scale = np.sqrt(np.maximum(np.diag(system), np.finfo(float).tiny))
        values, vectors = np.linalg.eigh(system / np.outer(scale, scale))
        # Collinear columns under a tiny penalty leave rounding error, which may be negative.
        values = np.maximum(values, fixed * np.finfo(float).eps)
        root = self.basis @ (vectors / scale[:, None] / np.sqrt(values))
        loads, totals = root.T @ normal[:fixed, fixed:], np.diag(normal)[fixed:]
        # A perfect fit leaves only rounding error, or for a constant target nothing at all.
        floor = 1e-14 * np.abs(totals) + 1e-200
        log_prior = np.log(self.precision[self.precision > 0]).sum()
        return Shared(
            np.vstack([-root @ loads, np.eye(len(totals))]),
            np.pad(root, ((0, len(totals)), (0, 0))),
            np.maximum(totals - (loads**2).sum(axis=0), floor),
            np.log(values).sum() + 2 * np.log(scale).sum() - log_prior,
        )

    def coefficients(
        self, factor: np.ndarray, parts: Sequence[Conditioned], shared: Shared
    ) -> Coefficients:
        n, residual = self.n_features, shared.residual
        deviations = [part.deviations(residual, self.lean(factor)) for part in parts]
        own_slopes, own_intercepts = map(np.concatenate, zip(*deviations, strict=True))
        slopes = np.tile(-residual[:n].T, (len(self.cells) + 1, 1, 1))
        slopes[:-1, :, self.own] += own_slopes.swapaxes(1, 2)
        intercept = self.centre[n:] + self.centre[:n] @ residual[:n] - residual[n]
        return Coefficients(slopes, intercept + np.pad(own_intercepts, ((0, 1), (0, 0))))


def isotropic_factor(problem: MomentProblem, rho: float) -> np.ndarray:
    """The factor that makes the mixed model the proximal objective with this ρ."""
    structure, variance = problem.structure, problem.variance[problem.own]
    free = structure.free_intercept and structure.pooling != "partial"
    return np.diag(np.append((rho * variance) ** -0.5, FLAT if free else rho**-0.5))


def _identified_directions(problem: MomentProblem) -> np.ndarray:
    """A basis of the slopes that the rows determine; of determinant 1 if they determine all."""
    n = len(problem.variance)
    scatter = problem.cells.pooled().matrices(np.arange(n))[0]
    scale = np.sqrt(np.where(np.diag(scatter) > 0, np.diag(scatter), 1.0))
    values, vectors = np.linalg.eigh(scatter / np.outer(scale, scale))
    return vectors[:, values > 1e-12 * n] * (np.exp(np.log(scale).mean()) / scale)[:, None]
