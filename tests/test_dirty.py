"""The dirty model against cvxpy, HiGHS and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Lasso, LogisticRegression

from mtl_dask import Dataset, DirtyClassifier, DirtyRegressor
from mtl_dask.errors import SettingsError
from tests.newton_oracles import centre_and_scale, dirty_minimum, dirty_value, random_problem

LOSSES = ["squared", "logistic", "hinge"]


def dirty(loss, lambda_b=0.1, lambda_s=0.04, **parameters):
    parameters |= {"lambda_b": lambda_b, "lambda_s": lambda_s}
    if loss == "squared":
        return DirtyRegressor(**parameters)
    return DirtyClassifier(loss=loss, **parameters)


def assert_optimal(model, tasks, loss, scale):
    best = dirty_minimum(tasks, loss, model.lambda_b_, model.lambda_s_, scale, model.fit_intercept)
    assert model.converged_
    assert model.objective_ == pytest.approx(dirty_value(model, tasks, loss, scale), rel=1e-10)
    assert model.objective_ == pytest.approx(best, rel=1e-4 if loss == "hinge" else 1e-6)
    assert_allclose(model.block_coef_ + model.sparse_coef_, model.coef_, atol=1e-12)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("shape", ["rows", "columns"])
@pytest.mark.parametrize(
    ("rows", "n", "parameters"),
    [
        (120, 7, {}),
        (80, 6, {"standardize": False, "fit_intercept": False}),
        (60, 12, {"standardize": False, "lambda_b": 0.004, "lambda_s": 0.002}),
        (30, 150, {}),
    ],
)
def test_objective_is_the_minimum(loss, shape, rows, n, parameters):
    problem = random_problem(n, shape, loss != "squared", rows, n, tasks=3)
    model = problem.fit(dirty(loss, **parameters))
    assert_optimal(model, problem.tasks, loss, centre_and_scale(problem, model.standardize)[1])


def test_wide_squared_loss_goes_by_rows_and_agrees_with_lasso():
    problem = random_problem(0, "columns", False, rows=40, n=600, tasks=2)
    model = DirtyRegressor(lambda_b=np.inf, lambda_s=0.3, standardize=False)
    model.fit(problem.X, problem.y + 1e9)
    lasso = Lasso(0.3, tol=1e-12, max_iter=10**5).fit(problem.X, problem.y)
    assert model.n_passes_ > 1
    assert_allclose(model.coef_, lasso.coef_, atol=1e-5)
    assert_allclose(model.intercept_ - 1e9, lasso.intercept_, atol=1e-4)


@pytest.mark.parametrize("lambda_b", [np.inf, 1e6, 4 * 0.02])
def test_without_the_block_part_it_is_l1_logistic_regression(lambda_b):
    problem = random_problem(1, "columns", True)
    X = problem.X - problem.X.mean(axis=0)
    model = dirty("logistic", lambda_b, 0.02, standardize=False, tol=1e-9).fit(X, problem.y)
    assert not model.block_coef_.any()
    # The spelling of an l1 penalty changed in scikit-learn 1.8.
    l1 = {"l1_ratio": 1} if LogisticRegression().l1_ratio == 0 else {"penalty": "l1"}
    for slopes, y in zip(model.coef_, problem.y.T, strict=True):
        peer = LogisticRegression(C=1 / (0.02 * len(X)), solver="saga", tol=1e-10, **l1)
        peer.set_params(max_iter=10**4, random_state=0).fit(X, y)
        assert_allclose(slopes, peer.coef_[0], atol=1e-6)
        assert_array_equal(slopes == 0, peer.coef_[0] == 0)


@pytest.mark.parametrize("lambda_s", [np.inf, 0.4])
def test_without_the_sparse_part_it_is_the_block_model(lambda_s):
    problem = random_problem(2, "rows", True, n=12)
    model = problem.fit(dirty("logistic", 0.25, lambda_s))
    assert not model.sparse_coef_.any()
    assert set((model.coef_ != 0).sum(axis=0)) == {0, 4}
    best = dirty_minimum(problem.tasks, "logistic", 0.25, 1, centre_and_scale(problem, True)[1])
    assert model.objective_ == pytest.approx(best, rel=1e-6)


@pytest.mark.parametrize("loss", LOSSES)
def test_the_gap_bounds_the_distance_to_the_minimum_at_any_tolerance(loss):
    problem = random_problem(3, "rows", loss != "squared")
    best = dirty_minimum(problem.tasks, loss, 0.1, 0.04, centre_and_scale(problem, True)[1])
    for tol in (0.5, 0.1, 1e-2, 1e-4, 1e-6):
        model = problem.fit(dirty(loss, tol=tol))
        assert 1 - best / model.objective_ <= model.gap_ + 1e-8
        assert model.gap_ <= tol


def test_rare_positives_do_not_end_the_fit_before_the_intercepts_settle():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 5))
    Y = np.where(X[:, :2] + X[:, 2:3] + rng.logistic(size=(400, 2)) > 4, 1, -1)
    for lambda_s in (0.003, 0.01, 0.03):
        model = dirty("logistic", 1.5 * lambda_s, lambda_s).fit(X, Y)
        assert_optimal(model, [(X, y, np.ones(400)) for y in Y.T], "logistic", X.std(axis=0))


@pytest.mark.parametrize("tasks", [1, 2])
def test_each_class_of_each_task_is_a_task(tasks):
    rng = np.random.default_rng(4)
    X, task = rng.normal(size=(90, 5)), rng.integers(tasks, size=90)
    y = np.array(["a", "b", "c"])[(X[:, :3] + rng.normal(size=(90, 3))).argmax(axis=1)]
    data = Dataset.from_arrays(X, y, task=task)
    model = dirty("logistic", 0.05, 0.02).fit(data)
    assert model.coef_.shape == model.block_coef_.shape == (3, tasks, 5)
    parts = [
        (X[task == t], np.where(y[task == t] == label, 1, -1), np.ones((task == t).sum()))
        for label in "abc"
        for t in range(tasks)
    ]
    assert_optimal(model, parts, "logistic", X.std(axis=0))
    assert_array_equal(model.predict(data), model.classes_[model.predict_proba(data).argmax(1)])


@pytest.mark.parametrize("shape", ["rows", "columns"])
@pytest.mark.parametrize("class_weight", ["balanced", {1: 3.0}])
def test_class_weights_multiply_row_weights(shape, class_weight):
    problem = random_problem(5, shape, True)
    model = problem.fit(dirty("logistic", class_weight=class_weight))

    def weighted(X, y, weight):
        if class_weight != "balanced":
            return X, y, weight * np.where(y > 0, 3, 1)
        own_class = np.where(y > 0, weight[y > 0].sum(), weight[y < 0].sum())
        return X, y, weight * weight.sum() / (2 * own_class)

    tasks = [weighted(*task) for task in problem.tasks]
    assert_optimal(model, tasks, "logistic", centre_and_scale(problem, True)[1])


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
@pytest.mark.parametrize("size", [1e-2, 1e-6, "auto"])
def test_separable_data_a_one_class_task_and_idle_features_give_finite_answers(loss, size):
    rng = np.random.default_rng(6)
    X, task = rng.normal(size=(90, 4)), np.r_[np.arange(89) % 3, 3]
    y = (X[:, 0] > 0) | (task == 2)
    X[:, 0] += np.sign(X[:, 0])
    X = np.column_stack([X, np.zeros(90), np.full(90, 0.1), task, X[:, 0]])
    data = Dataset.from_arrays(X, y, task=task)
    model = dirty(loss, size if size == "auto" else 1.5 * size, size).fit(data)
    assert model.converged_
    assert np.isfinite(model.predict_proba(data)).all()
    assert_array_equal(model.predict(data), y)
    assert not model.coef_[:, 4:7].any()
    assert not model.coef_[2:].any()


def test_complete_one_hot_groups_in_many_small_tasks_converge_under_tiny_penalties():
    rng = np.random.default_rng(0)
    X = np.hstack([np.eye(size)[rng.integers(size, size=900)] for size in (2, 3, 3, 6)])
    task = rng.integers(40, size=900)
    y = X @ rng.normal(size=14) + rng.normal(size=900)
    model = dirty("squared", 1e-3, 1e-4, max_iter=4).fit(Dataset.from_arrays(X, y, task))
    tasks = [(X[task == t], y[task == t], np.ones((task == t).sum())) for t in range(40)]
    assert_optimal(model, tasks, "squared", X.std(axis=0))


def test_a_constant_target_needs_no_weights():
    X = np.random.default_rng(0).normal(size=(30, 3))
    model = DirtyRegressor().fit(X, np.full(30, 7.0))
    assert model.converged_
    assert not model.coef_.any()
    assert model.intercept_[0] == 7


@pytest.mark.parametrize("loss", LOSSES)
def test_auto_finds_the_shared_features_and_a_tasks_own(loss):
    rng = np.random.default_rng(7)
    X, slopes = rng.normal(size=(300, 20)), np.zeros((6, 20))
    slopes[:, :3] = rng.choice([-1, 1], (6, 3))
    slopes[2, 10] = 2
    Y = X @ slopes.T + rng.normal(size=(300, 6))
    model = dirty(loss, "auto", "auto").fit(X, Y if loss == "squared" else Y > 0)
    assert 1 < model.lambda_b_ / model.lambda_s_ < 6
    assert set(np.abs(model.block_coef_).max(axis=0).argsort()[-3:]) == {0, 1, 2}
    assert np.abs(model.sparse_coef_).argmax() == 2 * 20 + 10
    again = dirty(loss, model.lambda_b_, model.lambda_s_).fit(X, Y if loss == "squared" else Y > 0)
    assert again.objective_ == pytest.approx(model.objective_, rel=2e-4)


@pytest.mark.parametrize("given", [{"lambda_b": np.inf}, {"lambda_s": np.inf}, {"lambda_b": 0.1}])
def test_one_penalty_is_chosen_while_the_other_stays(given):
    problem = random_problem(8, "rows", False)
    model = problem.fit(DirtyRegressor(**given))
    ((name, value),) = given.items()
    assert getattr(model, f"{name}_") == value
    tried = model.model_.details["validation"]
    assert tuple(tried["penalties"][tried["loss"].argmin()]) == (model.lambda_b_, model.lambda_s_)
    assert tried["loss"].min() < tried["loss"][0]


def test_hinge_probabilities_are_calibrated():
    rng = np.random.default_rng(9)
    X = rng.normal(size=(3000, 2))
    truth = 1 / (1 + np.exp(-4 * X[:, 0]))
    model = dirty("hinge", 1e-3, 1e-3, tol=1e-3).fit(X, rng.random(3000) < truth)
    assert np.abs(model.predict_proba(X)[:, 1] - truth).mean() < 0.02


def test_settings_that_have_no_meaning_are_refused():
    frame, y = pd.DataFrame({"a": [0.0, 1, 2, 3], "b": [1.0, 0, 1, 3]}), np.arange(4.0)
    with pytest.raises(SettingsError, match="both be infinite"):
        dirty("squared", np.inf, np.inf).fit(frame, y)
    with pytest.raises(SettingsError, match="one weight for 'b'"):
        dirty("squared", features={"shared_only": ["b"]}).fit(frame, y)


def test_yeast_reaches_the_objective_that_clarabel_finds(shared_data):
    frame = pd.read_parquet(shared_data / "yeast.parquet").query("split == 'train'")
    model = dirty("logistic", 0.06, 0.01).fit(frame.filter(like="att"), frame.filter(like="class"))
    assert model.objective_ == pytest.approx(6.192818, abs=1e-6)
    assert list(model.tasks_) == [f"class{number}" for number in range(1, 15)]
