"""MTL-FEAT and GMTL-FEAT against cvxpy, the published alternation and their limiting cases."""

import itertools

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import zarr
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.utils.estimator_checks import parametrize_with_checks

from mtl_dask import GMTLFeat, MTLFeat, MTLFeatClassifier, datasets, load
from mtl_dask.errors import SettingsError
from mtl_dask.pipeline.loading import load_pipeline
from mtl_dask.pipeline.runner import run_pipeline
from tests.oracles import assert_same, make_tasks


def convex_solution(X, y, task, gamma, norm="trace", free=True, weight=None, groups=None):
    tasks, weight = task.max() + 1, np.ones(len(y)) if weight is None else weight
    W = cp.Variable((tasks, X.shape[1] + 1))
    scores = cp.sum(cp.multiply(W[task], np.column_stack([X, np.ones(len(X))])), axis=1)
    penalised = W[:, :-1] if free else W
    size = cp.normNuc if norm == "trace" else lambda part: cp.sum(cp.norm(part, axis=0))
    groups = np.zeros(tasks) if groups is None else groups
    penalty = sum(size(penalised[np.flatnonzero(groups == g)]) ** 2 for g in set(groups))
    problem = cp.Problem(cp.Minimize(weight @ (y - scores) ** 2 + gamma * penalty))
    return problem.solve(cp.CLARABEL), (W.value[:, :-1], W.value[:, -1])


def fit(estimator, X, y, task, weight=None, **parameters):
    return estimator(0, **parameters).fit(np.column_stack([task, X]), y, weight)


def two_families(seed, tasks=8, rows=30, features=6):
    """Even tasks lie along one direction, and odd ones along another."""
    rng = np.random.default_rng(seed)
    task = np.arange(tasks * rows) % tasks
    directions = np.linalg.qr(rng.normal(size=(features, 2)))[0].T
    slopes = directions[np.arange(tasks) % 2] * rng.choice([-3, -2, 2, 3], (tasks, 1))
    X = rng.normal(size=(len(task), features))
    return X, (X * slopes[task]).sum(axis=1) + 0.5 * rng.normal(size=len(task)), task


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("norm", ["trace", "l21"])
@pytest.mark.parametrize("intercept", ["free", "penalized"])
@pytest.mark.parametrize(("rows", "gamma"), [(120, 20.0), (15, 0.3)])
def test_against_cvxpy(norm, intercept, rows, gamma):
    X, y, task = make_tasks(1, rows)
    weight = np.random.default_rng(0).uniform(0.5, 2, rows)
    least, expected = convex_solution(X, y, task, gamma, norm, intercept == "free", weight)
    options = {"gamma": gamma, "norm": norm, "intercept": intercept, "standardize": False}
    model = fit(MTLFeat, X, y, task, weight, tol=1e-10, **options)
    assert model.converged_
    assert model.objective_ == pytest.approx(least, rel=1e-6)
    assert_same(model, expected, 1e-3)
    with pytest.warns(ConvergenceWarning, match="relative gap"):
        early = fit(MTLFeat, X, y, task, weight, max_iter=3, **options)
    assert early.model_.details["converged"] is False
    assert 1e-6 < 1 - least / early.objective_ <= early.gap_


def test_against_the_published_alternation():
    X, y, task = make_tasks(2)
    Z, D = np.column_stack([(X - X.mean(axis=0)) / X.std(axis=0), np.ones(len(X))]), np.eye(5) / 5
    parts = [(Z[task == t], y[task == t]) for t in range(5)]
    for epsilon in np.geomspace(1, 1e-9, 3000):
        W = np.array([np.linalg.solve(D @ z.T @ z + 2 * np.eye(5), D @ z.T @ v) for z, v in parts])
        values, vectors = np.linalg.eigh(W.T @ W + epsilon * np.eye(5))
        D = (vectors * np.sqrt(values)) @ vectors.T / np.sqrt(values).sum()
    model = fit(MTLFeat, X, y, task, gamma=2, intercept="penalized", tol=1e-10)
    predicted = model.predict(np.column_stack([task, X]))
    np.testing.assert_allclose(predicted, (Z * W[task]).sum(axis=1), atol=1e-3)


def test_one_task_is_ridge_and_with_the_gaussian_map_kernel_ridge():
    X, y, _ = make_tasks(3, features=2)
    ridge = Ridge(5).fit(X, y)
    model = MTLFeat(gamma=5, standardize=False, tol=1e-12).fit(X, y)
    assert_same(model, (ridge.coef_[None], [ridge.intercept_]), 1e-5)
    Z = (X - X.mean(axis=0)) / X.std(axis=0)
    y = np.sin(2 * Z[:, 0]) * Z[:, 1]
    gaussian = {"map": {"type": "gaussian", "components": 400, "gamma": 0.5}}
    model = MTLFeat(gamma=0.1, standardize=False, features=gaussian).fit(X, y)
    exact = KernelRidge(0.1, kernel="rbf", gamma=0.5).fit(Z, y).predict(Z)
    assert np.std(model.predict(X) - exact) < 0.1 * y.std()


def test_structure_is_exact():
    X, y, task = two_families(0)
    assert np.linalg.matrix_rank(fit(MTLFeat, X, y, task, gamma=5).coef_) == 2
    selected = fit(MTLFeat, X, X[:, 1] * (task - 3), task, gamma=1, norm="l21").coef_.any(axis=0)
    assert np.flatnonzero(selected).tolist() == [1]


def test_classes_are_signed_targets():
    X, y, task = make_tasks(4)
    label = np.array(list("abc"))[np.digitize(y, np.quantile(y, [0.3, 0.7]))]
    model = fit(MTLFeatClassifier, X, label, task, gamma=1)
    for k, name in enumerate("abc"):
        alone = fit(MTLFeat, X, np.where(label == name, 1, -1), task, gamma=1)
        assert_same(alone, (model.coef_[k], model.intercept_[k]), 1e-6)


def test_offsets_and_units_do_not_matter():
    X, y, task = make_tasks(5)
    model = fit(MTLFeat, X, y, task, gamma=3)
    moved = fit(MTLFeat, 10 * X + 1.7e9, y + 1e9, task, gamma=3)
    np.testing.assert_allclose(10 * moved.coef_, model.coef_, atol=1e-5)


@pytest.mark.parametrize("intercept", ["free", "penalized"])
def test_a_raw_timestamp_does_not_drown_the_other_features(intercept):
    X, y, _ = make_tasks(8)
    X[:, 0] = 1.7e9 + 1e8 * X[:, 0]
    model = MTLFeat(gamma=2, intercept=intercept, standardize=False, tol=1e-10).fit(X, y)
    free = intercept == "free"
    Z = X if free else np.column_stack([X, np.ones(len(X))])
    ridge = Ridge(2, fit_intercept=free, solver="svd").fit(Z, y)
    np.testing.assert_allclose(model.predict(X), ridge.predict(Z), atol=1e-3)


def test_auto_gamma_is_near_the_best_on_new_rows():
    X, y, task = two_families(1, tasks=20, rows=115, features=12)
    X, train = np.column_stack([task, X]), slice(300)
    scores = [
        MTLFeat(0, gamma).fit(X[train], y[train]).score(X[300:], y[300:])
        for gamma in ("auto", *np.geomspace(1e-4, 100, 13))
    ]
    assert scores[0] > max(scores) - 0.01 > max(scores[1], scores[-1])


def test_from_zarr_and_saving(tmp_path):
    data = datasets.make_tasks(tmp_path / "rows", 900, 4, 6).data
    X, y, task = (zarr.open_group(tmp_path / "rows")[name][:] for name in ("X", "y", "task"))
    model = GMTLFeat(gamma=3).fit(data)
    assert_same(model, fit(GMTLFeat, X, y, task, gamma=3), 1e-6)
    model.save(tmp_path / "model")
    assert_same(load(tmp_path / "model"), model)
    np.testing.assert_array_equal(load(tmp_path / "model").groups_, model.groups_)


@pytest.mark.parametrize(("name", "estimator"), [("mtl-feat", MTLFeat), ("gmtl-feat", GMTLFeat)])
def test_from_a_pipeline_file(tmp_path, name, estimator):
    X, y, task = two_families(2)
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(shop=task)
    frame.assign(units=y).to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "job.yaml").write_text(
        "name: job\ndata: {source: rows.parquet, task: shop, target: units}\n"
        f"model: {{type: {name}}}\nout: model\n"
    )
    run_pipeline(load_pipeline(tmp_path / "job.yaml"))
    assert_same(load(tmp_path / "model"), estimator("shop").fit(frame, y), 1e-6)


def test_one_group_is_mtl_feat():
    X, y, task = make_tasks(6)
    assert_same(fit(GMTLFeat, X, y, task, gamma=2, groups=1), fit(MTLFeat, X, y, task, gamma=2))


@pytest.mark.parametrize("seed", range(3))
def test_groups_are_found_and_the_weights_are_optimal_for_them(seed):
    X, y, task = two_families(seed)
    model = fit(GMTLFeat, X, y, task, gamma=2, standardize=False, tol=1e-10)
    assert model.groups_.tolist() == [0, 1] * 4
    least, expected = convex_solution(X, y, task, 2, groups=model.groups_)
    assert model.objective_ == pytest.approx(least, rel=1e-6)
    assert_same(model, expected, 1e-3)


def test_groups_against_every_partition():
    X, y, task = make_tasks(7, tasks=4)
    partitions = [np.array([0, *rest]) for rest in itertools.product([0, 1], repeat=3)]
    least = min(convex_solution(X, y, task, 5, groups=groups)[0] for groups in partitions)
    model = fit(GMTLFeat, X, y, task, gamma=5, standardize=False)
    assert model.objective_ == pytest.approx(least, rel=1e-5)


def test_shared_only_features_are_refused():
    with pytest.raises(SettingsError, match="one weight for 'x1'"):
        fit(MTLFeat, *make_tasks(0), features={"shared_only": ["x1"]})


@parametrize_with_checks([MTLFeat(gamma=1.0), MTLFeatClassifier(gamma=1.0)])
def test_estimator_contract(estimator, check):
    check(estimator)
