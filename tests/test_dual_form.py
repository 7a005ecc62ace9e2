"""Sparse rows and the dual form give the model that dense moments give."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp

from mtl_dask import Dataset, MultiTaskPSVC, MultiTaskPSVR, load
from mtl_dask.errors import DataError
from mtl_dask.estimators.objective import Objective
from tests.oracles import assert_same, expanded_ridge, make_tasks, paper_dual

SETTINGS = [
    {},
    {"pooling": "none"},
    {"pooling": "full"},
    {"standardize": False, "intercept": "penalized", "nu": 2},
    {"features": {"shared_only": ["x1", "x2"]}},
]


def sparse_rows(rows, features, seed=0):
    X, y, task = make_tasks(seed, rows, features)
    X[:, 2:] *= np.random.default_rng(seed).random((rows, features - 2)) < 0.15
    return X, y + np.random.default_rng(seed).normal(size=rows) * y.std(), task


def test_sparse_rows_stay_sparse(monkeypatch):
    X, y, task = sparse_rows(300, 12)
    weight = np.random.default_rng(0).integers(0, 3, 300)
    entries = sp.coo_array(X)
    # Each entry twice, at half its value and out of order.
    twice = np.argsort(np.tile(entries.row, 2), kind="stable") % entries.nnz
    messy = sp.csr_array((entries.data[twice] / 2, entries.col[twice], 2 * sp.csr_array(X).indptr))
    monkeypatch.setattr(sp.csr_array, "toarray", lambda *_: pytest.fail("X was made dense"))
    model = MultiTaskPSVR(nu=2, lam=30).fit(Dataset.from_arrays(messy, y, task, weight))
    assert_same(model, expanded_ridge(X, y, task, 2, 30, weight))


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("settings", [*SETTINGS, {"class_weight": "balanced"}])
def test_the_dual_form_agrees_with_the_moments(form, settings, monkeypatch):
    X, y, task = sparse_rows(50, 60)
    data = Dataset.from_arrays(form(X), np.digitize(y, np.quantile(y, [0.3, 0.7])), task)
    settings = settings | {"covariance": "isotropic"}
    primal = MultiTaskPSVC(**settings).partial_fit(data)
    monkeypatch.setattr(Objective, "fit", lambda *_: pytest.fail("not in the dual form"))
    dual = MultiTaskPSVC(**settings).fit(data)
    assert dual.nu_ == pytest.approx(primal.nu_)
    assert_same(dual, primal, 1e-8)
    monkeypatch.undo()
    np.testing.assert_allclose(dual.predict_proba(data), primal.predict_proba(data), atol=1e-6)


def test_dual_probabilities_are_not_flattered_by_a_perfect_fit():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 500)), rng.integers(0, 2, 200)
    model = MultiTaskPSVC(nu=100, lam=1).fit(X, y)
    assert model.score(X, y) == 1
    assert np.abs(model.predict_proba(rng.normal(size=(100, 500))) - 0.5).mean() < 0.1


def test_a_dual_fit_has_standard_errors_and_can_be_continued(tmp_path):
    X, y, task = sparse_rows(80, 50)
    X = np.column_stack([task, X])
    dual, primal = (
        MultiTaskPSVR(0, covariance="isotropic").fit(X[:40], y[:40]),
        MultiTaskPSVR(0, covariance="isotropic").partial_fit(X[:40], y[:40]),
    )
    dual.save(tmp_path)
    np.testing.assert_allclose(
        load(tmp_path).standard_errors()[0], primal.standard_errors()[0], rtol=1e-6
    )
    assert_same(
        dual.partial_fit(X[40:], y[40:]), MultiTaskPSVR(0, covariance="isotropic").fit(X, y)
    )


def test_wide_rows_with_a_raw_timestamp():
    X, y, task = sparse_rows(30, 40)
    X[:, 0] += 1.7e9
    data, settings = Dataset.from_arrays(X, y, task), {"nu": 2, "lam": 30}
    assert_same(
        MultiTaskPSVR(**settings).fit(data), MultiTaskPSVR(**settings).partial_fit(data), 1e-7
    )
    settings["standardize"] = False
    assert_same(
        MultiTaskPSVR(**settings).fit(data), MultiTaskPSVR(**settings).partial_fit(data), 1e-7
    )


@pytest.mark.parametrize("lazy", [False, True])
def test_ninety_thousand_columns(lazy):
    rng = np.random.default_rng(0)
    X, y, task = rng.normal(size=(40, 90_000)), rng.normal(size=40), np.arange(40) % 3
    given = da.from_array(X, (7, -1))[da.ones(40, dtype=bool, chunks=7)] if lazy else X
    model = MultiTaskPSVR(nu=2, lam=8, standardize=False, intercept="penalized")
    assert_same(model.fit(Dataset.from_arrays(given, y, task)), paper_dual(X, y, task, 2, 8))
    X[5, 77] = np.nan
    with pytest.raises(DataError, match="'x77' holds NaN in row 5"):
        model.fit(Dataset.from_arrays(X, y, task))
