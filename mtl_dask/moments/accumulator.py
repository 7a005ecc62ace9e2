"""Moments that grow as blocks of rows arrive, in any order of tasks."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from mtl_dask.core.block import Block, as_numbers
from mtl_dask.core.by_column import ByColumn
from mtl_dask.core.matrices import Matrix, dense, require_width, select_columns, stacked
from mtl_dask.core.threads import slices, thread_count
from mtl_dask.errors import DataError, LimitError
from mtl_dask.kernels.compilation import frozen, frozen_rows
from mtl_dask.moments.cells import Cells
from mtl_dask.moments.directory import Directory
from mtl_dask.moments.kernel import BAND, add_rows, sort_by_cell
from mtl_dask.moments.labelled import Moments, shared_only_first
from mtl_dask.moments.sparse import SparseColumns, canonical_csr

#: Rows wait until there are so many for each cell, since a visit costs more than a row.
ROWS_PER_VISIT = 4
#: And until they hold so many values, since each call of the kernels has a cost of its own.
LEAST_VALUES = 2**16


class _Coded(NamedTuple):
    """Rows as the kernel takes them. Empty weights mean ones."""

    X: Matrix
    Y: np.ndarray
    weight: np.ndarray
    cell: np.ndarray


class Accumulator:
    """Adds up blocks. With `targets`, y holds those columns; without, it holds class labels."""

    def __init__(
        self,
        features: Sequence[str],
        targets: Sequence[str],
        folds: int = 1,
        budget: float = np.inf,
        *,
        shared_only: Sequence[int] = (),
        pooled: bool = False,
        parents: Sequence[str] = (),
        frequency_weights: bool = False,
    ) -> None:
        """`budget` is the most bytes to take.

        The `shared_only` features come first. If `pooled`, their products with each other are
        summed over all tasks.
        """
        self._shared_only, self._order = tuple(shared_only), None
        if shared_only and max(shared_only) >= len(shared_only):
            self._order = shared_only_first(shared_only, len(features))
            features = [features[j] for j in self._order]
        self._features, self._targets, self._budget = features, targets, budget
        self._width = len(features) + len(targets)
        # The kernel omits whole bands of rows.
        self._omitted = len(shared_only) // BAND * BAND if pooled else 0
        self._directory = Directory(folds, parents)
        self._frequency_weights = frequency_weights
        self._shared = Accumulator(features[: self._omitted], (), folds) if self._omitted else None
        self._cells = Cells.zeros(0, self._width, self._omitted)
        self._rows = np.zeros(0, np.int64)
        self._origin: np.ndarray | None = None
        # With sparse rows, `_cells` holds the filled columns, and `_raw` sums for the others.
        self._sparse: SparseColumns | None = None
        self._raw = Cells.zeros(0, 0)
        self._waiting: list[tuple[Block, _Coded]] = []
        self._waiting_rows = 0

    @property
    def nbytes(self) -> int:
        """Without the spare room, which takes no memory until it is written."""
        return self._cells[: self._directory.count].nbytes

    def add(self, block: Block) -> None:
        if self._order is not None:
            require_width(block.X, len(self._order))
            block = replace(block, X=select_columns(block.X, self._order))
        if self._shared:
            X = select_columns(block.X, slice(self._omitted))
            self._shared.add(replace(block, X=X, y=None, task=None))
        least = LEAST_VALUES // max(self._width, 1)
        for rows in self._pieces(len(block), 2**18):
            piece = block if rows.stop - rows.start == len(block) else block.take(rows)
            self._waiting.append((piece, self._coded(piece)))
            self._waiting_rows += len(piece)
            if self._waiting_rows >= max(ROWS_PER_VISIT * self._directory.count, least):
                self.flush()

    def result(self) -> Moments:
        """The moments, in the order first seen; `Moments.merge` sorts them. Call it once."""
        self.flush()
        count, origin = self._directory.count, np.zeros(self._width)
        cells, rows = self._cells[:count], self._rows[:count]
        if self._origin is not None:
            origin[self._sparse.dense if self._sparse else slice(None)] = self._origin
        if self._sparse:
            cells = self._sparse.finish(cells, self._raw[:count])
        keys = self._directory.keys()
        moments = Moments(
            *keys,
            rows,
            cells,
            origin,
            len(self._features),
            self._frequency_weights,
            self._shared.result() if self._shared else None,
            self._directory.parents.result(),
            self._shared_only,
        )
        return moments if rows.all() else moments.select(rows > 0).without_unused_labels()

    def _pieces(self, rows: int, size: int) -> list[slice]:
        """Of a size that stays in cache, unless the cells are so many that each gets few rows."""
        return slices(rows, max(size, 20 * self._directory.count))

    def _coded(self, block: Block) -> _Coded:
        require_width(block.X, len(self._features))
        Y, weight = self._target_columns(block), block.checked_weight()
        known = self._directory.count
        cell = self._directory.cells_of(block, None if self._targets else block.y)
        if (count := self._directory.count) > known:
            self._require_room(count)
        return _Coded(block.X, Y, frozen(np.empty(0) if weight is None else weight, float), cell)

    def flush(self) -> None:
        """Add the rows that were held back to be added together."""
        waiting, self._waiting, self._waiting_rows = self._waiting, [], 0
        if not waiting:
            return
        X, Y, weight, cell = rows = _joined([coded for _, coded in waiting])
        if self._origin is None and sp.issparse(X):
            # The first rows set the form.
            self._sparse = SparseColumns(canonical_csr(X), self._width, self._omitted)
            self._cells = Cells.zeros(0, len(self._sparse.dense), self._sparse.dense_omitted)
            self._raw = Cells.zeros(0, self._width, self._omitted)
        if self._directory.count > len(self._cells):
            self._make_room()
        pieces: Iterable[_Coded] = [rows]
        if isinstance(X, ByColumn):
            # Each piece is turned into rows just before the kernel reads it.
            cuts = self._pieces(len(X), max(2**19 // self._width, 2**12))
            pieces = (
                _Coded(some, Y[cut], weight[cut], cell[cut])
                for cut, some in zip(cuts, X.in_pieces(cuts), strict=True)
            )
        if not all(self._add_rows(*piece) for piece in pieces):
            for block, coded in waiting:
                block.require_finite(block.X, self._features)
                block.require_finite(coded.Y, self._targets)
            raise DataError("the data holds values too large to square as float64")

    def _add_rows(self, X: Matrix, Y: np.ndarray, weight: np.ndarray, cell: np.ndarray) -> bool:
        """Says whether they were all finite."""
        sparse_X = canonical_csr(X) if self._sparse else None
        X = self._sparse.dense_part(sparse_X) if self._sparse else frozen_rows(dense(X))
        count = self._directory.count
        order, bounds = sort_by_cell(cell, count)
        if len(weight):
            self._rows[:count] += np.bincount(cell[weight > 0], minlength=count)
        else:
            self._rows[:count] += np.diff(bounds)
        if self._origin is None:
            row = weight.argmax() if len(weight) else 0
            self._origin = np.concatenate([X[row], Y[row]])
        cells = self._cells.omitted, *self._cells.arrays
        if not add_rows(X, Y, weight, order, bounds, self._origin, *cells):
            return False
        if self._sparse:
            shifted = np.hstack([X, Y]) - self._origin
            return self._sparse.add(sparse_X, shifted, weight, order, cell, self._raw)
        return True

    def _target_columns(self, block: Block) -> np.ndarray:
        if not self._targets:
            return frozen(np.empty((len(block), 0)))
        Y = as_numbers(block.y, "the target").reshape(len(block), -1)
        return frozen(Y if block.offset is None else Y - block.offset[:, None], np.float64)

    def _require_room(self, count: int) -> None:
        if Cells.projected_bytes(count, self._width, self._omitted) > self._budget:
            raise LimitError(f"{count:,} cells of moments are past the budget")
        # Each thread has moments of its own, which are copied as they grow and merge.
        copies = 2 + 2 * thread_count()
        Cells.require_room(count, self._width, len(self._features), copies, self._omitted)

    def _make_room(self) -> None:
        # Pages that are never written cost nothing, so spare room is free.
        room, held = self._directory.count * 3 // 2, len(self._cells)

        def grown(array: np.ndarray) -> np.ndarray:
            larger = np.zeros((room, *array.shape[1:]), array.dtype)
            larger[:held] = array
            return larger

        self._rows = grown(self._rows)
        self._cells, self._raw = (Cells(*map(grown, c.arrays)) for c in (self._cells, self._raw))


def _joined(parts: Sequence[_Coded]) -> _Coded:
    if len(parts) == 1:
        return parts[0]
    matrices, Y, weights, cells = zip(*parts, strict=True)
    if any(map(len, weights)):
        weights = tuple(part.weight if len(part.weight) else np.ones(len(part.Y)) for part in parts)
    return _Coded(
        stacked(matrices),
        frozen(np.concatenate(Y)),
        frozen(np.concatenate(weights)),
        np.concatenate(cells),
    )
