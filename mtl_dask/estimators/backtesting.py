"""Forecast the past from rolling origins, to see how an estimator would have done."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier

from mtl_dask.core import progress
from mtl_dask.core.block import Block
from mtl_dask.core.schema import Schema
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source
from mtl_dask.errors import SettingsError, require_rows
from mtl_dask.estimators.base import MultiTaskEstimator
from mtl_dask.estimators.inputs import as_source, require_trainable
from mtl_dask.estimators.rolling import RollingFit
from mtl_dask.estimators.search import MultiTaskSearchCV
from mtl_dask.estimators.tuning import require_searchable
from mtl_dask.features import Summary
from mtl_dask.features.basis import PIECE_ENTRIES
from mtl_dask.features.roles import conformed, with_column_kept
from mtl_dask.io.memory.frames import is_frame
from mtl_dask.io.memory.held_frame import column_names
from mtl_dask.metrics.backtests import Backtest, backtest_of
from mtl_dask.metrics.baselines import Baselines, Target
from mtl_dask.metrics.forecast_errors import ErrorSums, ForecastScorer
from mtl_dask.model import Model
from mtl_dask.selection.ageing import reweighted_summary
from mtl_dask.selection.history import RollingWindows, RunningTotal, TrainingWindow
from mtl_dask.selection.settings import SearchSettings
from mtl_dask.selection.timeline import ROW_TIME, Timeline

#: The posterior of more tasks would cost more than an origin's fit, so their intervals do without.
MOST_POSTERIOR_TASKS = 10_000


def backtest(
    estimator: Any,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    time_column: str | int | None = None,
    origins: int | None = None,
    horizon: float | None = None,
) -> Backtest:
    """Fit a copy of the estimator on the rows up to each origin, and score it on those that follow.

    Parameters
    ----------
    estimator : any of this package, or a `MultiTaskSearchCV`. It stays as it is.
    X, y, sample_weight : as for `fit`. A time that `fit` would take as a feature is one here too.
    time_column : a column of dates or of numbers. By default, the estimator's own.
    origins : how many. They lie a horizon apart. By default up to 4, in the later half of the time.
    horizon : how far to forecast, in days or in the numbers' units. By default a week of daily
        rows, four weeks of weekly ones, three months of monthly ones, or a twelfth of the numbers.
    """
    if time_column is None and (time_column := getattr(estimator, "time_column", None)) is None:
        raise SettingsError("a backtest needs each row's time: name its column with time_column")
    search = None
    if isinstance(estimator, MultiTaskSearchCV):
        require_searchable(estimator.estimator)
        estimator, search = estimator.estimator, estimator._settings(False, False)
    if not isinstance(estimator, MultiTaskEstimator):
        name = type(estimator).__name__
        raise SettingsError(f"a backtest takes an estimator of mtl_dask, not {name}")
    time = _name_of(time_column, X)
    estimator._validate_params()
    settings = estimator.feature_settings()
    # A time that is dropped is read all the same, and kept beside the features.
    reading = settings.model_copy(update={"drop": tuple(n for n in settings.drop if n != time)})
    source = as_source(X, y, sample_weight, estimator.task_column, reading)
    if time in settings.drop:
        source = with_column_kept(source, time)
    for name in search.columns if search else ():
        source = with_column_kept(source, name)
    require_trainable(source, type(estimator).__name__, estimator.needs_features)
    return backtest_rows(estimator, source, time, origins, horizon, TrainingWindow(), search)


def backtest_rows(
    estimator: Any,
    source: Source,
    time: str,
    count: int | None,
    horizon: float | None,
    window: TrainingWindow,
    search: SearchSettings | None,
) -> Backtest:
    """Of rows whose columns have their roles."""
    timeline = Timeline.of(source, time)
    calendar, origins = timeline.calendar, timeline.calendar.origins(count, horizon)
    history = RollingWindows.of(timeline, origins, window)
    # Tasks come and go over time, and a search's own rows or cuts may lie past an origin.
    estimator = clone(estimator).set_params(unknown_task="shared")
    search = search and search.model_copy(update={"validation": None, "cuts": None})
    has_log_link = getattr(estimator, "family", "gaussian") != "gaussian"
    target = Target(source.schema.target, is_classifier(estimator), has_log_link, ROW_TIME)
    surveys = RunningTotal(history, partial(_survey, target), _Survey.merge, _Survey.scaled)
    fit, latest, errors = RollingFit(estimator, history, time, search), None, None
    with progress.track("Backtesting", len(origins)) as advance, progress.silenced():
        for origin in origins:
            summary, baselines = surveys.at(origin.time)
            require_rows(baselines.rows)
            model = fit.at(origin.time, summary, latest)
            latest = _scan_errors(history.ahead_of(origin), model, baselines, target)
            errors = ErrorSums.merge([errors, latest])
            advance(1)
    require_rows(errors is not None)
    assert errors is not None
    times, starts = errors.by_time.labels, np.array([origin.time for origin in origins])
    starts = starts[starts.searchsorted(times) - 1]
    dates = {"origin": calendar.labels(starts), "horizon": calendar.distance(starts, times)}
    index = calendar.labels(times).rename("date")
    return backtest_of(errors, pd.DataFrame(dates, index), target.is_class)


def _scan_errors(
    source: Source, model: Model, baselines: Baselines, target: Target
) -> ErrorSums | None:
    if len(model.tasks) > MOST_POSTERIOR_TASKS and model.effects:
        model = replace(model, uncertainty=None)
    scorer = ForecastScorer.of(model, baselines.naive, target, sampling=None)
    return scan(conformed(source, model.schema), scorer, ErrorSums.merge)


def _name_of(column: str | int, X: Any) -> str:
    if isinstance(column, str):
        return column
    if isinstance(X, Source) or is_frame(X):
        names = list(X.schema.features if isinstance(X, Source) else column_names(X))
    else:
        names = [f"x{position}" for position in range(np.shape(X)[-1])]
    if not (isinstance(column, int | np.integer) and -len(names) <= column < len(names)):
        raise SettingsError(f"time_column={column!r} is no name or position of a column of X")
    return names[column]


class _Survey(NamedTuple):
    """All but the fit that an origin needs of its rows."""

    #: None for arrays, which need no encoding.
    summary: Summary | None
    baselines: Baselines

    @classmethod
    def of(cls, schema: Schema, target: Target, blocks: Iterator[Block]) -> "_Survey":
        def of_some(some: list[Block]) -> _Survey:
            # A frame's columns are turned into rows in pieces, which stay in cache and are let go.
            rows = max(PIECE_ENTRIES // max(len(schema.numeric), 1), 1)
            pieces = (piece for block in some for piece in block.split(rows))
            summary = Summary.of(schema, pieces) if schema.tabular else None
            return cls(summary, Baselines.of(target, iter(some)))

        total = of_some([])
        for block in blocks:
            total = cls.merge([total, of_some([block])])
        return total

    @classmethod
    def merge(cls, parts: Sequence["_Survey"]) -> "_Survey":
        summaries, baselines = zip(*parts, strict=True)
        return cls(summaries[0] and Summary.merge(summaries), Baselines.merge(baselines))

    def scaled(self, factor: float) -> "_Survey":
        return _Survey(reweighted_summary(self.summary, factor), self.baselines.scaled(factor))


def _survey(target: Target, rows: Source) -> _Survey:
    return scan(rows, partial(_Survey.of, rows.schema, target), _Survey.merge)
