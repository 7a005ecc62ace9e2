"""Many small positive definite systems at once."""

import numpy as np
import scipy.linalg

from mtl_dask.compiled import frozen, kernel

#: Up to this size, LAPACK's overhead per call outweighs its speed.
LARGEST_COMPILED = 40


def solve_ridge(
    matrices: np.ndarray, ridge: np.ndarray, sides: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(matrix + diag(ridge))⁻¹ side for each matrix, and each log-determinant.

    Only the leading square of each matrix counts, and it is positive semi-definite.
    """
    count, size = len(matrices), len(ridge)
    index = np.arange(size)
    # A ridge below the matrix's own rounding error would leave collinear columns singular.
    diagonal = matrices[:, index, index]
    diagonal += np.maximum(ridge, diagonal * (8 * size * np.finfo(float).eps))
    solutions, pivots = np.empty(sides.shape), np.empty((count, size))
    if size <= LARGEST_COMPILED:
        _eliminate(frozen(matrices), frozen(diagonal), frozen(sides), solutions, pivots)
        return solutions, np.log(pivots).sum(axis=1)
    systems = matrices[:, :, :size].copy()
    systems[:, index, index] = diagonal
    factors = np.linalg.cholesky(systems)
    for factor, side, solution in zip(factors, sides, solutions, strict=True):
        solution[:] = scipy.linalg.lapack.dpotrs(factor.T, side)[0]
    return solutions, 2 * np.log(factors[:, index, index]).sum(axis=1)


@kernel
def _eliminate(
    matrices: np.ndarray,
    diagonal: np.ndarray,
    sides: np.ndarray,
    solutions: np.ndarray,
    pivots: np.ndarray,
) -> None:
    """Gaussian elimination on 32 systems side by side, one in each vector lane."""
    count, size, columns = sides.shape
    width, lanes = size + columns, 32
    work, factors = np.zeros((size, width, lanes)), np.zeros((size, lanes))
    total = np.empty(lanes)
    for first in range(0, count, lanes):
        used = min(lanes, count - first)
        for lane in range(used):
            for i in range(size):
                work[i, i, lane] = diagonal[first + lane, i]
                for j in range(i + 1, size):
                    work[i, j, lane] = matrices[first + lane, i, j]
                for j in range(columns):
                    work[i, size + j, lane] = sides[first + lane, i, j]
        for i in range(size):
            for k in range(i):
                for lane in range(used):
                    factors[k, lane] = work[k, i, lane] / work[k, k, lane]
            for j in range(i, width):
                for k in range(i):
                    for lane in range(used):
                        work[i, j, lane] -= factors[k, lane] * work[k, j, lane]
        for i in range(size - 1, -1, -1):
            for lane in range(used):
                pivots[first + lane, i] = work[i, i, lane]
                total[lane] = 1 / work[i, i, lane]
            for j in range(size, width):
                for k in range(i + 1, size):
                    for lane in range(used):
                        work[i, j, lane] -= work[i, k, lane] * work[k, j, lane]
                for lane in range(used):
                    work[i, j, lane] *= total[lane]
        for lane in range(used):
            for i in range(size):
                for j in range(columns):
                    solutions[first + lane, i, j] = work[i, size + j, lane]
