"""Backtests, beside a loop that fits and scores each origin by itself."""

import json
from dataclasses import replace
from functools import partial

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats
from sklearn import metrics
from sklearn.base import clone
from sklearn.linear_model import Ridge
from typer.testing import CliRunner

from mtl_dask import (
    Dataset,
    DirtyRegressor,
    MultiTaskClassifier,
    MultiTaskPSVC,
    MultiTaskPSVR,
    MultiTaskRegressor,
    MultiTaskSearchCV,
    backtest,
)
from mtl_dask.cli.app import app
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.estimators import backtesting
from mtl_dask.pipeline.backtesting import backtest_pipeline
from mtl_dask.pipeline.loading import build_pipeline
from mtl_dask.selection import timeline
from mtl_dask.selection.origins import Calendar

pytestmark = pytest.mark.filterwarnings("ignore:.*not seen in fit")

START, DAY = pd.Timestamp("2024-01-01"), pd.Timedelta(days=1)
ORIGINS = [START + day * DAY for day in (44, 49, 54)]
NO_DATE = {"drop": ["date"]}
FIXED = MultiTaskPSVR("store", 2.0, 30.0, features={"drop": ["date", "region"]})
run = partial(backtest, time_column="date", origins=3, horizon=5)


@pytest.fixture
def sales():
    """Sixty days in no order, with uneven rows, and a store that opens late."""
    rng = np.random.default_rng(0)
    store, day = rng.integers(0, 24, 3000), rng.integers(0, 60, 3000)
    store[(day > 51) & (store == 0)] = 24
    price = rng.uniform(1, 3, 3000)
    eta = 2 + rng.normal(0, 0.4, 25)[store] + store % 3 / 4 - 0.5 * (price - 2) ** 2
    X = pd.DataFrame(
        {"store": store, "region": store % 3, "price": price, "date": START + day * DAY}
    )
    return X, pd.Series(rng.poisson(np.exp(eta)).astype(float))


def by_loop(estimator, X, y, method="predict", weight=None, origins=ORIGINS):
    """Each forecast row, with the forecasts of a fresh fit and of the baselines."""
    found = []
    for origin in origins:
        past, ahead = X.date <= origin, X.date.between(origin + DAY, origin + 5 * DAY)
        own = pd.Series(1.0, X.index) if weight is None else weight(origin)
        past &= own > 0
        model = clone(estimator).fit(X[past], y[past], None if weight is None else own[past])
        known = X[past].assign(w=own, wy=own * y)
        last = known[known.date == known.groupby("store").date.transform("max")]
        rows = X[ahead].assign(y=y, origin=origin, horizon=(X.date - origin).dt.days)
        rows["multi-task"] = getattr(model, method)(X[ahead]).reshape(len(rows), -1)[:, -1]
        for name, some in (("task-mean", known), ("last-value", last)):
            sums = some.groupby("store")[["w", "wy"]].sum()
            rows[name] = rows.store.map(sums.wy / sums.w).fillna(known.wy.sum() / known.w.sum())
        found.append(rows)
    return pd.concat(found)


def errors(rows, model="multi-task"):
    error = rows[model] - rows.y
    return [error.abs().sum() / rows.y.sum(), error.sum() / rows.y.sum(), (error**2).mean() ** 0.5]


def assert_same(first, second, tolerance=1e-7):
    for name in ("overall", "by_origin", "by_horizon", "by_task", "by_date"):
        assert_frame_equal(
            getattr(first, name), getattr(second, name), rtol=tolerance, atol=tolerance
        )


def test_each_table_is_that_of_fresh_fits(sales):
    result, rows = run(FIXED, *sales), by_loop(FIXED, *sales)
    assert list(result.origins) == ORIGINS
    tables = {"origin": result.by_origin, "horizon": result.by_horizon, "store": result.by_task}
    for model in result.overall.index:
        assert_allclose(result.overall.loc[model, ["wape", "bias", "rmse"]], errors(rows, model))
        for key, table in tables.items():
            expected = {level: errors(own, model) for level, own in rows.groupby(key)}
            assert list(table.loc[model].index) == list(expected)
            assert_allclose(table.loc[model][["wape", "bias", "rmse"]], [*expected.values()])
    totals = rows.groupby("date")[["y", "multi-task", "task-mean", "last-value"]].sum()
    assert_allclose(result.by_date[["actual", "forecast", "task-mean", "last-value"]], totals)
    assert not hasattr(FIXED, "model_")


def test_the_band_of_totals_comes_from_the_errors_known_at_each_origin(sales):
    dates = run(FIXED, *sales).by_date
    assert dates.low[:5].isna().all()
    typical = (((dates.forecast - dates.actual) / dates.rows)[:10] ** 2).mean() ** 0.5
    assert_allclose(
        dates.high[10:], (dates.forecast + stats.t.ppf(0.95, 10) * typical * dates.rows)[10:]
    )


def test_coverage_is_that_of_predict_quantiles(sales):
    (X, y), past = sales, sales[0].date <= ORIGINS[-1]
    low, high = clone(FIXED).fit(X[past], y[past]).predict_quantiles(X[~past], [0.05, 0.95]).T
    found = run(FIXED, X, y).by_origin.coverage
    assert found["multi-task"].iloc[-1] == pytest.approx(y[~past].between(low, high).mean())
    assert found["task-mean"].isna().all()


def test_many_tasks_are_covered_alike_without_their_posterior(sales, monkeypatch):
    estimator = MultiTaskRegressor("store", ["region"], features=NO_DATE)
    exact = run(estimator, *sales).by_task.coverage["multi-task"]
    monkeypatch.setattr(backtesting, "MOST_POSTERIOR_TASKS", 10)
    monkeypatch.delattr("mtl_dask.solvers.mixed.solution.posterior")
    found = run(estimator, *sales).by_task.coverage["multi-task"]
    assert (found - exact).abs().mean() < 0.01


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_terms_that_are_taken_over_do_as_well_as_fresh_ones(sales, family):
    estimator = MultiTaskRegressor("store", ["region"], family=family, features=NO_DATE)
    result, rows = run(estimator, *sales), by_loop(estimator, *sales)
    loss = metrics.mean_poisson_deviance if family == "poisson" else metrics.mean_squared_error
    for key, table in (("origin", result.by_origin), ("region", result.by_group["region"])):
        for model, tolerance in (("multi-task", 0.01), ("task-mean", 1e-9)):
            expected = [loss(own.y, own[model]) for _, own in rows.groupby(key)]
            assert_allclose(table.deviance[model], expected, rtol=tolerance)
    assert result.overall.coverage["multi-task"] == pytest.approx(0.9, abs=0.03)
    assert result.overall.deviance.is_monotonic_increasing
    assert np.isfinite(result.overall.deviance).all()


def test_classes(sales):
    X, y = sales[0], sales[1] > 8
    estimator = MultiTaskClassifier("store", ["region"], features=NO_DATE)
    result, rows = run(estimator, X, y), by_loop(estimator, X, y, "predict_proba")
    chances = rows["multi-task"]
    expected = [
        metrics.log_loss(rows.y, chances),
        metrics.brier_score_loss(rows.y, chances),
        metrics.accuracy_score(rows.y, chances > 0.5),
    ]
    assert_allclose(result.overall.iloc[0][["log_loss", "brier", "accuracy"]], expected, rtol=0.02)
    baseline = metrics.brier_score_loss(rows.y, rows["task-mean"])
    assert result.overall.brier["task-mean"] == pytest.approx(baseline, rel=0.01)
    assert result.by_date.actual.sum() == rows.y.sum()


def test_a_class_may_first_appear_after_an_origin(sales):
    X, y = sales[0], pd.Series(np.where(sales[1] > 8, "many", "few"))
    y[(X.date > ORIGINS[1]) & (X.price > 2.5)] = "none"
    estimator = MultiTaskPSVC("store", 2.0, 30.0, features=FIXED.features)
    expected = []
    for origin in ORIGINS:
        past, ahead = X.date <= origin, X.date.between(origin + DAY, origin + 5 * DAY)
        expected.append(clone(estimator).fit(X[past], y[past]).score(X[ahead], y[ahead]))
    assert_allclose(run(estimator, X, y).by_origin.accuracy["multi-task"], expected)


@pytest.mark.parametrize(
    "estimator",
    [
        MultiTaskRegressor("store", ["region"], features=NO_DATE),
        MultiTaskRegressor("store", ["region"], family="poisson"),
        MultiTaskRegressor("store", ["region"], time_column="date", drift=["store", "(shared)"]),
        MultiTaskPSVR("store", features=NO_DATE | {"map": {"type": "pca", "components": 2}}),
        MultiTaskSearchCV(
            MultiTaskPSVR("store"), {"nu": [0.1, 9], "lam": [1, 99]}, time_column="date"
        ),
        DirtyRegressor("store", features=NO_DATE),
    ],
    ids=["terms", "poisson", "drift", "map", "search", "dirty"],
)
def test_nothing_after_an_origin_reaches_its_model(sales, estimator):
    (X, y), rng = sales, np.random.default_rng(1)
    X = X.assign(aisle=rng.choice(["a", "b"], len(X)), stock=rng.normal(size=len(X)))
    X.loc[::9, "stock"] = np.nan
    clean, later = run(estimator, X, y), X.date > ORIGINS[2]
    # Other targets leave every forecast as it was.
    wild = run(estimator, X, y.mask(later, (X.price * 1e3).round() ** 2))
    forecasts = ["forecast", "low", "high", "task-mean", "last-value"]
    assert_frame_equal(wild.by_date[forecasts], clean.by_date[forecasts], check_exact=True)
    assert wild.overall.rmse.min() > 1e5

    later = X.date > ORIGINS[1] + 5 * DAY - 2 * DAY
    X.loc[later, ["price", "stock", "aisle", "region"]] = np.nan, 9.0, "c", 7
    changed = run(estimator, X, y.mask(later, 0))
    assert_frame_equal(changed.by_date[:8], clean.by_date[:8], check_exact=True)
    assert (changed.by_date.forecast[10:] != clean.by_date.forecast[10:]).all()


@pytest.mark.parametrize("trend", ["date", "age"])
def test_a_trend_is_not_held_at_the_knots_of_the_first_origin(sales, trend):
    X, age = sales[0], (sales[0].date - START).dt.days
    y = sales[1] + 3 * np.maximum(age - 30, 0)
    X, features = (X, None) if trend == "date" else (X.assign(age=age), NO_DATE)
    estimator = MultiTaskRegressor("store", ["region"], features=features)
    expected = [errors(own)[2] for _, own in by_loop(estimator, X, y).groupby("origin")]
    assert_allclose(run(estimator, X, y).by_origin.rmse["multi-task"], expected, rtol=1e-3)


@pytest.mark.parametrize("moves", ["all", "each store"])
def test_levels_that_start_to_move_after_the_first_origin_drift_as_in_a_fresh_fit(sales, moves):
    (X, y), shift = sales, 4 if moves == "all" else sales[0].store % 5 * 3 - 6
    y = y + shift * (X.date > ORIGINS[0])
    estimator = MultiTaskRegressor("store", ["region"], time_column="date")
    found = backtest(estimator, X, y, origins=3, horizon=5).by_origin.rmse["multi-task"]
    expected = [errors(own)[2] for _, own in by_loop(estimator, X, y).groupby("origin")]
    assert_allclose(found, expected, rtol=0.02)
    assert found.iloc[2] < 0.75 * found.iloc[0]


def test_a_category_or_a_gap_that_comes_later_is_encoded_from_then_on(sales):
    X, y = sales
    is_new = (X.date > ORIGINS[0]) & (X.price > 2)
    X = X.assign(aisle=np.where(is_new, "new", "old"))
    X.loc[(X.date > ORIGINS[1]) & (X.price < 1.3), "price"] = np.nan
    found = run(FIXED, X, y + 20 * is_new).overall.iloc[0][["wape", "bias", "rmse"]]
    assert_allclose(found, errors(by_loop(FIXED, X, y + 20 * is_new)))


def test_a_dropped_time_may_feed_a_derived_column(sales):
    (X, y), weekday = sales, sales[0].date.dt.day_of_week + 1
    derived = clone(FIXED).set_params(features=FIXED.features | {"derive": {"d": "isodow(date)"}})
    assert_same(run(derived, X, y + weekday), run(FIXED, X.assign(d=weekday), y + weekday))


@pytest.mark.parametrize("room", [0, 40_000, 2**28])
def test_files_give_the_same_however_many_rows_are_held(sales, tmp_path, monkeypatch, room):
    X, y = sales
    for week, rows in X.assign(y=y).groupby((X.date - START).dt.days // 7):
        rows.to_parquet(tmp_path / f"{week}.parquet", index=False)
    expected = run(FIXED, X, y)
    monkeypatch.setattr(timeline, "HELD_BYTES", room)
    files = Dataset.from_files(tmp_path, task="store", target="y")
    assert_same(run(FIXED, Dataset(**vars(replace(files, in_memory=False)))), expected)


def test_a_dask_frame_on_a_cluster(sales, client):
    frame = dd.from_pandas(sales[0].assign(y=sales[1]), npartitions=3)
    estimator = MultiTaskPSVR("store", groups=["region"], features=NO_DATE)
    assert_same(run(estimator, frame.drop(columns="y"), frame.y), run(estimator, *sales), 1e-5)


def test_an_array_with_numbered_periods_and_a_column_of_y_for_each_task():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=200), np.arange(200) // 2])
    Y, estimator = X[:, :1] * [1, 2, 3] + rng.normal(size=(200, 3)), MultiTaskPSVR(nu=1, lam=1)
    result = backtest(estimator, X, Y, time_column=1, origins=2, horizon=10)
    assert list(result.origins) == [79, 89]
    error = [
        clone(estimator).fit(X[:n], Y[:n]).predict(X[n : n + 20]) - Y[n : n + 20]
        for n in (160, 180)
    ]
    assert_allclose(result.by_task.mae["multi-task"], np.abs(np.vstack(error)).mean(axis=0))


def test_baselines_are_rates_under_an_exposure(sales):
    X, y = sales[0].assign(exposure=np.log(sales[0].price)), sales[1]
    features = {"drop": ["date", "region"], "offset": "exposure"}
    result = run(MultiTaskRegressor("store", family="poisson", features=features), X, y, origins=1)
    past = X.date <= ORIGINS[-1]
    rate = y[past].groupby(X.store).sum() / X.price[past].groupby(X.store).sum()
    assert result.by_date["task-mean"].sum() == pytest.approx(
        (X.store.map(rate) * X.price)[~past].sum()
    )


@pytest.mark.parametrize(
    ("dates", "horizon", "expected"),
    [
        (pd.date_range(end="2024-12-31", periods=90), None, ["12-03", "12-10", "12-17", "12-24"]),
        (pd.date_range(end="2024-12-30", periods=20, freq="7D"), None, ["11-04", "12-02"]),
        (pd.date_range(end="2024-12-01", periods=12, freq="MS"), None, ["06-01", "09-01"]),
        (pd.date_range(end="2024-04-30", periods=6, freq="ME"), 30, ["01-31", "02-29", "03-31"]),
        (pd.bdate_range(end="2024-12-31", periods=30), 1, ["12-25", "12-26", "12-29", "12-30"]),
    ],
    ids=["days", "weeks", "months", "month ends", "business days"],
)
def test_origins_follow_the_spacing_of_the_dates(dates, horizon, expected):
    calendar = Calendar.of(dates.to_numpy("datetime64[D]").astype(float), are_dates=True)
    origins = [origin.time for origin in calendar.origins(None, horizon)]
    assert list(calendar.labels(origins).strftime("%m-%d")) == expected


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        ({}, {"time_column": None}, SettingsError, "time_column"),
        ({}, {"time_column": "dat"}, DataError, "no column 'dat'"),
        ({}, {"time_column": "price"}, DataError, "dates, whole numbers"),
        ({}, {"origins": 12}, DataError, "room for 11 origin"),
        ({}, {"origins": 0}, SettingsError, "origins is a whole number"),
        ({}, {"horizon": -1}, SettingsError, "horizon is a number of days"),
        ({}, {"horizon": 0.5}, SettingsError, "reaches no rows"),
        ({"date": START}, {}, DataError, "two times"),
        ({"date": "soon"}, {}, DataError, "ISO 8601"),
        ({"date": lambda X: X.date.mask(X.index == 7)}, {}, DataError, "time is missing in row 7"),
    ],
)
def test_bad_input(sales, change, options, error, message):
    with pytest.raises(error, match=message):
        run(FIXED, sales[0].assign(**change), sales[1], **options)


def test_another_library_s_estimator_is_refused(sales):
    with pytest.raises(SettingsError, match="not Ridge"):
        run(Ridge(), *sales)


def pipeline_fields(sales, folder, **sections):
    sales[0].assign(y=sales[1]).to_csv(folder / "sales.csv", index=False)
    data = {"source": "sales.csv", "task": "store", "target": "y", "time": "date"}
    model = {"type": "psvr", "nu": 2.0, "lam": 30.0}
    return {"name": "s", "data": data | {"features": ["price"]}, "model": model} | sections


@pytest.mark.parametrize("days", [12, None])
def test_a_pipeline_keeps_to_its_window_and_derived_columns(sales, tmp_path, days):
    (X, y), excluded = sales, [START + 40 * DAY, START + 47 * DAY]
    window = {"days": days, "half_life_days": 6, "exclude": [day.date() for day in excluded]}
    features = {"derive": {"square": "price * price"}}
    fields = pipeline_fields(sales, tmp_path, window=window, features=features, workdir="work")
    fields["data"]["features"] = ["price", "square"]
    result = backtest_pipeline(build_pipeline(fields, tmp_path), 3, 5)

    X, y = X[kept := ~X.date.isin(excluded)].assign(square=X.price**2), y[kept]

    def weight(origin):
        age = (origin - X.date).dt.days
        return 2 ** (-age / 6) * (age < (days or 99))

    rows = by_loop(FIXED, X, y, weight=weight)
    for model in result.overall.index:
        assert_allclose(result.overall.loc[model, ["wape", "bias", "rmse"]], errors(rows, model))
    assert not (tmp_path / "work").exists()


def test_a_search_does_not_look_at_its_validation_file(sales, tmp_path):
    grid = {"nu": [1e-4, 1.0], "lam": [1e-2, 1e3]}
    fields = pipeline_fields(
        sales, tmp_path, search=grid | {"validation": "sales.csv"}, out="model"
    )
    result = backtest_pipeline(build_pipeline(fields | {"model": {}}, tmp_path), 3, 5)
    assert_same(result, run(MultiTaskSearchCV(FIXED, grid), *sales))


def test_the_command(sales, tmp_path, caplog):
    caplog.set_level("INFO", "mtl_dask")  # So that the level is put back afterwards.
    file = tmp_path / "sales.yaml"
    fields = pipeline_fields(sales, tmp_path, out="model", model={"groups": ["region"]})
    file.write_text(json.dumps(fields))
    command = ["backtest", str(file), "--origins", "3", "--horizon", "5"]
    found = json.loads(CliRunner().invoke(app, [*command, "--json"], catch_exceptions=False).stdout)
    assert [row["origin"] for row in found["by_origin"][:3]] == [str(o.date()) for o in ORIGINS]
    assert found["overall"][1]["wape"] == pytest.approx(
        errors(by_loop(FIXED, *sales), "task-mean")[0]
    )
    assert found["overall"][1]["coverage"] is None
    assert len(found["by_group"]["region"]) == 3 * 3
    text = CliRunner().invoke(app, command, catch_exceptions=False).stdout
    assert f"{found['overall'][0]['rmse']:#.4g}" in text
    assert "2024-02-24" in text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["sales.csv", "sales.yaml"]

    page = tmp_path / "pages" / "errors.html"
    with_report = CliRunner().invoke(app, [*command, "--json", "--report", str(page)])
    assert json.loads(with_report.stdout) == found
    assert f"{found['overall'][0]['rmse']:#.4g}" in page.read_text()
    data = (tmp_path / "sales.csv").read_bytes()
    refused = [*command, "--report", str(tmp_path / "sales.csv")]
    with pytest.raises(SettingsError, match=r"ends in \.html"):
        CliRunner().invoke(app, refused, catch_exceptions=False)
    assert (tmp_path / "sales.csv").read_bytes() == data

    del fields["data"]["time"]
    with pytest.raises(SettingsError, match=r"data\.time"):
        backtest_pipeline(build_pipeline(fields, tmp_path))
