"""What all estimators share: reading input, predicting, saving and loading."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

import mtl_dask
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError
from mtl_dask.estimators.inputs import (
    array_as_trained,
    as_source,
    column_details,
    fit_encoded,
    require_trainable,
)
from mtl_dask.estimators.outputs import of_scores, outputs, probability_in_task
from mtl_dask.features import Encoder, FeatureSettings
from mtl_dask.features.roles import conformed
from mtl_dask.io.matching import as_trained, open_for_model
from mtl_dask.io.memory.arrays import as_array
from mtl_dask.io.memory.frames import frame_source, is_frame
from mtl_dask.metrics.scores import evaluate
from mtl_dask.model import Coefficients, Model, coefficient_table, read_model, write_model
from mtl_dask.storage.folder import Folder, Location
from mtl_dask.storage.model_files import champion

#: The constraint on a penalty that may be left to the fit.
PENALTY = [StrOptions({"auto"}), Interval(Real, 0, np.inf, closed="neither")]


class MultiTaskEstimator(BaseEstimator):
    """A subclass gives `fit_model`. All that it learns is in `model_`, which is what is saved."""

    task_column: Any
    features: dict[str, Any] | None
    model_: Model
    #: Whether X must hold more than the tasks.
    needs_features: ClassVar[bool] = True

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "task_column": [None, str, Integral, list, tuple],
        "standardize": ["boolean"],
        "features": [None, dict],
        "unknown_task": [StrOptions({"shared", "error"})],
    }

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit on a `Dataset`, or on an array or frame with y. The columns of a 2-D y are tasks."""
        source, settings = self.training_rows(X, y, sample_weight)
        self.model_ = fit_encoded(self.fit_model, source, settings)
        self.model_.details.update(column_details(X))
        return self

    def predict(self, X: Any) -> Any:
        """Predictions in row order: NumPy for arrays and frames in memory, else a Dask array."""
        return self._apply(X, Model.prediction)

    def save(self, location: Location, storage_options: Mapping[str, Any] | None = None) -> None:
        """Write the model to a folder or URL, replacing any model that is there."""
        check_is_fitted(self)
        write_model(self.model_, Folder.at(location, storage_options))

    def coefficient_table(self, tasks: Any = None) -> pd.DataFrame:
        """One row for each coefficient of the given tasks, or of all."""
        check_is_fitted(self)
        return coefficient_table(self.model_, tasks)

    @property
    def tasks_(self) -> np.ndarray:
        """The sorted task labels."""
        return self.model_.tasks

    @property
    def coef_(self) -> np.ndarray:
        """(tasks, features) in original units, behind a class axis for more than two classes."""
        return class_axis_first(self.model_.task_totals.slopes[:-1])

    @property
    def intercept_(self) -> np.ndarray:
        return class_axis_first(self.model_.task_totals.intercepts[:-1])

    @property
    def shared_coef_(self) -> np.ndarray:
        """The slopes that a new task gets."""
        return class_axis_first(self.model_.coefficients.slopes[-1:])[..., 0, :]

    @property
    def shared_intercept_(self) -> np.ndarray:
        return class_axis_first(self.model_.coefficients.intercepts[-1:])[..., 0]

    @property
    def coef_names_(self) -> np.ndarray:
        """The name of each column of `coef_`."""
        return np.array(self.model_.encoder.names, object)

    @property
    def n_features_in_(self) -> int:
        """The columns of X, the task column included."""
        return int(self.model_.details["n_features_in"])

    @property
    def feature_names_in_(self) -> np.ndarray:
        if (names := self.model_.details["feature_names_in"]) is None:
            raise AttributeError("X had no column names")
        return np.array(names, object)

    def fit_model(self, source: Source, encoder: Encoder) -> Model:
        """The model of raw rows under given feature steps. `model_` stays as it is."""
        raise NotImplementedError

    def _model(
        self,
        encoder: Encoder,
        tasks: np.ndarray,
        coefficients: Coefficients,
        means: np.ndarray | None = None,
        **fields: Any,
    ) -> Model:
        """A model that records this estimator. The features' `means` spare a pass to find them."""
        schema = encoder.schema
        if len(schema.target) > 1 and schema.tabular:
            tasks = np.array(schema.target, object)
        if schema.tabular and encoder.means is None and means is not None:
            encoder = replace(encoder, means=means)
        raw = schema.underived()
        columns = len(raw.features) + (self.task_column is not None and raw.task is not None)
        fields["details"] |= {"n_features_in": columns, "feature_names_in": None}
        contiguous = Coefficients(*map(np.ascontiguousarray, coefficients))
        parameters = self.get_params(deep=False)
        return Model(type(self).__name__, parameters, encoder, tasks, contiguous, **fields)

    def feature_settings(self) -> FeatureSettings:
        """The `features` parameter, with whatever other parameters add to it."""
        return FeatureSettings.of(self.features)

    def training_rows(self, X: Any, y: Any, weight: Any) -> tuple[Source, FeatureSettings]:
        """What was passed to `fit`, once it and the parameters have been checked."""
        self._validate_params()
        settings = self.feature_settings()
        source = as_source(X, y, weight, self.task_column, settings)
        require_trainable(source, type(self).__name__, self.needs_features)
        return source, settings

    def _conformed_source(self, X: Any, y: Any = None, weight: Any = None) -> Source:
        """Further rows, with their columns matched to those that were fitted."""
        check_is_fitted(self)
        schema, task_column = self.model_.schema, self.task_column
        if is_frame(X) and schema.tabular:
            schema = schema.for_scoring()
            if y is not None and weight is None:
                schema = replace(schema, weight=FeatureSettings.of(self.features).weight)
            return open_for_model(partial(frame_source, X, y=y, weight=weight), schema, self.model_)
        if not isinstance(X, Source):
            X = X if is_frame(X) or issparse(X) else as_array(X)
            if len(X.shape) == 2 and X.shape[1] != self.n_features_in_:
                raise DataError(
                    f"X has {X.shape[1]} features, but {type(self).__name__} "
                    f"is expecting {self.n_features_in_} features as input"
                )
            if schema.derived or schema.groups:
                names = self.model_.details["feature_names_in"]
                return conformed(array_as_trained(X, y, weight, schema, names), schema)
            if isinstance(task_column, list | tuple):
                (task_column,) = task_column
            if isinstance(task_column, str) and hasattr(self, "feature_names_in_"):
                task_column = list(self.feature_names_in_).index(task_column)
        else:
            X = as_trained(X, self.model_)
            task_column = task_column if X.schema.task is None else None
            task_column = None if schema.task in dict(schema.derived) else task_column
        return conformed(as_source(X, y, weight, task_column), schema)

    def _apply(self, X: Any, function: Callable[[Model, np.ndarray], np.ndarray]) -> Any:
        """A function of each row's scores."""
        source, model = self._conformed_source(X), self.model_
        width = len(model.tasks) if model.columns_are_tasks else model.coefficients.slopes.shape[1]
        empty = function(model, np.empty((0, width)))
        return outputs(source, model, partial(of_scores, function), empty)

    def _metric(self, name: str, X: Source, y: Any, weight: Any) -> float:
        source = self._conformed_source(X, y, weight)
        return evaluate(source, {name: self.model_})[name].overall[name]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class Regressor(RegressorMixin, MultiTaskEstimator):
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """R². A `Dataset` brings its own y, and is scored out of core."""
        if isinstance(X, Source):
            return self._metric("r2", X, y, sample_weight)
        return float(super().score(X, y, None if np.isscalar(sample_weight) else sample_weight))


class Classifier(ClassifierMixin, MultiTaskEstimator):
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **MultiTaskEstimator._parameter_constraints,
        "class_weight": [None, dict, StrOptions({"balanced"})],
    }

    @property
    def classes_(self) -> np.ndarray:
        assert self.model_.classes is not None
        return self.model_.classes

    def decision_function(self, X: Any) -> Any:
        """Scores: positive for the second of two classes, else one column per class."""
        return self._apply(X, Model.decision)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Accuracy. A `Dataset` brings its own y, and is scored out of core."""
        if isinstance(X, Source):
            return self._metric("accuracy", X, y, sample_weight)
        return float(super().score(X, y, None if np.isscalar(sample_weight) else sample_weight))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class ProbabilisticClassifier(Classifier):
    def predict_proba(self, X: Any) -> Any:
        """One column for each class; after a 2-D y, the positive class's for each task."""
        source, model = self._conformed_source(X), self.model_
        columns = self.tasks_ if model.columns_are_tasks else self.classes_
        return outputs(source, model, probability_in_task, np.empty((0, len(columns))))


def load(location: Location, storage_options: Mapping[str, Any] | None = None) -> Any:
    """The fitted estimator that was saved to a folder or URL, or a work directory's champion."""
    folder, _ = champion(Folder.at(location, storage_options))
    return as_estimator(read_model(folder))


def as_estimator(model: Model) -> MultiTaskEstimator:
    estimator: MultiTaskEstimator = getattr(mtl_dask, model.estimator)(**model.parameters)
    estimator.model_ = model
    return estimator


def class_axis_first(array: np.ndarray) -> np.ndarray:
    """From (tasks, outputs, …) to the public shape, which has no axis for a single output."""
    return array[:, 0] if array.shape[1] == 1 else array.swapaxes(0, 1)
