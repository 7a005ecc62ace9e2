"""MED against separate SVMs, and against its dual as cvxpy solves it."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from mtl_dask import MED, Dataset, load
from mtl_dask.core import limits
from mtl_dask.errors import LimitError
from tests.oracles import assert_same


def rows(seed, count=90, features=6):
    """Three tasks, which all depend on the first two features alone."""
    rng = np.random.default_rng(seed)
    X, task = rng.normal(size=(count, features)), np.arange(count) % 3
    scores = (X[:, :2] * rng.choice([-2, 2], (3, 2))[task]).sum(axis=1) + rng.normal(size=count)
    return X, np.where(scores > 0.5, 1, -1), task


def test_without_a_prior_it_is_one_svm_per_task():
    X, y, task = rows(0)
    model = MED(0, 0.7, alpha=0, standardize=False, tol=1e-5).fit(np.column_stack([task, X]), y)
    svms = [SVC(C=0.7, kernel="linear", tol=1e-7).fit(X[task == t], y[task == t]) for t in range(3)]
    assert_same(model, ([s.coef_[0] for s in svms], [s.intercept_[0] for s in svms]), 1e-4)


@pytest.mark.parametrize(("count", "features", "alpha"), [(90, 6, 30), (30, 15, 3)])
def test_against_the_dual(count, features, alpha):
    X, y, task = rows(1, count, features)
    weight = np.random.default_rng(0).uniform(0.5, 2, count)
    a, signs = cp.Variable(count), (np.arange(3)[:, None] == task) * y
    v = signs @ cp.diag(a) @ X
    evidence = cp.sum(cp.square(v), axis=0) / 2
    terms = cp.log_sum_exp(cp.vstack([np.full(features, np.log(alpha)), evidence]), axis=0)
    dual = cp.Maximize(cp.sum(a) - cp.sum(terms - np.log(1 + alpha)))
    most = cp.Problem(dual, [a >= 0, a <= weight, signs @ a == 0]).solve(cp.CLARABEL)
    chances = expit(evidence.value - np.log(alpha))

    data = Dataset.from_arrays(X, y, task, weight)
    model = MED(alpha=alpha, standardize=False, tol=1e-6).fit(data)
    assert model.converged_
    assert model.objective_ == pytest.approx(most, rel=1e-5)
    np.testing.assert_allclose(model.coef_, chances * v.value, atol=5e-3)
    np.testing.assert_allclose(model.feature_chances_, chances, atol=5e-3)
    with pytest.warns(ConvergenceWarning, match="relative gap"):
        early = MED(alpha=alpha, standardize=False, max_iter=1).fit(data)
    assert not early.converged_
    assert 1 - most / early.objective_ == pytest.approx(early.gap_ / 2, abs=early.gap_ / 2)


def test_names_units_one_class_tasks_and_saving(tmp_path):
    X, y, task = rows(2)
    label = np.where((y > 0) | (task == 2), "yes", "no")
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(shop=np.array(list("xyz"))[task])
    model = MED("shop", alpha=30).fit(frame, label)
    assert model.feature_chances_[:2].min() > 2 * model.feature_chances_[2:].max()
    assert set(model.predict(frame[task == 2])) == {"yes"}
    moved = frame.assign(a=1000 * frame.a + 1e6)
    MED("shop", alpha=30).fit(moved, label).save(tmp_path / "model")
    scores = load(tmp_path / "model").decision_function(moved)
    np.testing.assert_allclose(scores, model.decision_function(frame), atol=1e-3)


def test_the_columns_of_y_are_tasks():
    X, y, _ = rows(3, 40)
    Y = np.column_stack([y > 0, X[:, 2] > 0])
    stacked = Dataset.from_arrays(np.vstack([X, X]), Y.T.ravel(), np.repeat([0, 1], 40))
    assert_same(MED().fit(X, Y), MED().fit(stacked), 1e-4)


def test_rows_that_cannot_be_held_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "memory_limit", lambda: 2**30)
    X, y = np.broadcast_to(1.0, (10**7, 20)), np.broadcast_to(1, 10**7)
    with pytest.raises(LimitError, match="MED would need"):
        MED().fit(X, y)


def inexact(_):
    reason = "LIBSVM's solutions agree to its tolerance, not to rounding"
    return {
        f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")
    }


@parametrize_with_checks([MED()], expected_failed_checks=inexact)
def test_estimator_contract(estimator, check):
    check(estimator)
