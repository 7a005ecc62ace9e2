"""Shared-mean logistic regression against cvxpy and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from mtl_dask import Dataset, MultiTaskLogistic
from mtl_dask.errors import NewTaskWarning
from tests.newton_oracles import centre_and_scale, random_problem, shared_mean_minimum


@pytest.mark.parametrize("shape", ["rows", "columns"])
@pytest.mark.parametrize("standardize", [True, False])
def test_objective_and_slopes_are_those_of_cvxpy(shape, standardize):
    problem = random_problem(1, shape, True)
    model = problem.fit(MultiTaskLogistic(nu=2, lam=9, standardize=standardize))
    best, slopes = shared_mean_minimum(problem.tasks, 2, 9, *centre_and_scale(problem, standardize))
    assert model.objective_ == pytest.approx(best, rel=1e-7)
    assert_allclose(model.coef_, slopes, atol=1e-4)


def test_a_strong_pull_gives_one_ridge_logistic_regression_per_class():
    rng = np.random.default_rng(2)
    X, task = rng.normal(size=(150, 4)), rng.integers(3, size=150)
    y = (X[:, :3] + rng.normal(size=(150, 3))).argmax(axis=1)
    model = MultiTaskLogistic(nu=0.5, lam=1e9, standardize=False, tol=1e-10)
    model.fit(Dataset.from_arrays(X, y, task=task))
    for label in range(3):
        peer = LogisticRegression(C=0.5, tol=1e-10).fit(X, y == label)
        assert_allclose(model.coef_[label], peer.coef_.repeat(3, axis=0), atol=1e-5)
        assert_allclose(model.intercept_[label], peer.intercept_[0], atol=1e-5)


def test_a_shared_only_feature_has_one_weight():
    problem = random_problem(3, "rows", True, n=3)
    frame = pd.DataFrame(problem.X, columns=["task", "a", "b", "c"])
    model = MultiTaskLogistic("task", 1, 1, features={"shared_only": ["b"]}).fit(frame, problem.y)
    assert model.converged_
    assert np.ptp(model.coef_, axis=0).astype(bool).tolist() == [True, False, True]


def test_auto_beats_pooled_and_separate_models_on_small_tasks():
    rng = np.random.default_rng(4)
    slopes = rng.normal(size=5) + 0.7 * rng.normal(size=(40, 5))
    X, task = rng.normal(size=(6000, 5)), rng.integers(40, size=6000)
    y = np.einsum("ij,ij->i", X, slopes[task]) + rng.logistic(size=6000) > 0
    y[task == 0], X = True, np.column_stack([task, X])

    def error(**penalties):
        model = MultiTaskLogistic(0, **penalties).fit(X[:1200], y[:1200])
        return log_loss(y[1200:], model.predict_proba(X[1200:])), model

    chosen, model = error()
    assert chosen < 0.95 * min(error(nu=1, lam=1e7)[0], error(nu=1e-3, lam=1e-3)[0])
    with pytest.warns(NewTaskWarning):
        score = model.decision_function([[99, 1, 0, 0, 0, 0]])
    assert_allclose(score, model.shared_coef_[0] + model.shared_intercept_)


@pytest.mark.parametrize("class_weight", ["balanced", {True: 3.0}])
def test_class_weights_are_weights_on_the_rows(class_weight):
    rng = np.random.default_rng(5)
    X, task = rng.normal(size=(300, 3)), rng.integers(4, size=300)
    rows = pd.DataFrame({"task": task, "y": X[:, 0] + task + rng.logistic(size=300) > 2})
    sizes = [rows.groupby(by).y.transform("size").to_numpy() for by in ("task", ["task", "y"])]
    weight = sizes[0] / sizes[1] / 2 if class_weight == "balanced" else np.where(rows.y, 3.0, 1.0)
    settings = {"nu": 1, "lam": 8, "standardize": False}
    model = MultiTaskLogistic(class_weight=class_weight, **settings)
    model.fit(Dataset.from_arrays(X, rows.y, task))
    expected = MultiTaskLogistic(**settings).fit(Dataset.from_arrays(X, rows.y, task, weight))
    assert_allclose(model.coef_, expected.coef_, atol=1e-7)
    assert model.objective_ == pytest.approx(expected.objective_)


@pytest.mark.parametrize("given", [{}, {"nu": 1.0}, {"lam": 1200.0}])
def test_auto_finds_how_much_tasks_differ(given):
    rng = np.random.default_rng(6)
    weights = np.array([1, -1, 1, 0]) + 0.5 * rng.normal(size=(300, 4))
    X, task = rng.normal(size=(9000, 3)), rng.integers(300, size=9000)
    score = np.einsum("ij,ij->i", X, weights[task, :3]) + weights[task, 3]
    data = Dataset.from_arrays(X, score + rng.logistic(size=9000) > 0, task)
    model = MultiTaskLogistic(**given).fit(data)
    assert np.sqrt(model.nu_ * 300 / model.lam_) == pytest.approx(0.5, rel=0.15)
    assert model.n_passes_ <= 14
    assert_allclose(
        model.coef_, MultiTaskLogistic(None, model.nu_, model.lam_).fit(data).coef_, atol=1e-5
    )


@pytest.mark.parametrize("y", [[0, 1], [0, 1, 2], [[0, 1], [1, 0]]])
def test_auto_is_finite_where_classes_are_separable(y):
    y = np.repeat(y, 20, axis=0)
    X = np.random.default_rng(7).normal(size=(len(y), 3)) / 10 + np.eye(3)[np.arange(len(y)) // 20]
    model = MultiTaskLogistic().fit(X, y)
    assert model.converged_
    assert (model.predict(X) == y).all()
