"""Levels that follow a random walk, against a Kalman smoother and a dense mixed model."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.tsa.statespace.structural import UnobservedComponents

from mtl_dask import MultiTaskRegressor

PLAIN = {"slopes": False, "curves": False, "task_curves": False, "interactions": False}


def local_level(y, step, noise):
    model = UnobservedComponents(y, "local level", use_exact_diffuse=True)
    return model.smooth([noise**2, step**2])


def test_one_series_matches_a_kalman_smoother():
    rng = np.random.default_rng(0)
    y = 50 + rng.normal(0, 0.3, 1500).cumsum() + rng.normal(size=1500)
    y[rng.random(1500) < 0.2] = y[700:760] = np.nan
    y[[0, -1]] = 50, 45
    X = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=1510)})
    seen = np.flatnonzero(~np.isnan(y))
    model = MultiTaskRegressor(
        time_column="day",
        variances={"task": {"drift(day)": 0.3}, "(noise)": 1.0},
        features={"date_parts": []},
    ).fit(X.iloc[seen], y[seen])
    expected = local_level(y, 0.3, 1.0)
    found = model.predict(X)
    np.testing.assert_allclose(found[seen], expected.smoothed_state[0, seen], rtol=0, atol=1e-9)
    forecast = expected.get_forecast(10)
    np.testing.assert_allclose(found[1500:], forecast.predicted_mean, rtol=0, atol=1e-9)
    bands = model.predict_quantiles(X[1500:], [0.05, 0.95])
    np.testing.assert_allclose(bands, forecast.conf_int(alpha=0.1), rtol=0, atol=1e-9)


def test_learned_variances_are_those_of_the_kalman_likelihood():
    rng = np.random.default_rng(1)
    y = rng.normal(0, 0.2, 400).cumsum() + rng.normal(size=400)
    model = MultiTaskRegressor(time_column="t", drift=True, shrinkage=0)
    model.fit(pd.DataFrame({"t": np.arange(400)}), y)
    oracle = UnobservedComponents(y, "local level", use_exact_diffuse=True).fit(disp=False)
    assert model.variances_["sd"].tolist() == pytest.approx(np.sqrt(oracle.params[::-1]), rel=1e-3)
