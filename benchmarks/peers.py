"""What users would run in our place, each with its best sensible settings."""

import dask.array as da
import numpy as np
import scipy.sparse as sp
import sklearn
import zarr
from sklearn.linear_model import Ridge

from mtl_dask.core.threads import thread_count, thread_map


def gram(rows):
    """One pooled float64 Gram matrix, in blocks that stay in cache."""
    total, step = 0, max(256, 2**17 // rows.shape[1])
    for first in range(0, len(rows), step):
        block = rows[first : first + step].astype(np.float64)
        total = total + block.T @ block
    return total


def floor(path):
    """Read the chunks with zarr and add up one pooled Gram matrix, on all cores."""
    group = zarr.open_group(path, mode="r")
    X, y, task = group["X"], group["y"], group["task"]
    step = X.chunks[0] * max(1, 2**21 // (X.chunks[0] * X.shape[1]))

    def read(start):
        rows = slice(start, start + step)
        y[rows], task[rows]
        return gram(X[rows])

    return sum(thread_map(read, range(0, X.shape[0], step)))


def floor_in_memory(X):
    return sum(thread_map(gram, np.array_split(X, thread_count())))


def dask_gram(path):
    X = da.from_zarr(path, "X").astype(np.float64)
    return (X.T @ X).compute()


def dask_ml_pooled(path):
    from dask_ml.linear_model import LinearRegression

    # It passes over the data many times, so it gets to keep that in memory.
    X, y = (da.from_zarr(path, name).persist() for name in "Xy")
    return LinearRegression(solver="lbfgs").fit(X, y).coef_


def ridge_per_task(X, y, task, nu):
    order = np.argsort(task, kind="stable")
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        groups = np.split(order, np.flatnonzero(np.diff(task[order])) + 1)
        return np.array([Ridge(1 / nu, copy_X=False).fit(X[g], y[g]).coef_ for g in groups])


def expanded_design(X, task, lam):
    """[x, √(T/λ)·(x, 1) in the task's own block of columns], on which ridge is the same model."""
    (rows, n), tasks = X.shape, int(task.max()) + 1
    values, columns = np.empty((rows, 2 * n + 1), X.dtype), np.empty((rows, 2 * n + 1), np.int32)
    values[:, :n], values[:, n:-1], values[:, -1] = X, X, 1
    values[:, n:] *= np.sqrt(tasks / lam)
    columns[:, :n] = np.arange(n)
    columns[:, n:] = (n + task * (n + 1))[:, None] + np.arange(n + 1, dtype=np.int32)
    bounds = np.arange(0, values.size + 1, 2 * n + 1, dtype=np.int32)
    return sp.csr_array((values.ravel(), columns.ravel(), bounds), (rows, n + tasks * (n + 1)))


def same_model(X, y, task, nu, lam):
    """Each task's slopes, by conjugate gradients on the expanded design."""
    ridge = Ridge(1 / nu, solver="sparse_cg", tol=1e-6, fit_intercept=False, copy_X=False)
    coef, n = ridge.fit(expanded_design(X, task, lam), y).coef_, X.shape[1]
    own = coef[n:].reshape(-1, n + 1)
    return coef[:n] + own[:, :n] * np.sqrt(len(own) / lam)
