"""Data that breaks a naive fit is either fitted exactly or refused with its cause."""

from fractions import Fraction

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from mtl_dask import Dataset, MultiTaskPSVC, MultiTaskPSVR
from mtl_dask.errors import DataError, LimitError, NewTaskWarning
from tests.oracles import assert_same, expanded_ridge, make_tasks

FORMS = [np.asarray, sp.csr_array, lambda X: da.from_array(X, (17, -1))]


def fit(X, y, task, weight=None, **settings):
    return MultiTaskPSVR(**{"nu": 2, "lam": 30} | settings).fit(
        Dataset.from_arrays(X, y, task, weight)
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("dtype", "offset", "spread"), [("f4", 1e4, 0.01), ("f8", 1.7e9, 1)])
def test_large_offsets_cost_no_accuracy(form, dtype, offset, spread):
    X, y, task = make_tasks(0)
    X, y = (X * spread + offset).astype(dtype), y + 1e9
    # These differences are exact, so the oracle sees the same rows without their offsets.
    slopes, intercepts = expanded_ridge(X.astype(float) - offset, y - 1e9, task, 2, 30)
    model = fit(form(X), y, task)
    np.testing.assert_allclose(model.coef_, slopes, rtol=1e-9)
    expected = ((X.astype(float) - offset) * slopes[task]).sum(axis=1) + intercepts[task] + 1e9
    np.testing.assert_allclose(
        model.predict(Dataset.from_arrays(X, task=task)), expected, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("intercept", ["shared", "penalized"])
def test_a_raw_timestamp_against_exact_fractions(intercept):
    X, y, task = make_tasks(0, rows=30, features=2, tasks=2)
    X[:, 0] += 1.7e9
    Z = np.column_stack([X, np.ones(30)])
    shared = Z if intercept == "shared" else Z * [1, 1, 0]
    exact = np.vectorize(Fraction)
    design = exact(np.hstack([shared, Z * (task == 0)[:, None], Z * (task == 1)[:, None]]))
    penalty = exact(np.diag([1, 1, intercept != "shared"] + [4.0] * 6))
    system = np.column_stack([design.T @ design + penalty, design.T @ exact(y)])
    for i in range(9):
        system[i] /= system[i, i]
        system -= np.outer(system[:, i] * (np.arange(9) != i), system[i])
    solution = system[:, -1].reshape(3, 3)
    model = fit(X, y, task, nu=1, lam=8, standardize=False, intercept=intercept)
    np.testing.assert_allclose(
        model.coef_, (solution[0] + solution[1:])[:, :2].astype(float), rtol=1e-6
    )
    predicted = model.predict(Dataset.from_arrays(X, task=task))
    np.testing.assert_allclose(predicted, (design @ system[:, -1]).astype(float), atol=1e-5)


def awkward_rows():
    """Constant, duplicated and one-hot columns; one giant task and some of a single row."""
    X, y, _ = make_tasks(1, rows=600)
    one_hot = np.eye(3)[np.arange(600) % 3]
    return (
        np.column_stack([X, X[:, 0], np.full(600, 0.1), one_hot]),
        y,
        np.minimum(np.arange(600), 4),
    )


@pytest.mark.parametrize("form", FORMS)
def test_collinear_columns_and_lopsided_tasks(form):
    X, y, task = awkward_rows()
    assert_same(fit(form(X), y, task), expanded_ridge(X, y, task, 2, 30))


@pytest.mark.parametrize("pooling", ["partial", "none", "full"])
@pytest.mark.parametrize("penalties", [{"nu": "auto", "lam": "auto"}, {"nu": 1e18, "lam": 1e-3}])
def test_a_noiseless_collinear_problem_is_recovered(pooling, penalties):
    X, _, task = awkward_rows()
    y = X @ np.arange(9.0)
    model = fit(X, y, task, pooling=pooling, **penalties)
    np.testing.assert_allclose(model.predict(Dataset.from_arrays(X, task=task)), y, atol=1e-4)


def test_a_constant_target_and_a_single_row():
    X, _, task = make_tasks(0)
    np.testing.assert_allclose(
        MultiTaskPSVR(0).fit(np.c_[task, X], np.full(120, 7.0)).intercept_, 7
    )
    assert MultiTaskPSVR().fit(X[:1], [3.0]).predict(X[:2]).tolist() == pytest.approx([3, 3])


@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("labels", [["no", "yes"], [False, True], [7, 9], ["a", "b", "c"]])
def test_labels_come_back_as_given_even_from_a_one_class_task(labels, class_weight):
    rng = np.random.default_rng(0)
    task = np.arange(300) % 3
    codes = rng.integers(0, len(labels), 300) * (task > 0)
    X = np.column_stack([task, 8 * np.eye(3)[codes] + rng.normal(size=(300, 3))])
    y = np.array(labels)[codes]
    predicted = MultiTaskPSVC(0, class_weight=class_weight).fit(X, y).predict(X)
    assert list(map(repr, predicted.tolist())) == list(map(repr, y.tolist()))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_values_that_are_not_finite_are_located(form, value, word):
    X, y, task = make_tasks(0)
    model, bad = fit(X, y, task), X.copy()
    bad[77, 2] = value
    with pytest.raises(DataError, match=f"'x2' holds {word} in row 77"):
        fit(form(bad), y, task)
    with pytest.raises(DataError, match=f"'x2' holds {word} in row 77"):
        np.asarray(model.predict(Dataset.from_arrays(form(bad), task=task)))
    with pytest.raises(DataError, match=f"'y' holds {word} in row 77"):
        fit(form(X), bad[:, 2], task)


@pytest.mark.parametrize("form", FORMS)
def test_bad_weights_and_lengths(form):
    X, y, task = make_tasks(0)
    with pytest.raises(DataError, match=r"weight is negative.* row 40"):
        fit(form(X), y, task, np.where(np.arange(120) == 40, -1, 1))
    with pytest.raises(DataError, match="every weight is zero"):
        fit(form(X), y, task, np.zeros(120))
    with pytest.raises(DataError, match="X has 120, y has 119"):
        fit(form(X), y[1:], task)


def test_values_whose_squares_overflow():
    X, y, task = make_tasks(0)
    with pytest.raises(DataError, match="too large"):
        fit(X * 1e200, y, task)


def test_rows_of_zero_weight_are_absent():
    X, y, task = make_tasks(0)
    model = fit(X, y, task, task != 2)
    assert model.tasks_.tolist() == [0, 1, 3, 4]
    assert_same(model, fit(X[task != 2], y[task != 2], task[task != 2]))


def test_a_light_outlier_does_not_spoil_the_rest():
    X, y, task = make_tasks(0)
    X[0], weight = 1e8, np.append(1e-20, np.ones(119))
    assert_same(fit(X, y, task, weight), expanded_ridge(X, y, task, 2, 30, weight))


def test_too_many_columns_are_refused_with_the_memory_needed():
    X = da.zeros((200_000, 90_000), chunks=(10, -1))
    with pytest.raises(LimitError, match=r"90,000 features.* would need [\d.]+ GiB"):
        MultiTaskPSVR().fit(X, da.zeros(200_000, chunks=10))


@pytest.mark.parametrize(
    "labels",
    [
        np.array([2**53, 2**53 + 1, -5]),
        np.array([2**63 + 1, 2**63 + 2, 4], np.uint64),
        np.array(["01", "1", "1.0"]),
        np.array(["2024-01-01", "2024-01-02", "2024-01-03"], "M8[D]"),
    ],
)
def test_task_labels_stay_distinct(labels):
    X, y, task = make_tasks(0, tasks=3)
    model = fit(da.from_array(X, (2, -1)), y, labels[task])
    assert (model.tasks_ == np.sort(labels)).all()
    expected = fit(X, y, task).predict(Dataset.from_arrays(X, task=task))
    np.testing.assert_allclose(model.predict(Dataset.from_arrays(X, task=labels[task])), expected)


def test_bad_task_labels():
    X, y, task = make_tasks(0)
    with pytest.raises(DataError, match="scaler"):
        fit(X, y, task / 3)
    with pytest.raises(DataError, match="not exact as float32"):
        fit(X, y, (task + 2.0**24).astype("f4"))
    with pytest.raises(DataError, match=r"task label is missing.* row 9"):
        fit(X, y, np.where(np.arange(120) == 9, np.nan, task))
    with pytest.raises(DataError, match="all text or all integers"):
        fit(X, y, np.array([1, "1"] * 60, object))
    with pytest.raises(DataError, match=r"are text.* were integers"):
        fit(X, y, task).predict(Dataset.from_arrays(X, task=task.astype(str)))
    with pytest.raises(DataError, match="needs each row's task"):
        fit(X, y, task).predict(X)
    with pytest.raises(DataError, match="no column 'shop'"):
        MultiTaskPSVR("shop").fit(pd.DataFrame(X), y)


def test_a_new_task_gets_the_shared_model_and_one_warning():
    X, y, task = make_tasks(0)
    model, new = fit(X, y, task), Dataset.from_arrays(X[:3], task=[50, 51, 1])
    with pytest.warns(NewTaskWarning, match="^2 row") as warnings:
        predicted = model.predict(new)
    assert len(warnings) == 1
    np.testing.assert_allclose(predicted[:2], X[:2] @ model.shared_coef_ + model.shared_intercept_)
    with pytest.raises(DataError, match="task 50 in row 0"):
        fit(X, y, task, unknown_task="error").predict(new)
