"""Moments that grow as blocks of rows arrive, in any order of tasks."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from mtl_dask.block import Block, Matrix, as_numbers, dense
from mtl_dask.by_column import ByColumn
from mtl_dask.compiled import frozen, frozen_rows, kernel
from mtl_dask.errors import DataError, LimitError
from mtl_dask.labels import LabelCodes
from mtl_dask.moments.cells import Cells
from mtl_dask.moments.kernel import add_rows, sort_by_cell
from mtl_dask.moments.labelled import Moments
from mtl_dask.moments.sparse import SparseColumns, canonical_csr
from mtl_dask.threads import slices, thread_count


class Accumulator:
    """Adds up blocks. With `targets`, y holds those columns; without, it holds class labels."""

    def __init__(
        self,
        features: Sequence[str],
        targets: Sequence[str],
        folds: int = 1,
        budget: float = np.inf,
        expected: int = 0,
    ) -> None:
        #: The most bytes to take, and the number of cells to make room for at once.
        self._budget, self._expected = budget, expected
        self._features, self._targets = features, targets
        self._width = len(features) + len(targets)
        self._tasks, self._classes = LabelCodes("task"), LabelCodes("class")
        #: The cell of each (task, fold, class), or -1.
        self._directory = np.full((0, folds, 0), -1, np.int32)
        self._count = 0
        self._cells, self._rows = Cells.zeros(0, self._width), np.zeros(0, np.int64)
        self._origin: np.ndarray | None = None
        self._whole_weights = True
        # With sparse rows, `_cells` holds the filled columns, and `_raw` sums for the others.
        self._sparse: SparseColumns | None = None
        self._raw = Cells.zeros(0, 0)

    def add(self, block: Block) -> None:
        for rows in self._pieces(len(block), 2**18):
            self._add(block.take(rows))

    def _pieces(self, rows: int, size: int) -> list[slice]:
        """Of a size that stays in cache, unless the cells are so many that each gets few rows."""
        return slices(rows, max(size, 20 * self._count))

    def _add(self, block: Block) -> None:
        if self._count == 0 and sp.issparse(block.X):
            # The first block sets the form.
            self._sparse = SparseColumns(canonical_csr(block.X), self._width)
            self._cells = Cells.zeros(0, len(self._sparse.dense))
            self._raw = Cells.zeros(0, self._width)
        Y, weight = self._target_columns(block), block.checked_weight()
        cell = self._cell_of_each_row(block)
        if weight is not None:
            self._whole_weights &= bool((weight == np.rint(weight)).all())
        weight = frozen(np.empty(0) if weight is None else weight, np.float64)
        by_column = isinstance(block.X, ByColumn)
        size = max(2**19 // self._width, 2**12) if by_column else len(block)
        for rows in self._pieces(len(block), size):
            X = block.X if rows == slice(0, len(block)) else block.X[rows]
            if not self._add_rows(X, Y[rows], weight[rows], cell[rows]):
                block.require_finite(block.X, self._features)
                block.require_finite(Y, self._targets)
                raise DataError("the data holds values too large to square as float64")

    def _add_rows(self, X: Matrix, Y: np.ndarray, weight: np.ndarray, cell: np.ndarray) -> bool:
        """Says whether they were all finite."""
        sparse_X = canonical_csr(X) if self._sparse else None
        X = self._sparse.dense_part(sparse_X) if self._sparse else frozen_rows(dense(X))
        order, bounds = sort_by_cell(cell, self._count)
        counts = (
            np.bincount(cell[weight > 0], None, self._count) if len(weight) else np.diff(bounds)
        )
        self._rows[: self._count] += counts
        if self._origin is None:
            row = weight.argmax() if len(weight) else 0
            self._origin = np.concatenate([X[row], Y[row]])
        if not add_rows(X, Y, weight, order, bounds, self._origin, *self._cells.arrays):
            return False
        if self._sparse:
            shifted = np.hstack([X, Y]) - self._origin
            return self._sparse.add(sparse_X, shifted, weight, order, cell, self._raw)
        return True

    def result(self) -> Moments:
        """The moments, in the order first seen; `Moments.merge` sorts them. Call it once."""
        cells, origin = self._cells[: self._count], np.zeros(self._width)
        if self._origin is not None:
            origin[self._sparse.dense if self._sparse else slice(None)] = self._origin
        if self._sparse:
            cells = self._sparse.finish(cells, self._raw[: self._count])
        occupied = np.nonzero(self._directory >= 0)
        order = np.argsort(self._directory[occupied])
        task, fold, label = (codes[order] for codes in occupied)
        moments = Moments(
            tasks=_labels_or_zero(self._tasks),
            classes=_labels_or_zero(self._classes),
            task=task,
            fold=fold,
            label=label,
            rows=self._rows[: self._count],
            cells=cells,
            origin=origin,
            n_features=len(self._features),
            whole_weights=self._whole_weights,
        )
        if moments.rows.all():
            return moments
        return moments.select(moments.rows > 0).without_unused_labels()

    def _target_columns(self, block: Block) -> np.ndarray:
        if not self._targets:
            return frozen(np.empty((len(block), 0)))
        Y = as_numbers(block.y, "the target").reshape(len(block), -1)
        return frozen(Y if block.offset is None else Y - block.offset[:, None], np.float64)

    def _cell_of_each_row(self, block: Block) -> np.ndarray:
        """Number the rows' cells, making room for those not seen before."""
        if block.task is None:
            key = np.zeros(len(block), np.intp)
        else:
            key = self._tasks.encode(block.task, block)
        if (folds := self._directory.shape[1]) > 1:
            key = key * folds + block.fold
        if not self._targets:
            label = self._classes.encode(block.y, block)
            key = key * len(self._classes.labels) + label
        new_tasks = len(_labels_or_zero(self._tasks)) - self._directory.shape[0]
        new_classes = len(_labels_or_zero(self._classes)) - self._directory.shape[2]
        if new_tasks or new_classes:
            padding = ((0, new_tasks), (0, 0), (0, new_classes))
            self._directory = np.pad(self._directory, padding, constant_values=-1)
        cell, count = _number_cells(frozen(key, np.intp), self._directory.ravel(), self._count)
        if Cells.projected_bytes(count, self._width) > self._budget:
            raise LimitError(f"{count:,} cells of moments are past the budget")
        if count > len(self._cells):
            self._make_room(count)
        self._count = count
        return cell

    def _make_room(self, count: int) -> None:
        # Each thread has moments of its own, which are copied as they grow and merge.
        Cells.require_room(count, self._width, len(self._features), copies=2 + 2 * thread_count())
        # Pages that are never written cost nothing, so spare room is free.
        room = max(count, self._expected) * 3 // 2 if self._directory.size > 1 else 1

        def grown(array: np.ndarray) -> np.ndarray:
            larger = np.zeros((room, *array.shape[1:]), array.dtype)
            larger[: self._count] = array[: self._count]
            return larger

        self._rows = grown(self._rows)
        self._cells, self._raw = (Cells(*map(grown, c.arrays)) for c in (self._cells, self._raw))


def _labels_or_zero(codes: LabelCodes) -> np.ndarray:
    """Rows with no task, or no class, all have label 0."""
    return codes.labels if len(codes.labels) else np.zeros(1, np.int64)


@kernel
def _number_cells(key: np.ndarray, directory: np.ndarray, count: int) -> tuple[np.ndarray, int]:
    cell = np.empty(len(key), np.uint32)
    for row in range(len(key)):
        if directory[key[row]] < 0:
            directory[key[row]] = count
            count += 1
        cell[row] = directory[key[row]]
    return cell, count
