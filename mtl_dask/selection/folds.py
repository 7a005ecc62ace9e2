"""Which fold a row falls in. It follows from the row, never from its position."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp

from mtl_dask.core.block import Block, Column
from mtl_dask.core.labels import distinct
from mtl_dask.engine.source import Source
from mtl_dask.kernels.compilation import frozen_floats, kernel

ColumnOf = Callable[[Block], Column]

#: Folds have a seed of their own, or a holdout taken by `row_fraction` would empty one of them.
_FOLD_SEED = 0xF01D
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
        hashes = hashes * _GOLDEN + _hash_column(column)
    for name in sorted(block.columns):
        hashes = hashes * _GOLDEN + _hash_column(block.columns[name])
    return _fraction(hashes, seed)


def row_fold(block: Block, folds: int) -> np.ndarray:
    return (row_fraction(block, _FOLD_SEED) * folds).astype(np.intp)


def group_fold(block: Block, folds: int, column: ColumnOf) -> np.ndarray:
    """Rows with the same id share a fold."""
    ids = column(block)
    # Integers are quicker to hash than to tell apart.
    codes, labels = (
        (slice(None), ids.astype(np.int64))
        if ids.dtype.kind == "i"
        else distinct(ids, block, "group")
    )
    # They keep all their bits, since large ids can differ in the last one alone.
    return (_fraction(pd.util.hash_array(labels), _FOLD_SEED) * folds).astype(np.intp)[codes]


def in_row_folds(source: Source, folds: int) -> Source:
    return with_folds(source, partial(row_fold, folds=folds)) if folds > 1 else source


def with_folds(source: Source, fold_of: Callable[[Block], np.ndarray]) -> Source:
    """Give each row its fold. Raw rows, unlike encoded ones, do not depend on the other rows."""
    return source.map(partial(_with_fold, fold_of))


def _with_fold(fold_of: Callable[[Block], np.ndarray], block: Block) -> Block:
    return replace(block, fold=fold_of(block).astype(np.intp, copy=False))


def _fraction(hashes: np.ndarray, seed: int) -> np.ndarray:
    return (pd.util.hash_array(hashes + np.uint64(seed)) >> np.uint64(11)) * 2.0**-53


def _hash_column(column: Column) -> np.ndarray:
    """Equal values give equal hashes, whatever their dtype. A missing value gives zero."""
    if column.dtype.kind in "biuf":
        values = column.astype(np.float64) + 0.0
        return pd.util.hash_array(values) * (values == values)
    codes, labels = pd.factorize(column)
    labels = pd.Index(np.asarray(labels)).infer_objects().to_numpy()
    if labels.dtype.kind == "M":
        labels = labels.astype("datetime64[us]")
    hashes = _hash_column(labels) if labels.dtype.kind in "biuf" else pd.util.hash_array(labels)
    return np.append(hashes, np.uint64(0))[codes]


def _column_keys(count: int) -> np.ndarray:
    return pd.util.hash_array(np.arange(1, count + 1)) | np.uint64(1)


@kernel
def _stir(bits: np.ndarray) -> np.ndarray:
    """Spread a float's high bits over the word. Zero, of either sign, stays zero."""
    magnitude = bits << np.uint64(1)
    bits = (magnitude | (bits >> np.uint64(63))) * np.minimum(magnitude, np.uint64(1))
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
