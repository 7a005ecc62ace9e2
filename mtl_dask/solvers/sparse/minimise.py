"""Proximal Newton:  minimise  Σᵢ cᵢ ℓ(yᵢ, zᵢ·θ) + Ω(θ).

Each step minimises Ω plus a quadratic model of the loss over a working set of features. It stops
on a duality gap, which bounds the distance from the best objective over all features.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mtl_dask.solvers.sparse.dirty import DirtyPenalty
from mtl_dask.solvers.sparse.losses import Loss
from mtl_dask.solvers.sparse.requests import Curvature, LocalLoss, LossRequest, SolverCoroutine

#: Tried in one pass when a whole step fails, and scaled down if all of them fail too.
LENGTHS = 0.5 ** np.arange(1, 7)
#: Above this gap, a step is sure to change the curvature.
FAR = 0.5


@dataclass
class Newton:
    """A point with what is known there, which a next penalty starts from at no cost."""

    loss: Loss
    point: np.ndarray
    #: Whether passes cost more than curvature does.
    costly: bool
    #: The fold that is left out.
    fold: int | None = None
    #: (tasks, outputs): those that stay as they are.
    settled: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.iterations, self.objective, self.gap = 0, np.inf, np.inf
        self._at: LocalLoss | None = None
        self._curvature: Curvature | None = None
        self._fresh, self._stretch = False, 1.0

    def minimise(
        self, penalty: DirtyPenalty, tol: float, max_iter: int
    ) -> SolverCoroutine[LocalLoss]:
        """Step until the relative gap is at most `tol`, for at most `max_iter` steps."""
        if self._at is None:
            yield from self._move(self.point, penalty.working_set(self.point, None, None, tol))
        before, anchor, curved = np.inf, None, not self.loss.quadratic
        for remaining in range(max_iter, -1, -1):
            at = self._at
            assert at is not None
            self.iterations += remaining > 0
            rounding = self._measure(penalty, at)
            if self.gap <= tol or not remaining:
                break
            left = self.gap - rounding
            if left < rounding:
                reached, before = self.point, np.inf
                yield from self._sharpen(penalty, anchor)
                anchor = reached
                continue
            current = None if self._curvature is None else self._curvature.columns
            columns = penalty.working_set(self.point, at, current, tol)
            other = columns is not current
            # An old curvature serves for as long as it shrinks the gap quickly. A new one comes
            # with the next pass where passes are costly, and else before the step.
            if self.costly:
                now, renew = False, other or (curved and left > min(0.01 * before, FAR))
            else:
                now = other or (curved and left > 0.2 * before and not self._fresh)
                renew = curved and left > FAR and not other
            if now or current is None:
                yield from self._move(self.point, columns)
            precision = 0.03 * max(tol, 0.0 if self.costly else min(left, 1.0))
            moved = yield from self._step(penalty, precision, columns if renew else None)
            if not moved and self._fresh and not other:
                break
            if not moved:
                yield from self._move(self.point, columns)
            before = left
        assert self._at is not None
        return self._at

    def _measure(self, penalty: DirtyPenalty, at: LocalLoss) -> float:
        """Set the objective and the gap. Returns the part of the gap that rounding a loss makes."""
        self.objective = at.exact + penalty.value(self.point)
        if self.objective <= 0:
            self.gap = 0.0
            return 0.0
        bound = penalty.lower_bound(self.point, at, self.loss.reach)
        self.gap = float(np.clip(1 - bound / self.objective, 0, 1))
        return (at.exact - at.tangent) / self.objective

    def _step(self, penalty: DirtyPenalty, precision: float, columns: Any) -> SolverCoroutine[bool]:
        """Go toward the model's minimum as far as lowers the objective, if any length does."""
        start, at = self.point, self._at
        assert at is not None
        assert self._curvature is not None
        stretch, self._stretch = self._stretch if self._fresh else 1.0, 1.0
        target = penalty.step(start, at.gradient, self._curvature.over(stretch), precision)
        if np.array_equal(target, start):
            return False
        # The last steps improve the gradient while the objective changes by less than rounding.
        now, then = penalty.value(start), penalty.value(target)
        ceiling = (at.value + now) * (1 + 1e-12)
        step = target - start
        trial = yield from self._ask(target, columns)
        if self.loss.quadratic or trial.value + then <= ceiling:
            self._accept(target, trial)
            # Curvature falls as a classifier grows surer, so its early steps all stop short.
            # Where this one ended still well on the way down, the next goes further.
            first, last = (np.vdot(each.gradient, step) + then - now for each in (at, trial))
            if last < 0.1 * first < 0:
                self._stretch = 1 + min(2 * last / first, 1.0)
            return True
        for lengths in (LENGTHS * LENGTHS[-1] ** attempt for attempt in range(8)):
            values = yield LossRequest(self.loss, start, self.fold, None, step, tuple(lengths))
            values = values + [penalty.value(start + length * step) for length in lengths]
            if values.min() <= ceiling:
                point = start + lengths[values.argmin()] * step
                yield from self._move(point, self._curvature.columns)
                return True
        return False

    def _sharpen(self, penalty: DirtyPenalty, anchor: np.ndarray | None) -> SolverCoroutine[None]:
        """Narrow the loss's rounding. The solution moves with the width along nearly a line."""
        self.loss, point = self.loss.sharper(), self.point
        if anchor is not None:
            step, lengths = point - anchor, (0.0, 1 / 6, 1 / 3)
            values = yield LossRequest(self.loss, point, self.fold, None, step, lengths)
            values = values + [penalty.value(point + length * step) for length in lengths]
            point = point + lengths[values.argmin()] * step
        current = None if self._curvature is None else self._curvature.columns
        yield from self._move(point, penalty.working_set(point, self._at, current, 0.0))

    def _move(self, point: np.ndarray, columns: np.ndarray | None) -> SolverCoroutine[None]:
        self._accept(point, (yield from self._ask(point, columns)))

    def _accept(self, point: np.ndarray, at: LocalLoss) -> None:
        self.point, self._at, self._fresh = point, at, at.curvature is not None
        self._curvature = at.curvature or self._curvature

    def _ask(self, point: np.ndarray, columns: np.ndarray | None) -> SolverCoroutine[LocalLoss]:
        at: LocalLoss = yield LossRequest(self.loss, point, self.fold, columns)
        if self.settled is not None:
            at.gradient[self.settled] = 0
            if at.curvature is not None:
                at.curvature.scatter[self.settled.ravel()] = 0
        return at
