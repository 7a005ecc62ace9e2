"""Tune ν and λ on held-out rows, for the price of one fit."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone, is_classifier
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from mtl_dask.block import Block, Column
from mtl_dask.data.columns import column_at
from mtl_dask.data.encoding import fit_encoder
from mtl_dask.data.frames import column_names, frame_source, is_frame
from mtl_dask.data.source import Source
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.estimators.base import MultiTaskEstimator
from mtl_dask.estimators.inputs import as_source
from mtl_dask.estimators.proximal import ProximalEstimator
from mtl_dask.evaluation.search import Search, SearchResult
from mtl_dask.evaluation.settings import SearchSettings
from mtl_dask.features import Encoder, FeatureSettings
from mtl_dask.model import Model
from mtl_dask.schema import Roles


class GridEdgeWarning(UserWarning):
    """The best point of a search is on the edge of its grid, so a better one may lie beyond."""


def search(
    estimator: Any,
    source: Source,
    settings: SearchSettings,
    validation: Source | None = None,
    encoder: Encoder | None = None,
) -> tuple[ProximalEstimator, SearchResult]:
    """A copy of the estimator, fitted on the source with the best ν and λ, and all the scores.

    The source keeps `settings.columns`. `validation` holds the rows of `settings.validation`.
    """
    if settings.validation is not None and validation is None:
        raise SettingsError(f"the validation set {settings.validation} was not opened")
    tuning = _Tuning(estimator, settings, validation)
    if source.schema.task is not None and tuning.task_column is not None:
        tuning.task_column = source.schema.task
    if encoder is None and validation is None:
        tuning.fit(source)
    else:
        source, features, columns = tuning._training_rows(source, None, None)
        tuning.model_ = tuning._fit(source, encoder or fit_encoder(source, features))
        tuning.model_.details.update(columns)
    tuning.best.model_ = tuning.model_
    return tuning.best, tuning.result


class _Tuning(MultiTaskEstimator):
    """Reads its input as the estimator would, and fits by searching."""

    def __init__(self, estimator: Any, settings: SearchSettings, validation: Source | None) -> None:
        _require_searchable(estimator)
        self.best: ProximalEstimator = clone(estimator)
        self.task_column, self.features = estimator.task_column, estimator.features
        names = ("nu", "lam") if estimator.pooling == "partial" else ("nu",)
        fixed = {name: getattr(estimator, name) for name in names if not getattr(settings, name)}
        axes = {name: [float(value)] for name, value in fixed.items() if value != "auto"}
        self.settings, self.validation = settings.model_copy(update=axes), validation

    def _validate_params(self) -> None:
        """The estimator's have been checked."""

    def _fit(self, source: Source, encoder: Encoder) -> Model:
        best = self.best
        structure = best.objective(encoder).structure
        job = Search(self.settings, structure, is_classifier(best), best.class_weight)
        self.result, self._moments = job.run(source, encoder, self.validation)
        best.set_params(**self.result.best_params)
        if self._moments is None:
            return best._fit(source, encoder)
        return best.solve(self._moments, encoder)


def _require_searchable(estimator: Any) -> None:
    if not isinstance(estimator, ProximalEstimator):
        name = type(estimator).__name__
        raise SettingsError(f"a search tunes MultiTaskPSVR or MultiTaskPSVC, not {name}")
    estimator._validate_params()
    if estimator.covariance != "isotropic":
        raise SettingsError(
            f"covariance={estimator.covariance!r} is learned from the data, not searched: "
            'fit it directly, or search with covariance="isotropic"'
        )


class MultiTaskSearchCV(MetaEstimatorMixin, BaseEstimator):
    """Cross-validate a grid of ν and λ, and refit the best, from one pass over the rows.

    Parameters
    ----------
    estimator : a `MultiTaskPSVR` or `MultiTaskPSVC`.
    param_grid : {"nu": values, "lam": values}. Without values, a penalty keeps the estimator's
        own, or if that is "auto" takes twelve values that suit the data.
    scoring : "mse", or a metric of `evaluate` other than "log_loss". Those beyond "mse", "rmse",
        "r2" and "explained_variance" cost one more pass. Errors are negated, so more is better.
    cv : the number of folds. A row's fold follows from a hash of its values.
    group_column : a column of ids. Rows with the same id share a fold.
    time_column : a column of times. Each of `cv` periods is scored by a model of earlier rows.
    cuts : the times at which those periods start, which saves the pass that would find them.

    Once fitted it has `cv_results_`, `best_params_`, `best_score_`, `best_index_`, `n_splits_`
    and `best_estimator_`, whose methods and fitted attributes it offers as its own.
    """

    def __init__(
        self,
        estimator: Any,
        param_grid: Mapping[str, Any] | None = None,
        *,
        scoring: str = "mse",
        cv: int = 5,
        group_column: str | None = None,
        time_column: str | None = None,
        cuts: Sequence[Any] | None = None,
    ) -> None:
        self.estimator = estimator
        self.param_grid = param_grid
        self.scoring = scoring
        self.cv = cv
        self.group_column = group_column
        self.time_column = time_column
        self.cuts = cuts

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        times: Any = None,
        validation: Any = None,
    ) -> Self:
        """Search and refit. For rows in memory, `groups` or `times` can stand for a column.

        `validation` is a `Dataset`, (X, y) or (X, y, sample_weight) to score on in place of folds.
        The refit does not train on it.
        """
        _require_searchable(self.estimator)
        settings = self._settings(groups is not None, times is not None)
        source = self._source(X, y, sample_weight)
        for name, values in (("groups", groups), ("times", times)):
            source = source if values is None else _with_column(source, name, values)
        if validation is not None:
            validation = self._source(
                *(validation if isinstance(validation, tuple) else [validation])
            )

        self.best_estimator_, self.result_ = search(self.estimator, source, settings, validation)
        if is_frame(X):
            names = column_names(X)
            self.model_.details.update(n_features_in=len(names), feature_names_in=names)
        result = self.result_
        self.cv_results_, self.n_splits_ = _cv_results(result), result.scores.shape[1]
        self.best_index_, self.best_params_ = result.best, result.best_params
        self.best_score_ = float(self.cv_results_["mean_test_score"][result.best])
        if result.edge:
            warnings.warn(result.edge, GridEdgeWarning, stacklevel=2)
        return self

    def predict(self, X: Any, **options: Any) -> Any:
        check_is_fitted(self)
        return self.best_estimator_.predict(X, **options)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The best estimator's own score: R² or accuracy."""
        check_is_fitted(self)
        return float(self.best_estimator_.score(X, y, sample_weight))  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        state = vars(self)
        if name in ("decision_function", "predict_proba", "save") or (
            name.endswith("_") and not name.startswith("_") and "best_estimator_" in state
        ):
            return getattr(state.get("best_estimator_", state.get("estimator")), name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __sklearn_tags__(self) -> Any:
        return get_tags(self.estimator)

    def _settings(self, groups: bool, times: bool) -> SearchSettings:
        grid = {} if self.param_grid is None else self.param_grid
        if not isinstance(grid, Mapping) or set(grid) - {"nu", "lam"}:
            raise SettingsError(f'param_grid is a dict of "nu" and "lam" alone, not {grid!r}')
        if (groups and self.group_column) or (times and self.time_column):
            raise SettingsError("give groups or times as a column or as an array, not both")
        fields = {name: np.ravel(values).tolist() for name, values in grid.items()} | {
            "scoring": self.scoring,
            "folds": self.cv,
            "group": "groups" if groups else self.group_column,
            "time": "times" if times else self.time_column,
            "cuts": None if self.cuts is None else pd.Index(self.cuts).tolist(),
        }
        try:
            return SearchSettings.checked(fields)
        except SettingsError as error:
            raise SettingsError(str(error).replace("folds:", "cv:")) from None

    def _source(self, X: Any, y: Any = None, weight: Any = None) -> Source:
        """The rows, with the column that they are split by kept beside the features."""
        task, settings = self.estimator.task_column, FeatureSettings.of(self.estimator.features)
        if (name := self.group_column or self.time_column) is None:
            return as_source(X, y, weight, task, settings)
        if is_frame(X):
            # Said before the frame is read, so that large ids stay exact.
            task = None if task is None else column_at(tuple(column_names(X)), task)
            roles = Roles(task, categorical=settings.categorical, keep=(name,))
            X, y, weight = frame_source(X, roles, y=y, weight=weight), None, None
        return _set_aside(as_source(X, y, weight, task), name)


def _set_aside(source: Source, name: str) -> Source:
    schema = source.schema
    if not schema.tabular or name not in schema.features:
        return source
    kinds: dict[str, Any] = {
        kind: tuple(other for other in getattr(schema, kind) if other != name)
        for kind in ("numeric", "categorical", "dates")
    }
    changed = replace(schema, keep=(*schema.keep, name), **kinds)
    if name not in schema.numeric:
        return replace(source, schema=changed)
    return source.map(partial(_out_of_matrix, name, schema.numeric.index(name)), changed)


def _out_of_matrix(name: str, position: int, block: Block) -> Block:
    columns = {**block.columns, name: block.X[:, position]}
    return replace(block, X=np.delete(block.X, position, axis=1), columns=columns)


def _with_column(source: Source, name: str, values: Any) -> Source:
    if not source.in_memory:
        raise SettingsError(f"{name} can be an array only for rows in memory: name a column")
    values = np.asarray(values)
    if values.shape != (source.n_rows,):
        raise DataError(f"X has {source.n_rows} rows, but {name} has the shape {values.shape}")
    schema = replace(source.schema, keep=(*source.schema.keep, name))
    return source.map(partial(_attach, name, values), schema)


def _attach(name: str, values: Column, block: Block) -> Block:
    return replace(block, columns={**block.columns, name: values[block.positions]})


def _cv_results(result: SearchResult) -> dict[str, Any]:
    means = result.sign * result.means
    return {
        **{f"param_{name}": values.to_numpy() for name, values in result.candidates.items()},
        "params": result.candidates.to_dict("records"),
        **{f"split{k}_test_score": result.sign * s for k, s in enumerate(result.scores.T)},
        "mean_test_score": means,
        "std_test_score": result.deviations,
        "rank_test_score": pd.Series(-means).rank(method="min").to_numpy(np.int32),
    }
