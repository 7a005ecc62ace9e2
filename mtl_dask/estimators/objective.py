"""The proximal objective, solved from whichever form one pass left the rows in."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mtl_dask.core.threads import serial_blas
from mtl_dask.errors import LimitError
from mtl_dask.model import Coefficients, Uncertainty
from mtl_dask.moments import Moments
from mtl_dask.selection.penalties import validate_penalties
from mtl_dask.selection.wide import WIDEST_MOMENTS
from mtl_dask.solvers.mixed.calibration import calibrate, calibrate_rows
from mtl_dask.solvers.mixed.covariance import Learned, default_shrinkage, learn_covariance
from mtl_dask.solvers.mixed.evidence import choose_penalties
from mtl_dask.solvers.mixed.mixed import MixedProblem, isotropic_factor
from mtl_dask.solvers.mixed.posterior import posterior
from mtl_dask.solvers.mixed.problem import Problem, Structure
from mtl_dask.solvers.mixed.proximal import MomentProblem
from mtl_dask.solvers.mixed.rows import Rows
from mtl_dask.solvers.mixed.shards import Shards
from mtl_dask.solvers.mixed.targets import ClassWeight, moment_problem


class Solution(NamedTuple):
    coefficients: Coefficients
    details: dict[str, Any]
    #: Few callers need these two, so they are left as work to do.
    calibrate: Callable[[], np.ndarray]
    posterior: Callable[[], Uncertainty] | None


@dataclass(frozen=True)
class Objective:
    structure: Structure
    class_weight: ClassWeight
    #: None where a setting is to be chosen from the data.
    nu: float | None
    lam: float | None
    covariance: str
    shrinkage: float | None
    restricted: bool

    @property
    def validates(self) -> bool:
        """Class weights are not precisions, so the likelihood cannot choose their penalties."""
        penalties = (self.nu, self.lam) if self.structure.pooling == "partial" else (self.nu,)
        return self.class_weight is not None and None in penalties

    def from_moments(self, moments: Moments) -> Solution:
        # BLAS's own threads would spin against any other work on the machine.
        with serial_blas():
            problem = moment_problem(moments, self.structure, self.class_weight)
            nu, lam = self._penalties(problem, partial(validate_penalties, moments))
            if self.covariance == "isotropic":
                rho, coefficients, details = self._solve(problem, nu, lam)
                mixed, factor = MixedProblem.of(problem, nu), isotropic_factor(problem, rho)
            else:
                learned = self._learn_covariance(problem, nu, lam)
                mixed, factor, coefficients = learned.problem, learned.factor, learned.coefficients
                details = {"nu": nu, "lam": lam or None} | learned.details()
        fit = mixed, factor, self.structure.pooling
        calibration = partial(calibrate, moments, self.class_weight, *fit, coefficients)
        return Solution(coefficients, details, calibration, partial(posterior, *fit))

    def from_rows(self, rows: Rows, moments: Callable[[], Moments]) -> Solution:
        """In the dual form. Moments are made only once standard errors or the like need them."""
        problem = rows.problem(self.structure, self.class_weight)
        nu, lam = self._penalties(problem, partial(validate_penalties, rows))
        rho, coefficients, details = self._solve(problem, nu, lam)
        fixed = replace(self, nu=nu, lam=lam)
        calibration = partial(_calibration, fixed, moments)
        if rows.X.shape[1] > WIDEST_MOMENTS:
            left_out = partial(problem.left_out_scores, rho, nu)
            calibration = partial(calibrate_rows, rows, self.class_weight, left_out)
        return Solution(coefficients, details, calibration, partial(_posterior, fixed, moments))

    def from_shards(self, shards: Shards) -> Solution:
        """On the workers. What a sample of the tasks can tell is found here, from one shard."""
        problem, sample = shards.problem(self.structure, self.class_weight), shards.sample()
        if self.covariance != "isotropic":
            raise LimitError(
                f"the moments of {problem.n_tasks:,} tasks are spread over the workers, where "
                'only covariance="isotropic" is solved: use that, or fit on one machine'
            )
        # λ is shared among the tasks, so a sample of them takes its part.
        share = len(sample.tasks) / problem.n_tasks

        def validate(structure: Structure, weights: ClassWeight, nu: Any, lam: Any) -> Any:
            nu, found = validate_penalties(sample, structure, weights, nu, lam and lam * share)
            return nu, lam or found / share

        nu, lam = self._penalties(problem, validate)
        _, coefficients, details = self._solve(problem, nu, lam)
        calibration = replace(self, nu=nu, lam=lam * share).from_moments(sample).calibrate
        return Solution(coefficients, details, calibration, None)

    def _penalties(self, problem: Problem, validate: Callable[..., Any]) -> tuple[float, float]:
        """λ is zero where it plays no part."""
        if self.shrinkage == 0:
            # The plain mixed model, which penalises nothing unless asked to.
            return self.nu or np.inf, 0.0
        if self.validates:
            return validate(self.structure, self.class_weight, self.nu, self.lam)
        return choose_penalties(problem, self.nu, self.lam)

    def _solve(
        self, problem: Problem, nu: float, lam: float
    ) -> tuple[float, Coefficients, dict[str, Any]]:
        rho = self.structure.rho(nu, lam, problem.n_tasks)
        details = {"nu": nu, "lam": lam if self.structure.pooling == "partial" else None}
        return rho, problem.solve(rho, [nu])[0], details

    def _learn_covariance(self, problem: MomentProblem, nu: float, lam: float) -> Learned:
        mixed, full = MixedProblem.of(problem, nu), self.covariance == "full"
        target = None
        if lam:
            target = isotropic_factor(problem, self.structure.rho(nu, lam, problem.n_tasks))
        shrinkage = default_shrinkage(mixed, full) if self.shrinkage is None else self.shrinkage
        return learn_covariance(mixed, target, shrinkage, full, self.restricted)


def _posterior(objective: Objective, moments: Callable[[], Moments]) -> Uncertainty:
    find = objective.from_moments(moments()).posterior
    assert find is not None
    return find()


def _calibration(objective: Objective, moments: Callable[[], Moments]) -> np.ndarray:
    return objective.from_moments(moments()).calibrate()
