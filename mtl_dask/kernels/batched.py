"""Many small ridge systems at once: A = S + diag(ridge), with S positive semi-definite."""

from typing import NamedTuple

import numpy as np

from mtl_dask.kernels.compilation import frozen, inlined, kernel
from mtl_dask.kernels.lapack import cholesky_solve
from mtl_dask.kernels.vectors import ALL, LANES, Vector, load, repeated, store, total

#: Up to this size, LAPACK's overhead per call outweighs its speed.
LARGEST_COMPILED = 128
#: A⁻¹S = I − A⁻¹·ridge, whose diagonal loses its digits once the second term passes this.
NEARLY_ONE = 0.99


class Solved(NamedTuple):
    solutions: np.ndarray
    pivots: np.ndarray
    #: The sum of A⁻¹S over all systems, if it was asked for.
    kept: np.ndarray

    @property
    def log_determinants(self) -> np.ndarray:
        return np.log(self.pivots).sum(axis=1)


def solve_ridge(
    matrices: np.ndarray, ridge: np.ndarray, sides: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A⁻¹ side and log det A for each matrix, of which only the leading square counts."""
    count, rows, columns = matrices.shape
    positions = np.arange(rows * columns).reshape(rows, columns)[:, : len(ridge)]
    solved = solve_packed(matrices.reshape(count, rows * columns), positions, ridge, sides)
    return solved.solutions, solved.log_determinants


def solve_packed(
    entries: np.ndarray,
    positions: np.ndarray,
    ridge: np.ndarray,
    sides: np.ndarray,
    with_kept: bool = False,
) -> Solved:
    """The same, where system t has S = entries[t, positions]."""
    count, size = len(entries), len(ridge)
    # A ridge below the matrix's own rounding error would leave collinear columns singular.
    rounding = entries.take(positions.diagonal(), axis=1) * (8 * size * np.finfo(float).eps)
    solutions, pivots = np.empty(sides.shape), np.empty((count, size))
    kept = np.zeros((size * with_kept, size))
    compiled = size <= LARGEST_COMPILED and count * 24 >= size
    inputs = frozen(entries), frozen(positions), frozen(np.maximum(ridge, rounding)), frozen(sides)
    (_by_lanes if compiled else _by_lapack)(*inputs, solutions, pivots, kept)
    return Solved(solutions, pivots, kept)


def _by_lapack(*arrays: np.ndarray) -> None:
    entries, positions, ridges, sides, solutions, pivots, kept = arrays
    diagonal = np.diag_indices(len(positions))
    for system, ridge in enumerate(ridges):
        matrix = entries[system].take(positions)
        inverse, solved = matrix.copy(), sides[system].T.copy()
        inverse[diagonal] += ridge
        cholesky_solve(inverse, solved, pivots[system], len(kept) > 0)
        solutions[system] = solved.T
        if len(kept):
            lost = inverse * ridge
            direct = np.einsum("ij,ij->i", inverse, matrix)
            lost[diagonal] = np.where(lost[diagonal] < NEARLY_ONE, lost[diagonal] - 1, -direct)
            kept -= lost


@kernel
def _by_lanes(*arrays: np.ndarray) -> None:
    """Solve LANES systems side by side. Each entry of `work` and `inverse` is a vector."""
    entries, positions, ridges, sides, solutions, pivots, kept = arrays
    count, size, columns = sides.shape
    # Row i holds its entries from the diagonal on, and then its right-hand sides.
    work, inverse = np.zeros((size, (size + columns) * LANES)), np.zeros((len(kept), size * LANES))
    for first in range(0, count, LANES):
        for lane in range(LANES):
            # Spare lanes repeat the last system.
            system = min(first + lane, count - 1)
            for i in range(size):
                for j in range(i, size):
                    work[i, j * LANES + lane] = entries[system, np.uintp(positions[i, j])]
                work[i, i * LANES + lane] += ridges[system, i]
                for j in range(columns):
                    work[i, (size + j) * LANES + lane] = sides[system, i, j]
        _eliminate(work, size + columns)
        used = min(LANES, count - first)
        for lane in range(used):
            for i in range(size):
                pivots[first + lane, i] = work[i, i * LANES + lane]
                for j in range(columns):
                    solutions[first + lane, i, j] = work[i, (size + j) * LANES + lane]
        if len(kept):
            _invert(work, inverse)
            _add_kept(inverse, entries[first:], positions, ridges[first : first + used], kept)


@inlined
def _get(matrix: np.ndarray, i: int, j: int) -> Vector:
    return load(matrix, i, j * LANES, ALL)


@inlined
def _set(matrix: np.ndarray, i: int, j: int, value: Vector) -> None:
    store(matrix, i, j * LANES, ALL, value)


@inlined
def _eliminate(work: np.ndarray, width: int) -> None:
    """Factorise as LDLᵀ and solve, leaving L below the diagonal, and DLᵀ from it on."""
    size = len(work)
    for i in range(size):
        for j in range(i, width):
            value = _get(work, i, j)
            for k in range(i):
                value -= _get(work, i, k) * _get(work, k, j)
            _set(work, i, j, value)
        reciprocal = 1 / _get(work, i, i)
        for j in range(i + 1, size):
            _set(work, j, i, _get(work, i, j) * reciprocal)
    for i in range(size - 1, -1, -1):
        for j in range(size, width):
            value = _get(work, i, j)
            for k in range(i + 1, size):
                value -= _get(work, i, k) * _get(work, k, j)
            _set(work, i, j, value / _get(work, i, i))


@inlined
def _invert(work: np.ndarray, inverse: np.ndarray) -> None:
    """From the last row up, by DLᵀ·A⁻¹ = L⁻¹, whose upper triangle is that of the identity."""
    size = len(work)
    for i in range(size - 1, -1, -1):
        reciprocal = 1 / _get(work, i, i)
        for j in range(size - 1, i - 1, -1):
            value = repeated(i == j)
            for k in range(i + 1, size):
                value -= _get(work, i, k) * _get(inverse, j, k)
            _set(inverse, i, j, value * reciprocal)
            _set(inverse, j, i, value * reciprocal)


@inlined
def _add_kept(
    inverse: np.ndarray,
    entries: np.ndarray,
    positions: np.ndarray,
    ridges: np.ndarray,
    kept: np.ndarray,
) -> None:
    for lane in range(len(ridges)):
        for i in range(len(kept)):
            lost = inverse[i, i * LANES + lane] * ridges[lane, i]
            if lost < NEARLY_ONE:
                kept[i, i] += 1 - lost
                continue
            for j in range(len(kept)):
                kept[i, i] += inverse[i, j * LANES + lane] * entries[lane, positions[i, j]]
    for i in range(len(kept)):
        # The diagonal has served, and makes room for the ridges.
        for lane in range(LANES):
            inverse[i, i * LANES + lane] = ridges[lane, i] if lane < len(ridges) else 0.0
        for j in range(len(kept)):
            if j != i:
                kept[j, i] -= total(_get(inverse, i, j) * _get(inverse, i, i))
