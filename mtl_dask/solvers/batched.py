"""Many small ridge systems at once: A = S + diag(ridge), with S positive semi-definite."""

from typing import NamedTuple

import numpy as np

from mtl_dask.compiled import cholesky_solve, frozen, kernel

#: Up to this size, LAPACK's overhead per call outweighs its speed.
LARGEST_COMPILED = 72
#: The compiled code solves this many systems side by side, one in each vector lane.
LANES = 32
#: A⁻¹S = I − A⁻¹·ridge, whose diagonal loses its digits once the second term passes this.
NEARLY_ONE = 0.99


class Solved(NamedTuple):
    solutions: np.ndarray
    log_determinants: np.ndarray
    #: The sum of A⁻¹S over all systems, if it was asked for.
    kept: np.ndarray


def solve_ridge(
    matrices: np.ndarray, ridge: np.ndarray, sides: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A⁻¹ side and log det A for each matrix, of which only the leading square counts."""
    count, rows, columns = matrices.shape
    positions = np.arange(rows * columns).reshape(rows, columns)[:, : len(ridge)]
    return solve_packed(matrices.reshape(count, rows * columns), positions, ridge, sides)[:2]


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
    compiled = size <= LARGEST_COMPILED and (count >= 8 or size <= 16)
    inputs = frozen(entries), frozen(positions), frozen(np.maximum(ridge, rounding)), frozen(sides)
    (_by_lanes if compiled else _by_lapack)(*inputs, solutions, pivots, kept)
    return Solved(solutions, np.log(pivots).sum(axis=1), kept)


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
    entries, positions, ridges, sides, solutions, pivots, kept = arrays
    count, size, columns = sides.shape
    # Row i holds its entries from the diagonal on, and then its right-hand sides.
    work, inverse = np.zeros((size, size + columns, LANES)), np.zeros((len(kept), size, LANES))
    for first in range(0, count, LANES):
        used = min(LANES, count - first)
        for i in range(size):
            for j in range(i, size):
                for lane in range(used):
                    work[i, j, lane] = entries[first + lane, positions[i, j]]
            for lane in range(used):
                work[i, i, lane] += ridges[first + lane, i]
                for j in range(columns):
                    work[i, size + j, lane] = sides[first + lane, i, j]
        _eliminate(work, used, pivots[first:])
        for i in range(size):
            for j in range(columns):
                for lane in range(used):
                    solutions[first + lane, i, j] = work[i, size + j, lane]
        if len(kept):
            _invert(work, used, inverse)
            _add_kept(inverse, used, entries[first:], positions, ridges[first:], kept)


@kernel
def _eliminate(work: np.ndarray, used: int, pivots: np.ndarray) -> None:
    """Factorise as UᵀDU, leaving U above the diagonal and 1/D on it, and solve in place."""
    size, width, _ = work.shape
    for k in range(size):
        for lane in range(used):
            pivots[lane, k] = work[k, k, lane]
            work[k, k, lane] = 1 / work[k, k, lane]
        for j in range(width - 1, k, -1):
            # Entries to the left of j are not yet divided by the pivot.
            for i in range(k + 1, min(j + 1, size)):
                for lane in range(used):
                    work[i, j, lane] -= work[k, i, lane] * work[k, j, lane] * work[k, k, lane]
            for lane in range(used):
                work[k, j, lane] *= work[k, k, lane]
    for i in range(size - 1, -1, -1):
        for j in range(size, width):
            for k in range(i + 1, size):
                for lane in range(used):
                    work[i, j, lane] -= work[i, k, lane] * work[k, j, lane]


@kernel
def _invert(work: np.ndarray, used: int, inverse: np.ndarray) -> None:
    """From the last row up, by U·A⁻¹ = D⁻¹U⁻ᵀ, whose upper triangle is just D⁻¹."""
    size = len(work)
    for i in range(size - 1, -1, -1):
        for j in range(size - 1, i - 1, -1):
            for lane in range(used):
                inverse[i, j, lane] = work[i, i, lane] * (i == j)
            for k in range(i + 1, size):
                for lane in range(used):
                    inverse[i, j, lane] -= work[i, k, lane] * inverse[min(k, j), max(k, j), lane]


@kernel
def _add_kept(inverse: np.ndarray, used: int, *arrays: np.ndarray) -> None:
    entries, positions, ridges, kept = arrays
    for i in range(len(kept)):
        for lane in range(used):
            ridge = ridges[lane, i]
            for j in range(len(kept)):
                if j != i:
                    kept[j, i] -= inverse[min(i, j), max(i, j), lane] * ridge
            if inverse[i, i, lane] * ridge < NEARLY_ONE:
                kept[i, i] += 1 - inverse[i, i, lane] * ridge
                continue
            for j in range(len(kept)):
                kept[i, i] += inverse[min(i, j), max(i, j), lane] * entries[lane, positions[i, j]]
