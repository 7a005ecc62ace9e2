"""The multi-task proximal SVM and SVR."""

from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils._param_validation import Interval, StrOptions

from mtl_dask.data.columns import columns_as_tasks, signed_columns
from mtl_dask.data.encoding import encoded
from mtl_dask.data.source import Source
from mtl_dask.data.statistics import scan_moments
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.estimators.base import (
    INPUT_DETAILS,
    MultiTaskClassifier,
    MultiTaskEstimator,
    MultiTaskRegressor,
)
from mtl_dask.evaluation.cross_validation import FOLDS, validate_penalties
from mtl_dask.evaluation.folds import row_fold
from mtl_dask.features import Encoder
from mtl_dask.labels import canonical
from mtl_dask.model import Model
from mtl_dask.moments import Moments
from mtl_dask.solvers.evidence import choose_penalties
from mtl_dask.solvers.problem import Structure
from mtl_dask.solvers.targets import ClassWeight, moment_problem
from mtl_dask.threads import serial_blas

_PENALTY = [StrOptions({"auto"}), Interval(Real, 0, np.inf, closed="neither")]


class ProximalEstimator(MultiTaskEstimator):
    class_weight: ClassWeight = None

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **MultiTaskClassifier._parameter_constraints,
        "nu": _PENALTY,
        "lam": _PENALTY,
        "pooling": [StrOptions({"partial", "none", "full"})],
        "covariance": [StrOptions({"isotropic"})],
        "intercept": [StrOptions({"shared", "penalized"})],
    }

    def __init__(
        self,
        task_column: int | str | None = None,
        nu: float | str = "auto",
        lam: float | str = "auto",
        pooling: str = "partial",
        covariance: str = "isotropic",
        intercept: str = "shared",
        standardize: bool = True,
        unknown_task: str = "shared",
        features: dict[str, Any] | None = None,
    ) -> None:
        self.task_column = task_column
        self.nu = nu
        self.lam = lam
        self.pooling = pooling
        self.covariance = covariance
        self.intercept = intercept
        self.standardize = standardize
        self.unknown_task = unknown_task
        self.features = features

    @property
    def nu_(self) -> float:
        return float(self.model_.details["nu"])

    @property
    def lam_(self) -> float | None:
        """None unless pooling is partial."""
        return self.model_.details["lam"]

    def _fit(self, source: Source, encoder: Encoder) -> Model:
        return self.solve(self.scan(source, encoder), encoder)

    def _partial_fit(self, X: Any, y: Any, weight: Any, classes: Any = None) -> Self:
        if hasattr(self, "model_"):
            if not hasattr(self, "_moments"):
                raise SettingsError("a saved model lacks the moments that partial_fit builds on")
            self._validate_params()
            source, encoder = self._conformed_source(X, y, weight), self.model_.encoder
            moments = Moments.merge([self._moments, self.scan(source, encoder)])
            columns = {name: self.model_.details[name] for name in INPUT_DETAILS}
        else:
            source, encoder, columns = self._training_input(X, y, weight)
            moments = self.scan(source, encoder)
        if classes is not None and len(source.schema.target) == 1:
            moments = moments.with_classes(canonical(np.asarray(classes), "class"))
        self.model_ = self.solve(moments, encoder)
        self.model_.details.update(columns)
        return self

    def scan(self, source: Source, encoder: Encoder) -> Moments:
        """The one pass over the rows."""
        source, folds = encoded(source, encoder), FOLDS if self._validates else 1
        fold_of = partial(row_fold, folds=folds) if self._validates else None
        accumulate = partial(scan_moments, folds=folds, fold_of=fold_of)
        if len(source.schema.target) == 1:
            return accumulate(source, classes=is_classifier(self))
        if not is_classifier(self):
            return accumulate(source).targets_as_tasks()
        source, classes = signed_columns(source)
        if self.class_weight is None:
            return replace(accumulate(source).targets_as_tasks(), classes=classes)
        # Class weights differ between the columns, which then cannot share their moments.
        moments = accumulate(columns_as_tasks(source), classes=True)
        return replace(moments.with_classes(np.array([-1, 1])), classes=classes)

    def solve(self, moments: Moments, encoder: Encoder) -> Model:
        """The model of the rows that the moments stand for."""
        if not len(moments.cells):
            raise DataError("found 0 sample(s): the data is empty, or every weight is zero")
        classes = moments.classes if is_classifier(self) else None
        if classes is not None and len(classes) < 2:
            raise DataError(f"y holds only one class, {classes.tolist()[0]!r}")
        structure = Structure(
            self.pooling,  # type: ignore[arg-type]
            self.intercept == "shared",
            self.standardize,
            tuple(np.flatnonzero(encoder.shared_only)),
        )
        nu, lam = (None if value == "auto" else float(value) for value in (self.nu, self.lam))
        with serial_blas():
            problem = moment_problem(moments, structure, self.class_weight)
            if self._validates:
                nu, lam = validate_penalties(moments, structure, self.class_weight, nu, lam)
            else:
                nu, lam = choose_penalties(problem, nu, lam)
            (coefficients,) = problem.solve(structure.rho(nu, lam, problem.n_tasks), [nu])
        self._moments = moments
        details = {
            "nu": nu,
            "lam": lam if self.pooling == "partial" else None,
            "task_rows": np.bincount(moments.task, moments.rows).astype(np.int64),
        }
        return self._model(encoder, moments.tasks, coefficients, classes=classes, details=details)

    @property
    def _validates(self) -> bool:
        """Class weights are not precisions, so the likelihood cannot choose their penalties."""
        chosen = (self.nu, self.lam) if self.pooling == "partial" else (self.nu,)
        return self.class_weight is not None and "auto" in chosen


class MultiTaskPSVR(MultiTaskRegressor, ProximalEstimator):
    """Multi-task proximal support vector regression, solved exactly in one pass.

    Parameters
    ----------
    task_column : name or position of the column of X that holds each row's task.
    nu : the weight of the squared errors. Larger fits the rows more closely.
    lam : the pull of each task toward the shared model. "auto" chooses either from the data.
    pooling : "partial" is the multi-task model, "none" one model per task, "full" one for all.
    covariance : how the tasks' deviations are taken to vary.
    intercept : "shared" leaves the shared intercept free; "penalized" holds it at zero.
    standardize : penalise features as if scaled to unit variance. `coef_` keeps their units.
    unknown_task : "shared" scores a new task with the shared model; "error" refuses it.
    features : settings for encoding columns, as in a pipeline file's `features` section.
    """

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add rows, of known or new tasks. The result is that of one fit on all rows so far."""
        return self._partial_fit(X, y, sample_weight)


class MultiTaskPSVC(MultiTaskClassifier, ProximalEstimator):
    """Multi-task proximal support vector classification, one class against the rest.

    It takes the parameters of `MultiTaskPSVR`, and

    class_weight : "balanced" gives each class the same total weight within each task; a dict
        gives each class's factor.
    """

    def __init__(
        self,
        task_column: int | str | None = None,
        nu: float | str = "auto",
        lam: float | str = "auto",
        pooling: str = "partial",
        covariance: str = "isotropic",
        intercept: str = "shared",
        standardize: bool = True,
        unknown_task: str = "shared",
        class_weight: ClassWeight = None,
        features: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(
            task_column,
            nu,
            lam,
            pooling,
            covariance,
            intercept,
            standardize,
            unknown_task,
            features,
        )
        self.class_weight = class_weight

    def partial_fit(
        self, X: Any, y: Any = None, classes: Any = None, sample_weight: Any = None
    ) -> Self:
        """Add rows, of known or new tasks and classes, as if all rows so far were fitted at once.

        `classes` is needed only while the rows so far hold a single class.
        """
        return self._partial_fit(X, y, sample_weight, classes)
