"""Groups and combined tasks give one model, and one prediction, however the rows arrive."""

from functools import cache

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest

from mtl_dask import Dataset, DirtyRegressor, MultiTaskPSVR, MultiTaskRegressor, ingest
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.io.scoring import score_files
from mtl_dask.storage.folder import Folder

NAMES = ["shop", "line", "region", "price"]
LABELS = {
    "integers": lambda codes: codes * 7 - 3,
    "text": lambda codes: np.array([f"a:{code}" for code in codes], object),
    "dates": lambda codes: np.datetime64("2024-03-01", "us") + codes * np.timedelta64(1, "D"),
    "booleans": lambda codes: codes % 2 == 0,
}


@cache
def rows_with(labels):
    rng = np.random.default_rng(0)
    codes = rng.integers([4, 3, 5], size=(300, 3))
    rows = pd.DataFrame({n: LABELS[labels](c) for n, c in zip(NAMES, codes.T, strict=False)})
    y = sum(rng.normal(size=5)[each] for each in codes.T) + rng.normal(size=(3, 5))[*codes.T[1:]]
    return rows.assign(price=rng.normal(size=300)), y + rng.normal(size=300) / 4


def estimator(task, names=NAMES):
    shop, line, region, _ = names
    terms = dict.fromkeys(("slopes", "curves", "task_curves", "interactions"), False)
    if task == "combined":
        return MultiTaskRegressor([shop, line], [region], **terms)
    return MultiTaskRegressor(shop, [region, [line, region]], **terms)


@cache
def reference(labels, task):
    return estimator(task).fit(*rows_with(labels))


def arriving(route, rows, y, folder):
    """The arguments of `fit`."""
    if route in ("csv", "parquet", "store"):
        path = folder / ("rows.csv" if route == "csv" else "rows.parquet")
        getattr(rows.assign(y=y), f"to_{path.suffix[1:]}")(path, index=False)
        if route == "store":
            return (ingest(path, folder / "store", target="y"),)
        return (Dataset.from_files(path, target="y"),)
    return {
        "numpy": lambda: (rows.to_numpy(), y),
        "dask array": lambda: (da.from_array(rows.to_numpy(), (100, -1)), y),
        "categories": lambda: (rows.astype(dict.fromkeys(NAMES[:3], "category")), y),
        "polars": lambda: (pl.from_pandas(rows), y),
        "dask": lambda: (dd.from_pandas(rows, 3), y),
        "dataset": lambda: (Dataset.from_arrays(rows, y),),
    }[route]()


ROUTES = [
    "numpy",
    "dask array",
    "categories",
    "polars",
    "dask",
    "dataset",
    "csv",
    "parquet",
    "store",
]
CASES = [(labels, route) for labels in ("integers", "text") for route in ROUTES]
CASES += [(labels, route) for labels in ("dates", "booleans") for route in ("csv", "parquet")]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("task", ["plain", "combined"])
@pytest.mark.parametrize(("labels", "route"), CASES)
def test_every_route(labels, route, task, tmp_path):
    (rows, y), expected = rows_with(labels), reference(labels, task)
    given, by_position = arriving(route, rows, y, tmp_path), route in ("numpy", "dask array")
    predictions = expected.predict(rows)
    np.testing.assert_allclose(expected.predict(given[0]), predictions)
    model = estimator(task, range(4) if by_position else NAMES).fit(*given)
    np.testing.assert_allclose(model.predict(given[0]), predictions, atol=1e-4)
    if not by_position:
        np.testing.assert_allclose(model.predict(rows), predictions, atol=1e-4)
    if route in ("csv", "parquet"):
        out = tmp_path / "scores.parquet"
        score_files(expected.model_, [tmp_path / f"rows.{route}"], Folder.at(out), ["line"])
        np.testing.assert_allclose(pd.read_parquet(out).prediction, predictions)


@pytest.mark.parametrize(
    "make",
    [
        lambda task: MultiTaskPSVR(task, nu=1.0, lam=1.0),
        lambda task: DirtyRegressor(task, lambda_b=0.1, lambda_s=0.1),
    ],
)
def test_a_list_of_task_columns_is_their_combination(make):
    rows, y = rows_with("integers")
    joined = rows.assign(shop=rows.shop * 100 + rows.line).drop(columns="line")
    model = make(["shop", "line"]).fit(rows, y)
    assert model.tasks_[0] == "-3:-3"
    assert model.coef_names_.tolist() == ["region", "price"]
    np.testing.assert_allclose(
        model.predict(rows), make(["shop"]).fit(joined, y).predict(joined), atol=1e-5
    )


def test_colons_in_labels_keep_combinations_apart():
    rows = pd.DataFrame({"a": ["x:y", "x"] * 2, "b": ["z", "y:z"] * 2, "v": [1.0, 2, 3, 5]})
    model = MultiTaskPSVR(["a", "b"], nu=1.0, lam=1.0)
    assert len(model.fit(rows, rows.v).tasks_) == 2
    with pytest.raises(DataError, match=r"task label is missing .* row 3"):
        model.fit(rows.assign(b=["z", "z", "z", None]), rows.v)
    with pytest.raises(SettingsError, match="no combination"):
        MultiTaskPSVR(["a", "a"]).fit(rows, rows.v)
