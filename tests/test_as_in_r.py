"""Factors, proportions and exposures mean what they do to users of lme4 and glm."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from mtl_dask import MultiTaskClassifier, MultiTaskRegressor
from mtl_dask.errors import DataError
from tests.nights import command

PLAIN = {
    "slopes": False,
    "curves": False,
    "task_curves": False,
    "interactions": False,
    "shrinkage": 0,
}


def test_a_factors_effects_errors_and_likelihood_are_lme4s():
    """The figures are those of lme4 for y ~ x + f + (1 | a)."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.integers(0, 30, 1200), "x": rng.normal(size=1200)})
    X["f"] = rng.choice(list("pqr"), 1200)
    y = X.x + rng.normal(size=30)[X.a] + (X.f == "q") + rng.normal(size=1200)
    model = MultiTaskRegressor("a", **PLAIN).fit(X, y)
    slope_errors, intercept_error = model.standard_errors(shared=True)
    np.testing.assert_allclose(model.shared_coef_, [1.006746, 0, 1.087280, -0.012746], atol=1e-5)
    np.testing.assert_allclose(slope_errors, [0.029214, 0, 0.069490, 0.071912], atol=1e-5)
    assert model.shared_intercept_ == pytest.approx(-0.023099, abs=1e-5)
    assert intercept_error == pytest.approx(0.210183, abs=1e-5)
    assert model.log_likelihood_ == pytest.approx(-1760.298909, abs=1e-4)


def herds():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"herd": rng.integers(0, 40, 400), "x": rng.normal(size=400)})
    trials = rng.integers(1, 30, 400)
    chance = 1 / (1 + np.exp(-X.x - rng.normal(size=40)[X.herd]))
    return X, rng.binomial(trials, chance), trials


def test_there_is_no_likelihood_under_a_link():
    X, cases, _ = herds()
    model = MultiTaskRegressor("herd", family="poisson", **PLAIN).fit(X, cases)
    assert np.isnan(model.log_likelihood_)


def test_proportions_with_trials_give_glms_coefficients():
    X, cases, trials = herds()
    model = MultiTaskClassifier("herd", variances={"herd": 1e-6})
    model.fit(X, cases / trials, sample_weight=trials)
    outcomes = np.column_stack([cases, trials - cases])
    expected = sm.GLM(outcomes, sm.add_constant(X.x), sm.families.Binomial()).fit()
    np.testing.assert_allclose(model.predict_proba(X)[:, 1], expected.predict(), atol=1e-6)


def test_proportions_give_the_default_model_of_a_row_for_each_trial():
    X, cases, trials = herds()
    each = X.loc[X.index.repeat(trials)]
    is_case = each.groupby(level=0).cumcount() < cases[each.index]
    expected = MultiTaskClassifier("herd").fit(each, is_case).predict_proba(X)
    model = MultiTaskClassifier("herd").fit(X, cases / trials, sample_weight=trials)
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=0.01)


def exposed():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"area": rng.integers(0, 40, 2000), "log_years": -rng.exponential(size=2000)})
    X.loc[::50, "log_years"] = -np.inf
    y = rng.poisson(np.exp(X.log_years + rng.normal(size=40)[X.area]))
    return X, y, MultiTaskRegressor("area", family="poisson", features={"offset": "log_years"})


def test_rows_with_no_exposure_and_no_count_say_nothing():
    X, y, model = exposed()
    has_exposure = np.isfinite(X.log_years)
    expected = model.fit(X[has_exposure], y[has_exposure]).predict(X)
    np.testing.assert_allclose(model.fit(X, y).predict(X), expected, rtol=1e-6)
    assert expected[~has_exposure].max() < 1e-12


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_commands_take_rows_with_no_exposure(tmp_path, monkeypatch):
    X, y, _ = exposed()
    monkeypatch.chdir(tmp_path)
    day = pd.Timestamp("2024-01-01") + pd.to_timedelta(X.index // 51, "D")
    X.assign(claims=y, day=day).to_csv("rows.csv", index=False)
    Path("pipeline.yaml").write_text(
        "name: claims\nworkdir: work\nfeatures: {offset: log_years}\nmodel: {family: poisson}\n"
        "data: {source: rows.csv, task: area, target: claims, time: day, settle_seconds: 0}\n"
    )
    for line in (
        "fit rows.csv --task area --target claims --offset log_years --family poisson --out model",
        "run pipeline.yaml --as-of 2024-02-05",
        "run pipeline.yaml --as-of 2024-02-07",
        "backtest pipeline.yaml",
        "models list work",
    ):
        result = command(*line.split())
        assert result.code == 0, result.err
        assert not re.search(r"\b(nan|inf)\b|invalid", result.out + result.err, re.IGNORECASE)


def test_a_count_with_no_exposure_is_refused_by_the_columns_name():
    X, y, model = exposed()
    y[50] = 1
    with pytest.raises(DataError, match="offset 'log_years' is not finite"):
        model.fit(X, y)
