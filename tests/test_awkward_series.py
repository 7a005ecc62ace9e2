"""Forecasts and their intervals through spikes, runs of zeros, trends and unequal noise."""

import numpy as np
import pandas as pd
import pytest

from mtl_dask import MultiTaskRegressor

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")

SHOPS, DAYS, KNOWN = 20, 134, 120
SHOP, STEP = np.divmod(np.arange(SHOPS * DAYS), DAYS)
X = pd.DataFrame({"shop": SHOP, "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(STEP, "D")})
PAST, AHEAD = STEP < KNOWN, STEP >= KNOWN


@pytest.fixture(params=range(2))
def rng(request):
    return np.random.default_rng(200 + request.param)


def usual_sales(rng):
    return rng.lognormal(5, 0.4, SHOPS)[SHOP]


def fitted(y, family, **parameters):
    model = MultiTaskRegressor("shop", time_column="day", family=family, **parameters)
    return model.fit(X[PAST], y[PAST])


def held(model, y, rows):
    low, high = model.predict_quantiles(X[rows], [0.05, 0.95]).T
    return np.mean((low <= y[rows]) & (y[rows] <= high))


def rmse(predicted, actual):
    return np.sqrt(np.mean((predicted - actual) ** 2))


def test_a_spike_in_one_series_leaves_the_others_alone(rng):
    mean = usual_sales(rng)
    y = rng.poisson(mean)
    y[50] = 35_000
    others = AHEAD & (SHOP > 0)
    forecast = fitted(y, "negative_binomial").predict(X[others])
    np.testing.assert_allclose(forecast, mean[others], rtol=0.06)


@pytest.mark.parametrize("family", ["gaussian", "gamma"])
@pytest.mark.parametrize("spread", [0, 0.3])
def test_intervals_hold_for_quiet_and_for_noisy_series(rng, family, spread):
    quiet = SHOP < 10
    y = rng.lognormal(5, spread, SHOPS)[SHOP] * rng.lognormal(0, np.where(quiet, 0.02, 0.2))
    model = fitted(y, family)
    assert 0.83 < held(model, y, AHEAD & quiet) < 0.98
    assert 0.83 < held(model, y, AHEAD & ~quiet) < 0.98


def test_shops_that_open_late_harm_neither_the_others_nor_themselves(rng):
    mean = usual_sales(rng)
    y = rng.gamma(50, mean / 50) * ((SHOP > 4) | (STEP > 20 + 12 * SHOP))
    model = fitted(y, "tweedie")
    np.testing.assert_allclose(model.predict(X[AHEAD]), mean[AHEAD], rtol=0.25)
    assert 0.83 < held(model, y, AHEAD) < 0.98


def test_series_that_switch_on_and_off_are_forecast_as_well_as_by_their_means(rng):
    switches = np.cumsum(rng.random((SHOPS, DAYS)) < 0.05, axis=1).ravel()
    y = rng.gamma(10, usual_sales(rng) / 10) * ((SHOP < 8) | (switches % 2 == 1))
    model = fitted(y, "tweedie")
    means = np.bincount(SHOP[PAST], y[PAST])[SHOP] / KNOWN
    assert rmse(model.predict(X[AHEAD]), y[AHEAD]) < 1.05 * rmse(means[AHEAD], y[AHEAD])
    assert held(model, y, AHEAD) > 0.8


def test_intervals_allow_for_reopening_after_three_closed_days(rng):
    mean = usual_sales(rng)
    y = rng.poisson(mean * rng.gamma(50, 0.02, len(X))) * (AHEAD | (STEP < KNOWN - 3))
    high = fitted(y, "poisson").predict_quantiles(X[AHEAD], [0.95])[:, 0]
    assert (high > mean[AHEAD]).all()
    assert (high < 2 * mean[AHEAD]).all()


def test_shops_that_reopened_weeks_ago_are_forecast_as_if_never_shut(rng):
    mean = usual_sales(rng)
    shut = (SHOP < 3) & (STEP > 37) & (STEP < 79)
    y = rng.poisson(mean * rng.gamma(50, 0.02, len(X))) * ~shut
    forecast = fitted(y, "negative_binomial").predict(X[AHEAD])
    np.testing.assert_allclose(forecast, mean[AHEAD], rtol=0.25)


def test_zeros_on_each_weekend_are_forecast_as_zeros(rng):
    weekend = X.day.dt.dayofweek.to_numpy() > 4
    mean = usual_sales(rng)
    forecast = fitted(rng.poisson(mean) * ~weekend, "poisson").predict(X)
    assert forecast[AHEAD & weekend].max() < 3
    np.testing.assert_allclose(forecast[AHEAD & ~weekend], mean[AHEAD & ~weekend], rtol=0.1)


def growing(rng, bend=0.001):
    return rng.normal(size=SHOPS)[SHOP] + 0.5 * STEP + bend * STEP**2 + rng.normal(0, 0.3, len(X))


def test_a_slightly_bent_trend_goes_on_at_least_as_its_straight_line(rng):
    y = growing(rng)
    forecast = MultiTaskRegressor("shop").fit(X[PAST], y[PAST]).predict(X[AHEAD])
    line = np.polyval(np.polyfit(STEP[PAST], y[PAST], 1), STEP[AHEAD])
    assert rmse(forecast, y[AHEAD]) < 0.6 * rmse(line, y[AHEAD])


@pytest.mark.parametrize("bend", [0, 0.001])
def test_a_trend_derived_from_the_time_column_goes_on(rng, bend):
    y = growing(rng, bend)
    model = fitted(y, "gaussian", features={"derive": {"age": "day - date '2024-01-01'"}})
    today, last = STEP == KNOWN - 1, STEP == DAYS - 1
    rise = model.predict(X[last]).mean() - y[today].mean()
    assert rise == pytest.approx(y[last].mean() - y[today].mean(), rel=0.25)
    assert held(model, y, AHEAD) > (0.4 if bend else 0.85)
