"""The proximal models against independent solutions."""

import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.linear_model import Ridge

from mtl_dask import Dataset, MultiTaskPSVC, MultiTaskPSVR
from tests.oracles import (
    assert_same,
    balancing_weights,
    expanded_ridge,
    make_tasks,
    mixed_model_deviance,
    paper_dual,
)

PAPER = {"standardize": False, "intercept": "penalized"}
#: Either side of the size at which LAPACK takes over, and more features than rows.
SHAPES = [(120, 4), (150, 45), (30, 70)]


def fit(estimator, X, y, task, weight=None):
    return estimator.fit(Dataset.from_arrays(X, y, task, weight))


def draw(seed, shape):
    rng = np.random.default_rng(seed)
    nu, lam = 2.0 ** rng.integers(-2, 6, 2)
    return *make_tasks(seed, *shape), nu, lam, rng.uniform(0.2, 3, shape[0]) if seed % 2 else None


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seed", range(4))
class TestAgainstBothOracles:
    def test_regression(self, seed, shape):
        X, y, task, nu, lam, weight = draw(seed, shape)
        model = fit(MultiTaskPSVR(nu=nu, lam=lam, **PAPER), X, y, task, weight)
        assert_same(model, paper_dual(X, y, task, nu, lam, weight))
        assert_same(model, expanded_ridge(X, y, task, nu, lam, weight, paper=True))

    @pytest.mark.parametrize("class_weight", [None, "balanced"])
    def test_classification(self, seed, shape, class_weight):
        X, y, task, nu, lam, weight = draw(seed, shape)
        y = np.where(y > np.quantile(y, 0.7), 1.0, -1.0)
        model = MultiTaskPSVC(nu=nu, lam=lam, class_weight=class_weight, **PAPER)
        fit(model, X, y, task, weight)
        weight = balancing_weights(y, task, weight) if class_weight else weight
        assert_same(model, paper_dual(X, y, task, nu, lam, weight, classification=True))
        assert_same(model, expanded_ridge(X, y, task, nu, lam, weight, paper=True))

    def test_standardised_with_a_free_intercept(self, seed, shape):
        X, y, task, nu, lam, weight = draw(seed, shape)
        model = fit(MultiTaskPSVR(nu=nu, lam=lam), X, y, task, weight)
        assert_same(model, expanded_ridge(X, y, task, nu, lam, weight))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("pooling", ["none", "full"])
@pytest.mark.parametrize("intercept", ["shared", "penalized"])
def test_single_task_models_are_ridge_regressions(shape, pooling, intercept):
    X, y, task, nu, _, weight = draw(1, shape)
    model = MultiTaskPSVR(nu=nu, pooling=pooling, intercept=intercept, standardize=False)
    fit(model, X, y, task, weight)

    def ridge(rows):
        Z = np.column_stack([X, np.full(len(X), intercept == "penalized")])
        peer = Ridge(1 / nu, fit_intercept=intercept == "shared", solver="svd")
        peer.fit(Z[rows], y[rows], weight[rows])
        return peer.coef_[:-1], peer.coef_[-1] + peer.intercept_

    each = [ridge((task == label) | (pooling == "full")) for label in range(5)]
    assert_same(model, tuple(map(np.array, zip(*each, strict=True))))
    np.testing.assert_allclose(model.shared_coef_, ridge(task >= 0)[0], atol=1e-9)


def test_balanced_psvm_weights_each_task_alone():
    X, y, task = make_tasks(0)
    y = np.where(y > np.quantile(y, 0.7), 1, -1)
    model = fit(MultiTaskPSVC(nu=4, pooling="none", class_weight="balanced", **PAPER), X, y, task)
    Z, weight = np.column_stack([X, np.ones(len(X))]), balancing_weights(y, task)
    for label, slopes in enumerate(model.coef_):
        peer = Ridge(1 / 4, fit_intercept=False).fit(Z, y, weight * (task == label))
        np.testing.assert_allclose(slopes, peer.coef_[:-1], atol=1e-9)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("class_weight", [None, "balanced", {"high": 3.0}])
def test_classes_are_one_against_the_rest(shape, class_weight):
    X, y, task = make_tasks(2, *shape)
    labels = np.array(["low", "mid", "high"])[np.digitize(y, np.quantile(y, [0.2, 0.6]))]
    model = fit(MultiTaskPSVC(nu=2, lam=8, class_weight=class_weight, **PAPER), X, labels, task)
    weight = np.where(labels == "high", 3.0, 1) if class_weight else None
    weight = balancing_weights(labels, task) if class_weight == "balanced" else weight
    each = [
        paper_dual(X, 2.0 * (labels == c) - 1, task, 2, 8, weight) for c in ("high", "low", "mid")
    ]
    slopes, intercepts = map(np.array, zip(*each, strict=True))
    assert_same(model, (slopes, intercepts))
    scores = np.einsum("ij,kij->ik", X, slopes[:, task]) + intercepts[:, task].T
    predicted = model.predict(Dataset.from_arrays(X, task=task))
    assert list(predicted) == list(model.classes_[scores.argmax(axis=1)])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", ["regression", "labels", "signs", "balanced"])
def test_columns_of_y_are_tasks(shape, kind):
    X, y, _ = make_tasks(3, *shape)
    Y = y[:, None] + np.random.default_rng(0).normal(size=(len(y), 3)) * 3 + [0, 1, 2]
    signs = np.where(np.median(Y) < Y, 1, -1)
    settings = {"nu": 2, "lam": 8, **PAPER}
    if kind == "regression":
        model, targets = MultiTaskPSVR(**settings).fit(X, Y), Y
    else:
        model = MultiTaskPSVC(class_weight="balanced" if kind == "balanced" else None, **settings)
        model, targets = model.fit(X, signs if kind == "signs" else (signs + 1) // 2), signs
    stacked, task = targets.T.ravel(), np.repeat(np.arange(3), len(X))
    weight = balancing_weights(stacked, task) if kind == "balanced" else None
    slopes, intercepts = paper_dual(np.tile(X, (3, 1)), stacked, task, 2, 8, weight)
    assert_same(model, (slopes, intercepts))
    scores = X @ slopes.T + intercepts
    negative = -1 if kind == "signs" else 0
    expected = scores if kind == "regression" else np.where(scores > 0, 1, negative)
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-8)


@pytest.mark.parametrize("shape", [(240, 4), (60, 80)])
@pytest.mark.parametrize("given", [{}, {"nu": 0.5}, {"lam": 20.0}])
def test_automatic_penalties_maximise_the_likelihood(shape, given):
    X, y, task = make_tasks(4, *shape, tasks=12)
    y = y + np.random.default_rng(0).normal(size=len(y)) * y.std() * 0.3
    model = fit(MultiTaskPSVR(**given, covariance="isotropic"), X, y, task)

    def deviance(logs):
        return mixed_model_deviance(
            X, y, task, **{"nu": np.exp(logs[0]), "lam": np.exp(logs[1])} | given
        )

    best = minimize(deviance, [0.0, 3.0], method="Nelder-Mead")
    assert deviance(np.log([model.nu_, model.lam_])) < best.fun + 0.05
    assert {"nu": model.nu_, "lam": model.lam_}.items() >= given.items()


def test_automatic_penalties_use_every_task_when_there_are_many():
    rng = np.random.default_rng(0)
    task, X = np.arange(200_000) % 40_000, rng.normal(size=(200_000, 4))
    own = rng.normal(size=(40_000, 5))[task] * 0.1
    y = X.sum(axis=1) + (X * own[:, :4]).sum(axis=1) + own[:, 4] + rng.normal(size=len(X))
    model = fit(MultiTaskPSVR(), X, y, task)
    assert model.lam_ / (40_000 * model.nu_) == pytest.approx(1 / 0.1**2, rel=0.15)


def test_the_scale_of_fractional_weights_does_not_matter():
    X, y, task, _, _, weight = draw(1, (200, 4))
    small, large = (fit(MultiTaskPSVR(), X, y, task, weight * scale) for scale in (1e-4, 1e4))
    assert_same(small, large)


@pytest.mark.parametrize(
    "estimator", [MultiTaskPSVR(0), MultiTaskPSVC(0, 2, 30, class_weight="balanced")]
)
def test_partial_fit_equals_one_fit_as_tasks_and_classes_arrive(estimator):
    X, y, task = make_tasks(5, 300)
    if isinstance(estimator, MultiTaskPSVC):
        y = np.digitize(y, np.quantile(y, [0.3, 0.6])) * (task > 1) + (y > y.mean())
    X, order = np.column_stack([task, X]), np.argsort(task)
    for rows in np.array_split(order, 3):
        estimator.partial_fit(X[rows], y[rows])
    stepwise = estimator.coef_, estimator.intercept_
    assert_same(estimator.fit(X, y), stepwise)


def test_partial_fit_can_start_from_one_class():
    X, y, _ = make_tasks(6)
    model = MultiTaskPSVC(nu=1, lam=1).partial_fit(X[y > 0], y[y > 0] > 0, classes=[False, True])
    assert model.predict(X).all()
    model.partial_fit(X[y <= 0], y[y <= 0] > 0)
    assert_same(model, MultiTaskPSVC(nu=1, lam=1).fit(X, y > 0))
