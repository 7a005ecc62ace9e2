"""A run of rows in memory: the unit that every source yields and every kernel takes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse as sp
from dask.sizeof import sizeof

from mtl_dask.core.by_column import ByColumn
from mtl_dask.core.matrices import Matrix
from mtl_dask.core.threads import slices
from mtl_dask.errors import DataError, MissingValueError

#: A NumPy array, or a pandas Categorical, which spares hashing one string per row.
Column: TypeAlias = Any

#: Large enough to bring each task several rows, small enough for one per thread.
BLOCK_BYTES = 2**25


@dataclass(frozen=True)
class Block:
    X: Matrix
    y: Column = None
    task: Column = None
    weight: np.ndarray | None = None
    offset: np.ndarray | None = None
    #: Where rows have been dealt into folds.
    fold: Column = None
    #: Categorical, date and kept columns, by name.
    columns: Mapping[str, Column] = field(default_factory=dict)
    #: For messages: where the rows came from, and their positions there, counted from 0.
    origin: str = ""
    positions: range | np.ndarray | None = None

    def __len__(self) -> int:
        return int(self.X.shape[0])

    def __sizeof__(self) -> int:
        """Dask places and spills results by this."""
        return int(sizeof([self.X, self.y, self.task, self.weight, self.positions]))

    def take(self, rows: slice | np.ndarray) -> Self:
        """The rows that a slice, a mask or an array of indices selects."""
        positions: Any = range(len(self)) if self.positions is None else self.positions
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            rows = np.flatnonzero(rows)
        if isinstance(positions, range) and not isinstance(rows, slice):
            positions = positions.start + positions.step * rows
        else:
            positions = positions[rows]
        arrays = {
            name: getattr(self, name) for name in ("X", "y", "task", "weight", "offset", "fold")
        }
        return replace(
            self,
            **{name: _rows_of(array, rows) for name, array in arrays.items() if array is not None},
            columns={name: column[rows] for name, column in self.columns.items()},
            positions=positions,
        )

    def split(self, rows: int) -> Iterator[Self]:
        """Consecutive blocks of at most so many rows."""
        return (self.take(piece) for piece in slices(len(self), rows))

    def place(self, row: int) -> str:
        """Where a row came from, in words."""
        position = row if self.positions is None else self.positions[row]
        return f"row {position}" + (f" of {self.origin}" if self.origin else "")

    def require(self, valid: np.ndarray, problem: str) -> None:
        """Raise for the first row that is not valid."""
        if not valid.all():
            raise DataError(f"{problem} in {self.place(int(np.argmin(valid)))}")

    def require_finite(self, matrix: Matrix, names: Sequence[str]) -> None:
        """Raise for the first NaN or infinity among columns that belong to these rows."""
        if sp.issparse(matrix):
            entries = matrix.tocoo()
            bad = ~np.isfinite(entries.data)
            rows, columns, values = entries.row[bad], entries.col[bad], entries.data[bad]
        else:
            matrix = matrix.reshape(len(self), -1)
            rows, columns = np.nonzero(~np.isfinite(matrix))
            values = matrix[rows, columns]
        if len(rows):
            error, value = (
                (MissingValueError, "NaN") if np.isnan(values[0]) else (DataError, "infinity")
            )
            raise error(f"column {names[columns[0]]!r} holds {value} in {self.place(rows[0])}")

    @property
    def weights(self) -> np.ndarray:
        """Those of the rows as float64, ones if they have none."""
        return np.ones(len(self)) if self.weight is None else self.weight.astype(np.float64)

    def exposed(self) -> Self:
        """Without the rows whose offset is the log of no exposure."""
        if self.offset is None or not (is_idle := np.isneginf(self.offset)).any():
            return self
        return self.take(~is_idle)

    def counted(self) -> Self:
        """Without the rows of weight zero, whose tasks and classes nothing else knows of."""
        weight = self.checked_weight()
        return self if weight is None or weight.all() else self.take(weight > 0)

    def checked_weight(self, column: str | None = None) -> np.ndarray | None:
        if self.weight is not None:
            valid = np.isfinite(self.weight) & (self.weight >= 0)
            problem = "the sample weight is negative, NaN or infinite"
            self.require(valid, problem if column is None else f"column {column!r}: {problem}")
        return self.weight


def _rows_of(array: Any, rows: slice | np.ndarray) -> Any:
    # `take` is several times as fast as indexing, on narrow rows.
    gathers = isinstance(array, np.ndarray | ByColumn) and isinstance(rows, np.ndarray)
    return array.take(rows, axis=0) if gathers and array.flags.c_contiguous else array[rows]


def as_numbers(values: Column, name: str) -> np.ndarray:
    """Values as float32 where they are that already, else as float64."""
    if isinstance(values, pd.Categorical):
        values = np.asarray(values)
    if values.dtype in (np.float32, np.float64):
        return values
    if values.dtype.kind in "cmM":
        kind = "Complex" if values.dtype.kind == "c" else "Date"
        raise DataError(f"{kind} data not supported in {name}")
    try:
        return values.astype(np.float64)
    except ValueError as error:
        raise DataError(f"{name} must hold numbers: {error}") from error
