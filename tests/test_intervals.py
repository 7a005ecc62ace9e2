"""Predictive intervals, against dense solves, sampling, and outcomes that were held out."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

from benchmarks.coverage import covered
from mtl_dask import MultiTaskClassifier, MultiTaskPSVR, MultiTaskRegressor
from mtl_dask.cli.app import app
from mtl_dask.errors import LimitError, NewLevelWarning, SettingsError
from mtl_dask.model.distributions import Outcomes
from mtl_dask.model.families import Gamma, NegativeBinomial, Poisson, Tweedie

STRAIGHT = {"curves": False, "task_curves": False, "interactions": False}
LEVELS = np.array([0.025, 0.2, 0.5, 0.8, 0.975])
pytestmark = pytest.mark.filterwarnings("ignore:.*not seen in fit")


def draw(family, rng, mean, dispersion):
    if family == "gamma":
        return rng.gamma(1 / dispersion, mean * dispersion)
    if family == "tweedie":
        # With a power of 1.5, the amounts are exponential.
        return rng.gamma(rng.poisson(2 * mean**0.5 / dispersion), dispersion * mean**0.5 / 2)
    if family == "negative_binomial":
        return rng.poisson(mean * rng.gamma(1 / 0.3, 0.3, np.shape(mean)))
    return rng.poisson(rng.gamma(mean / (dispersion - 1), dispersion - 1))


@pytest.mark.parametrize("variance", [0.0, 0.02, 0.3, 2.0])
@pytest.mark.parametrize("mean", [0.4, 6.0, 3000.0])
@pytest.mark.parametrize(
    ("family", "dispersion"),
    [(Poisson(), 1.5), (NegativeBinomial(0.3), 1.0), (Gamma(), 0.2), (Tweedie(1.5), 1.2)],
)
def test_distributions_match_sampled_mixtures(family, dispersion, mean, variance):
    rng = np.random.default_rng(0)
    means = mean * np.exp(rng.normal(-variance / 2, variance**0.5, 100_000))
    y = draw(family.name, rng, means, dispersion)
    outcomes = Outcomes(family, *np.array([[np.log(mean)], [variance], [dispersion]]), 1.0)
    slack = 0.02 if family.name == "tweedie" else 0.01
    for level in LEVELS:
        (quantile,) = outcomes.quantile(level)
        assert np.mean(y < quantile) - slack <= level <= np.mean(y <= quantile) + slack


def test_a_known_mean_gives_poissons_own_quantiles():
    mean = np.array([1e-9, 0.3, 4, 250, 1e4])
    outcomes = Outcomes(Poisson(), np.log(mean), 0 * mean, np.ones(5), 1.0)
    for level in LEVELS:
        np.testing.assert_array_equal(outcomes.quantile(level), stats.poisson.ppf(level, mean))


def products(rng, count, weeks):
    """Their rows, with a true mean elasticity of −1.5, and the log of each row's mean."""
    product = np.arange(count).repeat(weeks)
    X = pd.DataFrame({"product": product, "category": product % 25})
    X["log_price"] = rng.normal(0, 0.3, len(X))
    elasticity = -1.5 + 0.4 * stats.zscore(rng.normal(size=count))
    level = 2 + 0.7 * rng.normal(size=count) + 0.5 * rng.normal(size=25)[np.arange(count) % 25]
    return X, level[product] + elasticity[product] * X["log_price"].to_numpy(), elasticity


@pytest.mark.parametrize(
    ("family", "dispersion"),
    [("poisson", 2.0), ("negative_binomial", 1.0), ("gamma", 0.3), ("tweedie", 1.2)],
)
def test_the_elasticity_is_found_and_intervals_cover(family, dispersion):
    rng = np.random.default_rng(1)
    X, eta, elasticity = products(rng, 1000, 40)
    y = draw(family, rng, np.exp(eta), dispersion)
    new, train = X["product"] >= 600, (X["product"] < 600) & (X.index % 40 < 25)
    settings = {"family": family, "slopes": ["log_price"], **STRAIGHT}
    model = MultiTaskRegressor("product", ["category"], **settings).fit(X[train], y[train])
    assert model.shared_coef_[0] == pytest.approx(-1.5, abs=0.05)
    errors = (model.coef_[:, 0] - elasticity[:600]) / model.standard_errors()[0][:, 0]
    assert 0.93 <= np.mean(np.abs(errors) < 1.96) <= 0.97

    for rows in (~train & ~new, new & (X.index % 4 == 0)):
        assert 0.93 <= covered(model, X[rows], y[rows], 0.95).mean() <= 0.97


def stores(rng, rows=400):
    store = rng.integers(40, size=rows)
    X = pd.DataFrame({"store": store, "region": store % 8, "day": rng.integers(15, size=rows)})
    X["x"] = rng.normal(size=rows)
    effects = (rng.normal(size=40)[X[name]] for name in ("store", "region", "day"))
    return X, sum(effects) + (1 + 0.5 * rng.normal(size=40)[store]) * X.x + rng.normal(size=rows)


@pytest.mark.parametrize("seed", [2, 12, 21])
def test_a_crossed_variance_that_vanishes_stays_away(seed):
    model = MultiTaskPSVR("store", groups=["region", "day"], shrinkage=0)
    assert model.fit(*stores(np.random.default_rng(seed))).model_.details["rounds"] < 30


@pytest.mark.parametrize(("groups", "tolerance"), [(["region"], 1e-4), (["region", "day"], 0.03)])
def test_standard_deviations_with_groups_match_a_dense_solve(groups, tolerance):
    X, y = stores(np.random.default_rng(2))
    X = X[["store", *groups, "x"]]
    model = MultiTaskPSVR("store", groups=groups, shrinkage=0).fit(X, y)
    new_store, all_new = X[:20].assign(store=99), X[:20].assign(store=99, region=99)
    asked = pd.concat([X, new_store, all_new], ignore_index=True)
    x, sd = asked.x.to_numpy() - X.x.mean(), model.variances_.set_index(["group", "column"]).sd
    noise, columns = sd["(noise)", ""] ** 2, [np.column_stack([1e3 + 0 * x, 1e3 * x])]
    for (group, column), size in sd.drop("(noise)").items():
        indicators = pd.get_dummies(asked[group]).to_numpy(float)
        columns.append(size * indicators * (x[:, None] if column == "x" else 1))
    Z = np.hstack(columns)
    covariance = np.linalg.inv(Z[: len(X)].T @ Z[: len(X)] / noise + np.eye(Z.shape[1]))
    expected = np.sqrt(noise + np.einsum("ij,jk,ik->i", Z, covariance, Z))

    prediction, deviation = model.predict(asked, return_std=True)
    np.testing.assert_allclose(deviation[: len(X)], expected[: len(X)], rtol=tolerance)
    np.testing.assert_allclose(deviation[-40:-20], expected[-40:-20], rtol=0.03)
    np.testing.assert_allclose(deviation[-20:], expected[-20:], rtol=tolerance)
    np.testing.assert_allclose(
        model.predict_quantiles(asked, LEVELS),
        stats.norm.ppf(LEVELS, prediction[:, None], deviation[:, None]),
    )


@pytest.mark.parametrize(
    "model",
    [
        MultiTaskPSVR("task"),
        MultiTaskRegressor("task", slopes=False, **STRAIGHT),
        MultiTaskRegressor("task", slopes=False, **STRAIGHT, uncertainty=False),
        MultiTaskRegressor(
            "task", slopes=["x"], curves=["x"], task_curves=["x"], interactions=False
        ),
    ],
)
def test_quiet_and_noisy_tasks_each_get_their_own_width(model):
    rng = np.random.default_rng(3)
    X = pd.DataFrame({"task": np.arange(12_000) % 60, "x": rng.normal(size=12_000)})
    y = (
        X.x
        + rng.normal(size=60)[X.task]
        + np.geomspace(0.2, 5, 60)[X.task] * rng.normal(size=len(X))
    )
    low, high = model.fit(X[:6000], y[:6000]).predict_quantiles(X[6000:], [0.05, 0.95]).T
    covered = y[6000:].between(low, high).groupby(X.task // 12).mean()
    assert covered.between(0.87, 0.94).all(), covered


def test_rates_weighted_by_exposure_have_the_quantiles_of_their_counts():
    rng = np.random.default_rng(4)
    X, eta, _ = products(rng, 30, 20)
    y, settings = rng.poisson(np.exp(eta)), {"family": "poisson", "slopes": False, **STRAIGHT}
    X = X.drop(columns="category")
    counts = MultiTaskRegressor("product", **settings).fit(X, y)
    rates = MultiTaskRegressor("product", **settings).fit(X, y / 100, np.full(len(y), 100.0))
    expected = counts.predict_quantiles(X, LEVELS)
    assert np.mean(np.isclose(100 * rates.predict_quantiles(X, LEVELS), expected)) > 0.9


def test_lazy_rows_files_and_columns_of_y(tmp_path):
    X, y = stores(np.random.default_rng(5))
    model = MultiTaskRegressor("store", ["region", "day"], slopes=False, **STRAIGHT).fit(X, y)
    X.loc[:2, "day"] = [70, 80, 70]
    expected = model.predict_quantiles(X, [0.9, 0.1])
    lazy = model.predict_quantiles(dd.from_pandas(X, npartitions=3), [0.9, 0.1])
    assert isinstance(lazy, da.Array)
    np.testing.assert_allclose(lazy.compute(), expected)

    model.save(tmp_path / "model")
    X.to_csv(tmp_path / "rows.csv", index=False)
    paths = [str(tmp_path / name) for name in ("model", "rows.csv", "out.parquet")]
    with pytest.warns(NewLevelWarning, match="3 row.* 'day' .* zero effect for it: '70', '80'$"):
        CliRunner().invoke(app, ["predict", *paths[:2], "--out", paths[2], "--quantiles", "0.9,.1"])
    written = pd.read_parquet(paths[2])
    np.testing.assert_allclose(written[["quantile_0.9", "quantile_0.1"]], expected)
    assert written["new_level_day"].tolist() == (X.index < 3).tolist()
    assert not written["new_level_region"].any()

    both = MultiTaskPSVR().fit(X[["x"]].to_numpy(), np.column_stack([y, -y]))
    middle = both.predict_quantiles(X[["x"]].to_numpy(), [0.1, 0.5, 0.9])[..., 1]
    np.testing.assert_allclose(middle, both.predict(X[["x"]].to_numpy()))


def test_what_has_no_quantiles_says_why():
    X, y = stores(np.random.default_rng(6))
    model = MultiTaskPSVR("store", nu=1, lam=1).fit(X, y)
    for bad in ([0, 0.5], [95], [], [np.nan], "wide", [[0.1]]):
        with pytest.raises(SettingsError, match="above 0 and below 1"):
            model.predict_quantiles(X, bad)
    with pytest.raises(LimitError, match="uncertainty=False"):
        model.set_params(uncertainty=False).fit(X, y).predict_quantiles(X, [0.5])
    assert not hasattr(MultiTaskClassifier(), "predict_quantiles")
