"""The proximal objective in its dual form, for rows that are fewer than their features.

With K = ZZᵀ, the rows' multipliers solve (C⁻¹ + νK + (K + 1)/ρ within each task) α = y − b₀.
Then w₀ = ν Zᵀα, and task t deviates by Zₜᵀαₜ/ρ in its slopes and by Σαₜ/ρ in its intercept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
from scipy.linalg import cho_solve, cholesky, solve_triangular

from mtl_dask.core.matrices import less_row
from mtl_dask.model import Coefficients
from mtl_dask.moments.sparse import filled_columns
from mtl_dask.solvers.mixed.marginal import Marginal
from mtl_dask.solvers.mixed.problem import Structure
from mtl_dask.solvers.mixed.standardization import Standardization


class DualFeatures(NamedTuple):
    """The features in the objective's coordinates: Z = matrix − shift = (X − centre) / scale."""

    matrix: Any
    #: Zero unless the matrix is sparse, where centring would fill it.
    shift: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    #: The typical variance of a column of Z.
    variance: float

    @classmethod
    def of(cls, X: Any, weight: np.ndarray, standardize: bool) -> "DualFeatures":
        share, X = weight / weight.sum(), X.astype(np.float64, copy=False)
        if sp.issparse(X):
            origin, filled = np.zeros(X.shape[1]), filled_columns(X)
            origin[filled] = share @ X[:, filled]
        else:
            origin = share @ X
        Z = less_row(X, origin)
        mean = share @ Z
        squares = share @ Z**2 if sp.issparse(Z) else np.einsum("i,ij,ij->j", share, Z, Z)
        deviation = np.sqrt(np.maximum(squares - mean**2, 0))
        variance = Standardization.from_deviation(origin, mean, deviation).variance
        if not standardize:
            zeros = np.zeros(len(mean))
            return cls(X, zeros, zeros, zeros + 1, float(np.exp(np.log(variance).mean())))
        scale = np.sqrt(variance)
        Z = sp.csr_array(Z * (1 / scale)) if sp.issparse(Z) else np.divide(Z, scale, out=Z)
        return cls(Z, mean / scale, origin + mean, scale, 1.0)

    def gram(self, columns: Any = slice(None)) -> np.ndarray:
        matrix, shift = self.matrix[:, columns], self.shift[columns]
        products, shifted = matrix @ matrix.T, matrix @ shift - shift @ shift / 2
        return (
            (products.toarray() if sp.issparse(products) else products) - shifted - shifted[:, None]
        )

    def combine(self, multipliers: np.ndarray, rows: slice) -> np.ndarray:
        """(outputs, features): the sum of some rows, each times its multiplier."""
        return multipliers.T @ self.matrix[rows] - np.outer(multipliers.sum(axis=0), self.shift)


class _System:
    """Generalised least squares under one covariance, with or without a free intercept."""

    def __init__(self, covariance: np.ndarray, free_intercept: bool) -> None:
        # Rounding must not make a positive definite matrix fail to factorise.
        covariance.flat[:: len(covariance) + 1] *= 1 + len(covariance) * np.finfo(float).eps
        self.factor = cholesky(covariance.T, lower=True, overwrite_a=True, check_finite=False)
        self.log_determinant = 2 * np.log(self.factor.diagonal()).sum()
        self.ones = np.zeros(len(covariance))
        if free_intercept:
            whitened = solve_triangular(self.factor, self.ones + 1, lower=True, check_finite=False)
            self.ones = whitened / np.linalg.norm(whitened)
            self.log_determinant += np.log(whitened @ whitened)

    def whiten(self, columns: np.ndarray) -> np.ndarray:
        """In coordinates where the covariance is the identity and the intercept plays no part."""
        whitened = solve_triangular(self.factor, columns, lower=True, check_finite=False)
        return whitened - np.outer(self.ones, self.ones @ whitened)

    def solve(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The multipliers and the intercepts."""
        sides = np.column_stack([targets, np.ones(len(targets))])
        solved = cho_solve((self.factor, True), sides, check_finite=False)
        intercept = solved[:, :-1].sum(axis=0) / solved[:, -1].sum() * self.ones.any()
        return solved[:, :-1] - solved[:, -1:] * intercept, intercept


@dataclass(frozen=True)
class DualProblem:
    features: DualFeatures
    targets: np.ndarray
    weight: np.ndarray
    #: Rows are sorted by task; task t has those from bounds[t] to bounds[t + 1].
    bounds: np.ndarray
    structure: Structure
    observations: float

    @property
    def n_tasks(self) -> int:
        return len(self.bounds) - 1

    @property
    def unit(self) -> float:
        return float(self.weight.sum() / self.observations * self.features.variance)

    def sample(self) -> Self:
        return self

    def marginal(self, rho: float) -> Marginal:
        systems = self._systems(rho, 0.0)
        errors = np.vstack([system.whiten(self._centred_targets[rows]) for rows, system in systems])
        log_determinant = sum(system.log_determinant for _, system in systems)
        residual_dof = self.observations - self.structure.free_intercept * len(systems)
        unshared = Marginal((errors**2).sum(axis=0), log_determinant, residual_dof)
        if self.structure.pooling != "partial":
            return unshared
        whiten = systems[0][1].whiten
        return unshared.with_shared(whiten(whiten(self._gram).T), errors, dual=True)

    def solve(self, rho: float, nus: Sequence[float]) -> list[Coefficients]:
        if self.structure.pooling == "partial":
            return [self._in_original_units(self._joint(rho, nu)) for nu in nus]
        pooled = self._separate(slice(None), rho)
        separate = self.structure.pooling == "none"
        tasks = [self._separate(rows, rho) if separate else pooled for rows in self._tasks]
        return [self._in_original_units([*tasks, pooled])] * len(nus)

    def left_out_scores(self, rho: float, nu: float) -> np.ndarray:
        """(rows, outputs): what each row would score in a fit without it."""
        scores = self.targets.copy()
        for rows, system in self._systems(rho, nu):
            whitening = system.whiten(np.eye(len(system.ones)))
            precision = (whitening**2).sum(axis=0)[:, None]
            alpha, _ = system.solve(self._centred_targets[rows])
            # A task's only row has no fit without it, and scores zero.
            scores[rows] -= np.divide(
                alpha, precision, out=scores[rows].copy(), where=precision > 1e-24
            )
        return scores

    def _systems(self, rho: float, nu: float) -> list[tuple[slice, _System]]:
        """The groups of rows that are solved together."""
        if self.structure.pooling == "partial":
            return [
                (slice(None), _System(self._covariance(rho, nu), self.structure.free_intercept))
            ]
        groups = self._tasks if self.structure.pooling == "none" else [slice(None)]
        return [(rows, self._separate_system(rows, rho)) for rows in groups]

    @property
    def _tasks(self) -> list[slice]:
        return [slice(start, stop) for start, stop in pairwise(self.bounds)]

    @cached_property
    def _gram(self) -> np.ndarray:
        return self.features.gram()

    @cached_property
    def _own_gram(self) -> np.ndarray:
        shared_only = list(self.structure.shared_only)
        return self._gram - self.features.gram(shared_only) if shared_only else self._gram

    @property
    def _target_centre(self) -> np.ndarray:
        return np.average(self.targets, 0, self.weight) * self.structure.free_intercept

    @property
    def _centred_targets(self) -> np.ndarray:
        return self.targets - self._target_centre

    def _covariance(self, rho: float, nu: float) -> np.ndarray:
        covariance = nu * self._gram
        covariance.flat[:: len(covariance) + 1] += 1 / self.weight
        for rows in self._tasks:
            covariance[rows, rows] += (self._own_gram[rows, rows] + 1) / rho
        return covariance

    def _separate_system(self, rows: slice, rho: float) -> _System:
        free = self.structure.free_intercept
        return _System(
            (self._gram[rows, rows] + (not free)) / rho + np.diag(1 / self.weight[rows]), free
        )

    def _separate(self, rows: slice, rho: float) -> tuple[np.ndarray, np.ndarray]:
        alpha, intercept = self._separate_system(rows, rho).solve(self._centred_targets[rows])
        penalised = alpha.sum(axis=0) / rho * (not self.structure.free_intercept)
        return self.features.combine(alpha, rows) / rho, intercept + penalised

    def _joint(self, rho: float, nu: float) -> list[tuple[np.ndarray, np.ndarray]]:
        ((_, system),) = self._systems(rho, nu)
        alpha, intercept = system.solve(self._centred_targets)
        sums = [self.features.combine(alpha[rows], rows) for rows in self._tasks]
        shared, own = nu * np.sum(sums, axis=0), np.full(len(self.features.scale), 1 / rho)
        own[list(self.structure.shared_only)] = 0
        tasks = [
            (shared + own * total, intercept + alpha[rows].sum(axis=0) / rho)
            for total, rows in zip(sums, self._tasks, strict=True)
        ]
        return [*tasks, (shared, intercept)]

    def _in_original_units(self, models: list[tuple[np.ndarray, np.ndarray]]) -> Coefficients:
        slopes, intercepts = map(np.array, zip(*models, strict=True))
        slopes /= self.features.scale
        return Coefficients(
            slopes, intercepts + self._target_centre - slopes @ self.features.centre
        )
