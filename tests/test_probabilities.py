"""Probabilities that come from the moments alone, judged on rows that were held out."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression

from mtl_dask import MultiTaskPSVC, load
from mtl_dask.errors import NewTaskWarning


def calibration_error(probability, outcome):
    """The expected calibration error over ten bins of equal width."""
    bins = np.minimum(10 * probability, 9).astype(int).ravel()
    return np.abs(np.bincount(bins, (probability - outcome).ravel())).sum() / bins.size


def logistic_tasks(classes, rows, features=4, tasks=8):
    """X with the task first, and y. The tasks differ much in how frequent each class is."""
    rng = np.random.default_rng(0)
    task, X = np.arange(rows) % tasks, rng.normal(size=(rows, features))
    logits = X @ rng.normal(size=(features, classes)) / np.sqrt(features)
    logits += 0.8 * rng.normal(size=(tasks, classes))[task]
    y = (softmax(logits, axis=1).cumsum(axis=1) < rng.random((rows, 1))).sum(axis=1)
    return np.column_stack([task, X]), y


@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("rows", [20, 80, 160])
def test_held_out_landmine(shared_data, rows, class_weight):
    data, errors = pd.read_csv(shared_data / "landmine.csv"), []
    X = data.drop(columns="mine")
    for seed in range(10):
        draws = pd.Series(np.random.default_rng(seed).random(len(data)))
        train = draws.groupby(data.field).rank() <= rows
        model = MultiTaskPSVC("field", class_weight=class_weight).fit(X[train], data.mine[train])
        probability = model.predict_proba(X[~train])[:, 1]
        errors.append(calibration_error(probability, data.mine[~train].to_numpy()))
    assert np.mean(errors) < 0.02


@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 3}])
@pytest.mark.parametrize("classes", [2, 4])
def test_calibrated_overall_and_within_each_task(classes, class_weight):
    X, y = logistic_tasks(classes, 48_000)
    model = MultiTaskPSVC(0, class_weight=class_weight).fit(X[:16_000], y[:16_000])
    X, y = X[16_000:], y[16_000:]
    probability, outcome = model.predict_proba(X), np.eye(classes)[y]
    np.testing.assert_allclose(probability.sum(axis=1), 1)
    assert calibration_error(probability, outcome) < 0.02
    bias = pd.DataFrame(probability - outcome).groupby(X[:, 0]).mean().abs().max(axis=None)
    # Balanced models are told each task's frequencies; others have only their linear scores.
    assert bias < (0.05 if class_weight == "balanced" else 0.1)
    if class_weight is None:
        np.testing.assert_array_equal(probability.argmax(axis=1), model.predict(X))


@pytest.mark.parametrize("pooling", ["partial", "none"])
def test_an_overfitted_model_is_not_overconfident(pooling):
    X, y = logistic_tasks(2, 20_000, features=30, tasks=20)
    model = MultiTaskPSVC(0, nu=100, lam=100, pooling=pooling).fit(X[:1200], y[:1200])
    scores = model.decision_function(X)[:, None]
    on_training_scores = LogisticRegression().fit(scores[:1200], y[:1200]).predict_proba(scores)
    assert calibration_error(on_training_scores[1200:, 1], y[1200:]) > 0.2
    assert calibration_error(model.predict_proba(X[1200:])[:, 1], y[1200:]) < 0.06


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_columns_of_y_are_tasks(class_weight):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 3))
    Y = rng.random((20_000, 4)) < expit(0.6 * X @ rng.normal(size=(3, 4)) + [-2, -1, 0, 1])
    model = MultiTaskPSVC(class_weight=class_weight).fit(X[:5000], Y[:5000].astype(int))
    probability = model.predict_proba(X[5000:])
    assert calibration_error(probability, Y[5000:]) < 0.02
    np.testing.assert_allclose(probability.mean(axis=0), Y.mean(axis=0), atol=0.03)


@pytest.mark.parametrize("settings", [{}, {"class_weight": "balanced"}, {"covariance": "full"}])
def test_every_route_gives_the_same_probabilities(tmp_path, settings):
    X, y = logistic_tasks(3, 600)
    model = MultiTaskPSVC(0, **settings).fit(X, y)
    expected = model.predict_proba(X)
    stepwise = MultiTaskPSVC(0, **settings).partial_fit(X[:200], y[:200])
    stepwise.partial_fit(X[200:], y[200:]).save(tmp_path)
    np.testing.assert_allclose(load(tmp_path).predict_proba(X), expected, atol=1e-5)
    np.testing.assert_allclose(model.predict_proba(da.from_array(X, chunks=(250, -1))), expected)
    far = X + np.array([0, 1e9, 0, 0, 0])
    if "class_weight" not in settings:  # Its folds come from a hash of the rows.
        shifted = MultiTaskPSVC(0, **settings).fit(far, y)
        np.testing.assert_allclose(shifted.predict_proba(far), expected, atol=1e-4)
    X[:7, 0] = 99
    with pytest.warns(NewTaskWarning, match="7 row"):
        np.testing.assert_allclose(model.predict_proba(X)[7:], expected[7:])


@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("pooling", ["partial", "none", "full"])
def test_one_row_tasks_separable_classes_and_a_class_not_yet_seen(pooling, class_weight):
    x = np.r_[-3:-2:10j, 2:3:10j]
    X, y = np.column_stack([np.r_[5, np.arange(19) % 2], x]), (x > 0).astype(int)
    model = MultiTaskPSVC(0, pooling=pooling, class_weight=class_weight)
    probability = model.partial_fit(X, y, classes=[0, 1, 2]).predict_proba(X)
    assert ((probability > 0) & (probability < 1)).all()
    np.testing.assert_array_equal(probability.argmax(axis=1), y)
