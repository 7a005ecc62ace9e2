import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from pydantic import ValidationError
from sklearn import metrics as oracle
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, PredefinedSplit

from mtl_dask import Dataset, MultiTaskPSVC, MultiTaskPSVR, MultiTaskSearchCV, evaluate, load
from mtl_dask.core.block import Block
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.estimators.search import GridEdgeWarning
from mtl_dask.selection import held_out, periods, wide
from mtl_dask.selection.folds import group_fold, row_fold, row_fraction
from mtl_dask.selection.settings import SearchSettings

pytestmark = [
    pytest.mark.filterwarnings("ignore::mtl_dask.errors.NewTaskWarning"),
    pytest.mark.filterwarnings("ignore::mtl_dask.estimators.search.GridEdgeWarning"),
]

GRID = {"nu": [0.03, 30.0], "lam": [0.5, 20.0, 700.0]}


def rows(count=400, seed=0):
    """The task is column 0. Two tasks have one row, so some folds have never seen them."""
    rng = np.random.default_rng(seed)
    X, task = rng.normal(size=(count, 4)), np.append([7, 8], rng.integers(6, size=count - 2))
    y = X @ [1, -1, 0.5, 0] + X[:, 0] * np.sin(task) + task / 6 + rng.normal(size=count)
    X = X * [1, 5, 0.2, 1] + [0, 30, -2, 0]
    return np.column_stack([task, X]), y, rng.uniform(0.1, 3, count)


def folds_of(X, y, count=3):
    return row_fold(Block(X[:, 1:], y, X[:, 0]), count)


def split_scores(search):
    return np.array([search.cv_results_[f"split{k}_test_score"] for k in range(search.n_splits_)])


def refitted(search, splits, X, y, weight, metric):
    """The same table, from a fit on each split's own rows for each candidate."""
    weight = np.ones(len(y)) if weight is None else weight

    def score(params, train, test):
        model = clone(search.estimator).set_params(**params).fit(X[train], y[train], weight[train])
        return metric(model, X[test], y[test], weight[test])

    return [[score(params, *split) for params in search.cv_results_["params"]] for split in splits]


def rest_and_fold(fold):
    return [(fold != k, fold == k) for k in np.unique(fold)]


def negative_mse(model, X, y, weight):
    return -oracle.mean_squared_error(y, model.predict(X), sample_weight=weight)


def assert_equal(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"intercept": "penalized"},
        {"standardize": False},
        {"standardize": False, "intercept": "penalized"},
        {"pooling": "none"},
        {"pooling": "full"},
    ],
)
def test_fold_scores_equal_refits(options):
    X, y, weight = rows()
    grid = {"nu": GRID["nu"]} if "pooling" in options else GRID
    search = MultiTaskSearchCV(MultiTaskPSVR(0, **options), grid, cv=3).fit(X, y, weight)
    splits = rest_and_fold(folds_of(X, y))
    assert_equal(split_scores(search), refitted(search, splits, X, y, weight, negative_mse))
    direct = MultiTaskPSVR(0, **options, **search.best_params_).fit(X, y, weight)
    assert_equal(search.coef_, direct.coef_)


@pytest.mark.parametrize("standardize", [True, False])
def test_fold_scores_survive_collinear_constant_and_huge_columns(standardize):
    X, y, _ = rows()
    X = np.column_stack([X[:, :4], X[:, 1] + X[:, 2], 0 * y + 3, 1e6 * X[:, 4]])
    search = MultiTaskSearchCV(MultiTaskPSVR(0, standardize=standardize), GRID, cv=3).fit(X, y)
    splits = rest_and_fold(folds_of(X, y))
    assert_equal(split_scores(search), refitted(search, splits, X, y, None, negative_mse))


def test_results_are_those_of_grid_search_cv():
    X, y, _ = rows()
    ours = MultiTaskSearchCV(MultiTaskPSVR(0), GRID, scoring="r2", cv=3).fit(X, y)
    theirs = GridSearchCV(MultiTaskPSVR(0), GRID, cv=PredefinedSplit(folds_of(X, y))).fit(X, y)
    assert ours.cv_results_["params"] == theirs.cv_results_["params"]
    for key in ours.cv_results_.keys() - {"params"}:
        assert_equal(ours.cv_results_[key], theirs.cv_results_[key])
    assert (ours.best_params_, ours.best_index_) == (theirs.best_params_, theirs.best_index_)
    assert_equal([ours.best_score_, ours.score(X, y)], [theirs.best_score_, theirs.score(X, y)])
    assert_equal(pickle.loads(pickle.dumps(ours)).predict(X), theirs.predict(X))


@pytest.mark.parametrize(
    ("scoring", "edges"),
    [
        ("rmse", None),
        ("explained_variance", None),
        ("mae", None),
        ("accuracy", [0]),
        ("balanced_accuracy", [-1, 1]),
        ("auc", [-1, 1]),
        ("average_precision", [1]),
        ("mean_task_auc", [0]),
    ],
)
def test_every_scoring_equals_the_metric_of_refits(scoring, edges):
    X, y, weight = rows()
    y = y if edges is None else np.digitize(y, edges)
    model = MultiTaskPSVR(0) if edges is None else MultiTaskPSVC(0, class_weight="balanced")
    grid = {"nu": [0.03, 30.0], "lam": [0.5, 700.0]}
    chunks = [da.from_array(array, 150) for array in (X, y, weight)]
    search = MultiTaskSearchCV(model, grid, scoring=scoring, cv=2).fit(*chunks)
    splits, sign = rest_and_fold(folds_of(X, y, 2)), -1 if scoring in ("rmse", "mae") else 1
    expected = refitted(search, splits, X, y, weight, lambda *a: evaluate(*a).overall[scoring])
    assert_equal(sign * split_scores(search), expected)


def test_classes_are_scored_by_the_squared_error_of_their_signs():
    X, y, weight = rows()
    y = np.digitize(y, [-1, 1])

    def metric(model, X, y, weight):
        signs, weight = 2 * np.eye(3)[y] - 1, weight * np.where(y == 2, 4, 1)
        return -oracle.mean_squared_error(signs, model.decision_function(X), sample_weight=weight)

    search = MultiTaskSearchCV(MultiTaskPSVC(0, class_weight={2: 4}), GRID, cv=3).fit(X, y, weight)
    expected = refitted(search, rest_and_fold(folds_of(X, y)), X, y, weight, metric)
    assert_equal(split_scores(search), expected)


@pytest.mark.parametrize(
    ("model", "scoring"),
    [
        (MultiTaskPSVR(), "r2"),
        (MultiTaskPSVR(), "mae"),
        (MultiTaskPSVC(), "mean_task_auc"),
        (MultiTaskPSVC(class_weight="balanced"), "accuracy"),
    ],
)
def test_columns_of_y_as_tasks(model, scoring):
    X, y, _ = rows()
    X, Y = X[:, 1:], (np.column_stack([y, y + X[:, 4], X[:, 1] - y]) > 0).astype(int)
    grid = {"nu": [0.03, 30.0], "lam": [0.5, 700.0]}
    search = MultiTaskSearchCV(model, grid, scoring=scoring, cv=2).fit(sp.csr_array(X), Y)
    splits = rest_and_fold(row_fold(Block(X, Y), 2))
    expected = refitted(search, splits, X, Y, None, lambda *a: evaluate(*a).overall[scoring])
    assert_equal(np.abs(split_scores(search)), np.abs(expected))


@pytest.mark.parametrize("scoring", ["mse", "r2", "mean_task_auc"])
@pytest.mark.parametrize("validated", [False, True])
def test_wide_rows_give_the_scores_of_their_moments(monkeypatch, scoring, validated):
    X, y, weight = rows(48)
    X = np.column_stack([X, np.random.default_rng(1).normal(size=(48, 50))])
    model = MultiTaskPSVR(0) if scoring == "r2" else MultiTaskPSVC(0, class_weight="balanced")
    y, count = y if scoring == "r2" else np.digitize(y, [-1, 1]), 30 if validated else 48
    search = MultiTaskSearchCV(model, GRID, scoring=scoring, cv=2)
    training = X[:count], y[:count], weight[:count]
    validation = (X[count:], y[count:], weight[count:]) if validated else None
    expected = clone(search).fit(*training, validation=validation)
    monkeypatch.setattr(wide, "WIDEST_MOMENTS", 10)
    monkeypatch.setattr(held_out.FoldedStatistics, "targets", None)
    search.fit(*training, validation=validation)
    assert_equal(split_scores(search), split_scores(expected))
    np.testing.assert_allclose(search.coef_, expected.coef_, atol=1e-8)


def table():
    X, y, _ = rows()
    frame = pd.DataFrame(X, columns=["store", *"abcd"])
    return frame.assign(store=frame["store"].astype(int), colour=np.tile(["red", "blue"], 200)), y


def test_groups_stay_together_with_shared_only_features_and_categories(tmp_path):
    frame, y = table()
    ids = 2**60 + np.arange(len(y)) // 8
    model = MultiTaskPSVR("store", features={"shared_only": ["b"]})
    search = MultiTaskSearchCV(model, GRID, cv=3, group_column="id").fit(frame.assign(id=ids), y)
    fold = group_fold(Block(frame), 3, lambda _: ids)
    assert (fold.reshape(-1, 8) == fold[::8, None]).all()
    assert np.bincount(fold).min() > 80
    assert_equal(
        split_scores(search), refitted(search, rest_and_fold(fold), frame, y, None, negative_mse)
    )
    by_array = MultiTaskSearchCV(model, GRID, cv=3).fit(frame, y, groups=ids)
    assert_equal(split_scores(by_array), split_scores(search))
    search.save(tmp_path / "model")
    assert_equal(load(tmp_path / "model").predict(frame), by_array.predict(frame))


def test_whole_tasks_can_be_held_out():
    frame, y = table()
    search = MultiTaskSearchCV(MultiTaskPSVR("store"), GRID, cv=2, group_column="store")
    splits = rest_and_fold(group_fold(Block(frame), 2, lambda _: frame["store"].to_numpy()))
    expected = refitted(search.fit(frame, y), splits, frame, y, None, negative_mse)
    assert_equal(split_scores(search), expected)


@pytest.mark.parametrize("form", ["dates", "text", "numbers"])
def test_periods_are_scored_by_the_past(form):
    frame, y = table()
    day = np.random.default_rng(1).permutation(len(y)) // 10
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")
    times = {"dates": dates, "text": dates.strftime("%Y-%m-%d"), "numbers": day}[form]
    search = MultiTaskSearchCV(MultiTaskPSVR("store"), GRID, cv=3, time_column="day")
    search.fit(Dataset.from_arrays(frame.assign(day=times), y))
    splits = [(day < start, day // 10 == start // 10) for start in (10, 20, 30)]
    assert_equal(split_scores(search), refitted(search, splits, frame, y, None, negative_mse))
    given = clone(search).set_params(cuts=[times[day == start][0] for start in (10, 20, 30)])
    given.fit(dd.from_pandas(frame.assign(day=times), 3), y)
    assert_equal(split_scores(given), split_scores(search))


def test_periods_are_even_with_more_times_than_are_counted(monkeypatch):
    monkeypatch.setattr(periods, "MOST_TIMES", 2000)
    times = np.random.default_rng(0).exponential(size=(20_000, 1))
    source = Dataset.from_arrays(da.from_array(times, 3000))
    cuts = periods.even_cuts(source, lambda block: block.X[:, 0], 4)
    np.testing.assert_allclose((times < cuts).mean(axis=0), [0.25, 0.5, 0.75], atol=0.03)


@pytest.mark.parametrize("scoring", ["rmse", "mae"])
def test_a_validation_set_is_scored_and_never_trained_on(scoring):
    X, y, weight = rows()
    test = np.arange(len(y)) % 4 == 0
    search = MultiTaskSearchCV(MultiTaskPSVR(0), GRID, scoring=scoring)
    search.fit(X[~test], y[~test], weight[~test], validation=(X[test], y[test], weight[test]))
    expected = refitted(
        search, [(~test, test)], X, y, weight, lambda *a: -evaluate(*a).overall[scoring]
    )
    assert_equal(split_scores(search), expected)
    direct = MultiTaskPSVR(0, **search.best_params_).fit(X[~test], y[~test], weight[~test])
    assert_equal(search.predict(X), direct.predict(X))


def test_chunks_and_workers_do_not_change_the_folds(client):
    frame, y = table()
    frame.loc[::9, "a"] = np.nan
    search = MultiTaskSearchCV(MultiTaskPSVC("store"), GRID, scoring="auc")
    shuffled = dd.from_pandas(frame.assign(y=y > 0), 4)
    on_workers = clone(search).fit(shuffled.drop(columns="y"), shuffled["y"])
    assert_equal(split_scores(on_workers), split_scores(search.fit(frame, y > 0)))


def test_folds_see_categories_and_are_independent_of_a_holdout():
    names = pd.Categorical([None, *(f"item {number}" for number in range(5000))])
    block = Block(np.empty((5001, 0)), np.ones(5001), columns={"item": names})
    kept = row_fraction(block) >= 0.2
    assert np.bincount(row_fold(block, 5)[kept]).tolist() == pytest.approx([800] * 5, abs=90)


@pytest.mark.parametrize(("scoring", "passes"), [("mse", 1), ("auc", 2)])
def test_passes_over_the_rows(scoring, passes):
    frame, y = table()
    read = []
    data = Dataset.from_arrays(frame[list("abcd")], y > 0, frame["store"])
    counted = data.map(lambda block: read.append(len(block)) or block)
    assert (
        len(MultiTaskSearchCV(MultiTaskPSVC(), scoring=scoring).fit(counted).cv_results_["params"])
        == 144
    )
    assert sum(read) == passes * len(y)


@pytest.mark.filterwarnings("error")
def test_a_best_point_on_the_edge_warns():
    X, y, _ = rows()
    MultiTaskSearchCV(MultiTaskPSVR(0, nu=1.0), {"lam": [1e-3, 30, 1e6]}).fit(X, y)
    with pytest.warns(GridEdgeWarning, match="edge: lam = 1000 is the smallest"):
        MultiTaskSearchCV(MultiTaskPSVR(0, nu=1.0), {"lam": [1e3, 1e4, 1e6]}).fit(X, y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"param_grid": {"alpha": [1]}}, "alpha"),
        ({"param_grid": {"nu": [0, 1]}}, "nu.0: .*greater than 0"),
        ({"param_grid": {"nu": range(1, 200), "lam": range(1, 200)}}, "limit is 10,000"),
        ({"scoring": "roc_auc"}, "scoring: .*'auc'"),
        ({"scoring": "auc"}, "does not apply to a regressor"),
        ({"cv": 1}, "cv: "),
        ({"group_column": "a", "time_column": "b"}, "keep one"),
        ({"cuts": [3]}, "need a time column"),
        ({"estimator": MultiTaskPSVR("store", pooling="none"), "param_grid": GRID}, "no effect"),
        ({"estimator": GridSearchCV(None, {})}, "not GridSearchCV"),
    ],
)
def test_wrong_settings_are_named(options, message):
    with pytest.raises(SettingsError, match=message):
        MultiTaskSearchCV(**{"estimator": MultiTaskPSVR("store"), **options}).fit(*table())


def test_rows_that_cannot_be_split_are_named():
    frame, y = table()
    search = MultiTaskSearchCV(MultiTaskPSVR("store"), GRID)
    for arrays, message in [
        ({"groups": np.zeros(400)}, "one fold"),
        ({"groups": np.arange(9)}, "400 rows"),
        ({"times": np.ones(400)}, "two distinct times"),
        ({"times": np.r_[np.nan, 1:400]}, "missing in row 0"),
        ({"times": ["03/04/2024"] * 400}, "ISO 8601"),
    ]:
        with pytest.raises(DataError, match=message):
            search.fit(frame, y, **arrays)
    with pytest.raises(DataError, match="no column 'dya'"):
        search.set_params(time_column="dya").fit(frame, y)
    with pytest.raises(ValidationError, match="fold"):
        SearchSettings(fold=3)
