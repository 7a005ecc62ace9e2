"""What every estimator that steps through passes does: sources, passes, warm starts and saving."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from mtl_dask import Dataset, DirtyClassifier, DirtyRegressor, MultiTaskLogistic, load
from mtl_dask.core.block import Block
from mtl_dask.errors import DataError
from mtl_dask.selection import training
from mtl_dask.selection.folds import row_fold
from tests.newton_oracles import random_problem

MODELS = {
    "squared": DirtyRegressor(lambda_b=0.05, lambda_s=0.02, tol=1e-9),
    "logistic": DirtyClassifier(lambda_b=0.05, lambda_s=0.02, tol=1e-9),
    "shared mean": MultiTaskLogistic(nu=1, lam=8, tol=1e-12),
}


@pytest.fixture(params=MODELS)
def model(request):
    return clone(MODELS[request.param])


@pytest.fixture
def streamed(monkeypatch):
    """Stored data is read again on every pass, however small it is."""
    monkeypatch.setattr(training, "HELD_BYTES", 0)


def arrays(model, rows=200):
    problem = random_problem(0, "rows", is_classifier(model), rows)
    return problem.features, problem.y, problem.X[:, 0].astype(int), problem.weight


def assert_same(model, other, atol=1e-5):
    assert_allclose(model.coef_, other.coef_, atol=atol)
    assert_allclose(model.intercept_, other.intercept_, atol=atol)


@parametrize_with_checks(
    [
        # Folds go by a row's position, so a repeated row is not one of twice the weight.
        DirtyRegressor(
            lambda_b=0.02, lambda_s=0.01, tol=1e-10, features={"weight_type": "frequency"}
        ),
        DirtyClassifier(lambda_b=0.02, lambda_s=0.01),
        MultiTaskLogistic(nu=1, lam=9),
    ]
)
def test_estimator_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", ["sparse", "dask", "zarr"])
def test_every_source_gives_the_same_model(model, kind, streamed):
    X, y, task, weight = arrays(model)
    X = np.where(np.random.default_rng(0).random(X.shape) < np.linspace(0.1, 1, 7), X, 0)
    weight[::7] = 0
    expected = clone(model).fit(Dataset.from_arrays(X, y, task, weight))
    X = {
        "sparse": sp.csr_array(X),
        "dask": da.from_array(X, (30, 4)),
        "zarr": zarr.array(X, chunks=(64, 7)),
    }[kind]
    assert_same(model.fit(Dataset.from_arrays(X, y, task, weight)), expected)


def test_workers_fit_a_2d_y(client, streamed):
    problem = random_problem(1, "columns", True, n=4, tasks=2)
    expected = clone(MODELS["logistic"]).fit(problem.X, problem.y)
    model = clone(expected).fit(da.from_array(problem.X, (60, -1)), problem.y)
    assert_same(model, expected)


def counting(X, reads):
    def read(chunk):
        reads.append(len(chunk))
        return chunk

    return da.from_array(X, (len(X) // 2, -1)).map_blocks(read, meta=X[:0])


def test_streamed_logistic_fit_takes_at_most_ten_passes(streamed):
    rng, reads = np.random.default_rng(2), []
    X, task = rng.normal(size=(20_000, 16)), rng.integers(4, size=20_000)
    y = 2 * X.sum(axis=1) + task * X[:, 0] + rng.normal(size=20_000) > 0
    data = Dataset.from_arrays(counting(X, reads), y, task)
    model = DirtyClassifier(lambda_b=2e-3, lambda_s=1e-3).fit(data)
    assert model.gap_ <= 1e-6
    assert sum(reads) / len(X) == model.n_passes_ <= 10


def test_candidates_share_passes_and_squared_loss_needs_one(streamed):
    problem, reads = random_problem(3, "columns", True), []
    model = DirtyClassifier().fit(counting(problem.X, []), problem.y)
    assert model.lambda_s_ == pytest.approx(DirtyClassifier().fit(problem.X, problem.y).lambda_s_)
    fits = 5 * len(model.model_.details["validation"]["loss"])
    assert model.n_passes_ < fits / 3
    DirtyRegressor().fit(counting(problem.X, reads), problem.y)
    assert sum(reads) == len(problem.X)


def test_held_out_loss_is_that_of_fits_on_the_other_folds():
    X, y, _, _ = arrays(DirtyRegressor())
    model = DirtyRegressor(lambda_b=np.inf, standardize=False).fit(X, y)
    fold, fixed = row_fold(Block(X, y), 5), clone(model).set_params(lambda_s=model.lambda_s_)
    errors = [
        fixed.fit(X[fold != k], y[fold != k]).predict(X[fold == k]) - y[fold == k] for k in range(5)
    ]
    reported = model.model_.details["validation"]["loss"].min()
    assert reported == pytest.approx(np.mean(np.concatenate(errors) ** 2) / 2, rel=1e-3)


def test_large_offsets_cost_no_accuracy(model):
    X, y, task, _ = arrays(model)
    far = X + np.r_[1.7e9, np.zeros(6)]
    X[:, 0] = far[:, 0] - 1.7e9
    expected = clone(model).fit(Dataset.from_arrays(X, y, task))
    for form in (np.asarray, sp.csr_array):
        assert model.fit(Dataset.from_arrays(form(far), y, task)).converged_
        assert_allclose(model.coef_, expected.coef_, atol=1e-5)


def test_an_offset_column_is_part_of_the_score(model):
    X, y, task, _ = arrays(model)
    frame = pd.DataFrame(X).add_prefix("x").assign(task=task)
    plain = clone(model).set_params(task_column="task").fit(frame, y)
    model.set_params(task_column="task", features={"offset": "known"})
    model.fit(frame.assign(known=1.5), y)
    assert_allclose(model.coef_, plain.coef_, atol=1e-5)
    assert_allclose(model.intercept_ + 1.5, plain.intercept_, atol=1e-5)


def test_bad_values_are_named(model):
    X, y, task, _ = arrays(model)
    X[17, 3] = np.inf
    for form in (np.asarray, sp.csr_array):
        with pytest.raises(DataError, match="'x3' holds infinity in row 17"):
            model.fit(Dataset.from_arrays(form(X), y, task))


def test_running_out_of_iterations_warns_with_the_gap(model):
    X, y, task, _ = arrays(model)
    with pytest.warns(ConvergenceWarning, match=r"relative gap of \d"):
        model.set_params(max_iter=1).fit(Dataset.from_arrays(X, y, task))
    assert model.model_.details["converged"] is False
    assert model.model_.details["gap"] > model.tol


def test_a_warm_start_matches_by_name_and_gives_the_cold_answer(model, tmp_path):
    X, y, task, _ = arrays(model, rows=2000)
    frame = pd.DataFrame(X).add_prefix("x").assign(task=np.array(list("abcd"))[task])
    model.set_params(task_column="task")
    clone(model).fit(frame[:1900], y[:1900]).save(tmp_path / "model")
    warm = load(tmp_path / "model").set_params(warm_start=True)

    frame = frame[frame.columns[::-1]]
    assert warm.fit(frame, y).n_iter_ < model.fit(frame, y).n_iter_
    assert_same(warm, model)
    changed = frame.drop(columns="x0").replace({"task": {"a": "e"}})
    changed = changed.assign(new=X[:, 1] ** 2, x3=100 * frame.x3 + 5)
    assert_same(warm.fit(changed, y), model.fit(changed, y))


def test_a_saved_model_keeps_its_parts_and_infinite_penalty(tmp_path):
    problem = random_problem(4, "columns", True)
    model = DirtyClassifier(loss="hinge", lambda_b=np.inf, tol=1e-3).fit(problem.X, problem.y)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert loaded.get_params() == model.get_params()
    assert_array_equal(loaded.sparse_coef_, model.sparse_coef_)
    assert_array_equal(loaded.predict_proba(problem.X), model.predict_proba(problem.X))
