"""The multi-task proximal SVM and SVR as published: one variance for all of a task's coefficients.

    minimise  ½‖w₀‖²/ν + ½ Σₜ Σᵢ cᵢ (yᵢ − zᵢ·θₜ)² + (ρ/2) Σₜ ‖θₜ − θ₀‖²,    ρ = λ/(Tν)

Given ρ, one elimination of the tasks serves every ν. Choosing the penalties, by likelihood or by
validation, relies on that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from mtl_dask.model import Coefficients
from mtl_dask.moments import Cells, Moments
from mtl_dask.moments.statistics import Statistics
from mtl_dask.solvers.mixed.elimination import Prior
from mtl_dask.solvers.mixed.factorization import Factorization
from mtl_dask.solvers.mixed.hierarchy import Hierarchy
from mtl_dask.solvers.mixed.marginal import Marginal
from mtl_dask.solvers.mixed.problem import Structure
from mtl_dask.solvers.mixed.standardization import Standardization
from mtl_dask.solvers.mixed.targets import ClassWeight, regression_statistics
from mtl_dask.solvers.mixed.terms import ABSENT, FLAT

#: A sample of the tasks has about this many matrix entries.
SAMPLE_ENTRIES = 2**18


@dataclass(frozen=True)
class IsotropicProblem:
    hierarchy: Hierarchy
    #: The same rows as one task, where that is a model or the fallback for a new task.
    pooled: Hierarchy | None
    n_tasks: int
    #: The factor on each slope's penalty: the feature's variance, when standardising.
    variance: np.ndarray
    structure: Structure
    unit: float

    @classmethod
    def of(
        cls, moments: Statistics | Moments, structure: Structure, class_weight: ClassWeight = None
    ) -> Self:
        statistics = Statistics.whole(moments) if isinstance(moments, Moments) else moments
        standardization = Standardization.of(statistics.pooled)
        return cls.of_targets(
            regression_statistics(statistics, class_weight), standardization, structure
        )

    @classmethod
    def of_targets(
        cls, statistics: Statistics, standardization: Standardization, structure: Structure
    ) -> Self:
        """From one cell with targets for each task."""
        coordinates = ["task"], standardization, structure.standardize, structure.free_intercept
        hierarchy, pooled = Hierarchy.of(statistics, *coordinates), None
        tasks = int(hierarchy.bounds[-1])
        if structure.pooling != "partial":
            pooled = Hierarchy.of(Statistics.whole(statistics.pooled), *coordinates)
            hierarchy = pooled if structure.pooling == "full" else hierarchy
        variance = standardization.variance**structure.standardize
        unit = hierarchy.row_weight * np.exp(np.mean(np.log(standardization.variance / variance)))
        return cls(hierarchy, pooled, tasks, variance, structure, unit)

    @property
    def observations(self) -> float:
        return self.hierarchy.observations

    @cached_property
    def cells(self) -> Cells:
        """Those of a problem that is in this process, in the order of `hierarchy.order`."""
        (cells,) = self.hierarchy.cells.gathered()
        return cells

    def sample(self) -> Self:
        """Evenly spaced tasks, few enough that a solve is quick."""
        hierarchy = self.hierarchy
        step = hierarchy.bounds[-1] // max(16, SAMPLE_ENTRIES // hierarchy.total.width**2)
        if step < 2 or len(hierarchy.omitted_scatter):
            return self
        sample = hierarchy.sample(step)
        return replace(self, hierarchy=sample, n_tasks=int(sample.bounds[-1]))

    def marginal(self, rho: float) -> Marginal:
        factorization, n = self._factorize(self.hierarchy, rho), len(self.variance)
        free, log_determinant = self.structure.free_intercept, factorization.log_determinant
        if self.structure.pooling != "partial":
            shared = factorization.shared(self._shared_variances(1 / rho), False)
            dof = self.observations - free * self.hierarchy.bounds[-1]
            return Marginal(shared.squares, log_determinant + shared.log_determinant, dof)
        scatter, mean = factorization.scatter, factorization.mean
        if free:
            log_determinant += np.log(factorization.weight)
        else:
            scatter = scatter + factorization.weight * np.outer(mean, mean)
        scale = self.variance[self.hierarchy.order] ** -0.5
        scaled = scale[:, None] * scatter[:n]
        unshared = Marginal(
            scatter.diagonal()[n:].copy(), log_determinant, self.observations - free
        )
        return unshared.with_shared(scaled[:, :n] * scale, scaled[:, n:])

    def solve(self, rho: float, nus: Sequence[float]) -> list[Coefficients]:
        """The solution for each ν."""
        if self.pooled is None:
            return self._solve(self.hierarchy, rho, nus)
        pooled = self._solve(self.pooled, rho, [1 / rho])[0].of_tasks(slice(1))
        if self.structure.pooling == "full":
            return [pooled.of_tasks(np.zeros(self.n_tasks + 1, np.intp))] * len(nus)
        separate = self._solve(self.hierarchy, rho, [1 / rho])[0].of_tasks(slice(-1))
        return [Coefficients(*map(np.concatenate, zip(separate, pooled, strict=True)))] * len(nus)

    def _factorize(self, hierarchy: Hierarchy, rho: float) -> Factorization:
        structure, slopes = self.structure, 1 / (rho * self.variance)
        if structure.pooling == "partial":
            slopes[list(structure.shared_only)] = ABSENT
        free = structure.free_intercept and structure.pooling != "partial"
        variances = np.append(slopes, FLAT if free else 1 / rho)
        return Factorization(hierarchy, [Prior(variances[hierarchy.random_columns])])

    def _shared_variances(self, nu: float) -> np.ndarray:
        """Separate models share only the features for which their moments have no room."""
        variances = nu / self.variance
        if self.structure.pooling != "partial":
            variances[self.hierarchy.random_columns[:-1]] = ABSENT
        return variances

    def _solve(self, hierarchy: Hierarchy, rho: float, nus: Sequence[float]) -> list[Coefficients]:
        factorization, n = self._factorize(hierarchy, rho), len(self.variance)
        free = self.structure.free_intercept and self.pooled is None
        shared = [factorization.shared(self._shared_variances(nu), free).coefficients for nu in nus]
        (own,) = factorization.deviations(np.hstack(shared))
        total = np.tile(np.hstack(shared), (len(own) + 1, 1, 1))
        total[:-1, hierarchy.n_shared_only :] += own[np.argsort(hierarchy.groupings[0].labels)]
        total = total.mT.take(np.argsort(hierarchy.columns), axis=2)
        centre = hierarchy.centre
        return [
            Coefficients(each[..., :n], each[..., n] + centre[n:] - each[..., :n] @ centre[:n])
            for each in np.split(total, len(nus), axis=1)
        ]
