"""The estimators that choose their own terms: mixed models with groups, curves and links."""

from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.utils._param_validation import Interval, Options, StrOptions

from mtl_dask.core import progress
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError
from mtl_dask.estimators.base import ProbabilisticClassifier, Regressor
from mtl_dask.estimators.inference import InferentialEstimator, column_name, solution_fields
from mtl_dask.estimators.mixed_fit import pose
from mtl_dask.estimators.mixed_problem import MixedProblem
from mtl_dask.estimators.outputs import outputs
from mtl_dask.estimators.planning import Plan, PlanningEstimator
from mtl_dask.features import Encoder
from mtl_dask.features.settings import GroupedSettings
from mtl_dask.model import Model
from mtl_dask.model.contributions import contribution_names, contributions
from mtl_dask.model.families import FAMILIES, Family, Tweedie
from mtl_dask.moments.statistics import Statistics

_TERMS = [StrOptions({"auto"}), "boolean", None, list, tuple]
#: A category with more levels than this is a group.
MOST_LEVELS = 32


class MixedEstimator(InferentialEstimator, PlanningEstimator):
    time_column: int | str | None

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **InferentialEstimator._parameter_constraints,
        "slopes": [*_TERMS, dict],
        "curves": _TERMS,
        "task_curves": [*_TERMS, dict],
        "interactions": [StrOptions({"auto"}), Options(bool, {False}), None, list, tuple],
        "time_column": [None, str, Integral],
        "drift": _TERMS,
        "forbid": [None, list, tuple],
        "signs": [None, dict],
        "variances": [None, dict],
        "shrinkage": [Interval(Real, 0, np.inf, closed="left")],
        "likelihood": [StrOptions({"reml", "ml"})],
    }
    needs_features = False

    def feature_settings(self) -> GroupedSettings:
        time = None if self.time_column is None else column_name(self.time_column)
        settings = {"most_levels": MOST_LEVELS, "time": time}
        return super().feature_settings().model_copy(update=settings)

    def _family(self) -> Family | None:
        """None for classes."""
        return None

    def plan(self, source: Source, encoder: Encoder, earlier: Model | None = None) -> Plan:
        if len(source.schema.target) > 1:
            raise DataError(f"{type(self).__name__} takes one target column, not a 2-D y")
        parameters = {"noise": "common"} | self.get_params(deep=False)
        problem = pose(source, encoder, parameters, self._family(), earlier)
        return Plan(problem.one_pass, partial(self._solve, problem))

    def _solve(self, problem: MixedProblem, statistics: Statistics | None) -> Model:
        encoder, basis, classes = problem.settings.encoder, problem.choice.basis, problem.classes
        with progress.as_one("Fitting"):
            solution = problem.solve(statistics)
        features, task = len(encoder.names), solution.predictor.task
        fields = solution_fields(solution, features, self.uncertainty, type(self).__name__)
        fields["details"]["stepped_down"] = list(problem.stepped_down)
        if classes is not None:
            fields["calibration"] = np.tile([1.0, 0.0], (len(solution.dispersion), 1))
        return self._model(
            encoder,
            solution.predictor.effects[task].labels,
            solution.task_coefficients(features),
            solution.feature_means[:features],
            classes=classes,
            basis=basis if basis.expansions or basis.lattices else None,
            family=solution.family,
            averaged=solution.averaged,
            bounds=solution.bounds,
            closures=problem.closures and problem.closures.table(f"closed({encoder.time})"),
            **fields,
        )

    @property
    def n_passes_(self) -> int:
        """How often the final fit went through the rows."""
        return int(self.model_.details["passes"])

    def contributions(self, X: Any) -> Any:
        """A column for each term. They add up to the link of the prediction.

        Features count from their training means. Beyond two classes, there is a column for each
        class and term. The frame is a Dask one unless X is in memory.
        """
        source, model = self._conformed_source(X), self.model_
        names = contribution_names(model)
        values = outputs(source, model, contributions, np.empty((0, len(names))))
        if isinstance(values, np.ndarray):
            return pd.DataFrame(values, X.index if isinstance(X, pd.DataFrame) else None, names)
        return values.to_dask_dataframe(columns=names)


class MultiTaskRegressor(Regressor, MixedEstimator):
    """Regression on grouped rows, which chooses its own terms and learns their variances.

    Parameters
    ----------
    task_column : name or position of the column of X that holds each row's task.
    groups : further columns that group the rows, nested or crossed as the data shows. An inner
        list is a combination of columns.
    family : "gaussian", or with a log link "poisson", "negative_binomial", "tweedie" or "gamma".
    time_column : a column of dates or numbers, along which levels drift.
    slopes : the features whose slopes differ between tasks, or a dict of such lists by group.
    curves, task_curves : the features whose shared effect bends, and whose bend differs, likewise.
    interactions : the pairs of features that have a surface.
    drift : the task and groups whose levels follow a random walk, and "(shared)" for all rows.
        Each of these five may be "auto" to choose from the data, or False for none.
    forbid : terms that are not to be chosen, as `contributions` names them.
    signs : for some features, 1 or -1: the sign of their slope in every task.
    variances : standard deviations that are given, not learned: {group: {column: sd}}.
    noise : "task" learns a noise variance for each task's intervals, and weighs down a few wild
        tasks; "common" does neither.
    shrinkage : the pull of related variances toward each other, as a number of levels. 0 gives
        the plain mixed model, with one noise variance and no penalty on the shared slopes.
    likelihood : what the variances maximise: "reml", the restricted one, or "ml".
    power : that of the Tweedie family, between 1 and 2.
    unknown_task : "shared" scores a new task by its groups and features; "error" refuses it.
    features : settings for encoding columns, as in a pipeline file's `features` section.
    uncertainty : whether the model keeps what standard errors need. "auto" does up to 80 MiB.
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **MixedEstimator._parameter_constraints,
        "family": [StrOptions(set(FAMILIES) - {"binomial", "multinomial"})],
        "noise": [StrOptions({"task", "common"})],
        "power": [Interval(Real, 1, 2, closed="neither")],
    }

    def __init__(
        self,
        task_column: int | str | None = None,
        groups: list[Any] | None = None,
        *,
        family: str = "gaussian",
        time_column: int | str | None = None,
        slopes: Any = "auto",
        curves: Any = "auto",
        task_curves: Any = "auto",
        interactions: Any = "auto",
        drift: Any = "auto",
        forbid: list[str] | None = None,
        signs: dict[str, int] | None = None,
        variances: dict[str, Any] | None = None,
        noise: str = "task",
        shrinkage: float = 1.0,
        likelihood: str = "reml",
        power: float = 1.5,
        unknown_task: str = "shared",
        features: dict[str, Any] | None = None,
        uncertainty: bool | str = "auto",
    ) -> None:
        self.task_column = task_column
        self.groups = groups
        self.family = family
        self.time_column = time_column
        self.slopes = slopes
        self.curves = curves
        self.task_curves = task_curves
        self.interactions = interactions
        self.drift = drift
        self.forbid = forbid
        self.signs = signs
        self.variances = variances
        self.noise = noise
        self.shrinkage = shrinkage
        self.likelihood = likelihood
        self.power = power
        self.unknown_task = unknown_task
        self.features = features
        self.uncertainty = uncertainty

    def _family(self) -> Family:
        return Tweedie(self.power) if self.family == "tweedie" else FAMILIES[self.family]()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.family != "gaussian"
        return tags


class MultiTaskClassifier(ProbabilisticClassifier, MixedEstimator):
    """Binomial or multinomial logistic regression on grouped rows, which chooses its own terms.

    It takes the parameters of `MultiTaskRegressor`, but for `family`, `noise` and `power`.
    y may hold proportions, with the numbers of trials as `sample_weight`.
    """

    def __init__(
        self,
        task_column: int | str | None = None,
        groups: list[Any] | None = None,
        *,
        time_column: int | str | None = None,
        slopes: Any = "auto",
        curves: Any = "auto",
        task_curves: Any = "auto",
        interactions: Any = "auto",
        drift: Any = "auto",
        forbid: list[str] | None = None,
        signs: dict[str, int] | None = None,
        variances: dict[str, Any] | None = None,
        shrinkage: float = 1.0,
        likelihood: str = "reml",
        unknown_task: str = "shared",
        features: dict[str, Any] | None = None,
        uncertainty: bool | str = "auto",
    ) -> None:
        self.task_column = task_column
        self.groups = groups
        self.time_column = time_column
        self.slopes = slopes
        self.curves = curves
        self.task_curves = task_curves
        self.interactions = interactions
        self.drift = drift
        self.forbid = forbid
        self.signs = signs
        self.variances = variances
        self.shrinkage = shrinkage
        self.likelihood = likelihood
        self.unknown_task = unknown_task
        self.features = features
        self.uncertainty = uncertainty

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = False
        return tags
