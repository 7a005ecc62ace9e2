"""The dirty model's penalty:  λ_b Σⱼ maxₜ |Bⱼₜ| + λ_s Σⱼₜ |Sⱼₜ|,  at the best split Θ = B + S.

B is Θ clipped to a level mⱼ for each feature, which leaves one norm of that feature's weights:

    min over m ≥ 0 of  λ_b m + λ_s Σₜ max(|Θⱼₜ| − m, 0)

Its dual ball is max |gₜ| ≤ λ_s with Σ |gₜ| ≤ λ_b. Every (task, output) counts as a task here.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mtl_dask.solvers.sparse.descent import DirtyNorm, descend
from mtl_dask.solvers.sparse.requests import Curvature, LocalLoss

#: Up to this many features, a working set would save less than it costs to keep.
FEW_FEATURES = 128


@dataclass(frozen=True)
class DirtyPenalty:
    norm: DirtyNorm
    #: A gradient this small cannot be told from zero.
    noise: float
    #: Whether the intercepts are free, or held at zero.
    intercept: bool

    @classmethod
    def of(
        cls,
        lambda_b: float,
        lambda_s: float,
        tasks: int,
        factor: np.ndarray,
        noise: float,
        intercept: bool,
    ) -> Self:
        """Either λ may be infinite. `factor` multiplies both, for each feature."""
        # Outside 1 < λ_b/λ_s < tasks one part is zero, and its λ may as well be finite.
        if lambda_b >= tasks * lambda_s:
            lambda_b = 2 * tasks * lambda_s
        elif lambda_b <= lambda_s:
            lambda_s = 2 * lambda_b
        return cls(DirtyNorm(lambda_b / lambda_s, lambda_s * factor), noise, intercept)

    def value(self, point: np.ndarray) -> float:
        slopes = by_task(point)
        used = np.flatnonzero(slopes.any(axis=0))
        return DirtyNorm(self.norm.ratio, self.norm.l1_weight[used]).value(slopes[:, used])

    def block_part(self, point: np.ndarray) -> np.ndarray:
        """B, as (tasks, outputs, features)."""
        level = self.norm.level(np.abs(by_task(point)))
        return np.clip(point[..., :-1], -level, level) + 0.0

    def lower_bound(self, point: np.ndarray, at: LocalLoss, reach: float) -> float:
        """The dual objective that the gradient gives."""
        # Shrinking the dual point into the ball costs at most that share of its objective,
        # since the conjugate of a loss is convex, and zero at zero.
        shrink = max(1.0, self._excess(at).max())
        free = np.maximum(np.abs(at.gradient[..., -1]) - self.noise, 0).sum() * self.intercept
        at_zero = at.tangent - np.einsum("tj,tj->", by_task(at.gradient), by_task(point))
        # Free intercepts want a gradient of zero, and are taken to be within reach of their best.
        return float(at_zero / shrink - reach * free)

    def working_set(
        self, point: np.ndarray, at: LocalLoss | None, current: np.ndarray | None, tol: float
    ) -> np.ndarray | None:
        """The features to step in: `current` itself if it will do, None if it cannot yet say."""
        used = np.count_nonzero(by_task(point), axis=0) > 0
        if len(used) <= FEW_FEATURES:
            return np.arange(len(used)) if current is None else current
        if at is None:
            return None
        violation = np.where(used, np.inf, self._excess(at))
        if current is not None and np.delete(violation, current).max(initial=0) <= 1 + tol / 2:
            return current
        wanted, count = int((violation > 1).sum()), int(used.sum())
        size = max(FEW_FEATURES // 4, min(2 * count, wanted + wanted // 4))
        if size > 0.75 * len(used):
            return np.arange(len(used))
        return np.sort(np.argpartition(-violation, size)[:size])

    def step(
        self, point: np.ndarray, gradient: np.ndarray, curvature: Curvature, precision: float
    ) -> np.ndarray:
        """The point that minimises the penalty plus the quadratic model."""
        columns, weight, mean, scatter = curvature
        start = by_task(point).take(columns, axis=1)
        intercept_gradient = gradient[..., -1].ravel()
        if not self.intercept:
            scatter = scatter + weight[:, None, None] * mean[:, :, None] * mean[:, None, :]
            mean, intercept_gradient = 0 * mean, 0 * intercept_gradient
        # Centring on the curvature's mean takes the free intercepts out of the problem.
        centred = by_task(gradient).take(columns, axis=1) - intercept_gradient[:, None] * mean
        norm = DirtyNorm(self.norm.ratio, self.norm.l1_weight[columns])
        rounding = 1e-14 * weight[:, None] * (1 + 10 * mean**2)
        slopes = descend(norm, start, centred, scatter, rounding, precision)
        shift = np.divide(
            intercept_gradient, weight, out=np.zeros(len(intercept_gradient)), where=weight > 0
        )
        shift += np.einsum("tj,tj->t", slopes - start, mean)
        target = point.copy()
        target[..., columns] = slopes.reshape(*gradient.shape[:2], -1)
        target[..., -1] -= shift.reshape(gradient.shape[:2])
        return target

    def _excess(self, at: LocalLoss) -> np.ndarray:
        """Each feature's dual norm: above 1, its weights want to grow."""
        size = np.maximum(np.abs(by_task(at.gradient)) - self.noise, 0)
        return (
            np.maximum(size.max(axis=0), size.sum(axis=0) / self.norm.ratio) / self.norm.l1_weight
        )


def by_task(array: np.ndarray) -> np.ndarray:
    """(tasks × outputs, features), without the intercepts."""
    return array.reshape(-1, array.shape[-1])[:, :-1]
