"""Which tasks share their features, after Kang, Grauman and Sha.

With the weights fixed, the penalty Σ_g ‖√Q_g W‖²_trace is concave in the relaxed memberships Q.
Descent from blurred memberships therefore ends in hard groups, and at a local minimum.
"""

import numpy as np

from mtl_dask.solvers.comparison.trace_norm import ADMMSolver, Minimum

STARTS, STEPS, ROUNDS = 4, 40, 20
#: The least gain, as a share of the penalty, that is worth another fit.
GAIN = 1e-4


def minimise_in_groups(solver: ADMMSolver, gamma: float, count: int, seed: int) -> Minimum:
    """From the fit with one group, alternate groups and weights while the objective falls."""
    solution, rng = solver.minimise(gamma), np.random.default_rng(seed)
    iterations = solution.iterations
    for _ in range(ROUNDS if count > 1 else 0):
        groups = regroup(solution.weights, solution.groups, count, rng)
        if groups is None:
            break
        solution = solver.minimise(gamma, groups)
        iterations += solution.iterations
    return solution._replace(iterations=iterations)


def regroup(
    weights: np.ndarray, groups: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray | None:
    """Groups with a lower penalty than the given ones, if any are found."""
    left, values, _ = np.linalg.svd(weights, full_matrices=False)
    if values[0] == 0:
        return None
    points = (left * values / values[0])[:, values > 1e-6 * values[0]]
    # (starts, groups, tasks). The first start leans toward the present groups.
    shares = rng.uniform(0.5, 1, (STARTS, count, len(points)))
    shares[0] += 2 * (groups == np.arange(count)[:, None])
    for _ in range(STEPS):
        shares /= shares.sum(axis=1, keepdims=True)
        if shares.max(axis=1).min() > 0.9:
            break
        squares, vectors = np.linalg.eigh(points.T @ (shares[..., None] * points))
        sizes = np.sqrt(np.maximum(squares, 0) + 1e-12)[:, :, None]
        gradient = sizes.sum(axis=3) * ((points @ vectors) ** 2 / sizes).sum(axis=3) + 1e-300
        shares *= (gradient.min(axis=1, keepdims=True) / gradient) ** 2
    found = shares.argmax(axis=1)
    penalties = [_penalty(points, each) for each in found]
    if min(penalties) > (1 - GAIN) * _penalty(points, groups):
        return None
    # Numbered in order of each group's first task.
    _, first, codes = np.unique(found[np.argmin(penalties)], return_index=True, return_inverse=True)
    return first.argsort().argsort()[codes]


def _penalty(points: np.ndarray, groups: np.ndarray) -> float:
    return sum(float(np.linalg.norm(points[groups == g], "nuc")) ** 2 for g in np.unique(groups))
