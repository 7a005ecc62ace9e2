"""A backtest of eight origins, beside one fit of the same estimator on all the rows."""

from functools import partial

import numpy as np
import pandas as pd

from benchmarks.cases.groups import as_frame
from benchmarks.harness import Comparison, case
from benchmarks.workloads import MANY, TALL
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
    model = MultiTaskRegressor("task", ["region", "country"], features={"drop": ["date"]})
    for workload in (each.sized(settings.rows(each.rows)) for each in (TALL, MANY)):
        X, y = dated_rows(workload)
        fit, _ = settings.time(partial(model.fit, X, y), repeats=3)
        weekly = partial(backtest, model, X, y, time_column="date", origins=8, horizon=7)
        ours, result = settings.time(weekly, repeats=3)
        note = f"90% intervals cover {result.overall.coverage.iloc[0]:.1%}"
        work = f"Backtest of 8 origins, {workload}"
        yield Comparison(work, "one fit", ours, fit, within=2, note=note)
