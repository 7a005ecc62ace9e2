"""The proximal objective as terms of the one fit, with its penalties as given or as chosen."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mtl_dask.core.threads import serial_blas
from mtl_dask.estimators.term_settings import without_references
from mtl_dask.features import Encoder
from mtl_dask.model import Coefficients, Uncertainty
from mtl_dask.model.terms import INTERCEPT
from mtl_dask.moments.statistics import Statistics
from mtl_dask.selection.held_out import Folded, FoldedStatistics
from mtl_dask.selection.penalties import validate_penalties
from mtl_dask.selection.wide import WIDEST_MOMENTS, FoldedRows
from mtl_dask.solvers.mixed.calibration import calibrate_rows, calibrator
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.fit import fit
from mtl_dask.solvers.mixed.isotropic import IsotropicProblem
from mtl_dask.solvers.mixed.isotropic_likelihood import choose_penalties
from mtl_dask.solvers.mixed.posterior import joined
from mtl_dask.solvers.mixed.problem import Problem, Structure
from mtl_dask.solvers.mixed.rows import Rows
from mtl_dask.solvers.mixed.solution import Solution
from mtl_dask.solvers.mixed.standardization import Standardization
from mtl_dask.solvers.mixed.targets import ClassWeight, regression_statistics
from mtl_dask.solvers.mixed.terms import FLAT, SHARED, Term, Terms, source_columns

#: In tasks. With less, the default is worse than the isotropic model on a few small tasks.
SHRINKAGE = 15.0


class Fitted(NamedTuple):
    coefficients: Coefficients
    nu: float
    lam: float | None
    #: Few callers need these two, so they are left as work to do.
    calibrate: Callable[[], np.ndarray]
    uncertainty: Callable[[], Uncertainty]
    #: None after the dual form, or separate or pooled models.
    solution: Solution | None = None


@dataclass(frozen=True)
class Objective:
    encoder: Encoder
    structure: Structure
    class_weight: ClassWeight
    #: None where a setting is to be chosen from the data.
    nu: float | None
    lam: float | None
    covariance: str
    shrinkage: float | None
    restricted: bool
    task_noise: bool

    @property
    def validates(self) -> bool:
        """Class weights are not precisions, so the likelihood cannot choose their penalties."""
        penalties = (self.nu, self.lam) if self.structure.pooling == "partial" else (self.nu,)
        return self.class_weight is not None and None in penalties

    def fit(self, statistics: Statistics, design: Design) -> Fitted:
        """`design` has the groups' nesting, and the rows if further passes may read them."""
        # BLAS's own threads would spin against any other work on the machine.
        with serial_blas():
            standardization = Standardization.of(statistics.pooled)
            targets = regression_statistics(statistics, self.class_weight)
            nu, lam = self.nu, self.lam
            if self.covariance == "isotropic" or lam:
                problem = partial(
                    IsotropicProblem.of_targets, targets, standardization, self.structure
                )
                folded = FoldedStatistics(self.structure, self.class_weight, statistics)
                nu, lam = self._penalties(problem, folded)
            solve = partial(fit, standardization=standardization)
            if self.structure.pooling == "partial":
                tasks = len(statistics.counts.tasks)
                terms = self._terms(design, nu, lam and lam / tasks, standardization)
                known = targets if design.chains[0][0] == design.task else None
                fitted = self._together(solve(terms, replace(design, statistics=known)), nu, lam)
            else:
                assert nu is not None
                fitted = self._apart(solve, targets, nu)
        found = fitted.coefficients, fitted.uncertainty, fitted.solution
        calibration = calibrator(statistics, self.class_weight, *found, design)
        return fitted._replace(calibrate=calibration)

    def fit_dual(self, rows: Rows, by_moments: Callable[["Objective"], Fitted]) -> Fitted:
        """Moments are made only once standard errors or the like need them."""
        problem = rows.problem(self.structure, self.class_weight)
        nu, lam = self._penalties(
            lambda: problem, FoldedRows(self.structure, self.class_weight, rows)
        )
        rho = self.structure.rho(nu, lam, problem.n_tasks)
        again = partial(by_moments, replace(self, nu=nu, lam=lam, covariance="isotropic"))
        calibration: Callable[[], np.ndarray] = partial(_part_of, again, "calibrate")
        if rows.X.shape[1] > WIDEST_MOMENTS:
            left_out = partial(problem.left_out_scores, rho, nu)
            calibration = partial(calibrate_rows, rows, self.class_weight, left_out)
        (coefficients,) = problem.solve(rho, [nu])
        return Fitted(
            coefficients, nu, lam or None, calibration, partial(_part_of, again, "uncertainty")
        )

    def _penalties(self, problem: Callable[[], Problem], folded: Folded) -> tuple[float, float]:
        """λ is zero where it plays no part."""
        is_partial = self.structure.pooling == "partial"
        if self.nu and (self.lam or not is_partial):
            return self.nu, self.lam if self.lam and is_partial else 0.0
        if self.validates:
            return validate_penalties(folded, problem(), self.nu, self.lam)
        return choose_penalties(problem(), self.nu, self.lam if is_partial else None)

    def _terms(
        self,
        design: Design,
        nu: float | None,
        precision: float | None,
        standardization: Standardization,
    ) -> Terms:
        """`precision` is λ/T: that of the tasks' deviations, relative to the shared slopes'."""
        n, structure = len(self.encoder.names), self.structure
        scaling: Any = "column" if structure.standardize else "none"
        groups = (design.task, *(g for chain in design.chains for g in chain if g != design.task))
        own = tuple(j for j in range(n + 1) if j not in structure.shared_only)
        full = self.covariance == "full"
        shrinkage = self.shrinkage
        if shrinkage is None:
            shrinkage = len(own) + 1.0 if full else SHRINKAGE
        shared_variance = nu or (None if shrinkage else np.inf)
        terms = [Term(SHARED, "slopes", tuple(range(n)), shared_variance, scaling=scaling)]
        if shared_variance == np.inf and structure.free_intercept:
            terms = [without_references(terms[0], self.encoder)]
        target = None
        if precision and nu:
            scales = standardization.variance ** (-1.0 if structure.standardize else 0.0)
            target = np.append(scales, 1.0) * nu / precision
        for group in groups:
            if self.covariance == "isotropic":
                variance = nu / precision if nu and precision and group == design.task else None
                terms.append(Term(group, "coefficients", own, variance, scaling=scaling))
            else:
                terms += self._learned_terms(group, by_source=self.covariance == "auto")
        return Terms(
            n,
            groups,
            tuple(terms),
            # An unshrunk full covariance is the same about any centre, so takes the most accurate.
            structure.standardize or (full and not shrinkage),
            structure.free_intercept,
            shrinkage,
            self.restricted,
            self.task_noise,
            full,
            target,
        )

    def _learned_terms(self, group: str, by_source: bool) -> Iterator[Term]:
        names, shared_only = self.encoder.names, set(self.structure.shared_only)
        sources = (
            source_columns(self.encoder.origins)
            if by_source
            else {name: (j,) for j, name in enumerate(names)}
        )
        for name, columns in sources.items():
            if not shared_only.issuperset(columns):
                yield Term(group, name, columns, pool="slopes")
        yield Term(group, INTERCEPT, (len(names),))

    def _together(self, solution: Solution, nu: float | None, lam: float | None) -> Fitted:
        """A learned covariance reports the λ of its mean variance."""
        n, task = len(self.encoder.names), solution.predictor.task
        nu = nu or solution.terms[0].variance or float(solution.variances[0, 0])
        own = solution.variances[[term.group == task for term in solution.terms], 0]
        if not lam and np.isfinite(nu):
            lam = len(solution.predictor.effects[task].labels) * nu / float(own.mean())
        uncertainty = partial(solution.uncertainty, n)
        return Fitted(solution.task_coefficients(n), nu, lam, np.zeros, uncertainty, solution)  # type: ignore[arg-type]

    def _apart(self, solve: Callable[..., Solution], targets: Statistics, nu: float) -> Fitted:
        """One model of all rows, for new tasks, and unless pooling is full one for each task.

        They share only the features for which the tasks' moments have no room.
        """
        n, structure, pooled = len(self.encoder.names), self.structure, targets.pooled
        scaling: Any = "column" if structure.standardize else "none"
        random = tuple(pooled.order[len(pooled.shared_only) :])
        terms = (
            Term(SHARED, "slopes", pooled.shared_only, nu, scaling=scaling),
            Term("task", "slopes", random, nu, scaling=scaling),
            Term("task", INTERCEPT, (n,), FLAT if structure.free_intercept else nu),
        )
        model = Terms(
            n,
            ("task",),
            terms,
            structure.standardize,
            False,
            centres_freely=structure.free_intercept,
        )
        parts = [Statistics.whole(pooled)] + ([targets] if structure.pooling == "none" else [])
        solutions = [solve(model, Design(None, "task", (("task",),), each)) for each in parts]
        first, *others = (each.task_coefficients(n).of_tasks(slice(-1)) for each in solutions)
        if others:
            coefficients = Coefficients(*map(np.concatenate, zip(*others, first, strict=True)))
        else:
            coefficients = first.of_tasks(np.zeros(len(targets.counts.tasks) + 1, np.intp))
        return Fitted(coefficients, nu, None, np.zeros, partial(_uncertainty_apart, solutions, n))  # type: ignore[arg-type]


def _uncertainty_apart(solutions: list[Solution], features: int) -> Uncertainty:
    both = joined(*(each.uncertainty(features).of_rows(slice(-1)) for each in solutions[::-1]))
    deviations = np.nan if len(solutions) > 1 else 0.0
    return replace(both, deviation_variances=np.full_like(both.variances, deviations))


def _part_of(fit_again: Callable[[], Fitted], name: str) -> Any:
    return getattr(fit_again(), name)()
