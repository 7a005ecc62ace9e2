"""Metrics under a link, and with groups, against scikit-learn's."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from mtl_dask import Dataset, MultiTaskClassifier, MultiTaskRegressor, evaluate
from mtl_dask.errors import DataError, SettingsError

LINEAR = {"slopes": False, "curves": False, "task_curves": False, "interactions": False}


@pytest.fixture(scope="module")
def sales():
    rng = np.random.default_rng(0)
    product, store, x = rng.integers(12, size=600), rng.integers(6, size=600), rng.normal(size=600)
    eta = 1 + 0.4 * x + 0.5 * rng.normal(size=12)[product] + 0.3 * rng.normal(size=6)[store]
    X = pd.DataFrame({"product": product, "store": [f"s{each}" for each in store], "x": x})
    return X, 1.0 + rng.poisson(np.exp(eta))


def fitted(sales, family):
    return MultiTaskRegressor("product", ["store"], family=family, **LINEAR).fit(*sales)


@pytest.mark.parametrize(
    ("family", "power"), [("poisson", 1), ("negative_binomial", 1), ("tweedie", 1.5), ("gamma", 2)]
)
def test_a_link_family_is_scored_by_deviance_and_on_its_means(sales, family, power):
    (X, y), model = sales, fitted(sales, family)
    weight, mean = np.linspace(0.5, 2, len(y)), model.predict(X)
    scores = evaluate(model, X, y, weight)
    expected = {
        "deviance": metrics.mean_tweedie_deviance(y, mean, sample_weight=weight, power=power),
        "rmse": metrics.root_mean_squared_error(y, mean, sample_weight=weight),
        "r2": metrics.r2_score(y, mean, sample_weight=weight),
    }
    assert {name: scores.overall[name] for name in expected} == pytest.approx(expected)
    assert next(iter(scores.overall)) == "deviance"
    own = X["product"] == 3
    assert scores.per_task.loc[3, "deviance"] == pytest.approx(
        metrics.mean_tweedie_deviance(y[own], mean[own], sample_weight=weight[own], power=power)
    )


def test_deviances_are_compared_only_within_a_family(sales):
    models = {name: fitted(sales, name) for name in ("poisson", "negative_binomial", "gamma")}
    poisson, negative_binomial, gamma = evaluate(models, *sales).values()
    gap = poisson.minus(negative_binomial)
    assert gap.mean == pytest.approx(
        poisson.overall["deviance"] - negative_binomial.overall["deviance"]
    )
    assert poisson.minus(gamma).loss == "squared_error"
    with pytest.raises(SettingsError, match="loss must be one of"):
        poisson.minus(gamma, "deviance")


def test_a_target_outside_the_range_is_an_error_that_names_the_row(sales):
    X, y = sales
    with pytest.raises(DataError, match=r"gamma family .* above zero; not so in row 17"):
        evaluate(fitted(sales, "gamma"), X, np.where(np.arange(len(y)) == 17, 0, y))


def test_files_with_groups_are_scored_as_frames_are(sales, tmp_path):
    (X, y), model = sales, fitted(sales, "poisson")
    X.assign(y=y).to_csv(tmp_path / "rows.csv", index=False)
    data = Dataset.from_files(tmp_path / "rows.csv", task="product", target="y")
    assert model.score(data) == pytest.approx(model.score(X, y))


@pytest.mark.parametrize("edges", [[3], [2, 5]])
def test_a_classifier_with_groups_is_scored_on_its_probabilities(sales, edges):
    X, y = sales[0], np.digitize(sales[1], edges, right=True)
    model = MultiTaskClassifier("product", ["store"], **LINEAR).fit(X, y)
    overall = evaluate(model, X, y).overall
    assert overall["log_loss"] == pytest.approx(metrics.log_loss(y, model.predict_proba(X)))
    assert overall["accuracy"] == pytest.approx(model.score(X, y))
