"""Curves and surfaces: which are chosen, what they fit, and how they behave beyond the data."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from mtl_dask import MultiTaskRegressor, load
from mtl_dask.errors import SettingsError
from mtl_dask.estimators import mixed_fit
from tests.mixed_oracles import NAMED


def rows(seed=0, count=6000):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"task": rng.integers(0, 40, count), "a": rng.uniform(-2, 2, count)})
    X["b"], X["c"] = rng.lognormal(size=count), rng.integers(0, 5, count)
    X["month"], X["day"] = rng.integers(1, 13, count), rng.integers(1, 29, count)
    return X, rng


OWN = np.random.default_rng(9).normal(size=(40, 30))
TRUTHS = {
    "curve(a)": lambda X: np.sin(2 * X.a),
    "log(b)": lambda X: np.log(X.b),
    "c | task": lambda X: 0.5 * OWN[X.task, 1] * X.c,
    "curve(a) | task": lambda X: OWN[X.task, 2] * np.abs(X.a),
    "a × c": lambda X: 0.5 * X.a * (X.c - 2),
    "each(day, month)": lambda X: OWN[X.month, X.day],
}


def optional_terms(model, X):
    return set(model.contributions(X[:1])) - {"(intercept)", *X}


@pytest.mark.parametrize("term", TRUTHS)
def test_a_term_that_is_there_is_found(term, tmp_path):
    (X, rng), (new, _) = rows(), rows(1)
    truth = lambda X: OWN[X.task, 0] + 0.3 * X.a + TRUTHS[term](X)  # noqa: E731
    model = MultiTaskRegressor("task").fit(X, truth(X) + rng.normal(size=len(X)))
    assert term in optional_terms(model, X)
    assert np.std(model.predict(new) - truth(new)) < 0.3
    model.save(tmp_path)
    np.testing.assert_array_equal(load(tmp_path).predict(new), model.predict(new))


@pytest.mark.parametrize("noise", ["normal", "heavy", "uneven", "discrete"])
def test_a_linear_truth_gets_next_to_no_other_terms(noise):
    (X, rng), (new, _) = rows(2), rows(3)
    errors = {
        "normal": rng.normal(size=len(X)),
        "heavy": rng.standard_t(2.5, len(X)) / 2,
        "uneven": rng.normal(size=len(X)) * np.abs(X.a),
        "discrete": rng.poisson(0.5, len(X)) - 0.5,
    }[noise]
    truth = lambda X: OWN[X.task, 0] + X.a - 0.2 * X.c  # noqa: E731
    chosen, named = (
        MultiTaskRegressor("task", **terms).fit(X, truth(X) + errors) for terms in ({}, NAMED)
    )
    assert len(optional_terms(chosen, X)) <= 3
    excess = [np.mean((model.predict(new) - truth(new)) ** 2) for model in (chosen, named)]
    assert excess[0] < excess[1] + 0.004 * errors.var()


def test_terms_can_be_named_and_forbidden():
    X, rng = rows()
    y = np.sin(2 * X.a) + np.log(X.b) + rng.normal(size=len(X))
    named = NAMED | {"curves": ["a"], "task_curves": ["b"], "interactions": [("c", "a")]}
    expected = {"curve(a)", "curve(b) | task", "b | task", "a × c"}
    assert optional_terms(MultiTaskRegressor("task", **named).fit(X, y), X) == expected
    found = optional_terms(MultiTaskRegressor("task", forbid=["curve(a)"]).fit(X, y), X)
    assert "log(b)" in found
    assert "curve(a)" not in found
    with pytest.raises(SettingsError, match="curves: 'aa' is an unknown key; did you mean 'a'"):
        MultiTaskRegressor("task", curves=["aa"]).fit(X, y)


def test_beyond_the_training_range_the_line_goes_on_and_the_bend_is_held():
    X, rng = rows()
    y = X.a**3 + OWN[X.task, 0] * X.a * X.c + rng.normal(size=len(X))
    model = MultiTaskRegressor("task").fit(X, y)
    rise = model.predict(X.assign(a=X.a.max() + 100)) - model.predict(X.assign(a=X.a.max()))
    np.testing.assert_allclose(rise, 100 * model.coef_[X.task, 0])


def test_terms_chosen_on_a_sample_do_not_depend_on_the_chunks(monkeypatch):
    X, rng = rows()
    y = np.sin(2 * X.a) + OWN[X.task, 1] * X.c + rng.normal(size=len(X))
    monkeypatch.setattr(mixed_fit, "SAMPLE_ROWS", 2000)
    whole, lazy = MultiTaskRegressor("task").fit(X, y), dd.from_pandas(X.assign(y=y), 7)
    assert {"curve(a)", "c | task"} <= optional_terms(whole, X)
    chunked = MultiTaskRegressor("task").fit(lazy[list(X)], lazy.y)
    np.testing.assert_allclose(chunked.predict(X), whole.predict(X), atol=1e-7)


def test_a_feature_that_was_constant_has_no_say_once_it_varies():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"store": rng.integers(0, 30, 3000), "a": rng.normal(size=3000)})
    X["lag"] = 1.5697983
    y = np.sin(3 * X.a) + rng.normal(size=30)[X.store] + rng.normal(0, 0.3, 3000)
    model = MultiTaskRegressor("store", curves=False).fit(X, y)
    np.testing.assert_allclose(model.predict(X.assign(lag=5.0)), model.predict(X), atol=1e-6)
