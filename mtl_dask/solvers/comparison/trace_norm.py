"""Multi-task feature learning, from each task's moments.

    minimise  Σₜ Σᵢ cᵢ (yᵢ − xᵢ·wₜ − bₜ)² + γ Σ_groups ‖W_g‖²

The norm is the trace norm of a group's weights, or the sum of each feature's l2 norm. Argyriou,
Evgeniou and Pontil alternate a ridge under D⁻¹ with an update of D. ADMM reaches the same minimum
from one eigendecomposition per task, with exact zeros, and stops on the duality gap.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np

from mtl_dask.core.limits import require_memory
from mtl_dask.model import Coefficients
from mtl_dask.solvers.mixed.isotropic import IsotropicProblem

RELAXATION = 1.7
#: The gap is measured every so many steps. ρ stops adapting in the end, as convergence needs.
CHECK_EVERY, ADAPT_UNTIL = 5, 500


class Norm(Protocol):
    """The sum of some magnitudes of a (tasks, features) matrix."""

    def magnitudes(self, matrix: np.ndarray) -> np.ndarray: ...

    def shrink(self, matrix: np.ndarray, strength: float) -> np.ndarray:
        """The Z that minimises ‖Z − matrix‖²_F + strength ‖Z‖²."""


class TraceNorm:
    def magnitudes(self, matrix: np.ndarray) -> np.ndarray:
        return np.linalg.svd(matrix, compute_uv=False)

    def shrink(self, matrix: np.ndarray, strength: float) -> np.ndarray:
        left, values, right = np.linalg.svd(matrix, full_matrices=False)
        return (left * _shrunk(values, strength)) @ right


class FeatureNorm:
    def magnitudes(self, matrix: np.ndarray) -> np.ndarray:
        return np.linalg.norm(matrix, axis=0)

    def shrink(self, matrix: np.ndarray, strength: float) -> np.ndarray:
        sizes = self.magnitudes(matrix)
        return matrix * (_shrunk(sizes, strength) / np.where(sizes > 0, sizes, 1))


def _shrunk(values: np.ndarray, strength: float) -> np.ndarray:
    """Soft thresholding, at `strength` times the sum of what is left."""
    levels = np.sort(values)[::-1].cumsum() / (1 / strength + np.arange(1, len(values) + 1))
    return np.maximum(values - levels.max(), 0)


@dataclass(frozen=True)
class SquaredError:
    """One output's squared error: total − 2 loads·u + values·u², for u = w @ vectors by task."""

    values: np.ndarray
    vectors: np.ndarray
    loads: np.ndarray
    total: float

    @classmethod
    def of(cls, problem: IsotropicProblem) -> list[Self]:
        """Each output's. A penalised intercept is a last feature; a free one is profiled out."""
        cells, n = problem.cells, len(problem.variance)
        what = f"Feature learning on {len(cells):,} task(s) × {n:,} features"
        require_memory(40 * len(cells) * cells.width**2, what, 'Reduce them with the "svd" map.')
        scale = np.append(problem.variance**-0.5, np.ones(cells.width - n))
        rows = _equivalent_rows(cells.matrices()) * scale
        if not problem.structure.free_intercept:
            mean = np.insert(cells.mean * scale, n, 1, axis=1)
            mean *= np.sqrt(cells.weight)[:, None]
            rows, n = np.hstack([mean[:, None], np.insert(rows, n, 0, axis=2)]), n + 1
        # Of rows, not of their Gram matrix, where a timestamp would drown the other features.
        left, sizes, right = np.linalg.svd(rows[..., :n], full_matrices=False)
        sizes[sizes < n * np.finfo(float).eps * sizes[:, :1]] = 0
        loads = (rows[..., n:].mT @ left) * sizes[:, None]
        totals, vectors = (rows[..., n:] ** 2).sum(axis=(0, 1)), np.ascontiguousarray(right.mT)
        return [cls(sizes**2, vectors, loads[:, k], total) for k, total in enumerate(totals)]

    def along(self, weights: np.ndarray) -> np.ndarray:
        return (weights[:, None] @ self.vectors)[:, 0]

    def at(self, weights: np.ndarray) -> tuple[float, float]:
        """The residuals' products with themselves and with y."""
        along = self.along(weights)
        with_y = self.total - np.vdot(self.loads, along)
        return float(with_y - np.vdot(self.loads - self.values * along, along)), float(with_y)


def _equivalent_rows(scatter: np.ndarray) -> np.ndarray:
    """For each matrix, as few rows as have it for their cross-products."""
    norms = np.sqrt(np.maximum(np.einsum("tjj->tj", scatter), 0))
    safe = np.where(norms > 0, norms, 1)
    values, vectors = np.linalg.eigh(scatter / (safe[:, :, None] * safe[:, None, :]))
    # Directions that the rows do not span hold rounding error alone.
    values[values < values.shape[1] * np.finfo(float).eps * values[:, -1:]] = 0
    rank = max(1, np.count_nonzero(values, axis=1).max())
    return (vectors * np.sqrt(values)[:, None] * norms[:, :, None])[..., -rank:].mT


class Minimum(NamedTuple):
    weights: np.ndarray
    #: Each task's group.
    groups: np.ndarray
    objective: float
    #: The objective is at most this share above its minimum for these groups.
    gap: float
    iterations: int


class ADMMSolver:
    """ADMM for one output. Each call starts where the last one ended."""

    def __init__(self, errors: SquaredError, norm: Norm, tol: float, max_iter: int) -> None:
        self.errors, self.norm, self.tol, self.max_iter = errors, norm, tol, max_iter
        #: The weights plus the scaled multipliers.
        self._state, self._rho = np.zeros(errors.vectors.shape[:2]), 0.0

    def minimise(self, gamma: float, groups: np.ndarray | None = None) -> Minimum:
        errors, state = self.errors, self._state
        groups = np.zeros(len(state), np.intp) if groups is None else groups
        members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
        rho = self._rho or np.sqrt(gamma * errors.values.mean()) or gamma
        weights = np.empty_like(state)
        for iteration in range(1, self.max_iter + 1):
            for tasks in members:
                weights[tasks] = self.norm.shrink(state[tasks], gamma / rho)
            reflected = 2 * weights - state
            rotated_step = (errors.loads - errors.values * errors.along(reflected)) / (
                errors.values + rho
            )
            step = (errors.vectors @ rotated_step[..., None])[..., 0]
            fitted = reflected + step
            if iteration % CHECK_EVERY and iteration < self.max_iter:
                state += RELAXATION * (fitted - weights)
                continue
            penalty = sum(self.norm.magnitudes(weights[tasks]).sum() ** 2 for tasks in members)
            objective = errors.at(weights)[0] + gamma * penalty
            # The residuals of `fitted`, at their best multiple, are a point of the dual.
            squares, with_y = errors.at(fitted)
            squares += sum(self.norm.magnitudes(rho * step[t]).max() ** 2 for t in members) / gamma
            excess = objective - (with_y**2 / squares if squares > 0 else 0) - 1e-13 * errors.total
            gap = excess / objective if excess > 0 else 0.0
            if gap <= self.tol:
                break
            size, multipliers = np.linalg.norm(weights), np.linalg.norm(state - weights)
            # Steps are longest when the weights and the scaled multipliers are of a size.
            if iteration <= ADAPT_UNTIL and size > 0 and not 1 / 3 < multipliers / size < 4 / 3:
                factor = np.clip(1.5 * multipliers / size, 0.01, 100)
                state[:], rho = weights + (state - weights) / factor, rho * factor
        self._rho = rho
        return Minimum(weights, groups, float(objective), float(gap), iteration)


def in_original_units(problem: IsotropicProblem, solutions: Sequence[Minimum]) -> Coefficients:
    """From each output's solution."""
    n, stacked = len(problem.variance), np.stack([each.weights for each in solutions], axis=1)
    slopes = stacked[..., :n] / np.sqrt(problem.variance)
    if problem.structure.free_intercept:
        mean = problem.cells.mean
        intercepts = mean[:, n:] - np.einsum("tkj,tj->tk", slopes, mean[:, :n])
    else:
        intercepts = stacked[..., n]
    intercepts = intercepts + problem.hierarchy.centre[n:] - slopes @ problem.hierarchy.centre[:n]
    return with_mean_task(slopes, intercepts)


def with_mean_task(slopes: np.ndarray, intercepts: np.ndarray) -> Coefficients:
    """Where there is no shared model, a new task gets the mean of the tasks' models."""
    return Coefficients(*(np.vstack([a, a.mean(axis=0)[None]]) for a in (slopes, intercepts)))
