"""Feature maps, against scikit-learn's transformers."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.kernel_approximation import AdditiveChi2Sampler, RBFSampler
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

from mtl_dask import Dataset, MultiTaskPSVR, load
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.features import map_fitting as mapping

MAPS = {
    "chi2": ({}, [Normalizer("l1"), AdditiveChi2Sampler()]),
    "gaussian": (
        {"components": 30},
        [StandardScaler(), RBFSampler(gamma=1 / 6, n_components=30, random_state=0)],
    ),
    "pca": ({"components": 3}, [PCA(3)]),
    "svd": ({"components": 3}, [TruncatedSVD(3, algorithm="arpack", random_state=0)]),
}


def counts():
    rng = np.random.default_rng(0)
    X = rng.poisson(np.arange(1, 7) / 2, (200, 6)).astype(float)
    return X, np.sqrt(X[:, 0]) + X[:, 5] + rng.normal(size=200), rng.integers(0, 3, 200)


def mapped(kind, **settings):
    return MultiTaskPSVR(nu=1, lam=5, features={"map": {"type": kind, **MAPS[kind][0], **settings}})


def expected_scores(kind, X, y, task):
    data = Dataset.from_arrays(make_pipeline(*MAPS[kind][1]).fit_transform(X), y, task)
    return MultiTaskPSVR(nu=1, lam=5).fit(data).predict(data)


@pytest.mark.parametrize("kind", MAPS)
@pytest.mark.parametrize("form", [np.array, sp.csr_array, pd.DataFrame, da.from_array])
def test_a_saved_map_scores_as_scikit_learns_does(kind, form, tmp_path):
    X, y, task = counts()
    data = Dataset.from_arrays(form(X, 70) if form is da.from_array else form(X), y, task)
    mapped(kind).fit(data).save(tmp_path)
    scores = np.asarray(load(tmp_path).predict(data))
    np.testing.assert_allclose(scores, expected_scores(kind, X, y, task), atol=1e-7)


@pytest.mark.parametrize("kind", ["pca", "svd"])
def test_wide_data_is_reduced_by_dask_ml(kind, monkeypatch):
    monkeypatch.setattr(mapping, "EXACT_COLUMNS", 2)
    X, y, task = counts()
    data = Dataset.from_arrays(da.from_array(X, 70), y, task)
    scores = mapped(kind).fit(data).predict(data).compute()
    np.testing.assert_allclose(scores, expected_scores(kind, X, y, task), atol=1e-4)


def test_gaps_are_filled_before_the_map_and_categories_pass_it_by():
    X, y, _ = counts()
    frame = pd.DataFrame(X).mask(X == 2)[[0, 5]].assign(c=["a", "b"] * 100)
    model = mapped("pca", components=1).fit(frame, y)
    assert model.coef_names_.tolist() == ["pca0", "0 (missing)", "5 (missing)", "c=a", "c=b"]
    numbers = frame[[0, 5]]
    component = PCA(1).fit_transform(numbers.fillna(numbers.mean()))
    design = np.hstack([component, numbers.isna(), pd.get_dummies(frame.c)])
    expected = MultiTaskPSVR(nu=1, lam=5).fit(design, y).predict(design)
    np.testing.assert_allclose(model.predict(frame), expected, atol=1e-8)


def test_unusable_maps_are_explained():
    X, y, _ = counts()
    with pytest.raises(SettingsError, match="components is 7, but the data has 6"):
        mapped("pca", components=7).fit(X, y)
    X[17, 2] = -1
    with pytest.raises(DataError, match="'x2' is negative in row 17"):
        mapped("chi2").fit(X, y)
