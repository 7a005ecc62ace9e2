"""The estimators inside scikit-learn's and dask-ml's tools."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from mtl_dask import (
    MED,
    Dataset,
    MultiTaskClassifier,
    MultiTaskPSVC,
    MultiTaskPSVR,
    MultiTaskRegressor,
)
from tests.oracles import assert_same, expanded_ridge, make_tasks

GRID = {"lam": [0.01, 30, 1e6]}


# scikit-learn's checks take weights for repeated rows.
REPEATS = {"weight_type": "frequency"}
MIXED = MultiTaskRegressor, MultiTaskClassifier


def unlike_repeats(estimator):
    reason = "weights are precisions by default, and terms are chosen by the number of rows"
    checks = [f"check_sample_weight_equivalence_on_{form}_data" for form in ("dense", "sparse")]
    return dict.fromkeys(checks, reason) if isinstance(estimator, MIXED) else {}


@parametrize_with_checks(
    [MultiTaskPSVR(features=REPEATS), MultiTaskPSVC(features=REPEATS), *(kind() for kind in MIXED)],
    expected_failed_checks=unlike_repeats,
)
def test_estimator_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", MIXED)
def test_frequency_weights_are_repeats_once_the_terms_are_named(kind):
    X, y, task = make_tasks(0, rows=200)
    X, y = np.column_stack([task, X]), y if kind is MultiTaskRegressor else y > 0
    weights = np.random.default_rng(0).integers(0, 4, len(y))
    model = kind(0, slopes=["x1"], curves=False, task_curves=False, interactions=False)
    repeated = model.fit(X.repeat(weights, axis=0), y.repeat(weights)).coef_
    weighted = model.set_params(features=REPEATS).fit(X, y, sample_weight=weights).coef_
    np.testing.assert_allclose(weighted, repeated, atol=1e-6)


@pytest.fixture
def rows():
    X, y, task = make_tasks(0, rows=200)
    return np.column_stack([task, X]), y


def oracle_predictions(X, y, train, test, lam):
    task = X[:, 0].astype(int)
    slopes, intercepts = expanded_ridge(X[train, 1:], y[train], task[train], 2, lam)
    return (X[test, 1:] * slopes[task[test]]).sum(axis=1) + intercepts[task[test]]


def oracle_scores(X, y):
    folds = list(KFold(3).split(X))
    return [
        np.mean([r2_score(y[b], oracle_predictions(X, y, a, b, lam)) for a, b in folds])
        for lam in GRID["lam"]
    ]


def test_pipeline_with_a_named_task_column(rows):
    X, y = rows
    frame = pd.DataFrame(X[:, 1:], columns=list("abcd")).assign(shop=[f"s{t:g}" for t in X[:, 0]])
    scaler = make_column_transformer(
        (StandardScaler(), list("abcd")), remainder="passthrough", verbose_feature_names_out=False
    ).set_output(transform="pandas")
    pipeline = make_pipeline(scaler, MultiTaskPSVR("shop", nu=2, lam=30, standardize=False))
    every = np.arange(len(y))
    np.testing.assert_allclose(
        pipeline.fit(frame, y).predict(frame), oracle_predictions(X, y, every, every, 30)
    )


def test_grid_search_and_cross_val_predict(rows):
    X, y = rows
    search = GridSearchCV(MultiTaskPSVR(0, nu=2), GRID, cv=3, scoring="r2").fit(X, y)
    np.testing.assert_allclose(search.cv_results_["mean_test_score"], oracle_scores(X, y))
    expected = [oracle_predictions(X, y, a, b, 30) for a, b in KFold(3).split(X)]
    predicted = cross_val_predict(MultiTaskPSVR(0, nu=2, lam=30), X, y, cv=3)
    np.testing.assert_allclose(predicted, np.concatenate(expected))


def test_dask_ml_grid_search(rows):
    from dask_ml.model_selection import GridSearchCV

    X, y = rows
    search = GridSearchCV(MultiTaskPSVR(0, nu=2), GRID, cv=3, iid=False)
    search.fit(da.from_array(X, (50, -1)), da.from_array(y, 50))
    np.testing.assert_allclose(search.cv_results_["mean_test_score"], oracle_scores(X, y))


@pytest.mark.parametrize("estimator", [MultiTaskPSVR, MultiTaskPSVC])
def test_dask_ml_wrappers(rows, estimator):
    from dask_ml.wrappers import Incremental, ParallelPostFit

    X, y = rows
    y, extra = (y, {}) if estimator is MultiTaskPSVR else ((y > 0).astype(int), {"classes": [0, 1]})
    lazy = da.from_array(X, (30, -1))
    whole = ParallelPostFit(estimator(0)).fit(X, y)
    stepwise = Incremental(estimator(0)).fit(lazy, da.from_array(y, 30), **extra)
    assert_same(stepwise.estimator_, whole.estimator)
    for wrapper in (whole, stepwise):
        np.testing.assert_allclose(wrapper.predict(lazy).compute(), whole.estimator.predict(X))


@pytest.mark.parametrize("estimator", [MultiTaskPSVR, MultiTaskPSVC])
def test_a_dataset_is_scored_on_its_own_targets(rows, estimator):
    X, y = rows
    y = y if estimator is MultiTaskPSVR else y > 0
    data = Dataset.from_arrays(da.from_array(X[:, 1:], (30, -1)), y, X[:, 0])
    assert estimator().fit(data).score(data) == pytest.approx(estimator(0).fit(X, y).score(X, y))


@pytest.mark.parametrize("output", ["pandas", "polars"])
@pytest.mark.parametrize(
    "estimator",
    [
        MED(),
        *(
            MultiTaskPSVC(nu=1, lam=1, features={"map": settings})
            for settings in (
                {"type": "chi2"},
                {"type": "gaussian"},
                {"type": "pca", "components": 2},
            )
        ),
    ],
    ids=["med", "chi2", "gaussian", "pca"],
)
def test_the_setting_for_transformers_output_changes_nothing(estimator, output):
    X = np.random.default_rng(0).random((80, 3))
    y = X[:, 0] > X[:, 1]
    expected = clone(estimator).fit(X, y).decision_function(X)
    with config_context(transform_output=output):
        found = clone(estimator).fit(X, y).decision_function(X)
    np.testing.assert_allclose(found, expected)
