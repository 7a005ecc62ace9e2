"""The compiled loops that add rows to moments.

A cell's rows are copied, a few dozen at a time, into a tile that stays in cache. There they are
centred so that their plain products are all that the cell's scatter gains. Multiplying here, not in
BLAS, puts those straight into the packed triangle, and lets the next rows arrive meanwhile.
"""

from typing import Any

import numpy as np

from mtl_dask.kernels.compilation import inlined, kernel
from mtl_dask.kernels.vectors import (
    ALL,
    LANES,
    Vector,
    aligned_zeros,
    first_lanes,
    load,
    prefetch,
    prefetch_row,
    repeated,
    store,
    total,
)

#: The rows of a scatter matrix that are added up at once, in registers.
BAND = 4


def sort_by_cell(cell: np.ndarray, n_cells: int) -> tuple[np.ndarray, np.ndarray]:
    """A counting sort: order[bounds[c]:bounds[c + 1]] are the rows of cell c."""
    order, bounds = np.empty(len(cell), np.uint32), np.zeros(n_cells + 2, np.int32)
    _sort_by_cell(cell, order, bounds)
    return order, bounds[:-1]


@kernel
def _sort_by_cell(cell: np.ndarray, order: np.ndarray, bounds: np.ndarray) -> None:
    for row in range(len(cell)):
        bounds[cell[row] + 2] += 1
    for position in range(2, len(bounds)):
        bounds[position] += bounds[position - 1]
    for row in range(len(cell)):
        order[bounds[cell[row] + 1]] = row
        bounds[cell[row] + 1] += 1


@kernel
def add_rows(
    X: np.ndarray,
    Y: np.ndarray,
    row_weight: np.ndarray,
    order: np.ndarray,
    bounds: np.ndarray,
    origin: np.ndarray,
    omitted: int,
    weight: np.ndarray,
    mean: np.ndarray,
    scatter: np.ndarray,
) -> bool:
    """Add the rows [X, Y] to their cells, and say whether all their products were finite.

    Empty `row_weight` means ones. The scatter's `omitted` rows are a multiple of BAND.
    """
    width, finite, fetched = mean.shape[1], True, 0
    # Odd, so that panels do not compete for the same places in the cache.
    depth = 47 if width <= 128 else 127
    # Each panel holds LANES columns of all the tile's rows.
    tile, weights = aligned_zeros(-(-width // LANES), depth * LANES), np.ones((2, depth))
    data, cells = (X, Y, origin.reshape(1, width)), (weight, mean)
    for cell in range(len(bounds) - 1):
        for start in range(bounds[cell], bounds[cell + 1], depth):
            stop = min(start + depth, bounds[cell + 1])
            _fill(tile, data, order[start:stop], row_weight, weights, cells, cell)
            # A few of the next rows are fetched for each band, as all at once would stall.
            fetched, wanted = max(fetched, stop), min(stop + max(stop - start, 12), len(order))
            quota = (wanted - fetched) * BAND // max(width - omitted, 1) + 1
            for top in range(omitted, width, BAND):
                for _ in range(min(quota, wanted - fetched)):
                    row, fetched = order[np.uintp(fetched)], fetched + 1
                    prefetch_row(X, row)
                    prefetch(Y, row, 0)
                band = top, min(BAND, width - top), omitted * (omitted + 1) // 2
                finite &= _add_band(tile, stop - start, scatter, cell, band)
    return finite


@inlined
def _fill(
    tile: np.ndarray,
    data: tuple[np.ndarray, np.ndarray, np.ndarray],
    rows: np.ndarray,
    row_weight: np.ndarray,
    weights: np.ndarray,
    cells: tuple[np.ndarray, np.ndarray],
    cell: int,
) -> None:
    """Join some rows to the cell's weight and mean, and put them in the tile, centred.

    Chan's update adds their own scatter and a term for the gap between the two means. Both are in
    their products about a point that lies part of the way across that gap.
    """
    (X, Y, origin), (weight, mean) = data, cells
    heaviest, added = _weigh(rows, row_weight, weights)
    inverse, share = (1 / added, added / (weight[cell] + added)) if added else (0.0, 0.0)
    way = np.sqrt(weight[cell] * share * inverse)
    weight[cell] += added
    for panel in range(len(tile)):
        j, sums = panel * LANES, repeated(0)
        lanes, of_X = first_lanes(mean.shape[1] - j), first_lanes(X.shape[1] - j)
        # Taking off a row first lets a large offset cancel before anything is added up.
        anchor = _joined(X, Y, heaviest, j, of_X, lanes)
        for k in range(len(rows)):
            values = _joined(X, Y, rows[k], j, of_X, lanes) - anchor
            store(tile, panel, k * LANES, ALL, values)
            sums += values * weights[0, k]
        before = load(mean, cell, j, lanes)
        gap = anchor - load(origin, 0, j, lanes) - before + sums * inverse
        store(mean, cell, j, lanes, before + gap * share)
        centre = sums * inverse - gap * way
        for k in range(len(rows)):
            values = load(tile, panel, k * LANES, ALL) - centre
            store(tile, panel, k * LANES, ALL, values * weights[1, k])


@inlined
def _weigh(rows: np.ndarray, row_weight: np.ndarray, weights: np.ndarray) -> tuple[int, float]:
    """Note the rows' weights and their roots. Returns the heaviest row, and the total."""
    if not len(row_weight):
        return rows[0], float(len(rows))
    heaviest, added = rows[0], 0.0
    for k in range(len(rows)):
        weights[0, k], weights[1, k] = row_weight[rows[k]], np.sqrt(row_weight[rows[k]])
        added += weights[0, k]
        if weights[0, k] > row_weight[heaviest]:
            heaviest = rows[k]
    return heaviest, added


@inlined
def _joined(X: np.ndarray, Y: np.ndarray, row: int, j: int, of_X: int, lanes: int) -> Vector:
    """The values of [X, Y] from column j on."""
    if of_X == ALL:
        return load(X, row, j, ALL)
    return load(X, row, j, of_X) + load(Y, row, j - X.shape[1], lanes - of_X)


@inlined
def _add_band(
    tile: np.ndarray, rows: int, scatter: np.ndarray, cell: int, band: tuple[int, int, int]
) -> bool:
    """Add the tile's products to a band of the scatter's rows. Says if its diagonal is finite.

    The band is its first row, its height, and the entries that the packed triangle omits.
    """
    panel, (last, lane) = 0, divmod(band[0], LANES)
    factors, check = tile[last, lane:], repeated(0)
    # Two panels at a time, since it takes eight separate sums to keep the multipliers busy.
    while panel < last:
        left = right = (repeated(0), repeated(0), repeated(0), repeated(0))
        for at in range(0, rows * LANES, LANES):
            left = _plus_products(left, load(tile, panel, at, ALL), factors, at)
            right = _plus_products(right, load(tile, panel + 1, at, ALL), factors, at)
        _add_sums(left, scatter, cell, band, panel)
        check = _add_sums(right, scatter, cell, band, panel + 1)
        panel += 2
    if panel == last:
        left = (repeated(0), repeated(0), repeated(0), repeated(0))
        for at in range(0, rows * LANES, LANES):
            left = _plus_products(left, load(tile, panel, at, ALL), factors, at)
        check = _add_sums(left, scatter, cell, band, panel)
    return bool(np.isfinite(total(check)))


@inlined
def _plus_products(sums: Any, values: Vector, factors: np.ndarray, at: int) -> Any:
    # Unsigned, or numba would test each index for being negative.
    a, b, c, d = np.uintp(at), np.uintp(at + 1), np.uintp(at + 2), np.uintp(at + 3)
    return (
        sums[0] + values * factors[a],
        sums[1] + values * factors[b],
        sums[2] + values * factors[c],
        sums[3] + values * factors[d],
    )


@inlined
def _add_sums(
    sums: Any, scatter: np.ndarray, cell: int, band: tuple[int, int, int], panel: int
) -> Vector:
    """Add a band's sums for one panel. Returns the total of those that reach the diagonal."""
    j, check, (top, height, omitted) = panel * LANES, repeated(0), band
    for i in range(BAND):
        if i < height:
            at = (top + i) * (top + i + 1) // 2 + j - omitted
            prefetch(scatter, cell + 1, 8 * at)
            # Some processors are slow to store chosen lanes, even if all are chosen.
            if j + LANES <= top:
                store(scatter, cell, at, ALL, load(scatter, cell, at, ALL) + sums[i])
            else:
                lanes = first_lanes(top + i + 1 - j)
                store(scatter, cell, at, lanes, load(scatter, cell, at, lanes) + sums[i])
                check += sums[i]
    return check
