"""Multi-task logistic regression around a shared model."""

from typing import Any, ClassVar

import numpy as np

from mtl_dask.estimators.base import PENALTY, ProbabilisticClassifier
from mtl_dask.estimators.iterative import IterativeEstimator
from mtl_dask.features import Encoder
from mtl_dask.model import Coefficients
from mtl_dask.model.details import Details
from mtl_dask.selection.path import Candidate
from mtl_dask.selection.training import Training
from mtl_dask.solvers.mixed.targets import ClassWeight
from mtl_dask.solvers.sparse.losses import Logistic
from mtl_dask.solvers.sparse.minimise import Newton
from mtl_dask.solvers.sparse.shared_mean import SharedMeanPenalty

#: λ/T: how much more the shared weights vary than a task's departures from them.
_RATIOS = (256.0, 32.0, 8.0, 2.0, 0.5)
_GROWTH = 3.0 ** np.arange(24)


class MultiTaskLogistic(ProbabilisticClassifier, IterativeEstimator):
    """The penalty of `MultiTaskPSVC` under logistic loss, one class against the rest.

        ½‖w₀‖² + ν Σₜ Σᵢ cᵢ log(1 + exp(−yᵢ zᵢ·θₜ)) + (λ/2T) Σₜ ‖θₜ − θ₀‖²

    Parameters
    ----------
    task_column : name or position of the column of X that holds each row's task.
    nu : the weight of the loss. Larger fits the rows more closely.
    lam : the pull of each task toward the shared model. "auto" cross-validates either.
    standardize : penalise features as if scaled to unit variance. `coef_` keeps their units.
    class_weight : "balanced" gives each class the same total weight within each task; a dict
        gives each class's factor.
    tol : stop once the objective is within this share of its minimum.
    max_iter : the most Newton steps. Running out of them is a `ConvergenceWarning`.
    warm_start : start from the fitted model, matching tasks and features by name.
    unknown_task : "shared" scores a new task with the shared model; "error" refuses it.
    features : settings for encoding columns, as in a pipeline file's `features` section.
    """

    _sizes = ("nu", "lam")
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **IterativeEstimator._parameter_constraints,
        "nu": PENALTY,
        "lam": PENALTY,
    }

    def __init__(
        self,
        task_column: int | str | None = None,
        nu: float | str = "auto",
        lam: float | str = "auto",
        standardize: bool = True,
        class_weight: ClassWeight = None,
        tol: float = 1e-8,
        max_iter: int = 100,
        warm_start: bool = False,
        unknown_task: str = "shared",
        features: dict[str, Any] | None = None,
    ) -> None:
        self.task_column = task_column
        self.nu = nu
        self.lam = lam
        self.standardize = standardize
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.unknown_task = unknown_task
        self.features = features

    @property
    def nu_(self) -> float:
        return float(self.model_.details["nu"])

    @property
    def lam_(self) -> float:
        return float(self.model_.details["lam"] or 0)

    def _frame(self) -> dict[str, bool]:
        return {"centred": self.standardize, "scaled": self.standardize}

    def _start(self, training: Training, fold: int | None) -> Newton:
        point, mean = np.zeros(training.shape), training.mean(fold)
        axis = None if training.columns_are_tasks else 0
        point[..., -1] = Logistic().intercept(0.999 * np.average(mean, axis, training.weight(fold)))
        return Newton(Logistic(), point, training.oracle.costly, fold)

    def _adopt(self, solver: Newton, point: np.ndarray, encoder: Encoder) -> np.ndarray:
        point, shared_only = point.copy(), list(encoder.shared_only)
        if len(encoder.schema.target) > 1:
            point[-1] = point[-1].mean(axis=0)
        point[..., shared_only] = point[-1][:, shared_only]
        return point

    def _penalty(
        self, training: Training, encoder: Encoder, sizes: Candidate, fold: int | None
    ) -> SharedMeanPenalty:
        nu, lam = sizes
        rho = lam / (_task_count(training) * nu)
        return SharedMeanPenalty(nu, rho, encoder.shared_only, training.columns_are_tasks)

    def _paths(self, training: Training) -> list[list[Candidate]]:
        tasks = _task_count(training)
        if self.nu != "auto":
            return [[(float(self.nu), lam) for lam in tasks * 3.0 ** np.arange(8, -8, -1)]]
        spread = (training.deviation * training.frame.gain) ** 2
        # At this ν the penalty on the shared weights matches the curvature of all the rows.
        least = 4 / (training.weight().mean() * tasks * (spread.max() or 1.0))
        if self.lam != "auto":
            return [[(nu, float(self.lam)) for nu in least * _GROWTH]]
        ratios = _RATIOS if tasks > 1 else _RATIOS[:1]
        return [[(nu, ratio * tasks) for nu in least * _GROWTH] for ratio in ratios]

    def _finish(
        self, training: Training, solver: Newton, penalty: SharedMeanPenalty, sizes: Candidate
    ) -> tuple[Coefficients, np.ndarray, Details]:
        coefficients = training.frame.coefficients(penalty.by_task(solver.point))
        calibration = np.tile([1.0, 0.0], (coefficients.slopes.shape[1], 1))
        return coefficients, calibration, {"objective": solver.objective * penalty.nu}


def _task_count(training: Training) -> int:
    return training.shape[1] if training.columns_are_tasks else len(training.tasks)
