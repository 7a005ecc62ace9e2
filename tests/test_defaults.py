"""The default variances on data that one variance for everything gets wrong."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from mtl_dask import DirtyRegressor, MultiTaskPSVR, MultiTaskRegressor
from mtl_dask.solvers.mixed import learner
from tests.oracles import assert_same, expanded_ridge, make_tasks

KINDS = [MultiTaskPSVR, MultiTaskRegressor]


def rmse(errors):
    return np.sqrt(np.mean(np.square(errors)))


@pytest.mark.parametrize(
    "model",
    [MultiTaskPSVR("g", covariance=form) for form in ("auto", "diagonal", "full")]
    + [MultiTaskRegressor("g")],
    ids=str,
)
@pytest.mark.parametrize("spread", [10, 100])
def test_small_tasks_that_differ_in_level_do_as_well_as_with_dummies(model, spread):
    rng = np.random.default_rng(0)
    task, A = np.arange(2400) % 200, rng.normal(size=(2400, 5))
    X, y = (
        pd.DataFrame(A, columns=list("abcde")).assign(g=task),
        A.sum(axis=1) + rng.normal(size=2400),
    )
    y, dummies = y + rng.normal(0, spread, 200)[task], np.hstack([A, np.eye(200)[task]])
    best = rmse(dummies[1200:] @ np.linalg.lstsq(dummies[:1200], y[:1200])[0] - y[1200:])
    assert rmse(model.fit(X[:1200], y[:1200]).predict(X[1200:]) - y[1200:]) < 1.02 * best


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [8, 100])
@pytest.mark.parametrize("shared_only", [0, 12])
@pytest.mark.parametrize("harm", ["one wild target", "one noisy task"])
def test_one_bad_task_leaves_the_others_unharmed(kind, size, shared_only, harm):
    rng, count = np.random.default_rng(0), 40 * size
    task, others = np.arange(2 * count) % 40, [f"s{j}" for j in range(shared_only)]
    X = pd.DataFrame(rng.normal(size=(2 * count, 1 + shared_only)), columns=["a", *others])
    y = rng.normal(0, 2, 40)[task] + rng.normal(2, 0.7, 40)[task] * X.a + X[others].sum(axis=1)
    X, y = X.assign(g=task), y.to_numpy() + rng.normal(size=2 * count)
    damage = (
        1e5 * (X.index == 0)
        if harm == "one wild target"
        else 100 * (task == 0) * rng.normal(size=2 * count)
    )
    model, later = kind("g", features={"shared_only": others}), (X.index >= count) & (task > 0)
    clean, harmed = (
        rmse(model.fit(X[:count], target[:count]).predict(X[later]) - y[later])
        for target in (y, y + damage)
    )
    assert harmed < 1.05 * clean


def test_noisy_tasks_are_known_for_it():
    rng = np.random.default_rng(0)
    task, sd = np.arange(9000) % 300, rng.lognormal(0, 0.8, 300)
    X = pd.DataFrame({"g": task, "a": rng.normal(size=9000)})
    truth = rng.normal(0, 0.3, 300)[task] + rng.normal(1, 0.3, 300)[task] * X.a
    y = truth + sd[task] * rng.normal(size=9000)
    model, common = (MultiTaskPSVR("g", covariance=form).fit(X, y) for form in ("auto", "diagonal"))
    assert np.std(np.log(model.task_noise_variance_ / sd**2)) < 0.5
    # The noise sets the intervals, and weighs no task that is not wild.
    assert rmse(model.predict(X) - truth) < 1.02 * rmse(common.predict(X) - truth)


@pytest.mark.parametrize("kind", KINDS)
def test_weights_mean_the_same_whatever_their_values(kind):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"g": np.arange(3600) % 300, "a": rng.normal(size=3600)})
    y = rng.normal(0, 2, 300)[X.g] + rng.normal(2, 0.7, 300)[X.g] * X.a + rng.normal(size=3600)
    weight = rng.integers(500, 1500, 3600)
    whole, *others = (
        kind("g").fit(X, y, w).predict(X) for w in (weight, weight + 1e-6, weight * 1e16)
    )
    np.testing.assert_allclose(others, [whole, whole], atol=1e-5)


def test_weights_count_rows_where_the_user_says_so():
    X, y, task = make_tasks(0, rows=300, tasks=20)
    X, counts = np.column_stack([task, X]), np.random.default_rng(0).integers(0, 4, 300)
    counted = MultiTaskPSVR(0, features={"weight_type": "frequency"}).fit(X, y, counts)
    assert_same(counted, MultiTaskPSVR(0).fit(X.repeat(counts, axis=0), y.repeat(counts)), 1e-7)


@pytest.mark.parametrize("standardize", [True, False])
def test_shared_only_columns_with_no_square_for_each_task_are_exact(standardize):
    X, y, task = make_tasks(0, rows=400, features=15, tasks=12)
    shared_only, weight = [0, *range(3, 15)], np.random.default_rng(0).uniform(0.5, 2, 400)
    X[:, 4] = task % 3
    features = {"shared_only": [f"x{j + 1}" for j in shared_only]}
    model = MultiTaskPSVR(0, 2, 30, features=features, standardize=standardize)
    rows = np.column_stack([task, X])
    if standardize:
        assert_same(
            model.fit(rows, y, weight),
            expanded_ridge(X, y, task, 2, 30, weight, shared_only=shared_only),
        )
    stepwise = model.fit(rows[:150], y[:150]).partial_fit(rows[150:], y[150:]).predict(rows)
    np.testing.assert_allclose(model.fit(rows, y).predict(rows), stepwise, atol=1e-9)


def test_shared_only_columns_take_little_memory():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.arange(4000) // 2, rng.normal(size=(4000, 105))])

    def peak(shared_only):
        features = {"shared_only": [f"x{j + 1}" for j in range(shared_only)]}
        model = MultiTaskPSVR(0, 1, 1, features=features).fit(X[:20], X[:20, 1])
        tracemalloc.start()
        model.fit(X, X[:, 1])
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(100) < 0.25 * peak(0)


def test_a_column_that_is_constant_within_tasks_is_shared_unasked():
    X, y, task = make_tasks(0, rows=600, tasks=30)
    X = np.column_stack([task, X, np.sqrt(task)])
    model = MultiTaskPSVR(0).fit(X, y)
    assert np.ptp(model.coef_[:, -1]) == 0 < np.ptp(model.coef_[:, 0])


@pytest.mark.parametrize("kind", [*KINDS, DirtyRegressor])
def test_a_column_of_rounding_residue_has_no_effect(kind):
    rng = np.random.default_rng(0)
    k = rng.uniform(1, 9, 1200)
    X = pd.DataFrame(
        {"g": rng.integers(0, 12, 1200), "a": rng.normal(size=1200), "c": (0.1 + k) - k - 0.1}
    )
    model = kind("g").fit(X, 5 + 2 * X.a + rng.normal(size=1200))
    np.testing.assert_allclose(model.predict(X.assign(c=0.01)), model.predict(X), atol=1e-6)


def test_variances_learned_first_on_a_sample_of_the_tasks_end_where_all_would(monkeypatch):
    rng = np.random.default_rng(0)
    task = rng.integers(0, 3000, 30_000)
    X = pd.DataFrame({"g": task, "region": task % 40, "a": rng.normal(size=30_000)})
    y = (
        rng.normal(size=3000)[task]
        + rng.normal(size=40)[X.region]
        + rng.normal(1, 0.5, 3000)[task] * X.a
    )
    y += rng.lognormal(0, 0.4, 3000)[task] * rng.normal(size=30_000)
    expected = MultiTaskPSVR("g", groups=["region"]).fit(X, y).predict(X)
    monkeypatch.setattr(learner, "SAMPLED_TASKS", 500)
    assert rmse(MultiTaskPSVR("g", groups=["region"]).fit(X, y).predict(X) - expected) < 0.02
