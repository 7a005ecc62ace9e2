"""The dirty model: features that the tasks share, plus a few weights that are one task's own."""

from functools import partial
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils._param_validation import Interval, StrOptions

from mtl_dask.core.threads import serial_blas
from mtl_dask.engine.source import Source
from mtl_dask.errors import SettingsError
from mtl_dask.estimators.base import (
    Classifier,
    ProbabilisticClassifier,
    Regressor,
    class_axis_first,
)
from mtl_dask.estimators.convergence import IterativeEstimator
from mtl_dask.estimators.warm_start import carried_over
from mtl_dask.features import Encoder
from mtl_dask.features.fitting import encoded
from mtl_dask.model import Coefficients, Model
from mtl_dask.model.details import Details
from mtl_dask.selection.cross_validation import FOLDS
from mtl_dask.selection.path import Candidate, validate_paths
from mtl_dask.selection.training import Training
from mtl_dask.solvers.mixed.targets import ClassWeight
from mtl_dask.solvers.sparse.dirty import DirtyPenalty, by_task
from mtl_dask.solvers.sparse.losses import CERTAIN, Hinge, Logistic, Loss, RoundedHinge, Squared
from mtl_dask.solvers.sparse.minimise import Newton
from mtl_dask.solvers.sparse.requests import LossRequest, together

_PENALTY = [StrOptions({"auto"}), Interval(Real, 0, np.inf, closed="right")]
#: Each λ on a path, as a share of the least λ that leaves every weight at zero.
_SHARES = 0.6 ** np.arange(24)


class DirtyEstimator(IterativeEstimator):
    class_weight: ClassWeight = None

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **Classifier._parameter_constraints,
        **IterativeEstimator._parameter_constraints,
        "loss": [StrOptions({"logistic", "hinge"})],
        "lambda_b": _PENALTY,
        "lambda_s": _PENALTY,
        "fit_intercept": ["boolean"],
    }

    def __init__(
        self,
        task_column: int | str | None = None,
        lambda_b: float | str = "auto",
        lambda_s: float | str = "auto",
        fit_intercept: bool = True,
        standardize: bool = True,
        tol: float | None = 1e-6,
        max_iter: int = 300,
        warm_start: bool = False,
        unknown_task: str = "shared",
        features: dict[str, Any] | None = None,
    ) -> None:
        self.task_column = task_column
        self.lambda_b = lambda_b
        self.lambda_s = lambda_s
        self.fit_intercept = fit_intercept
        self.standardize = standardize
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.unknown_task = unknown_task
        self.features = features

    @property
    def lambda_b_(self) -> float:
        return float(self.model_.details["lambda_b"])

    @property
    def lambda_s_(self) -> float:
        return float(self.model_.details["lambda_s"])

    @property
    def block_coef_(self) -> np.ndarray:
        """B, shaped like `coef_`: the features that the tasks share."""
        return class_axis_first(self.model_.details["block_coef"])

    @property
    def sparse_coef_(self) -> np.ndarray:
        """S = `coef_` − B: what single tasks need beyond that."""
        return class_axis_first(self.model_.details["sparse_coef"])

    def fit_model(self, source: Source, encoder: Encoder) -> Model:
        if self.lambda_b == self.lambda_s == np.inf:
            raise SettingsError("lambda_b and lambda_s cannot both be infinite")
        self._require_own_weights(encoder)
        folds = FOLDS if "auto" in (self.lambda_b, self.lambda_s) else 1
        rows = encoded(source, encoder)
        training = Training(rows, is_classifier(self), self.class_weight, folds, self.fit_intercept)
        tasks, task_rows = training.tasks, training.task_rows
        if (columns := len(source.schema.target)) > 1:
            tasks, task_rows = np.arange(columns), task_rows.repeat(columns)
        with serial_blas():
            solver = self._start(training, None)
            details: Details = {}
            if folds > 1:
                sizes, details = self._choose(training, solver)
            else:
                sizes = float(self.lambda_b), float(self.lambda_s)
                if self.warm_start and hasattr(self, "model_"):
                    earlier = carried_over(self.model_, encoder, tasks, training.classes)
                    _move(solver, training.point(earlier))
            penalty = self._penalty(training, sizes, None)
            together(training.oracle, [solver.minimise(penalty, self._tol, self.max_iter)])
            coefficients, calibration, own = _solution(training, solver, penalty)
        details |= self._convergence([solver]) | own
        details |= {"lambda_b": sizes[0], "lambda_s": sizes[1]}
        details |= {"passes": training.passes, "task_rows": task_rows}
        fields = {"classes": training.classes, "calibration": calibration, "details": details}
        return self._model(encoder, tasks, coefficients, training.centre, **fields)

    def _choose(self, training: Training, solver: Newton) -> tuple[Candidate, Details]:
        """The best penalties. The solver is moved to a fold's solution for them."""
        paths = self._paths(training)
        if not training.folds:
            return paths[len(paths) // 2][3], {}
        start, penalty = partial(self._start, training), partial(self._penalty, training)
        found = validate_paths(training, paths, start, penalty)
        _move(solver, found.point)
        return (float(found.best[0]), float(found.best[1])), {
            "validation": {"penalties": found.candidates, "loss": found.losses}
        }

    def _loss(self, training: Training, fold: int | None = None) -> Loss:
        return Squared(training.reach)

    def _start(self, training: Training, fold: int | None) -> Newton:
        loss, point = self._loss(training, fold), np.zeros(training.shape)
        if not self.fit_intercept:
            return Newton(loss, point, training.oracle.costly, fold)
        mean = training.mean(fold)
        one_class = (np.abs(mean) > 1 - 1e-12) & (training.classes is not None)
        point[..., -1] = np.where(one_class, CERTAIN * np.sign(mean), loss.intercept(mean))
        return Newton(loss, point, training.oracle.costly, fold, one_class)

    def _penalty(self, training: Training, sizes: Candidate, fold: int | None) -> DirtyPenalty:
        weight = training.weight(fold)
        noise = 1e-13 * weight.max() * self._loss(training).reach
        factor = self._factor(training, fold)
        return DirtyPenalty.of(*sizes, weight.size, factor, noise, self.fit_intercept)

    def _factor(self, training: Training, fold: int | None) -> np.ndarray:
        """What turns a λ into the l1 weight of each feature, when losses are sums."""
        scale = training.scaling.scale
        units = np.ones(len(scale)) if self.standardize else np.where(scale > 0, scale, 1.0)
        return training.weight(fold).mean() * units

    def _paths(self, training: Training) -> list[list[Candidate]]:
        null = self._start(training, None)
        (at,) = training.oracle.answer([LossRequest(null.loss, null.point)])
        size = np.abs(by_task(at.gradient)) / self._factor(training, None)
        size = np.maximum(size, 1e-12 * null.loss.reach or 1.0)
        tasks, top_b, top_s = len(size), size.sum(axis=0).max(), size.max()
        if self.lambda_b != "auto":
            given = float(self.lambda_b)
            return [[(given, each) for each in min(top_s, given) * _SHARES]]
        if self.lambda_s != "auto":
            given = float(self.lambda_s)
            return [[(each, given) for each in min(top_b, tasks * given) * _SHARES]]
        # From separate lassos to the block model.
        ratios = np.geomspace(tasks, 1, min(5, 2 * tasks - 1))
        return [
            [(ratio * each, each) for each in max(top_s, top_b / ratio) * _SHARES]
            for ratio in ratios
        ]


def _move(solver: Newton, point: np.ndarray) -> None:
    """To another fit's point, as far as this fit may start from it."""
    point = point.copy()
    if solver.settled is None:
        point[..., -1] = 0
    else:
        # Tasks that have one class now, or had then, start afresh.
        afresh = solver.settled | ~point[..., :-1].any(axis=2)
        point[afresh] = solver.point[afresh]
    solver.point = point


def _solution(
    training: Training, solver: Newton, penalty: DirtyPenalty
) -> tuple[Coefficients, np.ndarray | None, Details]:
    """The coefficients, the calibration, and the two parts of the weights."""
    slopes, intercepts = training.scaling.coefficients(solver.point)
    block = penalty.block_part(solver.point) * training.scaling.scale
    counts = np.ones(intercepts.shape, bool) if solver.settled is None else ~solver.settled
    if training.columns_are_tasks:
        slopes, intercepts, block, counts = (
            array.swapaxes(0, 1) for array in (slopes, intercepts, block, counts)
        )
    # A new task gets the mean of the tasks that have seen both classes.
    counts = counts | ~counts.any(axis=0)
    share = counts / counts.sum(axis=0)
    coefficients = Coefficients(
        np.vstack([slopes, np.einsum("tk,tkj->kj", share, slopes)[None]]),
        np.vstack([intercepts, (share * intercepts).sum(axis=0)]),
    )
    details: Details = {
        "block_coef": block,
        "sparse_coef": slopes - block,
        "objective": solver.objective / training.weight().mean(),
    }
    calibration = None
    if training.classes is not None:
        calibration = np.tile([_odds_per_score(training, solver), 0.0], (slopes.shape[1], 1))
    return coefficients, calibration, details


def _odds_per_score(training: Training, solver: Newton) -> float:
    """The factor that makes scores the likeliest log-odds. It keeps their signs and order."""
    if isinstance(solver.loss, Logistic):
        return 1.0
    factors = np.geomspace(1 / 8, 16, 36)
    request = LossRequest(Logistic(), 0 * solver.point, step=solver.point, lengths=tuple(factors))
    # As in Platt's method, one imagined error for each task keeps separable classes from certainty.
    weight = training.weight().sum() / training.observations / solver.point.shape[1]
    return float(factors[np.argmin(training.oracle.answer([request])[0] + weight * factors)])


class DirtyRegressor(Regressor, DirtyEstimator):
    """Sparse multi-task regression: the weights are B + S, under l1/l∞ and l1 penalties.

    Parameters
    ----------
    task_column : name or position of the column of X that holds each row's task.
    lambda_b : the penalty on each feature's largest weight in B. Infinity gives separate lassos.
    lambda_s : the penalty on each weight in S. Infinity gives the block model. Both parts are
        used only for 1 < lambda_b / lambda_s < tasks. "auto" cross-validates either.
    fit_intercept : give each task an intercept, which is not penalised.
    standardize : penalise features as if scaled to unit variance. `coef_` keeps their units.
    tol : stop once the objective is within this share of its minimum.
    max_iter : the most Newton steps. Running out of them is a `ConvergenceWarning`.
    warm_start : start from the fitted model, matching tasks and features by name.
    unknown_task : "shared" scores a new task with the tasks' mean model; "error" refuses it.
    features : settings for encoding columns, as in a pipeline file's `features` section.
    """


class DirtyClassifier(ProbabilisticClassifier, DirtyEstimator):
    """Sparse multi-task classification. Beyond two classes, each class is a task of its own.

    It takes the parameters of `DirtyRegressor`, and

    loss : "logistic" or "hinge".
    tol : by default 1e-6, or 1e-4 for hinge loss, whose last digits cost most of its steps.
    class_weight : "balanced" gives each class the same total weight within each task; a dict
        gives each class's factor.
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **DirtyEstimator._parameter_constraints,
        "tol": [None, *DirtyEstimator._parameter_constraints["tol"]],
    }

    def __init__(
        self,
        task_column: int | str | None = None,
        loss: str = "logistic",
        lambda_b: float | str = "auto",
        lambda_s: float | str = "auto",
        fit_intercept: bool = True,
        standardize: bool = True,
        class_weight: ClassWeight = None,
        tol: float | None = None,
        max_iter: int = 300,
        warm_start: bool = False,
        unknown_task: str = "shared",
        features: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(
            task_column,
            lambda_b,
            lambda_s,
            fit_intercept,
            standardize,
            tol,
            max_iter,
            warm_start,
            unknown_task,
            features,
        )
        self.loss = loss
        self.class_weight = class_weight

    @property
    def _tol(self) -> float:
        return float(self.tol or (1e-4 if self.loss == "hinge" else 1e-6))

    def _loss(self, training: Training, fold: int | None = None) -> Loss:
        if self.loss == "logistic":
            return Logistic()
        # Ranking candidates does not need the hinge's sharp corner, which costs most of the steps.
        return Hinge() if fold is None else RoundedHinge()
