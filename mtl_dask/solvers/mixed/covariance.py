"""Learn the full covariance D = F Fᵀ of the tasks' deviations.

    minimise  −2 log likelihood(D) + κ (log det D + tr(D⁻¹ D₀))

D₀ is diagonal, and κ its weight in tasks. EM takes long strides at first but crawls where D is
nearly singular, so it only finds the scale, and L-BFGS on the factor finishes.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import scipy.linalg
import scipy.optimize

from mtl_dask.solvers.mixed.factorization import Deviations
from mtl_dask.solvers.mixed.system import Factorized, Priors, System
from mtl_dask.solvers.mixed.terms import ABSENT

EM_STEPS, MAX_STEPS = 8, 1000
#: On the gradient, in units in which a task adds about one to the curvature: what is aimed
#: for, and what is good enough when steps run out in the flat valleys of a singular D.
TOLERANCE, ACCEPTABLE = 1e-7, 1e-4


def learn_covariance(
    system: System, diagonal: Priors, start: np.ndarray, shrinkage: float, dof: float
) -> tuple[Priors, bool]:
    """From the diagonal fit, a factor to start at, and D₀ = `start` if there is any shrinkage.

    `start` covers the task's coefficients that vary. Returns whether it converged, too.
    """
    hierarchy = system.main
    count, target = hierarchy.bounds[-1] + shrinkage, start
    varying = np.flatnonzero(
        diagonal.variances[system.terms.groups[0]][hierarchy.random_columns] > ABSENT
    )
    priors_at = partial(_priors, system, diagonal, varying)

    def objective(factor: np.ndarray) -> tuple[float, np.ndarray]:
        """Its value per task, and Fᵀ (its gradient in D), half its gradient in Fᵀ."""
        priors = priors_at(factor)
        factorized = system.factorize(priors)
        value = deviance(factorized, dof, system.terms.restricted)
        slope = factor.T @ _gradient(factorized, dof, system.terms.restricted, varying)
        if shrinkage:
            inverse = scipy.linalg.lapack.dtrtri(factor, lower=True)[0]
            ratio = inverse @ target
            value += shrinkage * (2 * np.log(np.abs(np.diag(factor))).sum() + (ratio**2).sum())
            slope += shrinkage * (inverse - ratio @ (ratio.T @ inverse))
        return value / count, slope / count

    identity, free = np.eye(len(start)), np.tri(len(start), dtype=bool)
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
        np.fill_diagonal(relative, _positive(diagonal) if shrinkage else 1 + diagonal)
        return start @ relative

    def relative_objective(position: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = objective(factor_at(position))
        gradient = 2 * (slope @ start).T
        if shrinkage:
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
    # It also stops when rounding hides further gains, which is as far as anything can go.
    converged = result.status != 1 or np.abs(result.jac).max() < ACCEPTABLE
    return priors_at(factor_at(result.x)), bool(converged)


def deviance(factorized: Factorized, dof: float, restricted: bool) -> float:
    """−2 log likelihood with σ² at its best, as a mean over the outputs, for rows of weight one."""
    factorization, shared, _ = factorized
    value = dof * (1 + np.log(2 * np.pi * shared.squares / dof).mean())
    if (precision := factorization.priors[0].precision) is not None:
        value -= factorization.hierarchy.groupings[0].observations @ np.log(precision)
    return float(value + factorization.log_determinant + restricted * shared.log_determinant)


def _priors(system: System, diagonal: Priors, varying: np.ndarray, factor: np.ndarray) -> Priors:
    """Independent coefficients along the principal axes of the slopes, and what is left of the
    intercept. Unlike the factor, that rotation can be inverted however singular D is."""
    hierarchy, task = system.main, system.terms.groups[0]
    slopes, columns = varying[:-1], hierarchy.random_columns
    scale = np.sqrt(system.standardization.variance[columns[slopes]])[:, None]
    axes, lengths, turn = np.linalg.svd(scale * factor[:-1, :-1])
    lengths = np.maximum(
        lengths, 1e-7 * max(lengths.max(initial=0), np.abs(factor[-1]).max(), 1e-20)
    )
    rotation, variances = np.eye(len(columns)), diagonal.variances[task].copy()
    rotation[np.ix_(slopes, slopes)] = axes / scale
    rotation[-1, slopes] = turn @ factor[-1, :-1] / lengths
    variances[columns[varying]] = np.maximum(np.append(lengths, factor[-1, -1]) ** 2, 10 * ABSENT)
    return replace(diagonal, variances={**diagonal.variances, task: variances}, rotation=rotation)


def _gradient(
    factorized: Factorized, dof: float, restricted: bool, varying: np.ndarray
) -> np.ndarray:
    """That of the deviance with respect to D."""
    factorization, shared, _ = factorized
    root = shared.root[:, : None if restricted else 0]
    weights = np.append(dof / shared.squares / len(shared.squares), np.ones(root.shape[1]))
    (parts,) = factorization.descend(partial(_batch_gradient, weights), shared.coefficients, root)
    rotation = factorization.priors[0].rotation
    assert rotation is not None
    inverse = np.linalg.inv(rotation[np.ix_(varying, varying)])
    return inverse.T @ np.sum(parts, axis=0)[np.ix_(varying, varying)] @ inverse


def _batch_gradient(weights: np.ndarray, found: Deviations) -> np.ndarray:
    """Σₜ Zᵀ Σ⁻¹ Z − (Zᵀ Σ⁻¹ E)(Zᵀ Σ⁻¹ E)ᵀ, with Σ a task's row covariance and E its errors."""
    elimination = found.elimination
    variances, random = elimination.prior.variances[:, None], elimination.random
    products = elimination.loadings[..., random.start : random.stop + 1].sum(axis=0) / variances
    scores = found.own / variances * np.sqrt(weights / elimination.spread[:, None, None])
    return (products + products.T) / 2 - np.tensordot(scores, scores, ((0, 2), (0, 2)))


def _positive(values: np.ndarray) -> np.ndarray:
    """Like exp near zero, but a long trial step cannot overflow it."""
    return np.exp(np.arcsinh(values))
