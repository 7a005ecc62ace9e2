"""The learned covariance, against statsmodels and against dense algebra on the rows."""

import numpy as np
import pytest
import scipy.optimize
from sklearn.exceptions import ConvergenceWarning

from mtl_dask import MultiTaskPSVC, MultiTaskPSVR, load
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.solvers.mixed import covariance
from tests.oracles import assert_same, make_tasks

PLAIN = {"covariance": "full", "shrinkage": 0}


def correlated_tasks(seed, rows=500, tasks=25):
    """X with the task first, and y: two slopes and an intercept that vary together."""
    rng = np.random.default_rng(seed)
    task, X = np.arange(rows) % tasks, rng.normal(size=(rows, 2)) * [1, 3] + [2, 0]
    own = rng.normal(size=(tasks, 3)) @ [[0.5, 0.2, 0], [0, 0.3, 0.4], [0, 0, 1]]
    y = (design(X) * (1 + own[task])).sum(axis=1) + rng.normal(size=rows)
    return np.column_stack([task, X]), y


def design(X):
    return np.column_stack([X, np.ones(len(X))])


@pytest.mark.filterwarnings("ignore:::statsmodels", "ignore:.*(MixedLM|MLE|Maximum Likelihood)")
@pytest.mark.parametrize("likelihood", ["ml", "reml"])
@pytest.mark.parametrize("form", ["full", "diagonal", "shared-only"])
def test_matches_statsmodels(likelihood, form):
    from statsmodels.regression.mixed_linear_model import MixedLM, MixedLMParams

    X, y = correlated_tasks(0)
    own, Z = [1, 2] if form == "shared-only" else [0, 1, 2], design(X[:, 1:])
    model = MultiTaskPSVR(0, **PLAIN, likelihood=likelihood, standardize=form != "diagonal")
    free = None
    if form == "diagonal":
        model.set_params(covariance="diagonal")
        free = MixedLMParams.from_components(np.ones(3), np.eye(3))
    elif form == "shared-only":
        model.set_params(features={"shared_only": ["x1"]})
    model.fit(X, y)
    peer = MixedLM(y, Z, X[:, 0], Z[:, own]).fit(reml=likelihood == "reml", free=free, gtol=1e-7)

    assert model.log_likelihood_ == pytest.approx(peer.llf, abs=1e-6)
    expected = np.tile(peer.fe_params, (25, 1))
    expected[:, own] += [peer.random_effects[task] for task in range(25)]
    np.testing.assert_allclose(model.coef_, expected[:, :2], atol=1e-5)
    np.testing.assert_allclose(model.intercept_, expected[:, 2], atol=1e-5)
    np.testing.assert_allclose(model.task_covariance_[np.ix_(own, own)], peer.cov_re, atol=1e-4)
    assert model.noise_variance_ == pytest.approx(peer.scale, rel=1e-5)
    # statsmodels also allows for the error in the covariance itself.
    np.testing.assert_allclose(np.append(*model.standard_errors(shared=True)), peer.bse_fe, 0.03)


@pytest.mark.parametrize("form", ["full", "diagonal"])
def test_the_shrunk_fit_minimises_its_stated_objective(form):
    X, y = correlated_tasks(1, rows=60, tasks=6)
    model = MultiTaskPSVR(0, nu=2, lam=30, covariance=form, shrinkage=4, standardize=False)
    model.fit(X, y)
    Z, same = design(X[:, 1:]), X[:, :1] == X[:, 0]
    free = np.tri(3, dtype=bool) if form == "full" else np.eye(3, dtype=bool)

    def relative(entries):
        factor = np.zeros((3, 3))
        factor[free] = entries
        return factor @ factor.T

    def objective(entries):
        D = relative(entries)
        rows = np.eye(60) + 2 * X[:, 1:] @ X[:, 1:].T + Z @ D @ Z.T * same
        ones, solved = np.linalg.solve(rows, np.column_stack([np.ones(60), y])).T
        deviance = 59 * np.log(y @ solved - solved.sum() ** 2 / ones.sum()) + np.log(ones.sum())
        prior = np.linalg.slogdet(D)[1] + np.trace(np.linalg.inv(D)) * 6 * 2 / 30
        return deviance + np.linalg.slogdet(rows)[1] + 4 * prior

    best = relative(scipy.optimize.minimize(objective, np.eye(3)[free]).x)
    np.testing.assert_allclose(model.task_covariance_ / model.noise_variance_, best, atol=1e-4)


@pytest.mark.parametrize("intercept", ["shared", "penalized"])
@pytest.mark.parametrize("standardize", [True, False])
def test_endless_shrinkage_is_the_isotropic_model(intercept, standardize):
    X, y = correlated_tasks(2)
    X[:, 2] += 1e9 * (not standardize)
    settings = {"task_column": 0, "intercept": intercept, "standardize": standardize, "lam": 40}
    shrunk = MultiTaskPSVR(**settings, covariance="full", shrinkage=1e12).fit(X, y)
    expected = MultiTaskPSVR(**settings).fit(X, y)
    np.testing.assert_allclose(shrunk.predict(X), expected.predict(X), atol=1e-4)


def test_offsets_collinear_columns_and_the_scale_of_weights_change_nothing():
    X, y = correlated_tasks(3)
    weight = np.random.default_rng(0).uniform(0.5, 2, len(y))
    expected = MultiTaskPSVR(0, **PLAIN, likelihood="ml").fit(X, y, weight)
    harder = np.column_stack([X + np.array([0, 1.7e9, -1e8]), np.full(len(y), 7)])
    doubled = np.column_stack([X, 2 * X[:, 1]])
    for rows in harder, doubled:
        model = MultiTaskPSVR(0, **PLAIN, likelihood="ml", standardize=False)
        model.fit(rows, y + 1e9, weight * 1e-3)
        np.testing.assert_allclose(model.predict(rows) - 1e9, expected.predict(X), atol=1e-4)
        assert model.log_likelihood_ == pytest.approx(expected.log_likelihood_, abs=1e-4)


def test_tasks_that_do_not_differ_get_a_singular_covariance():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 20))
    X, y = np.column_stack([np.arange(200) // 20, np.tile(x, 10)]), np.tile(x + noise, 10)
    model = MultiTaskPSVR(0, **PLAIN).fit(X, y)
    assert np.abs(model.task_covariance_).max() < 1e-9
    np.testing.assert_allclose(model.coef_, np.polyfit(x, x + noise, 1)[0])


@pytest.mark.parametrize("shrinkage", [0, "auto"])
@pytest.mark.parametrize("form", ["full", "diagonal"])
def test_rows_without_noise_are_fitted(form, shrinkage):
    X, _ = correlated_tasks(4)
    for y in X[:, 1] * X[:, 0] + X[:, 2], np.full(len(X), 3.0):
        model = MultiTaskPSVR(0, covariance=form, shrinkage=shrinkage).fit(X, y)
        np.testing.assert_allclose(model.predict(X), y, atol=1e-3)


def test_partial_fit_and_saving(tmp_path):
    X, y = correlated_tasks(5)
    whole, model = MultiTaskPSVR(0, **PLAIN).fit(X, y), MultiTaskPSVR(0, **PLAIN)
    model.partial_fit(X[:200], y[:200]).partial_fit(X[200:], y[200:]).save(tmp_path)
    assert_same(loaded := load(tmp_path), whole, 1e-6)
    np.testing.assert_allclose(loaded.task_covariance_, whole.task_covariance_, atol=1e-6)
    assert loaded.log_likelihood_ == pytest.approx(whole.log_likelihood_)


def test_columns_of_y_are_tasks():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 2))
    Y = X @ rng.normal(size=(2, 8)) + rng.normal(size=8) + rng.normal(size=(40, 8))
    stacked = np.column_stack([np.arange(320) // 40, np.tile(X, (8, 1))])
    expected = MultiTaskPSVR(0, covariance="full").fit(stacked, Y.T.ravel())
    assert_same(MultiTaskPSVR(covariance="full").fit(X, Y), expected, 1e-6)


def test_classes_share_one_covariance_up_to_their_noise():
    X, y, task = make_tasks(0, rows=300)
    X, y = np.column_stack([task, X]), np.digitize(y, np.quantile(y, [0.3, 0.7]))
    model = MultiTaskPSVC(0, **PLAIN, likelihood="ml").fit(X, y)
    Z, total = design(X[:, 1:]), 0
    for label in range(3):
        rows = Z @ model.task_covariance_[label] @ Z.T * (task[:, None] == task)
        rows += model.noise_variance_[label] * np.eye(300)
        error = 2 * (y == label) - 1 - X[:, 1:] @ model.shared_coef_[label]
        error -= model.shared_intercept_[label]
        total -= (error @ np.linalg.solve(rows, error) + np.linalg.slogdet(2 * np.pi * rows)[1]) / 2
    assert model.log_likelihood_ == pytest.approx(total)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"covariance": "full", "pooling": "none"}, "needs pooling='partial'"),
        ({"covariance": "full", "class_weight": "balanced"}, "needs class_weight=None"),
        ({**PLAIN, "lam": 3}, "needs lam='auto'"),
        ({"shrinkage": 5, "lam": 3}, "learns no covariance"),
    ],
)
def test_settings_without_meaning_are_refused(settings, message):
    X, y = correlated_tasks(0)
    with pytest.raises(SettingsError, match=message):
        MultiTaskPSVC(0, **settings).fit(X, y > 3)


def test_too_few_rows_are_refused():
    X, y = correlated_tasks(0)
    with pytest.raises(DataError, match="too few"):
        MultiTaskPSVR(0, **PLAIN).fit(X[:3], y[:3])


def test_running_out_of_steps_is_reported(monkeypatch):
    monkeypatch.setattr(covariance, "EM_STEPS", 0)
    monkeypatch.setattr(covariance, "MAX_STEPS", 1)
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        model = MultiTaskPSVR(0, **PLAIN).fit(*correlated_tasks(0))
    assert not model.model_.details["converged"]
