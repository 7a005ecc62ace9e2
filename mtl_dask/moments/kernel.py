"""The compiled loops that turn rows into moments, and add moments to each other.

Scatter matrices are packed: the lower triangle, row by row.
"""

import numpy as np

from mtl_dask.compiled import add_cross_products, kernel, prefetch_row


@kernel
def sort_by_cell(cell: np.ndarray, n_cells: int) -> tuple[np.ndarray, np.ndarray]:
    """A counting sort: order[bounds[c]:bounds[c + 1]] are the rows of cell c."""
    bounds = np.zeros(n_cells + 2, np.int32)
    for row in range(len(cell)):
        bounds[cell[row] + 2] += 1
    for position in range(2, n_cells + 2):
        bounds[position] += bounds[position - 1]
    order = np.empty(len(cell), np.uint32)
    for row in range(len(cell)):
        order[bounds[cell[row] + 1]] = row
        bounds[cell[row] + 1] += 1
    return order, bounds[:-1]


@kernel
def _aligned_zeros(rows: int, columns: int) -> np.ndarray:
    """Each row starts on a cache line, which BLAS reads faster."""
    step = (columns + 7) // 8 * 8
    memory = np.zeros(rows * step + 8)
    skip = (64 - np.int64(memory.ctypes.data % np.uintp(64))) // 8
    return memory[skip : skip + rows * step].reshape((rows, step))


@kernel
def add_rows(
    X: np.ndarray,
    Y: np.ndarray,
    row_weight: np.ndarray,
    order: np.ndarray,
    bounds: np.ndarray,
    origin: np.ndarray,
    weight: np.ndarray,
    mean: np.ndarray,
    scatter: np.ndarray,
) -> bool:
    """Add the rows [X, Y] to their cells, and say whether all values were finite.

    A cell's rows are gathered into a tile that stays in cache, less the heaviest of them, so
    that a large offset cancels before anything is squared. The tile's last column, the root of
    the weight, makes the same BLAS call return the sums. Empty `row_weight` means ones.
    """
    n, width = X.shape[1], X.shape[1] + Y.shape[1]
    # OpenBLAS multiplies narrow panels without copying them, at twice the speed of its syrk.
    depth, panel = (max(64, 2048 // (width + 8)), 16) if width <= 128 else (256, 64)
    tile, products = _aligned_zeros(depth, width + 1), _aligned_zeros(width + 1, width + 1)
    anchor, gap = np.empty(width), np.empty(width)
    weighted, check = len(row_weight) > 0, 0.0

    for cell in range(len(bounds) - 1):
        start, stop = bounds[cell], bounds[cell + 1]
        if start == stop:
            continue
        heaviest = order[start]
        if weighted:
            for position in range(start + 1, stop):
                if row_weight[order[position]] > row_weight[heaviest]:
                    heaviest = order[position]
        for j in range(n):
            anchor[j] = X[heaviest, j]
        for j in range(width - n):
            anchor[n + j] = Y[heaviest, j]

        for first in range(start, stop, depth):
            rows = min(depth, stop - first)
            for i in range(rows):
                ahead = order[min(first + i + 12, len(order) - 1)]
                prefetch_row(X, ahead)
                prefetch_row(Y, ahead)
                row = order[first + i]
                root = np.sqrt(row_weight[row]) if weighted else 1.0
                for j in range(n):
                    tile[i, j] = root * (X[row, j] - anchor[j])
                for j in range(width - n):
                    tile[i, n + j] = root * (Y[row, j] - anchor[n + j])
                tile[i, width] = root
            top = 0
            while top <= width:
                bottom = top + panel if top + panel + 8 <= width else width + 1
                add_cross_products(tile, rows, top, bottom, 1.0 * (first > start), products)
                top = bottom

        added = products[width, width]
        for j in range(width):
            check += products[width, j] + products[j, j]
        if added == 0:
            continue
        # Centre the new rows, and join them to the cell as `add_cells` does.
        share, inverse = added / (weight[cell] + added), 1 / added
        spread = weight[cell] * share
        weight[cell] += added
        for j in range(width):
            anchor[j] -= origin[j]
        for j in range(width):
            gap[j] = anchor[j] + products[width, j] * inverse - mean[cell, j]
            mean[cell, j] += share * gap[j]
        packed = np.uint64(0)
        for i in range(width):
            pull, push = products[width, i] * inverse, gap[i] * spread
            for j in range(np.uint64(i + 1)):
                scatter[cell, packed + j] += (
                    products[i, j] - pull * products[width, j] + push * gap[j]
                )
            packed += np.uint64(i + 1)
    return bool(np.isfinite(check))


@kernel
def add_cells(
    new_weight: np.ndarray,
    new_mean: np.ndarray,
    new_scatter: np.ndarray,
    factor: np.ndarray,
    target: np.ndarray,
    weight: np.ndarray,
    mean: np.ndarray,
    scatter: np.ndarray,
) -> None:
    """Add each new cell, its weights times `factor`, to its target (Chan's pairwise update)."""
    width = mean.shape[1]
    gap = np.empty(width)
    for new in range(len(target)):
        cell, added = target[new], new_weight[new] * factor[new]
        if cell < 0 or added == 0:
            continue
        share = added / (weight[cell] + added)
        spread = weight[cell] * share
        weight[cell] += added
        for j in range(width):
            gap[j] = new_mean[new, j] - mean[cell, j]
            mean[cell, j] += share * gap[j]
        for j in range(scatter.shape[1]):
            scatter[cell, j] += factor[new] * new_scatter[new, j]
        if spread > 0:
            packed = np.uint64(0)
            for i in range(width):
                for j in range(np.uint64(i + 1)):
                    scatter[cell, packed + j] += spread * gap[i] * gap[j]
                packed += np.uint64(i + 1)
