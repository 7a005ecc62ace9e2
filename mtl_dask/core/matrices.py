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


def checked_csr(X: Any) -> Any:
    """Any sparse matrix as CSR. SciPy and the kernels follow its indices without checking them."""
    if X.ndim == 2 and X.format == "coo":
        for indices, size in zip(X.coords, X.shape, strict=True):
            _require_indices(indices, size)
    elif X.ndim == 2 and X.format in ("csr", "csc", "bsr"):
        lines, size = np.floor_divide(X.shape, getattr(X, "blocksize", 1))
        lines, size = (size, lines) if X.format == "csc" else (lines, size)
        bounds, stored = X.indptr, min(len(X.indices), len(X.data))
        rises = len(bounds) == lines + 1 and (bounds[:-1] <= bounds[1:]).all()
        if not rises or bounds[0] != 0 or bounds[-1] > stored:
            raise DataError("the sparse matrix is damaged: its indptr does not fit its entries")
        _require_indices(X.indices[: bounds[-1]], size)
    return sp.csr_array(X)


def _require_indices(indices: np.ndarray, size: int) -> None:
    # Read as unsigned, a negative index is a huge one, so that one pass finds both.
    if len(indices) and (unsigned := indices.view(f"u{indices.itemsize}")).max() >= size:
        raise DataError(
            f"the sparse matrix is damaged: it has the index {indices[unsigned.argmax()]}, "
            f"where its shape allows 0 to {size - 1}"
        )


def stacked(matrices: Sequence[Matrix]) -> Matrix:
    """Sparse if any of them is."""
    if any(map(sp.issparse, matrices)):
        return sp.vstack([*map(sp.csr_array, matrices)], "csr")
    return np.concatenate(matrices)
