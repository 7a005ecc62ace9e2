"""Each row's product with the coefficients of its own task, for every form of matrix."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from mtl_dask.core.by_column import GROUP, ByColumn, column_group
from mtl_dask.core.matrices import require_width
from mtl_dask.kernels.compilation import frozen, frozen_csr, frozen_rows, kernel, summing_kernel
from mtl_dask.kernels.vectors import ALL, LANES, first_lanes, load, prefetch, prefetch_row, total


class Coefficients(NamedTuple):
    """In the features' own units. The last task is the shared model, so code -1 finds it."""

    #: (tasks + 1, outputs, features). There is one output, or one per class beyond two.
    slopes: np.ndarray
    #: (tasks + 1, outputs)
    intercepts: np.ndarray

    def of_tasks(self, codes: np.ndarray | slice) -> "Coefficients":
        return Coefficients(self.slopes[codes], self.intercepts[codes])


def row_scores(X: Any, codes: np.ndarray, coefficients: Coefficients) -> np.ndarray:
    """Each row of X against the coefficients of its own task."""
    require_width(X, coefficients.slopes.shape[2])
    codes, (slopes, intercepts) = frozen(codes, np.intp), map(frozen, coefficients)
    scores = np.empty((len(codes), intercepts.shape[1]))
    if sp.issparse(X):
        _sparse_scores(*frozen_csr(X), codes, slopes, intercepts, scores)
    elif isinstance(X, ByColumn):
        intercepts.take(codes, axis=0, out=scores, mode="wrap")
        X.through(_add_column_scores, codes, slopes, scores)
    else:
        _dense_scores(frozen_rows(X), codes, slopes.reshape(len(slopes), -1), intercepts, scores)
    return scores


@kernel
def _dense_scores(
    X: np.ndarray, codes: np.ndarray, slopes: np.ndarray, intercepts: np.ndarray, out: np.ndarray
) -> None:
    """A task's slopes are one row, output after output."""
    n = X.shape[1]
    whole, rest = n - n % LANES, first_lanes(n % LANES)
    for row in range(len(X)):
        task, following = codes[row], codes[min(row + 16, len(X) - 1)]
        task += len(slopes) * (task < 0)
        prefetch_row(X, row + 16)
        prefetch_row(slopes, following)
        prefetch(intercepts, following, 0)
        for output in range(out.shape[1]):
            sums = load(X, row, whole, rest) * load(slopes, task, output * n + whole, rest)
            for j in range(0, whole, LANES):
                sums += load(X, row, j, ALL) * load(slopes, task, output * n + j, ALL)
            out[row, output] = intercepts[task, output] + total(sums)


@summing_kernel
def _add_column_scores(
    addresses: np.ndarray, dtype: np.dtype, codes: np.ndarray, slopes: np.ndarray, out: np.ndarray
) -> None:
    _, outputs, n = slopes.shape
    for first in range(0, n, GROUP):
        group, count = column_group(addresses, dtype, first), n - first
        for output in range(outputs):
            for row in range(len(codes)):
                prefetch(slopes, codes[min(row + 16, len(codes) - 1)], 8 * (output * n + first))
                score, slope = 0.0, slopes[codes[row], output, first:]
                for k in range(GROUP):
                    if k < count:
                        score += group[k][row] * slope[k]
                out[row, output] += score


@summing_kernel
def _sparse_scores(
    values: np.ndarray,
    bounds: np.ndarray,
    columns: np.ndarray,
    codes: np.ndarray,
    slopes: np.ndarray,
    intercepts: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(len(codes)):
        for output in range(slopes.shape[1]):
            score, slope = 0.0, slopes[codes[row], output]
            for entry in range(bounds[row], bounds[row + 1]):
                score += values[entry] * slope[columns[entry]]
            out[row, output] = intercepts[codes[row], output] + score
