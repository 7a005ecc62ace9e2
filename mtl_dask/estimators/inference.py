"""What a proximal fit knows beyond its coefficients: their uncertainty and how tasks vary."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
import pandas as pd
from dask.utils import format_bytes
from sklearn.base import is_regressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from mtl_dask.core.limits import require_memory
from mtl_dask.errors import LimitError, SettingsError
from mtl_dask.estimators.base import MultiTaskEstimator, class_axis_first
from mtl_dask.estimators.outputs import new_level_flags, outputs
from mtl_dask.features.settings import GroupedSettings
from mtl_dask.model import Deferred, Uncertainty, coefficient_table, intervals
from mtl_dask.model.deferred import resolved
from mtl_dask.model.details import Details
from mtl_dask.model.intervals import checked_levels, uncertainty_for_intervals
from mtl_dask.model.terms import variance_table
from mtl_dask.solvers.mixed.solution import Solution

Value = TypeVar("Value")

#: By default a model keeps its uncertainty up to this size, and this many features.
UNCERTAINTY_BYTES, UNCERTAINTY_FEATURES = 80 * 2**20, 512


def why_no_uncertainty(wanted: bool | str, weighted: bool, tasks: int, features: int) -> str | None:
    """None where a model is to keep its uncertainty."""
    size = Uncertainty.projected_bytes(tasks, features)
    if weighted:
        return "class weights are not precisions, so they give no standard errors"
    if not wanted:
        return "it was fitted with uncertainty=False"
    what = f"the uncertainty of {tasks:,} task(s) × {features:,} features"
    if wanted != "auto":
        require_memory(3 * size, what.capitalize(), 'Use uncertainty="auto".')
    elif size > UNCERTAINTY_BYTES or features > UNCERTAINTY_FEATURES:
        return (
            f"{what} ({format_bytes(size)}) is past the default limits of "
            f"{format_bytes(UNCERTAINTY_BYTES)} and {UNCERTAINTY_FEATURES} features; "
            "fit with uncertainty=True to keep it"
        )
    return None


def solution_fields(
    solution: Solution, features: int, uncertainty: bool | str, estimator: str
) -> dict[str, Any]:
    """The fields of a model that follow from its solution, beside the tasks' coefficients."""
    if not solution.converged:
        message = (
            f"{estimator} did not converge in {solution.rounds} rounds and {solution.passes} "
            "pass(es): raise `shrinkage`, or name fewer terms"
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
    rows, linear = solution.rows[solution.predictor.task], np.r_[:features, -1]
    details: Details = {
        "task_covariance": solution.task_covariance()[:, linear[:, None], linear],
        "noise_variance": solution.dispersion,
        "log_likelihood": solution.log_likelihood(),
        "converged": solution.converged,
        "rounds": solution.rounds,
        "passes": solution.passes,
        "task_rows": rows,
    }
    fields = {
        "details": details,
        "effects": solution.further_effects(features),
        "drifts": solution.predictor.drifts,
        "terms": solution.fitted_terms,
        "centre": solution.feature_means,
        "noise": solution.fitted_noise,
    }
    if solution.family.link == "softmax":
        details["no_uncertainty"] = (
            "each class is fitted with the others held, which hides their error"
        )
    elif reason := why_no_uncertainty(uncertainty, False, len(rows), features):
        details["no_uncertainty"] = reason
    else:
        fields["uncertainty"] = unless_sharded(
            partial(solution.uncertainty, features), solution.is_sharded
        )
    return fields


def unless_sharded(work: Callable[[], Value], is_sharded: bool) -> Value | Deferred[Value]:
    """Leave work until it is needed, unless it needs a cluster that may be gone by then."""
    return work() if is_sharded else Deferred(work)


class InferentialEstimator(MultiTaskEstimator):
    uncertainty: bool | str
    groups: list[Any] | None

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **MultiTaskEstimator._parameter_constraints,
        "uncertainty": [StrOptions({"auto"}), "boolean"],
        "groups": [None, list, tuple],
    }

    def feature_settings(self) -> GroupedSettings:
        """With the groups. An array's columns are given by position."""
        groups = [
            tuple(map(column_name, g if isinstance(g, list | tuple) else [g]))
            for g in self.groups or ()
        ]
        for number, group in enumerate(groups):
            if not group or len(set(group)) < len(group):
                raise SettingsError(f"groups: {list(group)} is no combination of different columns")
            if set(group) in map(set, groups[:number]):
                raise SettingsError(f"groups: {':'.join(group)!r} is named twice")
        return GroupedSettings.checked(dict(super().feature_settings()) | {"groups": groups})

    @property
    def variances_(self) -> pd.DataFrame:
        """A row for each term: its group, its column, and the sd of its coefficients."""
        model = self.model_
        if not model.terms:
            raise AttributeError("variances_ needs variances that were learned")
        noise = model.noise if model.family is None or model.family.has_dispersion else None
        return variance_table(model.terms, noise, model.classes)

    @property
    def task_noise_variance_(self) -> np.ndarray:
        """That of each task, where they differ."""
        noise, model = self.model_.noise, self.model_
        if noise is None or noise.multiples is None or noise.group != model.task_group:
            return np.full(len(model.tasks), self.noise_variance_)
        return noise.dispersion[0] * noise.multiples[:-1]

    def standard_errors(self, *, shared: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Those of `coef_` and `intercept_`, or of `shared_coef_` and `shared_intercept_`."""
        codes = np.array([-1]) if shared else np.arange(len(self.tasks_))
        errors = class_axis_first(self._uncertainty().standard_errors(codes))
        errors = errors[..., 0, :] if shared else errors
        return errors[..., :-1], errors[..., -1]

    def coefficient_table(self, tasks: Any = None, group: str | None = None) -> pd.DataFrame:
        """One row for each coefficient and knot of the given tasks, or of a group's levels."""
        check_is_fitted(self)
        return coefficient_table(self.model_, tasks, group)

    def new_levels(self, X: Any) -> Any:
        """A column for the task and each group: whether the row's level was not seen in fit.

        The frame is a Dask one unless X is in memory.
        """
        source, model = self._conformed_source(X), replace(self.model_, parameters={})
        names = [model.task_group, *(group.name for group in model.encoder.groups)]
        flags = outputs(source, model, new_level_flags, np.empty((0, len(names)), bool), warn=False)
        if isinstance(flags, np.ndarray):
            return pd.DataFrame(flags, X.index if isinstance(X, pd.DataFrame) else None, names)
        return flags.to_dask_dataframe(columns=names)

    @available_if(is_regressor)
    def predict_quantiles(self, X: Any, quantiles: Any) -> Any:
        """(rows, quantiles) of a new outcome, from its noise, coefficient error and new levels.

        After a 2-D y, (rows, tasks, quantiles). The array is a Dask one unless X is in memory.
        """
        source, model = self._conformed_source(X), self.model_
        levels, uncertainty = checked_levels(quantiles), uncertainty_for_intervals(model)
        empty = np.empty((0, *[len(model.tasks)] * model.columns_are_tasks, len(levels)))
        output = partial(intervals.quantiles, levels)
        return outputs(source, model, output, empty, uncertainty=uncertainty)

    @property
    def task_covariance_(self) -> np.ndarray:
        """The learned covariance of the deviations in original units, the intercept last."""
        return class_axis_first(self._learned("task_covariance")[None])[..., 0, :, :]

    @property
    def noise_variance_(self) -> np.ndarray:
        """The variance of a row of weight one, as learned beside the covariance."""
        return class_axis_first(self._learned("noise_variance")[None])[..., 0]

    @property
    def log_likelihood_(self) -> float:
        """At the learned covariance; restricted unless `likelihood="ml"`."""
        return float(self._learned("log_likelihood"))

    def _learned(self, name: Literal["task_covariance", "noise_variance", "log_likelihood"]) -> Any:
        if name not in self.model_.details:
            raise AttributeError(f"{name}_ needs a covariance that was learned")
        return self.model_.details[name]

    def _uncertainty(self) -> Uncertainty:
        if (uncertainty := resolved(self.model_.uncertainty)) is None:
            reason = self.model_.details["no_uncertainty"]
            raise LimitError(f"this model has no uncertainty: {reason}")
        return uncertainty


def column_name(column: str | int) -> str:
    return f"x{column}" if isinstance(column, Integral) else str(column)
