"""The forecasts in a run's report: the trial's of the latest period, and those that served."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block
from mtl_dask.metrics.backtests import band_half_width
from mtl_dask.model import Model
from mtl_dask.pipeline.config.spec import Pipeline
from mtl_dask.pipeline.registry.history import HistoryEntry, sums_in
from mtl_dask.pipeline.tracking.errors import (
    added_by,
    by_version,
    figures_of,
    loss_name,
    sums_by_time,
)
from mtl_dask.pipeline.tracking.means import PLOTTED, as_forecasts, means_document, plotted_tasks
from mtl_dask.pipeline.training.fitting import Trained
from mtl_dask.pipeline.training.holdout import LatestPeriod
from mtl_dask.pipeline.training.trials import OURS, TASK_MEAN
from mtl_dask.report import Section
from mtl_dask.report.forecasts import (
    FEWEST_POINTS,
    horizon_sections,
    over_time_sections,
    version_sections,
)
from mtl_dask.selection.periods import kept_column, times_of

#: Times that are numbers are rounded to at most so many.
MOST_TIMES = 200
#: A band of several rows needs so many earlier errors.
FEWEST_ERRORS = 3
_TRIAL = "by the trial, which was fitted on the rows before these"
_SERVED = "by the version that was serving at each time"


class _Series(NamedTuple):
    """Sums by time, in all and for some tasks."""

    total: pd.DataFrame
    tasks: Mapping[str, pd.DataFrame]
    origin: str


def forecast_sections(
    pipeline: Pipeline, trained: Trained, history: Sequence[HistoryEntry]
) -> Iterator[Section]:
    model, realised = trained.model, sums_in(history)
    tried, served = _of_the_trial(pipeline, trained), _as_served(pipeline, realised, history)
    # The longer of the two, unless it lacks tasks that were only lately asked for.
    if series := max(filter(None, [served, tried]), key=partial(_extent, pipeline), default=None):
        yield from _over_time(model, series)
    if tried:
        ahead = tried.total.set_axis(np.arange(len(tried.total)) + 1)
        origin = f"{_TRIAL}. Each horizon is a single time, so a hard one stands out"
        yield from _by_horizon(model, ahead, "Periods ahead", origin)
    elif served:
        alike = realised[realised["metric"] == loss_name(model)].dropna(subset="horizon")
        yield from _by_horizon(model, added_by(alike, "horizon"), "Days ahead", _SERVED)
    yield from version_sections(pd.DataFrame(by_version(realised)))


def _extent(pipeline: Pipeline, series: _Series) -> tuple[int, int]:
    wanted = [series.tasks.get(name, ()) for name in pipeline.report_tasks]
    return sum(len(own) >= FEWEST_POINTS for own in wanted), len(series.total)


def _of_the_trial(pipeline: Pipeline, trained: Trained) -> _Series | None:
    period, trials = trained.latest, trained.trials
    if period is None or not trials:
        return None
    ends = _rounded(period, np.array([period.first, period.last]))
    if ends.dtype.kind == "M" and np.ptp(ends.view(np.int64)) + 1 < FEWEST_POINTS:
        return None
    means = as_forecasts(means_document(trials[TASK_MEAN]))
    tasks = plotted_tasks(trials[OURS], means, pipeline.report_tasks)
    sums = sums_by_time(trained.held, trials[OURS], means, partial(_times, period), list(tasks))
    if sums is None or len(sums.totals) < FEWEST_POINTS:
        return None
    found = sums.tasks.index.unique("task")
    own = {name: sums.tasks.loc[task] for task, name in tasks.items() if task in found}
    return _Series(sums.totals, own, _TRIAL)


def _times(period: LatestPeriod, block: Block) -> np.ndarray:
    return _rounded(period, times_of(block, partial(kept_column, period.time)))


def _rounded(period: LatestPeriod, times: np.ndarray) -> np.ndarray:
    if times.dtype.kind == "M":
        return times.astype("datetime64[D]")
    step = 10 ** np.ceil(np.log10((period.last - period.first) / MOST_TIMES or 1))
    return np.round(times / step) * step


def _as_served(
    pipeline: Pipeline, realised: pd.DataFrame, history: Sequence[HistoryEntry]
) -> _Series | None:
    if realised.empty or realised["day"].isna().all():
        return None
    total, tasks = added_by(realised.dropna(subset="day"), "day"), {}
    rows = sums_in(history, "tasks")
    latest = dict.fromkeys(row["task"] for entry in reversed(history) for row in entry.tasks)
    for name in (pipeline.report_tasks or list(latest)[:PLOTTED]) if len(rows) else ():
        own = rows[rows["task"] == name].set_index("day").drop(columns=["task", "entry"])
        tasks[name] = _dated(own.astype(float).groupby("day").sum(min_count=1))
    return _Series(_dated(total), tasks, _SERVED)


def _dated(sums: pd.DataFrame) -> pd.DataFrame:
    return sums.set_axis(pd.to_datetime(sums.index))


def _over_time(model: Model, series: _Series) -> Iterator[Section]:
    total = series.total
    if total["forecast"].isna().any():
        return
    # Amounts add up. Signed values, rates and rows with weights of their own are averaged.
    has_amounts = _has_no_negatives(total)
    has_own_weights = model.schema.weight is not None and not model.schema.frequency_weights
    adds_up = model.classes is None and has_amounts and not has_own_weights
    quantity = "Total" if adds_up else "Mean" if model.classes is None else "Share that is positive"
    least = 0 if has_amounts and total["forecast"].min() >= 0 else None
    most = None if model.classes is None else 1

    def drawn(sums: pd.DataFrame) -> pd.DataFrame:
        error, weight = sums["forecast"] - sums["actual"], sums["weight"]
        known = np.arange(len(sums))
        half_width = band_half_width(
            error.to_numpy(), weight.to_numpy(), known * (known >= FEWEST_ERRORS)
        )
        band = sums.assign(low=sums["forecast"] - half_width, high=sums["forecast"] + half_width)
        if "low" in sums and (single := (sums["rows"] == 1) & sums["low"].notna()).any():
            band.loc[single, ["low", "high"]] = sums.loc[single, ["low", "high"]]
        band = band[["actual", "forecast", "low", "high"]].div(1 if adds_up else weight, axis=0)
        return band.assign(low=band["low"].clip(least), high=band["high"].clip(upper=most))

    tasks = {name: drawn(sums) for name, sums in series.tasks.items()}
    yield from over_time_sections(drawn(total), tasks, quantity, series.origin)


def _has_no_negatives(sums: pd.DataFrame) -> bool:
    return np.allclose(sums["actual"], sums["magnitude"])


def _by_horizon(model: Model, sums: pd.DataFrame, unit: str, origin: str) -> Iterator[Section]:
    name, scale, label = "loss", sums["weight"], loss_name(model).capitalize()
    if model.classes is None and _has_no_negatives(sums):
        name, scale, label = "absolute_error", sums["magnitude"] / 100, "WAPE, %"
    elif model.classes is None:
        name, label = "absolute_error", "MAE"
    errors = pd.DataFrame({OURS: sums[name], TASK_MEAN: sums[f"baseline_{name}"]})
    errors = errors.div(scale.where(scale > 0), axis=0)
    yield from horizon_sections(errors, figures_of(sums)["coverage"], label, unit, origin)
