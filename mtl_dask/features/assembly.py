"""The compiled loops that lay encoded columns side by side, as a dense or a CSR matrix."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from mtl_dask.core.matrices import Matrix
from mtl_dask.features.categories import GAP
from mtl_dask.kernels.compilation import frozen, frozen_floats, kernel


def assemble(
    X: np.ndarray,
    fill: np.ndarray,
    extra: np.ndarray,
    codes: Sequence[np.ndarray],
    shares: Sequence[np.ndarray],
    sparse: bool,
) -> Matrix:
    """[X with its gaps filled, extra, an indicator for each category's code]

    The code GAP takes the means of all its category's columns, which are the `shares`.
    """
    rows, dense = len(X), X.shape[1] + extra.shape[1]
    starts = np.cumsum([dense, *map(len, shares)])
    values = np.zeros((rows, dense + len(codes) if sparse else starts[-1]))
    _fill(frozen_floats(X), frozen(fill), frozen(extra), values)
    if not sparse:
        for start, code, share in zip(starts, codes, shares, strict=False):
            known = np.flatnonzero(code >= 0)
            values[known, start + code[known]] = 1
            values[code == GAP, start : start + len(share)] = share
        return values
    columns = np.empty(values.shape, np.int32)
    columns[:, :dense] = np.arange(dense)
    for number, code in enumerate(codes):
        values[:, dense + number] = code >= 0
        columns[:, dense + number] = starts[number] + np.maximum(code, 0)
    bounds = np.arange(0, values.size + 1, values.shape[1], dtype=np.int32)
    matrix = sp.csr_array((values.ravel(), columns.ravel(), bounds), shape=(rows, starts[-1]))
    for start, code, share in zip(starts, codes, shares, strict=False):
        if code.min() == GAP:
            means = np.pad(share, (start, starts[-1] - start - len(share)))
            matrix += sp.csr_array((code == GAP)[:, None]) @ sp.csr_array(means[None])
    return matrix


@kernel
def has_nan(X: np.ndarray) -> bool:
    found = False
    for value in X.ravel():
        found |= np.isnan(value)
    return found


@kernel
def _fill(X: np.ndarray, fill: np.ndarray, extra: np.ndarray, out: np.ndarray) -> None:
    n = X.shape[1]
    for row in range(len(X)):
        for j in range(n):
            out[row, j] = fill[j] if np.isnan(X[row, j]) else X[row, j]
        for j in range(extra.shape[1]):
            out[row, n + j] = extra[row, j]
