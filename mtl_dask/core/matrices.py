"""What differs between the forms that a block's features can take."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp

from mtl_dask.core.by_column import ByColumn
from mtl_dask.errors import DataError

#: A NumPy array, a `ByColumn` that acts as one, or a SciPy CSR array.
Matrix: TypeAlias = Any


def dense(X: Matrix) -> np.ndarray:
    return X.toarray() if sp.issparse(X) else np.asarray(X)


def less_row(X: Matrix, row: np.ndarray) -> Matrix:
    """X − row. A sparse X fills in only where the row is not zero."""
    if sp.issparse(X):
        return X - sp.csr_array(np.ones((X.shape[0], 1))) @ sp.csr_array(row[None])
    return X - row


def select_columns(X: Matrix, columns: Any) -> Matrix:
    """X[:, columns], in the layout of X."""
    if isinstance(X, ByColumn):
        chosen = [X.columns[j] for j in np.arange(X.shape[1])[columns]]
        return ByColumn(chosen) if chosen else np.empty((len(X), 0), X.dtype)
    return X[:, columns] if sp.issparse(X) or isinstance(columns, slice) else X.take(columns, 1)


def column_of(X: Matrix, position: int) -> np.ndarray:
    if isinstance(X, ByColumn):
        return X.columns[position].astype(X.dtype, copy=False)
    return dense(X[:, position : position + 1])[:, 0]


def require_width(X: Matrix, columns: int) -> None:
    """A Dask chunk need not have the shape that it claims, and the kernels check nothing."""
    if X.shape[1] != columns:
        raise DataError(f"some rows have {X.shape[1]} features, where {columns} were declared")


def stacked(matrices: Sequence[Matrix]) -> Matrix:
    """Sparse if any of them is."""
    if any(map(sp.issparse, matrices)):
        return sp.vstack([*map(sp.csr_array, matrices)], "csr")
    return np.concatenate(matrices)
