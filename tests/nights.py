"""A chain of shops whose sales land nightly, and the command line, run in this process."""

import json
import logging
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from datetime import date, timedelta
from io import StringIO
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd

import mtl_dask
from mtl_dask.cli import main
from mtl_dask.estimators.base import as_estimator
from mtl_dask.pipeline.loading import load_pipeline
from mtl_dask.pipeline.opening import open_model, open_workdir
from mtl_dask.pipeline.registry.versions import Registry
from mtl_dask.pipeline.runner import run_pipeline


def day(number):
    """Day 0 is a Monday."""
    return date(2024, 3, 4) + timedelta(int(number))


def sales(number, stores=range(5), each=80, seed=0):
    store = np.repeat(stores, each)
    rng = np.random.default_rng([number, stores[0], seed])
    price, visits, noise = rng.uniform(1, 3, len(store)), *rng.normal(size=(2, len(store)))
    units = 10 + np.sin(store) - 0.2 * price + (2 + np.cos(store)) * visits + noise
    columns = {"store": store, "price": price, "visits": visits, "units": units}
    return pd.DataFrame({"day": pd.Timestamp(day(number)), **columns})


class Result(NamedTuple):
    code: int
    out: str
    err: str


def command(*arguments):
    log, out, err = logging.getLogger("mtl_dask"), StringIO(), StringIO()
    with (
        patch.object(sys, "argv", ["mtl-dask", *map(str, arguments)]),
        patch.multiple(log, handlers=[], propagate=True),
        warnings.catch_warnings(),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            return Result(stop.code, out.getvalue(), err.getvalue())


class Chain:
    def __init__(self, folder, data=None, **sections):
        self.folder, self.file = folder, folder / "pipeline.yaml"
        (folder / "drops").mkdir(parents=True, exist_ok=True)
        source = {"source": "drops/*.parquet", "task": "store", "target": "units", "time": "day"}
        data = source | {"settle_seconds": 0} | (data or {})
        self.settings = {"name": "demand", "data": data, "workdir": "work", "report": False}
        # A key of the proximal models selects them, and they are the quickest.
        self.settings["model"] = {"covariance": "auto"}
        self.configure(**sections)

    def configure(self, **sections):
        self.settings |= sections
        self.file.write_text(json.dumps(self.settings, default=str))

    def path(self, name):
        return self.folder / "drops" / f"{name}.parquet"

    def drop(self, name, frame):
        frame.to_parquet(self.path(name))

    def land(self, *numbers):
        for number in numbers:
            self.drop(day(number), sales(number))

    def run(self, number=None):
        return run_pipeline(load_pipeline(self.file), as_of=None if number is None else day(number))

    @property
    def registry(self):
        return Registry(open_workdir(str(self.file)).registry)

    def model(self, version=None):
        return as_estimator(open_model(str(self.file), version)[0])

    def rows(self, first=0, last=1000, without=()):
        rows = pd.concat(map(pd.read_parquet, sorted(self.folder.glob("drops/*.parquet"))))
        days = [day(number) for number in range(first, last + 1) if number not in without]
        return rows[pd.to_datetime(rows.day).dt.date.isin(days)]

    def assert_fitted_on(self, rows, version=None, weight=None, tolerance=1e-6):
        """Against the estimator on a frame, which knows nothing of stores, windows or caches."""
        found = self.model(version)
        expected = getattr(mtl_dask, type(found).__name__)(**found.get_params())
        columns = self.settings["data"].get("features") or rows.columns.drop(["day", "units"])
        time = ["day"] if found.get_params().get("time_column") else []
        X = rows[list(dict.fromkeys(["store", *columns, *time]))]
        expected.set_params(**dict.fromkeys({"warm_start"} & set(found.get_params()), False))
        expected.fit(X, rows.units, weight)
        assert_same_model(found, expected, tolerance)
        assert found.model_.details["task_rows"].sum() == len(rows)


def assert_same_model(found, expected, tolerance=1e-6):
    assert found.tasks_.tolist() == expected.tasks_.tolist()
    order = [list(found.coef_names_).index(name) for name in expected.coef_names_]
    assert len(order) == len(found.coef_names_)
    np.testing.assert_allclose(found.coef_[..., order], expected.coef_, 0, tolerance)
    np.testing.assert_allclose(found.intercept_, expected.intercept_, 0, 10 * tolerance)
