"""Answer requests about squared loss from moments, with no further look at the rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mtl_dask.core.limits import require_memory
from mtl_dask.moments import Moments
from mtl_dask.solvers.sparse.requests import (
    Curvature,
    Each,
    LocalLoss,
    LossRequest,
    Scaling,
    in_turn,
)


class MomentOracle:
    def __init__(self, moments: Moments, scaling: Scaling) -> None:
        self.costly, self.passes = False, 0
        self.each: Each = in_turn
        self._moments, self._outputs = moments, moments.n_targets
        # The targets follow the features, as they do in the moments.
        scale = np.concatenate([scaling.scale, np.ones(self._outputs)])
        self._scaling = Scaling(
            np.concatenate([scaling.centre, scaling.level]), scale, scaling.level
        )
        self._cache: dict[tuple[int | None, bool], Curvature] = {}

    def answer(self, requests: Sequence[LossRequest]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: LossRequest) -> Any:
        point, fold, training = request.point, request.fold, self._rows(request.fold, False)
        if request.step is not None:
            points = (point + length * request.step for length in request.lengths)
            return np.array([self._loss(training, each)[0] for each in points])
        value, gradient = self._loss(training, point)
        held_out = 0.0 if fold is None else self._loss(self._rows(fold, True), point)[0]
        curvature = None
        if (columns := request.columns) is not None:
            task = np.repeat(np.arange(len(gradient)), self._outputs)
            scatter = training.scatter.take(columns, axis=1).take(columns, axis=2)[task]
            mean = training.mean[np.ix_(task, columns)]
            curvature = Curvature(columns, training.weight[task], mean, scatter)
        return LocalLoss(value, value, value, held_out, gradient, curvature)

    def _loss(self, rows: Curvature, point: np.ndarray) -> tuple[float, np.ndarray]:
        slopes, intercepts, n = point[..., :-1], point[..., -1], point.shape[2] - 1
        cross = slopes @ rows.scatter[:, :n] - rows.scatter[:, n:]
        bias = np.einsum("tkj,tj->tk", slopes, rows.mean[:, :n]) + intercepts - rows.mean[:, n:]
        total = rows.weight[:, None] * bias
        squares = np.vdot(cross[..., :n], slopes) - np.einsum("tkk->", cross[..., n:])
        gradient = np.dstack([cross[..., :n] + total[..., None] * rows.mean[:, None, :n], total])
        return 0.5 * (max(squares, 0.0) + np.vdot(total, bias)), gradient

    def _rows(self, fold: int | None, inside: bool) -> Curvature:
        """Each task's moments inside a fold, or outside it."""
        if (fold, inside) not in self._cache:
            moments, tasks = self._moments, len(self._moments.tasks)
            width = moments.cells.width
            require_memory(
                8 * tasks * width**2 * (len(self._cache) + 2 + self._outputs),
                f"The moments of {moments.n_features:,} features in {tasks:,} tasks",
                "Use fewer features.",
            )
            target = np.where((moments.fold == fold) == inside, moments.task, -1)
            cells = moments.cells.grouped(target, tasks)
            self._cache[fold, inside] = Curvature.of(
                cells, moments.origin, np.arange(width), self._scaling
            )
        return self._cache[fold, inside]
