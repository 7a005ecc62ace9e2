"""The multi-task proximal SVM and SVR."""

from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from mtl_dask.data.columns import columns_as_tasks, signed_columns
from mtl_dask.data.encoding import encoded
from mtl_dask.data.source import Source
from mtl_dask.data.statistics import scan_moments
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.estimators.base import INPUT_DETAILS, MultiTaskClassifier, MultiTaskRegressor
from mtl_dask.estimators.inference import (
    InferentialEstimator,
    prediction_and_deviation,
    probability_in_task,
    why_no_uncertainty,
)
from mtl_dask.evaluation.cross_validation import FOLDS, validate_penalties
from mtl_dask.evaluation.folds import row_fold
from mtl_dask.features import Encoder
from mtl_dask.labels import canonical
from mtl_dask.model import Deferred, Model
from mtl_dask.moments import Moments
from mtl_dask.solvers.calibration import calibrate, task_odds
from mtl_dask.solvers.covariance import Learned, default_shrinkage, learn_covariance
from mtl_dask.solvers.evidence import choose_penalties
from mtl_dask.solvers.mixed import MixedProblem, isotropic_factor
from mtl_dask.solvers.posterior import posterior
from mtl_dask.solvers.problem import Structure
from mtl_dask.solvers.proximal import MomentProblem
from mtl_dask.solvers.targets import ClassWeight, moment_problem
from mtl_dask.threads import serial_blas

_PENALTY = [StrOptions({"auto"}), Interval(Real, 0, np.inf, closed="neither")]


class ProximalEstimator(InferentialEstimator):
    class_weight: ClassWeight = None

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **MultiTaskClassifier._parameter_constraints,
        "nu": _PENALTY,
        "lam": _PENALTY,
        "pooling": [StrOptions({"partial", "none", "full"})],
        "covariance": [StrOptions({"isotropic", "diagonal", "full"})],
        "shrinkage": [StrOptions({"auto"}), Interval(Real, 0, np.inf, closed="left")],
        "likelihood": [StrOptions({"reml", "ml"})],
        "uncertainty": [StrOptions({"auto"}), "boolean"],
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
        shrinkage: float | str = "auto",
        likelihood: str = "reml",
        uncertainty: bool | str = "auto",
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
        self.shrinkage = shrinkage
        self.likelihood = likelihood
        self.uncertainty = uncertainty

    @property
    def nu_(self) -> float:
        return float(self.model_.details["nu"])

    @property
    def lam_(self) -> float | None:
        """None unless pooling is partial. A learned covariance is shrunk toward it, if at all."""
        return self.model_.details["lam"]

    def _validate_params(self) -> None:
        super()._validate_params()
        if self.covariance == "isotropic":
            needs: dict[str, Any] = {"shrinkage": "auto", "likelihood": "reml"}
            setting = 'covariance="isotropic", which learns no covariance,'
        else:
            needs = {"pooling": "partial", "class_weight": None}
            setting = f"covariance={self.covariance!r}"
            if self.shrinkage == 0:
                needs |= {"lam": "auto", "intercept": "shared"}
                setting += " with shrinkage=0"
        for name, value in needs.items():
            if (given := getattr(self, name)) != value:
                raise SettingsError(f"{setting} needs {name}={value!r}, not {given!r}")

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
        with serial_blas():
            problem = moment_problem(moments, structure, self.class_weight)
            nu, lam = self._penalties(problem, moments)
            details = {
                "nu": nu,
                "lam": lam if self.pooling == "partial" else None,
                "task_rows": np.bincount(moments.task, moments.rows).astype(np.int64),
            }
            if self.covariance == "isotropic":
                assert lam is not None
                rho = structure.rho(nu, lam, problem.n_tasks)
                (coefficients,) = problem.solve(rho, [nu])
                mixed, factor = MixedProblem.of(problem, nu), isotropic_factor(problem, rho)
            else:
                learned = self._learn_covariance(problem, nu, lam)
                mixed, factor, coefficients = learned.problem, learned.factor, learned.coefficients
                details |= learned.details()
        self._moments = moments
        model = self._model(encoder, moments.tasks, coefficients, classes=classes, details=details)
        model = self._with_uncertainty(model, mixed, factor)
        return model if classes is None else self._calibrated(model, moments, mixed, factor)

    def _penalties(self, problem: MomentProblem, moments: Moments) -> tuple[float, float | None]:
        nu, lam = (None if value == "auto" else float(value) for value in (self.nu, self.lam))
        if self.shrinkage == 0:
            # The plain mixed model, which penalises nothing unless asked to.
            return nu or np.inf, None
        if self._validates:
            return validate_penalties(moments, problem.structure, self.class_weight, nu, lam)
        return choose_penalties(problem, nu, lam)

    def _learn_covariance(self, problem: MomentProblem, nu: float, lam: float | None) -> Learned:
        mixed, full = MixedProblem.of(problem, nu), self.covariance == "full"
        target = None
        if lam is not None:
            target = isotropic_factor(problem, problem.structure.rho(nu, lam, problem.n_tasks))
        shrinkage = default_shrinkage(mixed, full) if self.shrinkage == "auto" else self.shrinkage
        return learn_covariance(mixed, target, float(shrinkage), full, self.likelihood == "reml")

    def _with_uncertainty(self, model: Model, mixed: MixedProblem, factor: np.ndarray) -> Model:
        tasks = 0 if self.pooling == "full" else len(model.tasks)
        weighted = self.class_weight is not None
        if reason := why_no_uncertainty(self.uncertainty, weighted, tasks, mixed.n_features):
            return replace(model, details=model.details | {"no_uncertainty": reason})
        return replace(model, uncertainty=Deferred(partial(posterior, mixed, factor, self.pooling)))

    def _calibrated(
        self, model: Model, moments: Moments, mixed: MixedProblem, factor: np.ndarray
    ) -> Model:
        fit = mixed, factor, self.pooling, model.coefficients
        calibration = Deferred(partial(calibrate, moments, self.class_weight, *fit))
        odds = task_odds(moments) if self.class_weight == "balanced" else None
        return replace(model, calibration=calibration, task_odds=odds)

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
    covariance : how the tasks' deviations vary. "isotropic" treats all features alike,
        "diagonal" learns how much each varies, and "full" also how they vary together.
    intercept : "shared" leaves the shared intercept free; "penalized" holds it at zero.
    standardize : penalise features as if scaled to unit variance. `coef_` keeps their units.
    unknown_task : "shared" scores a new task with the shared model; "error" refuses it.
    features : settings for encoding columns, as in a pipeline file's `features` section.
    shrinkage : the pull of a learned covariance toward the isotropic one, as a number of tasks.
        0 gives the plain mixed model.
    likelihood : what a learned covariance maximises: "reml", the restricted one, or "ml".
    uncertainty : whether the model keeps what standard errors need. "auto" does up to 80 MiB.
    """

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predictions; with `return_std`, also each outcome's standard deviation about them."""
        if not return_std:
            return super().predict(X)
        check_is_fitted(self)
        shape = (len(self.tasks_), 2) if self.model_.columns_are_tasks else (2,)
        uncertainty = self._uncertainty()
        both = self._apply_to_rows(X, prediction_and_deviation, shape, uncertainty=uncertainty)
        return both[..., 0], both[..., 1]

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
        shrinkage: float | str = "auto",
        likelihood: str = "reml",
        uncertainty: bool | str = "auto",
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
            shrinkage,
            likelihood,
            uncertainty,
        )
        self.class_weight = class_weight

    def predict_proba(self, X: Any) -> Any:
        """Calibrated probabilities: a column per class, or per task with a 2-D y.

        They describe the classes as frequent as they were in fit, whatever the class weights.
        """
        check_is_fitted(self)
        columns = self.tasks_ if self.model_.columns_are_tasks else self.classes_
        return self._apply_to_rows(X, probability_in_task, (len(columns),))

    def partial_fit(
        self, X: Any, y: Any = None, classes: Any = None, sample_weight: Any = None
    ) -> Self:
        """Add rows, of known or new tasks and classes, as if all rows so far were fitted at once.

        `classes` is needed only while the rows so far hold a single class.
        """
        return self._partial_fit(X, y, sample_weight, classes)
