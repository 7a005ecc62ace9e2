"""Tune ν and λ on held-out rows, from one pass over them."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, MetaEstimatorMixin
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from mtl_dask.core.block import Block, Column
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.estimators.inputs import as_source, column_details
from mtl_dask.estimators.tuning import require_searchable, tune
from mtl_dask.features import FeatureSettings
from mtl_dask.selection.search import SearchResult
from mtl_dask.selection.settings import SearchSettings


class GridEdgeWarning(UserWarning):
    """The best point of a search is on the edge of its grid, so a better one may lie beyond."""


class MultiTaskSearchCV(MetaEstimatorMixin, BaseEstimator):
    """Cross-validate a grid of ν and λ, and refit the best, from one pass over the rows.

    Parameters
    ----------
    estimator : a `MultiTaskPSVR` or `MultiTaskPSVC`.
    param_grid : {"nu": values, "lam": values}. Without values, a penalty keeps the estimator's
        own, or if that is "auto" takes twelve values that suit the data.
    scoring : "mse", or a metric of `evaluate` other than "log_loss". Those beyond "mse", "rmse",
        "r2" and "explained_variance" cost one more pass. Errors are negated, so more is better.
    cv : the number of folds. A row's fold follows from a hash of its position.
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
        require_searchable(self.estimator)
        settings = self._settings(groups is not None, times is not None)
        source = self._source(X, y, sample_weight)
        for name, values in (("groups", groups), ("times", times)):
            source = source if values is None else _with_column(source, name, values)
        if validation is not None:
            validation = self._source(
                *(validation if isinstance(validation, tuple) else [validation])
            )

        self.best_estimator_, self.result_ = tune(self.estimator, source, settings, validation)
        self.model_.details.update(column_details(X))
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
        return as_source(X, y, weight, task, settings, keep=self.group_column or self.time_column)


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
