"""Backtest a pipeline on its files. Its work directory is not touched."""

from datetime import date, datetime
from functools import partial

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block
from mtl_dask.errors import DataError, NoRowsError, SettingsError
from mtl_dask.estimators.backtesting import backtest_rows
from mtl_dask.io.output import require_apart
from mtl_dask.metrics.backtests import Backtest
from mtl_dask.pipeline.config import inputs
from mtl_dask.pipeline.config.spec import Pipeline, is_page
from mtl_dask.pipeline.training.intake import open_in_place
from mtl_dask.pipeline.training.window import Days, days_in, window_days
from mtl_dask.selection.history import TrainingWindow
from mtl_dask.selection.periods import has_time, kept_column
from mtl_dask.selection.row_ids import with_row_ids
from mtl_dask.storage.folder import Folder


def backtest_pipeline(
    pipeline: Pipeline, origins: int | None = None, horizon: float | None = None
) -> Backtest:
    """At each origin, fit the model that a run of that date would, on the current Dask client.

    `origins` and `horizon` are as for `mtl_dask.backtest`.
    """
    if (time := pipeline.data.time) is None:
        raise SettingsError("a backtest needs each row's time: name its column in data.time")
    source = with_row_ids(inputs.training_rows(pipeline, open_in_place(pipeline)))
    estimator = inputs.estimator_for(pipeline, source)
    if pipeline.data.incomplete == "skip":
        source = source.filter(partial(has_time, partial(kept_column, time)))
    today = datetime.now(pipeline.zone).date()
    if pipeline.workdir:
        source = source.filter(partial(_is_of_a_run, pipeline, today))
    window = TrainingWindow(window_days(pipeline), pipeline.window.half_life_days)
    try:
        return backtest_rows(estimator, source, time, origins, horizon, window, pipeline.search)
    except NoRowsError as error:
        if not pipeline.workdir:
            raise
        raise NoRowsError(
            f"{error}. Excluded days, and those after {today}, do not count"
        ) from None


def place_for_report(pipeline: Pipeline, location: str) -> Folder:
    """Refuse, before any row is read, one that is no page or that a run would read as data."""
    if not is_page(location):
        raise SettingsError(f"--report needs a path that ends in .html, not {location!r}")
    require_apart(place := inputs.folder(pipeline, location), pipeline.data.source)
    return place


def _is_of_a_run(pipeline: Pipeline, today: date, block: Block) -> np.ndarray:
    """Runs leave out excluded days, and days that are yet to come. A missing time stays."""
    time = pipeline.data.time
    assert time is not None
    if block.columns[time].dtype.kind != "M":
        if pipeline.goes_by_dates:
            raise DataError(f"column {time!r} of {block.origin} holds numbers, not dates")
        return np.ones(len(block), bool)
    days = Days(0, today.toordinal(), tuple(day.toordinal() for day in pipeline.window.exclude))
    return days.hold(days_in(block, time)) | pd.isna(block.columns[time])
