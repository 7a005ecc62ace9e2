"""The multi-task proximal SVM and SVR."""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils._param_validation import Interval, StrOptions

from mtl_dask.core.labels import canonical, require_two_classes
from mtl_dask.engine.source import Source
from mtl_dask.errors import SettingsError, require_rows
from mtl_dask.estimators.base import (
    PENALTY,
    MultiTaskClassifier,
    MultiTaskRegressor,
    ProbabilisticClassifier,
)
from mtl_dask.estimators.inference import (
    InferentialEstimator,
    why_no_uncertainty,
)
from mtl_dask.estimators.inputs import column_details
from mtl_dask.estimators.objective import Objective, Solution
from mtl_dask.estimators.one_pass import OnePass
from mtl_dask.estimators.outputs import outputs, prediction_and_deviation
from mtl_dask.features import Encoder
from mtl_dask.features.fitting import fit_encoder
from mtl_dask.model import Deferred, Model
from mtl_dask.moments import Moments
from mtl_dask.solvers.mixed.frequencies import task_odds
from mtl_dask.solvers.mixed.problem import Structure
from mtl_dask.solvers.mixed.targets import ClassWeight


class ProximalEstimator(InferentialEstimator):
    class_weight: ClassWeight = None

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **MultiTaskClassifier._parameter_constraints,
        "nu": PENALTY,
        "lam": PENALTY,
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

    def objective(self, encoder: Encoder) -> Objective:
        structure = Structure.of(vars(self), encoder)
        settings = self.nu, self.lam, self.shrinkage
        nu, lam, shrinkage = (None if value == "auto" else float(value) for value in settings)
        restricted = self.likelihood == "reml"
        return Objective(
            structure, self.class_weight, nu, lam, self.covariance, shrinkage, restricted
        )

    def scan(self, source: Source, encoder: Encoder) -> Moments:
        """The one pass over the rows."""
        return self._pass(source, encoder).moments()

    def solve(self, moments: Moments, encoder: Encoder) -> Model:
        """The model of the rows that the moments stand for."""
        model = self._solved(moments, encoder, partial(Objective.from_moments, moments=moments))
        self._moments = moments
        return model

    def deals_folds(self, encoder: Encoder) -> bool:
        """Whether `scan` keeps folds apart, for `solve` to cross-validate."""
        return self.objective(encoder).validates

    def _pass(self, source: Source, encoder: Encoder) -> OnePass:
        folded = self.deals_folds(encoder)
        return OnePass.of(source, encoder, is_classifier(self), self.class_weight, folded)

    def fit_model(self, source: Source, encoder: Encoder) -> Model:
        """Take the smallest form of the rows: themselves, their moments, or shards of those."""
        for earlier in ("_moments", "_few_rows"):
            self.__dict__.pop(earlier, None)
        one_pass = self._pass(source, encoder)
        if self.covariance == "isotropic" and (few := one_pass.if_wide()):
            one_pass, rows = few, few.rows()
            if rows.suit_dual(self.objective(encoder).structure):
                solve = partial(Objective.from_rows, rows=rows, moments=few.moments)
                model, self._few_rows = self._solved(rows.outline, encoder, solve), few
                return model
        summary = one_pass.moments_or_shards()
        if isinstance(summary, Moments):
            return self.solve(summary, encoder)
        return self._solved(
            summary.outline, encoder, partial(Objective.from_shards, shards=summary)
        )

    def _partial_fit(self, X: Any, y: Any, weight: Any, classes: Any = None) -> Self:
        if hasattr(self, "model_"):
            earlier = self._earlier_moments()
            self._validate_params()
            source, encoder = self._conformed_source(X, y, weight), self.model_.encoder
            moments = Moments.merge([earlier, self.scan(source, encoder)])
            columns = {
                key: self.model_.details[key] for key in ("n_features_in", "feature_names_in")
            }
        else:
            source, settings = self.training_rows(X, y, weight)
            encoder, columns = fit_encoder(source, settings), column_details(X)
            moments = self.scan(source, encoder)
        if classes is not None and len(source.schema.target) == 1:
            moments = moments.with_classes(canonical(np.asarray(classes), "class"))
        self.model_ = self.solve(moments, encoder)
        self.model_.details.update(columns)
        return self

    def _earlier_moments(self) -> Moments:
        if hasattr(self, "_moments"):
            return self._moments
        if hasattr(self, "_few_rows"):
            return self._few_rows.moments()
        raise SettingsError(
            "partial_fit builds on the moments of the earlier rows, which a model lacks once it "
            "has been saved, or if they were spread over a cluster"
        )

    def _solved(
        self, outline: Moments, encoder: Encoder, solve: Callable[[Objective], Solution]
    ) -> Model:
        """`outline` gives the rows' tasks, classes and counts."""
        require_rows(len(outline.cells))
        classes = outline.classes if is_classifier(self) else None
        require_two_classes(classes)
        coefficients, details, calibrate, posterior = solve(self.objective(encoder))
        details["task_rows"] = outline.task_rows
        fields: dict[str, Any] = {"classes": classes, "details": details}
        if classes is not None:
            fields["calibration"] = Deferred(calibrate)
        if self.class_weight == "balanced":
            fields["task_odds"] = task_odds(outline)
        tasks, weighted = len(outline.tasks) * (self.pooling != "full"), bool(self.class_weight)
        if posterior is None:
            details["no_uncertainty"] = "its moments were spread over a cluster"
        elif reason := why_no_uncertainty(self.uncertainty, weighted, tasks, len(encoder.names)):
            details["no_uncertainty"] = reason
        else:
            fields["uncertainty"] = Deferred(posterior)
        means = outline.feature_means() if outline.n_features else None
        return self._model(encoder, outline.tasks, coefficients, means, **fields)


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
        source, model = self._conformed_source(X), self.model_
        empty = np.empty((0, len(self.tasks_), 2) if model.columns_are_tasks else (0, 2))
        both = outputs(
            source, model, prediction_and_deviation, empty, uncertainty=self._uncertainty()
        )
        return both[..., 0], both[..., 1]

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add rows, of known or new tasks. The result is that of one fit on all rows so far."""
        return self._partial_fit(X, y, sample_weight)


class MultiTaskPSVC(ProbabilisticClassifier, ProximalEstimator):
    """Multi-task proximal support vector classification, one class against the rest.

    It takes the parameters of `MultiTaskPSVR`, and

    class_weight : "balanced" gives each class the same total weight within each task; a dict
        gives each class's factor. Probabilities describe the classes as frequent as they were in
        fit, whatever their weights.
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

    def partial_fit(
        self, X: Any, y: Any = None, classes: Any = None, sample_weight: Any = None
    ) -> Self:
        """Add rows, of known or new tasks and classes, as if all rows so far were fitted at once.

        `classes` is needed only while the rows so far hold a single class.
        """
        return self._partial_fit(X, y, sample_weight, classes)
