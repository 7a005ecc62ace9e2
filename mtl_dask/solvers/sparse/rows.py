"""Answer a request from rows: one sweep gives the loss, its gradient and its curvature."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from mtl_dask.core.block import Block
from mtl_dask.core.limits import require_memory
from mtl_dask.core.matrices import Matrix, select_columns
from mtl_dask.core.schema import positional_names
from mtl_dask.kernels.compilation import frozen, frozen_csr, frozen_floats, kernel
from mtl_dask.model import Coefficients
from mtl_dask.model.products import row_scores
from mtl_dask.moments import Accumulator, Cells
from mtl_dask.moments.kernel import add_rows, sort_by_cell
from mtl_dask.solvers.sparse.requests import Curvature, Each, LocalLoss, LossRequest, Scaling


@dataclass(frozen=True)
class SolverRows:
    """A block with its labels turned into numbers."""

    X: Matrix
    #: None where there is one task.
    task: np.ndarray | None
    #: (outputs, rows), as is `weight`, which may have one output that stands for all.
    y: np.ndarray
    weight: np.ndarray
    offset: np.ndarray | None
    fold: np.ndarray | None

    def scores(self, coefficients: Coefficients) -> np.ndarray:
        """(outputs, rows), without the offset."""
        slopes, intercepts = coefficients
        if self._multiplies:
            return slopes[0] @ self.X.T + intercepts[0, :, None]
        return np.ascontiguousarray(row_scores(self.X, self.codes, coefficients).T)

    def add_gradient(self, slope: np.ndarray, gradient: np.ndarray) -> None:
        """The transpose of `scores`: add each row, times its slopes, to its task."""
        if self._multiplies:
            gradient[0, :, :-1] += slope @ self.X
            gradient[0, :, -1] += slope.sum(axis=1)
        elif sp.issparse(self.X):
            _add_sparse_rows(*frozen_csr(self.X), self.codes, slope, gradient)
        else:
            _add_dense_rows(frozen_floats(self.X), self.codes, slope, gradient)

    @property
    def codes(self) -> np.ndarray:
        return frozen(np.zeros(self.y.shape[1]) if self.task is None else self.task, np.intp)

    @property
    def _multiplies(self) -> bool:
        """Whether BLAS can do the work in float64 without a copy of X."""
        return self.task is None and not sp.issparse(self.X) and self.X.dtype == np.float64


@dataclass
class LossSums:
    """What some rows add to the answer, in the features' own units."""

    losses: np.ndarray
    gradient: np.ndarray
    #: One cell for each (output, task), with means taken from the scaling's centre.
    cells: Cells

    @classmethod
    def zeros(cls, request: LossRequest) -> "LossSums":
        if request.step is not None:
            return cls(np.zeros(len(request.lengths)), np.zeros(0), Cells.zeros(0, 0))
        gradient = np.zeros(request.point.shape)
        if request.columns is None:
            return cls(np.zeros(4), gradient, Cells.zeros(0, 0))
        count, width = gradient[..., 0].size, len(request.columns)
        require_memory(
            4 * Cells.projected_bytes(count, width),
            f"The curvature of {width:,} features in {count:,} tasks",
            "Use larger penalties or fewer features.",
        )
        return cls(np.zeros(4), gradient, Cells.zeros(count, width))

    @classmethod
    def merge(cls, parts: Sequence["LossSums"]) -> "LossSums":
        if len(parts) == 1:
            return parts[0]
        cells = Cells.merge([part.cells for part in parts])
        losses, gradients = zip(*((part.losses, part.gradient) for part in parts), strict=True)
        return cls(np.sum(losses, axis=0), np.sum(gradients, axis=0), cells)

    def add(self, rows: SolverRows, request: LossRequest, scaling: Scaling, each: Each) -> None:
        loss, weight = request.loss, np.broadcast_to(rows.weight, rows.y.shape)
        scores = rows.scores(scaling.coefficients(request.point))
        if rows.offset is not None:
            scores += rows.offset
        if request.fold is not None:
            weight, every = weight * (rows.fold != request.fold), weight
        if request.step is not None:
            change = rows.scores(scaling.coefficients(request.step))
            for number, length in enumerate(request.lengths):
                self.losses[number] += np.vdot(weight, loss.value(rows.y, scores + length * change))
            return
        derivatives = loss.derivatives(rows.y, scores)
        for number, values in enumerate(
            (derivatives.value, *loss.bounds(rows.y, scores, derivatives))
        ):
            self.losses[number] += np.vdot(weight, values)
        if request.fold is not None:
            self.losses[3] += np.vdot(every - weight, derivatives.value)
        rows.add_gradient(weight * derivatives.slope, self.gradient)
        if request.columns is not None:
            self._add_curvature(
                rows, weight * derivatives.curvature, request.columns, scaling, each
            )

    def answer(self, request: LossRequest, scaling: Scaling) -> Any:
        if request.step is not None:
            return self.losses
        sums, total = self.gradient[..., :-1], self.gradient[..., -1:]
        gradient = np.dstack([(sums - total * scaling.centre) * scaling.scale, total])
        curvature = None
        if (columns := request.columns) is not None:
            by_task = np.arange(len(self.cells)).reshape(-1, len(gradient)).T.ravel()
            curvature = Curvature.of(self.cells[by_task], scaling.centre[columns], columns, scaling)
        value, exact, tangent, held_out = self.losses
        return LocalLoss(value, exact, tangent, held_out, gradient, curvature)

    def _add_curvature(
        self,
        rows: SolverRows,
        weight: np.ndarray,
        columns: np.ndarray,
        scaling: Scaling,
        each: Each,
    ) -> None:
        tasks, origin = len(self.gradient), scaling.centre[columns]
        X = rows.X if len(columns) == rows.X.shape[1] else select_columns(rows.X, columns)
        outputs = [self.cells[first : first + tasks] for first in range(0, len(self.cells), tasks)]
        add = _adder(X, rows.codes, weight.sum(axis=0) > 0, tasks, origin)
        if (factors := _proportions(weight)) is None:
            each(lambda pair: add(*pair), list(zip(outputs, weight, strict=True)))
            return
        common = Cells.zeros(tasks, len(columns))
        add(common, weight[0])
        for cells, factor in zip(outputs, factors, strict=True):
            cells.add(common, np.arange(tasks), np.full(tasks, factor))


def _proportions(weight: np.ndarray) -> np.ndarray | None:
    """Each output's weights as a multiple of the first's: so under squared loss, and at zero."""
    if len(weight) == 1 or not weight[0].any():
        return None
    factors = weight.sum(axis=1) / weight[0].sum()
    pairs = zip(weight[1:], factors[1:], strict=True)
    same = all((np.abs(row - factor * weight[0]) <= 1e-9 * row).all() for row, factor in pairs)
    return factors if same else None


def _adder(
    X: Matrix, codes: np.ndarray, counts: np.ndarray, tasks: int, origin: np.ndarray
) -> Callable[[Cells, np.ndarray], object]:
    """A function that adds the rows, under given weights, to their tasks' cells."""

    def add_sparse(cells: Cells, weight: np.ndarray) -> None:
        accumulator = Accumulator(positional_names("x", X.shape[1]), ())
        accumulator.add(Block(X, np.zeros_like(codes), codes, weight))
        found = accumulator.result()
        cells.add(found.cells_about(origin), found.tasks[found.task])

    if sp.issparse(X):
        return add_sparse
    # All outputs share one sort. Rows that never count go to a last cell, which is left out.
    order, bounds = sort_by_cell(np.where(counts, codes, tasks).astype(np.uint32), tasks + 1)
    rows = frozen_floats(X), frozen(np.empty((len(X), 0)))
    return lambda cells, weight: add_rows(
        *rows, frozen(weight), order, bounds[:-1], origin, 0, *cells.arrays
    )


@kernel
def _add_dense_rows(X: np.ndarray, codes: np.ndarray, slope: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(X)):
        for output in range(len(slope)):
            factor, total = slope[output, row], out[codes[row], output]
            for j in range(X.shape[1]):
                total[j] += factor * X[row, j]
            total[-1] += factor


@kernel
def _add_sparse_rows(
    values: np.ndarray,
    bounds: np.ndarray,
    columns: np.ndarray,
    codes: np.ndarray,
    slope: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(len(codes)):
        for output in range(len(slope)):
            factor, total = slope[output, row], out[codes[row], output]
            for entry in range(bounds[row], bounds[row + 1]):
                total[columns[entry]] += factor * values[entry]
            total[-1] += factor
