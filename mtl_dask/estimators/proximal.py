"""The multi-task proximal SVM and SVR."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils._param_validation import Interval, StrOptions

from mtl_dask.core.labels import canonical, require_two_classes
from mtl_dask.engine.few_rows import if_wide
from mtl_dask.engine.label_columns import columns_as_tasks, signed_columns
from mtl_dask.engine.source import Source
from mtl_dask.errors import SettingsError, require_rows
from mtl_dask.estimators.base import (
    PENALTY,
    Classifier,
    ProbabilisticClassifier,
    Regressor,
)
from mtl_dask.estimators.grouping import (
    design_of,
    design_of_moments,
    group_names,
    require_useful_groups,
)
from mtl_dask.estimators.inference import (
    InferentialEstimator,
    solution_fields,
    unless_sharded,
    why_no_uncertainty,
)
from mtl_dask.estimators.inputs import column_details
from mtl_dask.estimators.objective import Fitted, Objective
from mtl_dask.estimators.outputs import outputs, prediction_and_deviation
from mtl_dask.estimators.passes import OnePass
from mtl_dask.estimators.planning import Plan, PlanningEstimator
from mtl_dask.features import Encoder
from mtl_dask.features.fitting import fit_encoder
from mtl_dask.model import Model
from mtl_dask.model.details import Details
from mtl_dask.moments import Moments
from mtl_dask.moments.statistics import Statistics
from mtl_dask.selection.cross_validation import FOLDS
from mtl_dask.selection.folds import in_row_folds
from mtl_dask.selection.wide import WIDEST_MOMENTS
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.frequencies import task_odds
from mtl_dask.solvers.mixed.problem import Structure
from mtl_dask.solvers.mixed.rows import Rows
from mtl_dask.solvers.mixed.targets import ClassWeight
from mtl_dask.solvers.mixed.terms import Terms


class ProximalEstimator(InferentialEstimator, PlanningEstimator):
    class_weight: ClassWeight = None

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **Classifier._parameter_constraints,
        **InferentialEstimator._parameter_constraints,
        "nu": PENALTY,
        "lam": PENALTY,
        "pooling": [StrOptions({"partial", "none", "full"})],
        "covariance": [StrOptions({"auto", "isotropic", "diagonal", "full"})],
        "shrinkage": [StrOptions({"auto"}), Interval(Real, 0, np.inf, closed="left")],
        "likelihood": [StrOptions({"reml", "ml"})],
        "intercept": [StrOptions({"shared", "penalized"})],
    }

    def __init__(
        self,
        task_column: int | str | None = None,
        nu: float | str = "auto",
        lam: float | str = "auto",
        pooling: str = "partial",
        covariance: str = "auto",
        intercept: str = "shared",
        standardize: bool = True,
        unknown_task: str = "shared",
        features: dict[str, Any] | None = None,
        shrinkage: float | str = "auto",
        likelihood: str = "reml",
        uncertainty: bool | str = "auto",
        groups: list[Any] | None = None,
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
        self.groups = groups

    @property
    def nu_(self) -> float:
        return float(self.model_.details["nu"])

    @property
    def lam_(self) -> float | None:
        """None unless pooling is partial. A learned covariance is shrunk toward it, if at all."""
        return self.model_.details["lam"]

    def _validate_params(self) -> None:
        super()._validate_params()
        if self.covariance_form == "isotropic":
            needs: dict[str, Any] = {"shrinkage": "auto", "likelihood": "reml"}
            setting = "The isotropic model, which learns no covariance,"
        else:
            needs = {"pooling": "partial", "class_weight": None}
            setting = f"covariance={self.covariance!r}"
            if self.shrinkage == 0:
                needs |= {"lam": "auto", "intercept": "shared"}
                setting += " with shrinkage=0"
        if self.groups:
            needs |= {"pooling": "partial", "class_weight": None}
            setting = "A model with groups"
            if self.covariance == "full":
                raise SettingsError(f'{setting} learns no full covariance: use covariance="auto"')
        for name, value in needs.items():
            if (given := getattr(self, name)) != value:
                raise SettingsError(f"{setting} needs {name}={value!r}, not {given!r}")

    @property
    def covariance_form(self) -> str:
        """As `covariance`. "auto" stays only where it learns a variance for each source column."""
        learns = self.lam == "auto" and self.pooling == "partial" and self.class_weight is None
        return "isotropic" if self.covariance == "auto" and not learns else self.covariance

    def objective(self, encoder: Encoder) -> Objective:
        structure, form = Structure.of(vars(self), encoder), self.covariance_form
        settings = self.nu, self.lam, self.shrinkage
        nu, lam, shrinkage = (None if value == "auto" else float(value) for value in settings)
        has_one_task = not encoder.schema.task and len(encoder.schema.target) == 1
        if form == "auto" and has_one_task and len(group_names(encoder)) == 1:
            # One task has no variation to learn.
            form = "isotropic"
        task_noise = form == "auto" and shrinkage != 0 and not is_classifier(self)
        restricted = self.likelihood == "reml"
        return Objective(
            encoder, structure, self.class_weight, nu, lam, form, shrinkage, restricted, task_noise
        )

    def one_pass(self, encoder: Encoder) -> OnePass:
        layout: dict[str, Any] = {"parents": group_names(encoder)[1:]}
        classifies, many = is_classifier(self), len(encoder.shared_only) > Terms.unpooled
        is_centred = self.standardize or self.intercept == "shared"
        if many and is_centred and self.pooling == "partial" and not classifies:
            layout |= {"shared_only": encoder.shared_only, "pooled": True}
        folds = FOLDS if self.objective(encoder).validates else 1
        return OnePass(encoder, classifies, self.class_weight is not None, folds, layout)

    def plan(self, source: Source, encoder: Encoder, earlier: Model | None = None) -> Plan:
        for stale in ("_moments", "_few_rows"):
            self.__dict__.pop(stale, None)
        one_pass, objective = self.one_pass(encoder), self.objective(encoder)
        rows = one_pass.encoded(in_row_folds(source, one_pass.folds))
        too_wide_to_learn = objective.covariance == "auto" and len(encoder.names) > WIDEST_MOMENTS
        may_be_dual = objective.covariance == "isotropic" or too_wide_to_learn
        # Rows of an unknown number would have to be read to tell.
        is_long = earlier and earlier.details["task_rows"].sum() > 2 * len(encoder.names)
        if may_be_dual and not (is_long or encoder.groups) and (few := if_wide(rows)):
            return Plan(None, lambda _: self._fit_few_rows(few, one_pass))
        design = design_of(rows, group_names(encoder))
        one_pass = replace(one_pass, may_shard=len(design.chains) == 1)
        return Plan(
            one_pass,
            lambda known: self._fit_statistics(known or one_pass.scan(rows), encoder, design),
        )

    def solve(self, statistics: Statistics, encoder: Encoder) -> Model:
        """The model of the rows that the statistics stand for, with no rows at hand."""
        return self._fit_statistics(statistics, encoder, None)

    def _fit_statistics(
        self, statistics: Statistics, encoder: Encoder, design: Design | None
    ) -> Model:
        if design is None or len(encoder.schema.target) > 1:
            design = design_of_moments(statistics.counts, group_names(encoder))
        design = replace(design, classes=is_classifier(self))
        fit = partial(self.objective(encoder).fit, statistics, design)
        model = self._fitted_model(statistics.counts, encoder, fit, statistics)
        if not statistics.is_sharded:
            self._moments = statistics.gathered()
        return model

    def _fit_few_rows(self, few: Source, one_pass: OnePass) -> Model:
        """Encoded rows in memory, which are fewer than their features."""
        encoder, rows = one_pass.encoder, _dual_rows(few, one_pass.classifies)
        objective, statistics = self.objective(encoder), partial(one_pass.scan, few)
        if not rows.suit_dual(objective.structure):
            return self.solve(statistics(), encoder)
        self._few_rows = statistics
        dual = partial(objective.fit_dual, rows, partial(_fit_by_moments, statistics))
        return self._fitted_model(rows.counts, encoder, dual, None)

    def _partial_fit(self, X: Any, y: Any, weight: Any, classes: Any = None) -> Self:
        if hasattr(self, "model_"):
            parts = [self._earlier_moments()]
            self._validate_params()
            source, encoder = self._conformed_source(X, y, weight), self.model_.encoder
            columns: Details = {
                "n_features_in": self.n_features_in_,
                "feature_names_in": self.model_.details["feature_names_in"],
            }
        else:
            source, settings = self.training_rows(X, y, weight)
            parts, encoder, columns = [], fit_encoder(source, settings), column_details(X)
        one_pass = replace(self.one_pass(encoder), may_shard=False)
        moments = Moments.merge([*parts, one_pass.statistics(source).gathered()])
        if classes is not None and len(source.schema.target) == 1:
            moments = moments.with_classes(canonical(np.asarray(classes), "class"))
        self.model_ = self.solve(Statistics.whole(moments), encoder)
        self.model_.details.update(columns)
        return self

    def _earlier_moments(self) -> Moments:
        if hasattr(self, "_moments"):
            return self._moments
        if hasattr(self, "_few_rows"):
            return self._few_rows().gathered()
        raise SettingsError(
            "partial_fit builds on the moments of the earlier rows, which a model lacks once it "
            "has been saved, or if they were spread over a cluster"
        )

    def _fitted_model(
        self,
        counts: Moments,
        encoder: Encoder,
        fit: Callable[[], Fitted],
        statistics: Statistics | None,
    ) -> Model:
        require_rows(len(counts.cells))
        classes = counts.classes if is_classifier(self) else None
        require_two_classes(classes)
        fitted, features = fit(), len(encoder.names)
        is_sharded = statistics is not None and statistics.is_sharded
        fields: dict[str, Any] = {"details": {"task_rows": counts.task_rows}}
        tasks, weighted = (
            0 if self.pooling == "full" else len(counts.tasks),
            bool(self.class_weight),
        )
        if (solution := fitted.solution) and (
            self.objective(encoder).covariance != "isotropic" or encoder.groups
        ):
            require_useful_groups(solution, group_names(encoder)[1:], is_gaussian=True)
            fields = solution_fields(solution, features, self.uncertainty, type(self).__name__)
            fields["effects"] = fields["effects"] if encoder.groups else ()
        elif reason := why_no_uncertainty(self.uncertainty, weighted, tasks, features):
            fields["details"]["no_uncertainty"] = reason
        else:
            fields["uncertainty"] = unless_sharded(fitted.uncertainty, is_sharded)
        fields["details"] |= {"nu": fitted.nu, "lam": fitted.lam}
        if classes is not None:
            fields["calibration"] = unless_sharded(fitted.calibrate, is_sharded)
            # Given penalties or class weights ask for the published rule: the best score wins.
            chosen = self.nu == "auto" or (self.lam == "auto" and self.pooling == "partial")
            fields["decides_by_odds"] = chosen and self.class_weight is None
        if self.class_weight == "balanced":
            fields["task_odds"] = task_odds(counts)
        means = statistics.pooled.feature_means() if statistics else None
        return self._model(
            encoder, counts.tasks, fitted.coefficients, means, classes=classes, **fields
        )


def _dual_rows(few: Source, classifies: bool) -> Rows:
    classes = None
    if len(few.schema.target) > 1:
        few, classes = signed_columns(few) if classifies else (few, None)
        few = columns_as_tasks(few)
    signs = None if classes is None else np.array([-1, 1])
    rows = Rows.of(list(few.blocks()), few.schema, classifies, signs)
    return rows if classes is None else replace(rows, counts=replace(rows.counts, classes=classes))


def _fit_by_moments(statistics: Callable[[], Statistics], objective: Objective) -> Fitted:
    return objective.fit(statistics(), Design(None, "task", (("task",),)))


class MultiTaskPSVR(Regressor, ProximalEstimator):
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
        covariance: str = "auto",
        intercept: str = "shared",
        standardize: bool = True,
        unknown_task: str = "shared",
        class_weight: ClassWeight = None,
        features: dict[str, Any] | None = None,
        shrinkage: float | str = "auto",
        likelihood: str = "reml",
        uncertainty: bool | str = "auto",
        groups: list[Any] | None = None,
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
            groups,
        )
        self.class_weight = class_weight

    def partial_fit(
        self, X: Any, y: Any = None, classes: Any = None, sample_weight: Any = None
    ) -> Self:
        """Add rows, of known or new tasks and classes, as if all rows so far were fitted at once.

        `classes` is needed only while the rows so far hold a single class.
        """
        return self._partial_fit(X, y, sample_weight, classes)
