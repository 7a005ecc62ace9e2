"""Which fold a row falls in. It follows from the row, never from its position."""

import numpy as np
import pandas as pd
import scipy.sparse as sp

from mtl_dask.block import Block, Column
from mtl_dask.compiled import frozen_floats, kernel
from mtl_dask.labels import distinct

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def row_fraction(block: Block, seed: int = 0) -> np.ndarray:
    """A number in [0, 1) that looks random but depends only on the row's values."""
    keys = _column_keys(block.X.shape[1])
    if sp.issparse(block.X):
        entries = _stir(block.X.data.astype(np.float64).view(np.uint64)) * keys[block.X.indices]
        hashes = np.diff(np.append(np.uint64(0), entries.cumsum())[block.X.indptr])
    else:
        hashes = _hash_rows(frozen_floats(block.X), keys)
    y = [] if block.y is None else [block.y] if block.y.ndim == 1 else list(block.y.T)
    for column in [*y, *([] if block.task is None else [block.task])]:
        hashes = hashes * _GOLDEN + _hash_column(column, block)
    return (pd.util.hash_array(hashes + np.uint64(seed)) >> np.uint64(11)) * 2.0**-53


def row_fold(block: Block, folds: int) -> np.ndarray:
    return (row_fraction(block) * folds).astype(np.intp)


def _hash_column(column: Column, block: Block) -> np.ndarray:
    """Equal values give equal hashes, whatever their dtype."""
    if column.dtype.kind in "biuf":
        return pd.util.hash_array(column.astype(np.float64) + 0.0)
    codes, labels = distinct(column, block, "task or class")
    return (
        _hash_column(labels, block) if labels.dtype.kind in "biu" else pd.util.hash_array(labels)
    )[codes]


def _column_keys(count: int) -> np.ndarray:
    return pd.util.hash_array(np.arange(1, count + 1)) | np.uint64(1)


@kernel
def _stir(bits: np.ndarray) -> np.ndarray:
    """Spread a float's high bits over the word. Zero, of either sign, stays zero."""
    magnitude = bits << np.uint64(1)
    bits = (magnitude | (bits >> np.uint64(63))) * (magnitude != 0)
    bits = (bits ^ (bits >> np.uint64(32))) * _GOLDEN
    return bits ^ (bits >> np.uint64(29))


@kernel
def _hash_rows(X: np.ndarray, keys: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(X), np.uint64)
    for row in range(len(X)):
        total = np.uint64(0)
        for j in range(X.shape[1]):
            total += _stir(np.float64(X[row, j]).view(np.uint64)) * keys[j]  # type: ignore[arg-type]
        hashes[row] = total
    return hashes
