"""Learn the covariance D = F Fᵀ of the tasks' deviations.

    minimise  −2 log likelihood(D) + κ (log det D + tr(D⁻¹ D₀))

D₀ is the isotropic fit, and κ its weight in tasks. EM takes long strides at first but crawls where
D is nearly singular, so it only finds the scale, and L-BFGS on the factor finishes.
"""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize
from sklearn.exceptions import ConvergenceWarning

from mtl_dask.core.limits import require_memory
from mtl_dask.core.threads import thread_map
from mtl_dask.errors import DataError
from mtl_dask.model import Coefficients
from mtl_dask.solvers.mixed.mixed import Conditioned, MixedProblem, Shared

EM_STEPS, MAX_STEPS = 8, 1000
#: On the gradient, in units in which a task adds about one to the curvature: what is aimed
#: for, and what is good enough when steps run out in the flat valleys of a singular D.
TOLERANCE, ACCEPTABLE = 1e-7, 1e-4


class Learned(NamedTuple):
    #: The problem in the coordinates that the factor refers to.
    problem: MixedProblem
    factor: np.ndarray
    coefficients: Coefficients
    log_likelihood: float
    #: Each output's σ².
    noise: np.ndarray
    converged: bool

    def details(self) -> dict[str, Any]:
        """For the model. Each output's covariance is in original units, the intercept last."""
        problem = self.problem
        root = np.zeros((problem.n_features + 1, len(self.factor)))
        root[problem.own] = self.factor[:-1]
        root[-1] = np.append(problem.lean(self.factor), self.factor[-1, -1])
        return {
            "task_covariance": self.noise[:, None, None] * (root @ root.T),
            "noise_variance": self.noise,
            "log_likelihood": self.log_likelihood,
            "converged": self.converged,
        }


class Likelihood:
    """−2 log likelihood with σ² at its best. The restricted one integrates θ₀ out."""

    def __init__(self, problem: MixedProblem, restricted: bool) -> None:
        cells = problem.cells
        require_memory(
            32 * len(cells) * (cells.width + 1) ** 2,
            f"Learning the covariance of {problem.n_features:,} features in {len(cells):,} tasks",
            'Use covariance="isotropic", or fewer features.',
        )
        self.problem, self.restricted = problem, restricted
        self.freedom = problem.freedom if restricted else problem.observations
        self._batches = [problem.tasks(cells[batch]) for batch in problem.batches()]

    def condition(self, factor: np.ndarray) -> tuple[list[Conditioned], Shared]:
        work = partial(Conditioned, own=self.problem.own, factor=factor)
        parts = thread_map(work, self._batches)
        return parts, self.problem.shared(np.sum([part.normal for part in parts], axis=0))

    def deviance(self, parts: list[Conditioned], shared: Shared) -> float:
        """The mean over outputs."""
        noise = shared.squares / self.freedom
        deviance = self.freedom * (1 + np.log(2 * np.pi * noise).mean())
        deviance -= self.problem.observations * np.log(self.problem.row_weight)
        deviance += sum(part.log_determinant for part in parts)
        return float(deviance + self.restricted * shared.log_determinant)

    def __call__(self, factor: np.ndarray) -> tuple[float, np.ndarray]:
        """The deviance, and its gradient with respect to D."""
        parts, shared = self.condition(factor)
        errors = shared.residual * np.sqrt(self.freedom / shared.squares / len(shared.squares))
        if self.restricted:
            errors = np.hstack([errors, shared.root])
        gradients = thread_map(partial(_gradient, errors=errors), parts)
        return self.deviance(parts, shared), np.sum(gradients, axis=0)


def _gradient(part: Conditioned, errors: np.ndarray) -> np.ndarray:
    """Σₜ Zᵀ Σ⁻¹ Z − (Zᵀ Σ⁻¹ E)(Zᵀ Σ⁻¹ E)ᵀ, with Σ a task's row covariance and E its errors."""
    tasks, own = part.tasks, part.own
    own_loads = part.loads.take(own, axis=2)
    rows = np.ones((len(tasks.weight), len(own) + 1))
    rows[:, :-1] = tasks.own_mean - np.einsum("ti,tij->tj", part.pull, own_loads)
    weighted = part.gain[:, None] * rows
    scores = weighted[:, None, :] * (part.rows @ errors)[:, :, None]
    left = tasks.own_scatter - own_loads.swapaxes(1, 2) @ part.within
    scores[:, :, :-1] += (left @ errors).swapaxes(1, 2)
    scores = scores.reshape(-1, len(own) + 1)
    gradient = weighted.T @ rows - scores.T @ scores
    gradient[:-1, :-1] += (tasks.total_scatter - part.explained)[np.ix_(own, own)]
    return gradient


def default_shrinkage(problem: MixedProblem, full: bool) -> float:
    """A full covariance needs as many tasks as it has rows; a variance needs only a few."""
    return len(problem.own) + 2.0 if full else 3.0


def learn_covariance(
    problem: MixedProblem, target: np.ndarray | None, shrinkage: float, full: bool, restricted: bool
) -> Learned:
    """`target` is the factor of D₀, and None when there is no shrinkage."""
    if problem.freedom <= 0:
        raise DataError(
            f"{problem.observations:g} sample(s) are too few to learn a covariance beside "
            f"{problem.observations - problem.freedom:g} unpenalised coefficient(s)"
        )
    if target is None and full:
        # The fit does not depend on the coordinates, so take those that are best conditioned.
        problem = replace(problem, own_shift=problem.shift[problem.own])
    likelihood, count = Likelihood(problem, restricted), len(problem.cells) + shrinkage

    def objective(factor: np.ndarray) -> tuple[float, np.ndarray]:
        """Its value per task, and Fᵀ (its gradient in D), half its gradient in Fᵀ."""
        value, gradient = likelihood(factor)
        slope = factor.T @ gradient
        if target is not None:
            inverse = scipy.linalg.lapack.dtrtri(factor, lower=True)[0]
            ratio = inverse @ target
            value += shrinkage * (2 * np.log(np.abs(np.diag(factor))).sum() + (ratio**2).sum())
            slope += shrinkage * (inverse - ratio @ (ratio.T @ inverse))
        return value / count, slope / count

    start = _unit_factor(problem) if target is None else target
    identity = np.eye(len(start))
    free = np.tri(len(start), dtype=bool) if full else np.eye(len(start), dtype=bool)
    for _ in range(EM_STEPS):
        step = np.where(free, objective(start)[1] @ start, 0)
        # Only the lower triangle is read. A perfect fit can leave rounding error alone.
        values, vectors = np.linalg.eigh(identity - step)
        start = start @ np.linalg.cholesky(vectors * np.maximum(values, 1e-6) @ vectors.T)
        if np.abs(step).max() < 0.01:
            break

    def factor_at(position: np.ndarray) -> np.ndarray:
        """Relative to EM's result. Under shrinkage D is regular, so the diagonal is positive."""
        relative = np.zeros_like(start)
        relative[free] = position
        diagonal = np.diag(relative)
        np.fill_diagonal(relative, 1 + diagonal if target is None else _positive(diagonal))
        return start @ relative

    def relative_objective(position: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = objective(factor_at(position))
        gradient = 2 * (slope @ start).T
        if target is not None:
            diagonal = position[identity[free] == 1]
            gradient[np.diag_indices_from(gradient)] *= _positive(diagonal) / np.hypot(1, diagonal)
        return value, gradient[free]

    result = scipy.optimize.minimize(
        relative_objective,
        np.zeros(free.sum()),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": MAX_STEPS, "maxcor": 30, "gtol": TOLERANCE, "ftol": 1e-15},
    )
    remaining = np.abs(result.jac).max()
    # It also stops when rounding hides further gains, which is as far as anything can go.
    if not (converged := result.status != 1 or remaining < ACCEPTABLE):
        message = (
            f"the covariance did not converge in {result.nit} steps: "
            f"its gradient is still {remaining:.1e}. Raise `shrinkage`."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    factor = factor_at(result.x)
    parts, shared = likelihood.condition(factor)
    return Learned(
        problem,
        factor,
        problem.coefficients(factor, parts, shared),
        -likelihood.deviance(parts, shared) * len(shared.squares) / 2,
        shared.squares / likelihood.freedom,
        bool(converged),
    )


def _positive(values: np.ndarray) -> np.ndarray:
    """Like exp near zero, but a long trial step cannot overflow it."""
    return np.exp(np.arcsinh(values))


def _unit_factor(problem: MixedProblem) -> np.ndarray:
    """Each coefficient's deviation moves a prediction about as much as the noise does."""
    pooled = problem.cells.pooled()
    squares = pooled.squares()[0, problem.own] / pooled.weight[0]
    squares += (pooled.mean[0, problem.own] + problem.own_shift) ** 2
    squares = np.append(np.where(squares > 0, squares, 1.0), 1.0)
    return np.diag((squares * problem.row_weight) ** -0.5)
