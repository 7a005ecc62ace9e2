"""Choose ν and λ by maximising the marginal likelihood, with no validation rows.

The objective is that of a Gaussian mixed model: noise σ², deviations N(0, σ²/ρ) and shared slopes
N(0, σ²ν). σ² has a closed form, ν is cheap given ρ, and each ρ costs one solve of every task.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from mtl_dask.solvers.mixed.marginal import Marginal
from mtl_dask.solvers.mixed.problem import Problem

#: Where to look, as the logarithms of ρ and of 1/ν in the problem's unit.
START, STRIDE, STEP = 5.0, 2.0, 0.25
GRID = np.arange(-10, 18 + STEP, STEP)
#: Differences in deviance that the data can tell apart, and that are not worth another solve.
SIGNIFICANT, NEGLIGIBLE = 2.0, 0.002


def choose_penalties(problem: Problem, nu: float | None, lam: float | None) -> tuple[float, float]:
    """ν and λ, each as given or else the most likely."""
    n_tasks, unit = problem.n_tasks, problem.unit
    if problem.structure.pooling != "partial":
        return nu or 1 / _best_rho(problem, lambda marginal, _: marginal.deviance(1.0)), lam or 0
    if nu and lam:
        return nu, lam

    def nu_at(marginal: Marginal, rho: float) -> float:
        if nu or lam:
            return nu or lam / (n_tasks * rho)  # type: ignore[operator]
        deviances = marginal.deviance(np.exp(-GRID) / unit)
        return float(np.exp(-_lowest(GRID, deviances)) / unit)

    rho = _best_rho(problem, lambda marginal, rho: marginal.deviance(nu_at(marginal, rho)))
    chosen = nu_at(problem.marginal(rho), rho)
    return chosen, lam or rho * n_tasks * chosen


def _best_rho(problem: Problem, objective: Callable[[Marginal, float], np.ndarray]) -> float:
    """Walk downhill in strides on a sample of the tasks, then in steps on all of them."""

    def heights(tasks: Problem) -> Callable[[float], float]:
        def height(position: float) -> float:
            rho = problem.unit * np.exp(position)
            return float(objective(tasks.marginal(rho), rho))

        return cache(height)

    sample, every = problem.sample(), heights(problem)
    # A sample cannot place ρ where it sees next to no difference between tasks; all tasks may.
    flat = NEGLIGIBLE if sample is problem else SIGNIFICANT
    position = _descend(heights(sample), START, STRIDE, flat)
    if abs(_descend(every, position, STEP, NEGLIGIBLE, most=3) - position) >= 3 * STEP:
        position = _descend(every, position, STRIDE, NEGLIGIBLE)
    return float(problem.unit * np.exp(_descend(every, position, STEP, NEGLIGIBLE)))


def _descend(
    height: Callable[[float], float], position: float, step: float, flat: float, most: int = 100
) -> float:
    """Step downhill until a step gains less than `flat`, and interpolate the minimum there."""
    direction = step if height(position + step) < height(position) else -step
    for _ in range(most):
        ahead = position + direction
        if not GRID[0] < ahead < GRID[-1] or height(ahead) > height(position) - flat:
            break
        position = ahead
    near = [position - step, position, position + step]
    return _lowest(np.array(near), np.array([height(each) for each in near]))


def _lowest(positions: np.ndarray, heights: np.ndarray) -> float:
    """The minimum of the parabola through the lowest point of a grid and its neighbours."""
    if np.ptp(heights) < NEGLIGIBLE:
        return float(np.median(positions))
    best = int(heights.argmin())
    if not 0 < best < len(heights) - 1:
        return float(positions[best])
    left, middle, right = heights[best - 1 : best + 2]
    step = positions[1] - positions[0]
    vertex = positions[best] + step * (left - right) / (2 * (left - 2 * middle + right))
    # Rounded, so that rounding errors, which vary with the chunking, do not reach the model.
    return round(64 * float(vertex)) / 64
