"""The proximal models' penalty:  ½‖w₀‖²/ν + (ρ/2) Σₜ ‖θₜ − θ₀‖².

A Newton step under it is a weighted regression, which their closed form solves.
"""

from dataclasses import dataclass

import numpy as np

from mtl_dask.moments import Cells, Moments
from mtl_dask.moments.cells import pack
from mtl_dask.solvers.mixed.isotropic import IsotropicProblem
from mtl_dask.solvers.mixed.problem import Structure
from mtl_dask.solvers.sparse.questions import Curvature, Expansion


@dataclass(frozen=True)
class SharedMeanPenalty:
    nu: float
    rho: float
    #: The features that have no per-task part.
    shared_only: tuple[int, ...]
    #: Whether the outputs are the tasks, as after a 2-D y. Each then repeats the shared model.
    across_outputs: bool

    def by_task(self, point: np.ndarray) -> np.ndarray:
        """A point with the tasks that share a mean along its first axis."""
        return np.vstack([point[0], point[1, :1]])[:, None] if self.across_outputs else point

    def value(self, point: np.ndarray) -> float:
        point = self.by_task(point)
        shared, own = point[-1, :, :-1], point[:-1] - point[-1]
        return float(np.vdot(shared, shared) / self.nu + self.rho * np.vdot(own, own)) / 2

    def lower_bound(self, point: np.ndarray, at: Expansion, reach: float) -> float:
        point, gradient = self.by_task(point), self._by_task(at.gradient)
        total = gradient.sum(axis=0)
        own = np.delete(gradient, self.shared_only, axis=2)
        conjugate = (
            self.nu * np.vdot(total[:, :-1], total[:, :-1]) + np.vdot(own, own) / self.rho
        ) / 2
        # The free shared intercept wants a gradient of zero, and is within reach of its best.
        free = reach * np.abs(total[:, -1]).sum() - total[:, -1] @ point[-1, :, -1]
        return float(at.tangent - np.vdot(gradient, point[:-1]) - conjugate - free)

    def working_set(
        self, point: np.ndarray, at: Expansion | None, current: np.ndarray | None, tol: float
    ) -> np.ndarray:
        return np.arange(point.shape[2] - 1) if current is None else current

    def step(
        self, point: np.ndarray, gradient: np.ndarray, curvature: Curvature, precision: float
    ) -> np.ndarray:
        point, gradient = self.by_task(point), self._by_task(gradient)
        _, outputs, width = gradient.shape
        structure = Structure(standardize=False, shared_only=self.shared_only)
        target = np.empty(point.shape)
        for output in range(outputs):
            moments = (array[output::outputs] for array in curvature[1:])
            cells = _regression(point[:-1, output], gradient[:, output], *moments)
            tasks = np.arange(len(cells))
            keys = tasks, tasks[:1], tasks, 0 * tasks, 0 * tasks, 1 + 0 * tasks
            problem = IsotropicProblem.of(
                Moments(*keys, cells, np.zeros(width), width - 1), structure
            )
            ((slopes, intercepts),) = problem.solve(self.rho, [self.nu])
            target[:, output] = np.hstack([slopes[:, 0], intercepts])
        if self.across_outputs:
            return np.stack(np.broadcast_arrays(target[:-1, 0], target[-1]))
        return target

    def _by_task(self, gradient: np.ndarray) -> np.ndarray:
        return gradient.swapaxes(0, 1) if self.across_outputs else gradient


def _regression(
    point: np.ndarray,
    gradient: np.ndarray,
    weight: np.ndarray,
    mean: np.ndarray,
    scatter: np.ndarray,
) -> Cells:
    """Moments of features and a target whose squared error has this gradient and curvature."""
    slopes, pull = point[:, :-1], gradient[:, -1]
    # A task can have all of its rows in the fold that is left out.
    weight = np.maximum(weight, 1e-300)
    level = np.einsum("tj,tj->t", mean, slopes) + point[:, -1] - pull / weight
    cross = np.einsum("tij,tj->ti", scatter, slopes) - gradient[:, :-1] + pull[:, None] * mean
    # The target's own sum of squares moves no solution.
    packed = np.hstack([pack(scatter), cross, np.zeros((len(cross), 1))])
    return Cells(weight, np.column_stack([mean, level]), packed)
