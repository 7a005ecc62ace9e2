"""Many small ridge systems at once: A = S + diag(ridge), with S positive semi-definite."""

from typing import NamedTuple

import numpy as np

from mtl_dask.kernels.compilation import frozen, inlined, kernel
from mtl_dask.kernels.lapack import cholesky_solve
from mtl_dask.kernels.vectors import ALL, LANES, Vector, aligned_zeros, load, repeated, store

#: Up to this size, LAPACK's overhead per call outweighs its speed.
LARGEST_COMPILED = 128


class Solved(NamedTuple):
    #: (systems, size, sides)
    solutions: np.ndarray
    #: Their product is det A.
    pivots: np.ndarray
    #: As given, but no less than the rounding error of S.
    ridges: np.ndarray
    #: (systems, size, size), or empty if they were not asked for.
    inverses: np.ndarray


def solve_ridge(matrices: np.ndarray, ridge: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """A⁻¹ side for each matrix, of which only the leading square counts."""
    count, rows, columns = matrices.shape
    positions = np.arange(rows * columns).reshape(rows, columns)[:, : len(ridge)]
    return solve_packed(matrices.reshape(count, rows * columns), positions, ridge, sides).solutions


def solve_packed(
    entries: np.ndarray,
    positions: np.ndarray,
    ridges: np.ndarray,
    sides: np.ndarray,
    invert: bool = False,
) -> Solved:
    """The same, where system t has S = entries[t, positions], and perhaps a ridge of its own."""
    count, size = len(entries), len(positions)
    # A ridge below the matrix's own rounding error would leave collinear columns singular.
    rounding = entries.take(positions.diagonal(), axis=1) * (8 * size * np.finfo(float).eps)
    ridges = np.maximum(ridges, rounding, out=rounding)
    solutions, pivots = np.empty(sides.shape), np.empty((count, size))
    inverses = np.empty((count * invert, size, size))
    if size:
        compiled = size <= LARGEST_COMPILED and count * 24 >= size
        inputs = frozen(entries), frozen(positions, np.uintp), frozen(ridges), frozen(sides)
        (_by_lanes if compiled else _by_lapack)(*inputs, solutions, pivots, inverses)
    return Solved(solutions, pivots, ridges, inverses)


def _by_lapack(*arrays: np.ndarray) -> None:
    entries, positions, ridges, sides, solutions, pivots, inverses = arrays
    diagonal, positions = np.diag_indices(len(positions)), positions.view(np.intp)
    for system, ridge in enumerate(ridges):
        matrix = entries[system].take(positions, out=inverses[system] if len(inverses) else None)
        matrix[diagonal] += ridge
        solved = sides[system].T.copy()
        cholesky_solve(matrix, solved, pivots[system], len(inverses) > 0)
        solutions[system] = solved.T


@kernel
def _by_lanes(*arrays: np.ndarray) -> None:
    """Solve LANES systems side by side. Each entry of `work` is a vector."""
    entries, positions, ridges, sides, solutions, pivots, inverses = arrays
    count, size, columns = sides.shape
    # The lower triangle of A, and under it a row for each right-hand side.
    work, spare = aligned_zeros(size + columns, size * LANES), aligned_zeros(2, size * LANES)
    for first in range(0, count, LANES):
        for lane in range(LANES):
            # Spare lanes repeat the last system.
            system = min(first + lane, count - 1)
            for i in range(size):
                for j in range(i + 1):
                    work[i, j * LANES + lane] = entries[system, positions[i, j]]
                work[i, i * LANES + lane] += ridges[system, i]
                for j in range(columns):
                    work[size + j, i * LANES + lane] = sides[system, i, j]
        _sweep(work, size, spare)
        for lane in range(min(LANES, count - first)):
            system = first + lane
            for i in range(size):
                pivots[system, i] = spare[1, i * LANES + lane]
                for j in range(columns):
                    solutions[system, i, j] = work[size + j, i * LANES + lane]
                for j in range((i + 1) * (len(inverses) > 0)):
                    inverses[system, i, j] = inverses[system, j, i] = -work[i, j * LANES + lane]


@inlined
def _get(matrix: np.ndarray, i: int, j: int) -> Vector:
    return load(matrix, i, j * LANES, ALL)


@inlined
def _set(matrix: np.ndarray, i: int, j: int, value: Vector) -> None:
    store(matrix, i, j * LANES, ALL, value)


@inlined
def _sweep(work: np.ndarray, size: int, spare: np.ndarray) -> None:
    """Goodnight's sweep operator, which leaves −A⁻¹ and the solutions, and pivots in spare[1]."""
    for k in range(size):
        pivot = _get(work, k, k)
        reciprocal = 1 / pivot
        _set(spare, 1, k, pivot)
        for j in range(size):
            _set(spare, 0, j, _get(work, max(j, k), min(j, k)) * reciprocal)
        for i in range(len(work)):
            if i != k:
                factor = _get(work, max(i, k), min(i, k))
                for j in range(min(i + 1, size)):
                    _set(work, i, j, _get(work, i, j) - factor * _get(spare, 0, j))
                _set(work, max(i, k), min(i, k), factor * reciprocal)
        _set(work, k, k, repeated(0) - reciprocal)
