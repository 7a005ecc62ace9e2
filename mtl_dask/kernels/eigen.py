"""Diagonalise many small symmetric matrices, for which LAPACK's set-up costs more than its work."""

import numpy as np

from mtl_dask.kernels.compilation import frozen, inlined, kernel
from mtl_dask.kernels.vectors import ALL, LANES, load, repeated, store

#: Past this size LAPACK is as quick.
LARGEST = 64
_EPSILON = np.finfo(float).eps


def eigh(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues, in no order, and the eigenvectors as rows."""
    if matrices.shape[-1] > LARGEST:
        values, vectors = np.linalg.eigh(matrices)
        return values, vectors.mT
    values, vectors = np.empty(matrices.shape[:2]), np.empty(matrices.shape)
    _eigh(frozen(matrices), values, vectors)
    return values, vectors


@kernel
def _eigh(matrices: np.ndarray, values: np.ndarray, vectors: np.ndarray) -> None:
    n = values.shape[1]
    padded = -(-n // LANES) * LANES
    matrix, basis, beside = np.zeros((n, padded)), np.zeros((n, padded)), np.zeros(n)
    work = np.zeros((3, padded))
    for t in range(len(matrices)):
        # At this scale no square overflows.
        scale = 1e-300
        for i in range(n):
            scale = max(scale, abs(matrices[t, i, i]))
        for i in range(n):
            for j in range(n):
                matrix[i, j], basis[i, j] = matrices[t, i, j] * (1 / scale), i == j
        for k in range(n):
            values[t, k], beside[k] = matrix[k, k], _reflect(matrix, basis, k, work)
        _rotate_to_diagonal(values[t], beside, basis)
        for i in range(n):
            values[t, i] *= scale
            for j in range(n):
                vectors[t, i, j] = basis[i, j]


@inlined
def _reflect(matrix: np.ndarray, basis: np.ndarray, k: int, work: np.ndarray) -> float:
    """Householder's step, which leaves row k one entry right of the diagonal. Returns that."""
    (n, padded), squares = matrix.shape, 0.0
    for j in range(n):
        work[0, j] = matrix[k, j] * (j > k)
        squares += work[0, j] ** 2
    if squares < _EPSILON**4:
        return 0.0
    entry = -np.copysign(np.sqrt(squares), work[0, k + 1])
    factor = 1 / (squares - entry * work[0, k + 1])
    work[0, k + 1] -= entry
    for at in range(0, padded, LANES):
        of_matrix = of_basis = repeated(0.0)
        for j in range(k + 1, n):
            of_matrix += load(matrix, j, at, ALL) * work[0, j]
            of_basis += load(basis, j, at, ALL) * work[0, j]
        store(work, 1, at, ALL, of_matrix * factor)
        store(work, 2, at, ALL, of_basis * factor)
    overlap = 0.0
    for j in range(k + 1, n):
        overlap += work[0, j] * work[1, j]
    for j in range(k + 1, n):
        work[1, j] -= overlap * factor / 2 * work[0, j]
    for at in range(0, padded, LANES):
        v, w, q = load(work, 0, at, ALL), load(work, 1, at, ALL), load(work, 2, at, ALL)
        for j in range(k + 1, n):
            store(matrix, j, at, ALL, load(matrix, j, at, ALL) - w * work[0, j] - v * work[1, j])
            store(basis, j, at, ALL, load(basis, j, at, ALL) - q * work[0, j])
    return entry


@inlined
def _rotate_to_diagonal(diagonal: np.ndarray, beside: np.ndarray, basis: np.ndarray) -> None:
    """The implicit QL method with Wilkinson's shift, on a tridiagonal matrix of size about one."""
    for first in range(len(diagonal)):
        for _ in range(60):
            last = first
            while abs(beside[last]) > _EPSILON / 8:
                last += 1
            if last == first:
                break
            g = (diagonal[first + 1] - diagonal[first]) / (2 * beside[first])
            g = beside[first] / (g + np.copysign(np.sqrt(g * g + 1), g))
            g += diagonal[last] - diagonal[first]
            sine, cosine, change = 1.0, 1.0, 0.0
            for i in range(last - 1, first - 1, -1):
                f, b = sine * beside[i], cosine * beside[i]
                beside[i + 1] = length = np.sqrt(f * f + g * g)
                sine, cosine = (f / length, g / length) if length else (0.0, 1.0)
                g = diagonal[i + 1] - change
                r = (diagonal[i] - g) * sine + 2 * cosine * b
                change = sine * r
                diagonal[i + 1], g = g + change, cosine * r - b
                for at in range(0, basis.shape[1], LANES):
                    upper, lower = load(basis, i, at, ALL), load(basis, i + 1, at, ALL)
                    store(basis, i, at, ALL, upper * cosine - lower * sine)
                    store(basis, i + 1, at, ALL, upper * sine + lower * cosine)
            diagonal[first] -= change
            beside[first], beside[last] = g, 0.0
