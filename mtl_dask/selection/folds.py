"""The one splitter. A row's fold follows from its id or its group, never from its values."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block, Column
from mtl_dask.core.labels import distinct
from mtl_dask.engine.source import Source
from mtl_dask.kernels.compilation import frozen, kernel
from mtl_dask.selection.row_ids import row_ids, with_row_ids

ColumnOf = Callable[[Block], Column]

#: Folds have a seed of their own, or a holdout taken by `row_fraction` would empty one of them.
_FOLD_SEED = 0xF01D


def row_fraction(block: Block, seed: int = 0) -> np.ndarray:
    """A number in [0, 1) that looks random but depends only on the row's id."""
    return _fractions(frozen(row_ids(block)), seed)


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
    fractions = _fractions(frozen(pd.util.hash_array(labels)), _FOLD_SEED)
    return (fractions * folds).astype(np.intp)[codes]


def in_row_folds(source: Source, folds: int) -> Source:
    return with_folds(source, partial(row_fold, folds=folds)) if folds > 1 else source


def with_folds(source: Source, fold_of: Callable[[Block], np.ndarray]) -> Source:
    """Give each row its fold. `fold_of` sees raw rows, with their ids."""
    return with_row_ids(source).map(partial(_with_fold, fold_of))


def _with_fold(fold_of: Callable[[Block], np.ndarray], block: Block) -> Block:
    return replace(block, fold=fold_of(block).astype(np.intp, copy=False))


@kernel
def _fractions(ids: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64 at each id, in a stream that the seed picks."""
    fractions = np.empty(len(ids))
    for row in range(len(ids)):
        bits = (ids[row] + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        fractions[row] = ((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53
    return fractions
