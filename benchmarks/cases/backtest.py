"""A backtest of eight origins, beside one fit of the same estimator on all the rows."""

from functools import partial

import numpy as np
import pandas as pd

from benchmarks.cases.groups import as_frame
from benchmarks.harness import Comparison, case
from benchmarks.workloads import MANY, TALL, Workload
from mtl_dask import MultiTaskRegressor, backtest


def dated_rows(workload):
    """A year of days in order, with each task in a region and a country."""
    X, y = as_frame(workload)
    regions, rng = max(workload.tasks // 100, 20), np.random.default_rng(0)
    days = pd.to_timedelta(np.arange(len(y)) * 364 // len(y), "D")
    X = X.assign(region=X.task % regions, country=X.task % 10, date=pd.Timestamp("2024") + days)
    return X, y + rng.normal(size=regions)[X.region] + rng.normal(size=10)[X.country]


@case
def backtests(settings):
    model = MultiTaskRegressor("task", ["region", "country"], time_column="date")
    for workload in TALL, Workload("stores", 2_000_000, 8, 3000), MANY:
        workload = workload.sized(settings.rows(workload.rows))
        X, y = dated_rows(workload)
        yield against_one_fit(settings, model, X, y, f"Backtest of 8 origins, {workload}", 2)
    # Without weekdays the fit is quicker, and small enough to keep its uncertainty for intervals.
    model.set_params(time_column=None, features={"drop": ["date"]})
    yield against_one_fit(settings, model, X, y, f"The same with no time column, {workload}", 2)


@case(slow=True)
def backtests_with_drift(settings):
    """No moments can stand for such rows, so each origin reads them."""
    workload = Workload("stores", settings.rows(1_000_000), 8, 3000)
    X, y = dated_rows(workload)
    walks = np.random.default_rng(1).normal(0, 0.05, (workload.tasks, 366)).cumsum(axis=1)
    y = y + walks[X.task, X.date.dt.day_of_year]
    model = MultiTaskRegressor("task", ["region", "country"], time_column="date")
    yield against_one_fit(settings, model, X, y, f"Backtest of 8 origins, drifting {workload}")


def against_one_fit(settings, model, X, y, work, within=None):
    fit, _ = settings.time(partial(model.fit, X, y), min(settings.repeats, 3))
    weekly = partial(backtest, model, X, y, time_column="date", origins=8, horizon=7)
    ours, result = settings.time(weekly, min(settings.repeats, 3))
    note = f"90% intervals cover {result.overall.coverage.iloc[0]:.1%}"
    return Comparison(work, "one fit", ours, fit, within=within, note=note)
