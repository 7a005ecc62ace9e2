"""The iterative models' objectives, written out in full and solved by general-purpose solvers."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from scipy.optimize import linprog


@dataclass
class Problem:
    """The same rows as an estimator takes them, and as one (X, y, weight) for each task."""

    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    task_column: int | None
    tasks: list
    features: np.ndarray

    def fit(self, estimator):
        estimator.set_params(task_column=self.task_column)
        return estimator.fit(self.X, self.y, sample_weight=self.weight)


def random_problem(seed, shape, classify, rows=120, n=7, tasks=4):
    """`shape` is "rows" for a task column, or "columns" for a 2-D y. Class labels are ±1."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, n)) + 0.7 * rng.normal(size=(rows, 1))
    slopes = rng.normal(size=(tasks, n)) * (rng.random((tasks, n)) < 2 / n)
    slopes[:, :2] += 1
    Y = X @ slopes.T + rng.normal(size=tasks) * 0.5 + rng.normal(size=(rows, tasks))
    Y = np.sign(Y).astype(int) if classify else Y
    X = X * rng.uniform(0.5, 3, n) + rng.normal(size=n)
    weight = rng.uniform(0.2, 2, rows)
    if shape == "columns":
        return Problem(X, Y, weight, None, [(X, y, weight) for y in Y.T], X)
    task = rng.integers(tasks, size=rows)
    y = Y[np.arange(rows), task]
    parts = [(X[task == t], y[task == t], weight[task == t]) for t in range(tasks)]
    return Problem(np.column_stack([task, X]), y, weight, 0, parts, X)


def centre_and_scale(problem, standardize):
    if not standardize:
        return np.zeros(problem.features.shape[1]), np.ones(problem.features.shape[1])
    mean = np.average(problem.features, 0, problem.weight)
    return mean, np.sqrt(np.average((problem.features - mean) ** 2, 0, problem.weight))


def total_loss(tasks, loss, slopes, intercepts):
    losses = {
        "squared": lambda y, f: cp.square(y - f) / 2,
        "logistic": lambda y, f: cp.logistic(-cp.multiply(y, f)),
        "hinge": lambda y, f: cp.pos(1 - cp.multiply(y, f)),
    }
    return sum(
        weight @ losses[loss](y, X @ slopes[t] + intercepts[t])
        for t, (X, y, weight) in enumerate(tasks)
    )


def dirty_objective(tasks, loss, lambda_b, lambda_s, scale, B, S, intercepts):
    """A cvxpy expression, of variables or of numbers."""
    factor = len(tasks) / sum(weight.sum() for _, _, weight in tasks)
    return (
        factor * total_loss(tasks, loss, B + S, intercepts)
        + lambda_b * cp.max(cp.abs(B), axis=0) @ scale
        + lambda_s * cp.sum(cp.abs(S), axis=0) @ scale
    )


def dirty_minimum(tasks, loss, lambda_b, lambda_s, scale, fit_intercept=True):
    if loss == "hinge":
        return hinge_minimum(tasks, lambda_b, lambda_s, scale, fit_intercept)
    B, S = (cp.Variable((len(tasks), len(scale))) for _ in range(2))
    intercepts = cp.Variable(len(tasks)) if fit_intercept else np.zeros(len(tasks))
    objective = dirty_objective(tasks, loss, lambda_b, lambda_s, scale, B, S, intercepts)
    return cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL, canon_backend="SCIPY")


def hinge_minimum(tasks, lambda_b, lambda_s, scale, fit_intercept):
    """By HiGHS, over B, both signs of S, each feature's bound on B, intercepts and slacks."""
    count, n = len(tasks), len(scale)
    margins = sp.block_diag([y[:, None] * X for X, y, _ in tasks])
    signs = sp.block_diag([y[:, None] * fit_intercept for _, y, _ in tasks])
    weight = np.concatenate([weight for _, _, weight in tasks])
    one, bound = sp.eye(count * n), sp.vstack([sp.eye(n)] * count)
    constraints = sp.bmat(
        [
            [-margins, -margins, margins, None, -signs, -sp.eye(len(weight))],
            [one, None, None, -bound, None, None],
            [-one, None, None, -bound, None, None],
        ]
    )
    sparse = lambda_s * np.tile(scale, 2 * count)
    cost = [np.zeros(count * n), sparse, lambda_b * scale, np.zeros(count)]
    cost = np.concatenate([*cost, weight * count / weight.sum()])
    limits = np.r_[-np.ones(len(weight)), np.zeros(2 * count * n)]
    bounds = [(0, None) if each else (None, None) for each in cost]
    return linprog(cost, constraints, limits, bounds=bounds).fun


def dirty_value(model, tasks, loss, scale):
    """The objective at a fitted model's public coefficients."""
    B, S = (part.reshape(len(tasks), -1) for part in (model.block_coef_, model.sparse_coef_))
    penalties = model.lambda_b_, model.lambda_s_
    return dirty_objective(tasks, loss, *penalties, scale, B, S, model.intercept_.ravel()).value


def shared_mean_minimum(tasks, nu, lam, centre, scale):
    """The objective and the tasks' slopes, in the features' own units."""
    tasks = [((X - centre) / scale, y, weight) for X, y, weight in tasks]
    shared, own = cp.Variable(len(scale) + 1), cp.Variable((len(tasks), len(scale) + 1))
    points = [shared + own[t] for t in range(len(tasks))]
    loss = total_loss(tasks, "logistic", [p[:-1] for p in points], [p[-1] for p in points])
    penalty = cp.sum_squares(shared[:-1]) + lam / len(tasks) * cp.sum_squares(own)
    value = cp.Problem(cp.Minimize(nu * loss + penalty / 2)).solve(cp.CLARABEL)
    return value, (shared.value + own.value)[:, :-1] / scale
