"""The proximal models, solved from the rows in two ways that share nothing with the package."""

import numpy as np
from sklearn.linear_model import Ridge


def make_tasks(seed, rows=120, features=4, tasks=5):
    """X, y and task labels around one shared linear model."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, features)) * rng.uniform(0.5, 3, features) + rng.normal(
        size=features
    )
    task = rng.permutation(np.arange(rows) % tasks)
    slopes = rng.normal(size=features) + 0.5 * rng.normal(size=(tasks, features))
    y = (X * slopes[task]).sum(axis=1) + rng.normal(size=tasks)[task] + rng.normal(size=rows)
    return X, y, task


def balancing_weights(y, task, weight=None):
    weight = np.ones(len(y)) if weight is None else weight
    same = (y[:, None] == y) & (task[:, None] == task)
    return weight / (same @ weight)


def paper_dual(X, y, task, nu, lam, weight=None, classification=False):
    """Slopes and intercepts from the M × M dual of Li, Tian, Song and Tao: eq. 9, or eq. 25."""
    labels = np.unique(task)
    weight = np.ones(len(y)) if weight is None else weight
    D = np.diag(y if classification else np.ones(len(y)))
    same_task = task[:, None] == task
    # The balanced form divides by the weights; as printed it multiplies.
    P = len(labels) / lam * D @ ((X @ X.T + 1) * same_task) @ D + np.diag(1 / (nu * weight))
    alpha = np.linalg.solve(D @ X @ X.T @ D + P, np.ones(len(y)) if classification else y)
    own = len(labels) / lam * (labels[:, None] == task) * (D @ alpha)
    return X.T @ D @ alpha + own @ X, own.sum(axis=1)


def expanded_ridge(X, y, task, nu, lam, weight=None, *, paper=False, shared_only=()):
    """Slopes and intercepts from one ridge regression with a block of columns per task.

    Unless it is the paper's model, features are standardised and the shared intercept is free.
    """
    labels, n = np.unique(task), X.shape[1]
    mean, scale = np.zeros(n), np.ones(n)
    if not paper:
        mean = np.average(X, axis=0, weights=weight)
        scale = np.sqrt(np.average((X - mean) ** 2, axis=0, weights=weight))
        scale[scale < 1e-12] = 1
    Z = np.column_stack([(X - mean) / scale, np.ones(len(X))])
    stretch = np.full(n + 1, np.sqrt(len(labels) / lam))
    stretch[list(shared_only)] = 0
    design = np.hstack([Z[:, :n], *((task == label)[:, None] * Z * stretch for label in labels)])
    ridge = Ridge(1 / nu, fit_intercept=not paper, solver="svd").fit(design, y, weight)
    own = ridge.coef_[n:].reshape(len(labels), n + 1) * stretch
    slopes = (ridge.coef_[:n] + own[:, :n]) / scale
    return slopes, ridge.intercept_ + own[:, n] - slopes @ mean


def mixed_model_deviance(X, y, task, nu, lam):
    """−2 log restricted likelihood of the default model, with the noise variance profiled out."""
    Z = (X - X.mean(axis=0)) / X.std(axis=0)
    own = len(np.unique(task)) * nu / lam * (Z @ Z.T + 1) * (task[:, None] == task)
    covariance = np.eye(len(y)) + nu * Z @ Z.T + own
    ones, solved = np.linalg.solve(covariance, np.column_stack([np.ones(len(y)), y])).T
    squares = y @ solved - solved.sum() ** 2 / ones.sum()
    return (len(y) - 1) * np.log(squares) + np.linalg.slogdet(covariance)[1] + np.log(ones.sum())


def assert_same(model, expected, tolerance=1e-9):
    """`expected` is another estimator, or slopes and intercepts."""
    slopes, intercepts = (
        expected if isinstance(expected, tuple) else (expected.coef_, expected.intercept_)
    )
    np.testing.assert_allclose(model.coef_, slopes, rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(model.intercept_, intercepts, rtol=tolerance, atol=tolerance)
