"""Standard errors and predictive deviations, against the dense posterior and by simulation."""

import pickle
from fractions import Fraction

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp

from mtl_dask import MultiTaskPSVC, MultiTaskPSVR, load
from mtl_dask.errors import LimitError, NewTaskWarning
from mtl_dask.estimators import inference
from tests.oracles import make_tasks


def rows(seed=0, **shape):
    X, y, task = make_tasks(seed, **shape)
    return np.column_stack([task, X]), y


def exact_posterior(X, y, weight, nu, lam, free_intercept, own):
    """σ², and the covariance of (θ₀, u₁ … u_T), in rational arithmetic without standardising."""
    exact = np.vectorize(Fraction)
    Z, tasks = exact(np.column_stack([X[:, 1:], np.ones(len(X))])), int(X[:, 0].max()) + 1
    blocks = [Z[:, own] * (X[:, :1] == task) for task in range(tasks)]
    design = np.hstack([Z if free_intercept else Z[:, :-1], *blocks])
    prior = [Fraction(1, nu)] * (Z.shape[1] - 1) + [0] * free_intercept
    prior += [Fraction(lam, tasks * nu)] * (tasks * len(own))
    y, weighted = exact(y), design.T * weight.astype(object)
    table = np.hstack([weighted @ design + np.diag(prior), np.eye(len(prior), dtype=object)])
    for i in range(len(prior)):
        row = table[i] / table[i, i]
        table -= np.outer(table[:, i], row)
        table[i] = row
    inverse, side = table[:, len(prior) :], weighted @ y
    errors, edf = y - design @ (inverse @ side), np.trace(inverse @ weighted @ design)
    noise = errors @ (weight * errors) / (int(weight.sum()) - edf)
    if not free_intercept:
        inverse = np.insert(np.insert(inverse, Z.shape[1] - 1, 0, 0), Z.shape[1] - 1, 0, 1)
    return noise, noise * inverse


@pytest.mark.parametrize("offset", [0, 2**30])
@pytest.mark.parametrize("intercept", ["shared", "penalized"])
@pytest.mark.parametrize("own", [[0, 1, 2], [1, 2]])
def test_equals_the_exact_posterior(offset, intercept, own):
    X, y = (np.round(8 * array) / 8 for array in rows(rows=24, features=2, tasks=3))
    X[:, 2] += offset
    weight = 1 + np.arange(24) % 3
    features = {"shared_only": ["x1"] if len(own) == 2 else [], "weight_type": "frequency"}
    model = MultiTaskPSVR(0, 2, 5, intercept=intercept, standardize=False, features=features)
    model.fit(X, y, weight)
    noise, covariance = exact_posterior(X, y, weight, 2, 5, intercept == "shared", own)

    def variances(rows):
        return np.diag(rows @ covariance @ rows.T).astype(float)

    table, shared = model.coefficient_table(), np.eye(3, len(covariance), dtype=object)
    for task in range(3):
        deviation, found = np.zeros_like(shared), table[table.task == task]
        deviation[own, 3 + task * len(own) + np.arange(len(own))] = 1
        parts = {"shared": shared, "deviation": deviation, "coefficient": shared + deviation}
        for name, part in parts.items():
            np.testing.assert_allclose(found[f"{name}_se"] ** 2, variances(part), 1e-6, 1e-15)
        Z = np.vectorize(Fraction)(np.column_stack([X[:, 1:], np.ones(24)]))
        asked = np.column_stack([np.full(24, task), X[:, 1:]])
        expected = variances(Z @ (shared + deviation)) + float(noise)
        np.testing.assert_allclose(model.predict(asked, return_std=True)[1] ** 2, expected, 1e-6)

    asked[:, 0] = 99
    with pytest.warns(NewTaskWarning, match="24 row"):
        deviation = model.predict(asked, return_std=True)[1]
    prior = (Z[:, own] ** 2).sum(axis=1) * Fraction(3 * 2, 5)
    expected = variances(Z @ shared) + (noise * (1 + prior)).astype(float)
    np.testing.assert_allclose(deviation**2, expected, 1e-6)


@pytest.mark.parametrize("pooling", ["none", "full"])
def test_without_a_penalty_single_models_are_least_squares(pooling):
    from statsmodels.api import OLS

    X, y = rows()
    model = MultiTaskPSVR(0, nu=1e9, pooling=pooling).fit(X, y)
    Z, groups = np.column_stack([X[:, 1:], np.ones(120)]), 5 if pooling == "none" else 1
    peer = OLS(y, np.hstack([Z * (X[:, :1] % groups == group) for group in range(groups)])).fit()
    expected = np.broadcast_to(peer.bse.reshape(groups, 5), (5, 5))
    np.testing.assert_allclose(np.column_stack(model.standard_errors()), expected, 1e-6)
    deviation = model.predict(X, return_std=True)[1]
    np.testing.assert_allclose(deviation, peer.get_prediction().se_obs, 1e-6)


@pytest.mark.parametrize("covariance", ["isotropic", "diagonal", "full"])
def test_intervals_cover_95_percent(covariance):
    spread = {
        "isotropic": 0.5 * np.eye(4),
        "diagonal": np.diag([0.2, 0.4, 0.6, 1.0]),
        "full": np.array([[0.5, 0.3, 0, 0], [0, 0.3, 0.2, 0], [0, 0, 0.4, 0.5], [0, 0, 0, 0.8]]),
    }[covariance]
    rng, hits = np.random.default_rng(0), {}
    for _ in range(100):
        shared, own = rng.normal(size=4), rng.normal(size=(120, 4)) @ spread
        # Of 120 tasks, 100 are trained on, with 1 to about 25 rows.
        task = np.r_[:100, rng.integers(0, 100, 1400), :120]
        Z = np.column_stack([rng.normal(size=(1620, 3)), np.ones(1620)])
        y = (Z * (shared + own[task])).sum(axis=1) + rng.normal(size=1620)
        X = np.column_stack([task, Z[:, :3]])
        model = MultiTaskPSVR(0, covariance=covariance).fit(X[:1500], y[:1500])
        table = model.coefficient_table()
        with pytest.warns(NewTaskWarning):
            prediction, deviation = model.predict(X[1500:], return_std=True)
        errors = {
            "coefficient": (table.coefficient - (shared + own[:100]).ravel())
            / table.coefficient_se,
            "deviation": (table.deviation - own[:100].ravel()) / table.deviation_se,
            "shared": (table.shared[:4] - shared) / table.shared_se[:4],
            "outcome": ((y[1500:] - prediction) / deviation)[:100],
            "new task": ((y[1500:] - prediction) / deviation)[100:],
        }
        for name, error in errors.items():
            hits.setdefault(name, []).append(np.mean(np.abs(error) < 1.96))
    coverage = {name: round(float(np.mean(shares)), 4) for name, shares in hits.items()}
    assert coverage == pytest.approx(dict.fromkeys(hits, 0.95), abs=0.02)


def test_every_route_gives_the_same_deviations(tmp_path, client):
    X, y = rows()
    model = MultiTaskPSVR(0).fit(X, y)
    pickled = pickle.loads(pickle.dumps(model))
    expected = model.predict(X, return_std=True)
    np.testing.assert_array_equal(expected[0], model.predict(X))
    model.save(tmp_path)
    stepwise = MultiTaskPSVR(0).partial_fit(X[:50], y[:50])
    stepwise.standard_errors()
    for other in pickled, load(tmp_path), stepwise.partial_fit(X[50:], y[50:]):
        np.testing.assert_allclose(other.predict(X, return_std=True), expected, 1e-8)
    np.testing.assert_allclose(model.predict(sp.csr_array(X), return_std=True), expected)
    lazy = model.predict(da.from_array(X, chunks=(50, -1)), return_std=True)
    np.testing.assert_allclose(da.compute(*lazy), expected)
    rescaled = MultiTaskPSVR(0).fit(X, y, np.full(120, 1e-3))
    np.testing.assert_allclose(rescaled.predict(X, return_std=True), expected, 1e-6)


def test_columns_of_y_are_tasks():
    X, y = rows(rows=30)
    X, Y = X[:, 1:], np.column_stack([y, y + X[:, 2], -y])
    stacked = np.column_stack([np.arange(90) // 30, np.tile(X, (3, 1))])
    expected = MultiTaskPSVR(0).fit(stacked, Y.T.ravel()).predict(stacked, return_std=True)[1]
    deviation = MultiTaskPSVR().fit(X, Y).predict(X, return_std=True)[1]
    np.testing.assert_allclose(deviation.T.ravel(), expected)


def test_each_class_has_the_errors_of_its_own_regression():
    X, y = rows()
    y = np.digitize(y, np.quantile(y, [0.3, 0.7]))
    slopes, intercepts = MultiTaskPSVC(0, 2, 5).fit(X, y).standard_errors()
    for label in range(3):
        expected = MultiTaskPSVR(0, 2, 5).fit(X, 2 * (y == label) - 1).standard_errors()
        np.testing.assert_allclose(slopes[label], expected[0])
        np.testing.assert_allclose(intercepts[label], expected[1])


def test_a_model_without_uncertainty_says_why(tmp_path, monkeypatch):
    X, y = rows()
    with pytest.raises(LimitError, match="class weights are not precisions"):
        MultiTaskPSVC(0, class_weight="balanced").fit(X, y > 0).standard_errors()
    with pytest.raises(LimitError, match="uncertainty=False"):
        MultiTaskPSVR(0, uncertainty=False).fit(X, y).predict(X, return_std=True)
    monkeypatch.setattr(inference, "UNCERTAINTY_BYTES", 1000)
    MultiTaskPSVR(0).fit(X, y).save(tmp_path)
    with pytest.raises(LimitError, match=r"5 task\(s\) × 4 features.*uncertainty=True"):
        load(tmp_path).standard_errors()
    assert "shared_se" not in load(tmp_path).coefficient_table()
    assert MultiTaskPSVR(0, uncertainty=True).fit(X, y).standard_errors()[0].shape == (5, 4)
