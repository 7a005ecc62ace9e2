"""Moments of sparse rows, at a cost that follows their non-zero entries.

Centring would fill in the zeros, so products with a sparse column stay raw until the end. That
is accurate, because a column that is mostly zero has a spread at least as large as its mean.
Columns that are mostly filled, and the targets, go through the dense kernel.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp

from mtl_dask.kernels.compilation import frozen, frozen_csr, kernel
from mtl_dask.moments.cells import Cells
from mtl_dask.moments.kernel import BAND


def canonical_csr(X: Any) -> Any:
    """CSR with sorted columns and no duplicates. The caller's arrays are left as they are."""
    X = sp.csr_array(X)
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def filled_columns(X: Any) -> np.ndarray:
    return np.flatnonzero(np.bincount(X.indices, minlength=X.shape[1]) * 4 > X.shape[0])


class SparseColumns:
    """The split of the columns of [X, Y], as judged from a first block."""

    def __init__(self, X: Any, width: int, omitted: int) -> None:
        self._filled, self._omitted = filled_columns(X), omitted
        #: The filled features, then the targets.
        self.dense = np.concatenate([self._filled, np.arange(X.shape[1], width)])
        #: How many of those the dense kernel can omit too.
        self.dense_omitted = int((self.dense < omitted).sum()) // BAND * BAND
        self._slot = np.full(width, -1)
        self._slot[self.dense] = np.arange(len(self.dense))

    def dense_part(self, X: Any) -> np.ndarray:
        part = np.zeros((X.shape[0], len(self._filled)))
        _gather(*frozen_csr(X), self._slot, part)
        return frozen(part)

    def add(
        self,
        X: Any,
        shifted: np.ndarray,
        weight: np.ndarray,
        order: np.ndarray,
        cell: np.ndarray,
        raw: Cells,
    ) -> bool:
        """Add the sparse columns' sums and products to `raw`. Says whether they were finite."""
        arrays = (shifted, weight, order, cell, self._slot, self.dense, raw.mean, raw.scatter)
        _add_products(*frozen_csr(X), self._omitted, *arrays)
        return bool(np.isfinite(X.data.sum(dtype=np.float64)))

    def finish(self, dense: Cells, raw: Cells) -> Cells:
        """The moments of all columns. `raw` is used up."""
        _centre(*dense.arrays, self._slot, dense.omitted, raw.omitted, raw.mean, raw.scatter)
        return Cells(dense.weight, raw.mean, raw.scatter)


@kernel
def _gather(
    values: np.ndarray, bounds: np.ndarray, columns: np.ndarray, slot: np.ndarray, out: np.ndarray
) -> None:
    for row in range(len(out)):
        for entry in range(bounds[row], bounds[row + 1]):
            if slot[columns[entry]] >= 0:
                out[row, slot[columns[entry]]] = values[entry]


@kernel
def _position(i: Any, j: Any, omitted: int) -> int:
    return (max(i, j) * (max(i, j) + 1) - omitted * (omitted + 1)) // 2 + min(i, j)


@kernel
def _add_products(values: Any, bounds: Any, columns: Any, omitted: int, *arrays: Any) -> None:
    shifted, weight, order, cell, slot, dense, sums, products = arrays
    for row in order:
        total, packed = sums[cell[row]], products[cell[row]]
        for entry in range(bounds[row], bounds[row + 1]):
            i = np.int64(columns[entry])
            if slot[i] >= 0:
                continue
            weighted = np.float64(values[entry]) * (weight[row] if len(weight) else 1.0)
            total[i] += weighted
            for k in range(len(dense)):
                if max(i, dense[k]) >= omitted:
                    packed[_position(i, dense[k], omitted)] += weighted * shifted[row, k]
            if i < omitted:
                continue
            start = _position(i, 0, omitted)
            for other in range(bounds[row], entry + 1):
                if slot[columns[other]] < 0:
                    packed[start + columns[other]] += weighted * values[other]


@kernel
def _centre(
    weight: np.ndarray,
    dense_mean: np.ndarray,
    dense_scatter: np.ndarray,
    slot: np.ndarray,
    dense_omitted: int,
    omitted: int,
    mean: np.ndarray,
    scatter: np.ndarray,
) -> None:
    for cell in np.flatnonzero(weight):
        for i in range(len(slot)):
            mean[cell, i] = (
                dense_mean[cell, slot[i]] if slot[i] >= 0 else mean[cell, i] / weight[cell]
            )
            for j in range((i + 1) * (i >= omitted)):
                at = _position(i, j, omitted)
                if slot[i] >= 0 and slot[j] >= 0:
                    scatter[cell, at] = dense_scatter[
                        cell, _position(slot[i], slot[j], dense_omitted)
                    ]
                else:
                    scatter[cell, at] -= weight[cell] * mean[cell, i] * mean[cell, j]
