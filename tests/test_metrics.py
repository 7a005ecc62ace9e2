import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics as oracle

from mtl_dask import Dataset, MultiTaskPSVC, MultiTaskPSVR, evaluate
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.metrics import ranking
from mtl_dask.metrics.ranking import Ranking

pytestmark = pytest.mark.filterwarnings("ignore::mtl_dask.errors.NewTaskWarning")


def rows(count=900, tasks=6, seed=0):
    rng = np.random.default_rng(seed)
    X, task = rng.normal(size=(count, 3)).round(1), rng.integers(tasks, size=count)
    y = X @ [1, -1, 0.5] + X[:, 0] * np.sin(task) + task / tasks + rng.normal(size=count)
    return X, y, task, rng.uniform(0.1, 3, count)


def chunked(X, y, task=None, weight=None, size=130):
    arrays = [None if a is None else da.from_array(a, size) for a in (X, y, task, weight)]
    return Dataset.from_arrays(*arrays)


def test_regression_metrics_match_scikit_learn_with_weights_and_a_new_task():
    X, y, task, weight = rows()
    y += 1e6
    names = np.array(list("fedcba"))[task]
    model = MultiTaskPSVR().fit(Dataset.from_arrays(X[task > 0], y[task > 0], names[task > 0]))
    predicted = model.predict(Dataset.from_arrays(X, task=names))
    scores = evaluate(model, chunked(X, y, names, weight))

    def expected(rows):
        pair, options = (y[rows], predicted[rows]), {"sample_weight": weight[rows]}
        return {
            "rmse": oracle.root_mean_squared_error(*pair, **options),
            "mae": oracle.mean_absolute_error(*pair, **options),
            "r2": oracle.r2_score(*pair, **options),
        }

    centre = (np.bincount(task, weight * y) / np.bincount(task, weight))[task]
    within = 1 - weight @ (y - predicted) ** 2 / (weight @ (y - centre) ** 2)
    assert scores.rows == len(y)
    assert scores.overall == pytest.approx({**expected(task >= 0), "explained_variance": within})
    for name, found in scores.per_task.iterrows():
        assert found[["rmse", "mae", "r2"]].to_dict() == pytest.approx(expected(names == name))
        assert found["rows"] == (names == name).sum()


@pytest.mark.parametrize("edges", [[0.5], [-1, 1.5]])
def test_classification_metrics_match_scikit_learn(edges):
    X, y, task, weight = rows()
    X, y = X.round(), np.array(["low", "mid", "top"])[np.digitize(y, edges)]
    data = Dataset.from_arrays(X, y, task)
    model = MultiTaskPSVC(class_weight="balanced").fit(data)
    predicted, score = model.predict(data), model.decision_function(data).reshape(len(y), -1)
    probability = model.predict_proba(data)
    indicator = (y[:, None] == model.classes_)[:, -score.shape[1] :]
    scores = evaluate(model, chunked(X, y, task, weight))

    for found, mask in [(scores.overall, task >= 0), (scores.per_task.loc[4], task == 4)]:
        expected = {
            "accuracy": (oracle.accuracy_score, y, predicted),
            "balanced_accuracy": (oracle.balanced_accuracy_score, y, predicted),
            "log_loss": (oracle.log_loss, y, probability),
            "auc": (oracle.roc_auc_score, indicator, score),
            "average_precision": (oracle.average_precision_score, indicator, score),
        }
        for name, (metric, truth, given) in expected.items():
            value = metric(truth[mask], given[mask], sample_weight=weight[mask])
            assert found[name] == pytest.approx(value, abs=1e-10), name
    assert scores.overall["mean_task_auc"] == pytest.approx(scores.per_task["auc"].mean())
    assert set(scores.error_bounds.values()) == {0}


def test_columns_of_y_are_tasks():
    X, y, _, _ = rows()
    Y = np.column_stack([y > 0, y + X[:, 1] > 1, X[:, 2] + y > 0]).astype(int)
    models = {"a": MultiTaskPSVC().fit(X, Y), "b": MultiTaskPSVC(pooling="full").fit(X, Y)}
    scores = evaluate(models, chunked(X, Y))
    auc = oracle.roc_auc_score(Y, models["a"].decision_function(X), average=None)
    np.testing.assert_allclose(scores["a"].per_task["auc"], auc)
    assert scores["a"].rows == len(Y)
    gap = (models["a"].predict(X) != Y).mean(axis=1) - (models["b"].predict(X) != Y).mean(axis=1)
    difference = scores["a"].minus(scores["b"], "error")
    assert (difference.mean, difference.standard_error) == pytest.approx(
        (gap.mean(), stats.sem(gap))
    )

    frame = pd.DataFrame({"z": y, "a": 2 * y + X[:, 0]})
    regressor = MultiTaskPSVR().fit(pd.DataFrame(X), frame)
    r2 = oracle.r2_score(frame, regressor.predict(pd.DataFrame(X)), multioutput="raw_values")
    found = evaluate(regressor, pd.DataFrame(X), frame).per_task["r2"]
    assert found.to_dict() == pytest.approx({"z": r2[0], "a": r2[1]})


@pytest.mark.parametrize("weighted", [False, True])
def test_paired_difference(weighted):
    X, y, task, weight = rows()
    data = Dataset.from_arrays(X, y, task)
    models = {pooling: MultiTaskPSVR(pooling=pooling).fit(data) for pooling in ("full", "partial")}
    scores = evaluate(models, chunked(X, y, task, weight if weighted else None))
    difference = scores["full"].minus(scores["partial"])
    gap = (models["full"].predict(data) - y) ** 2 - (models["partial"].predict(data) - y) ** 2

    for found, mask in [(vars(difference), task >= 0), (difference.per_task.loc[2], task == 2)]:
        share = weight[mask] / weight[mask].sum() if weighted else 1 / mask.sum()
        mean = (share * gap[mask]).sum()
        error = np.linalg.norm(share * (gap[mask] - mean)) * np.sqrt(mask.sum() / (mask.sum() - 1))
        assert found["mean"] == pytest.approx(mean)
        assert found["standard_error"] == pytest.approx(error if weighted else stats.sem(gap[mask]))
    with pytest.raises(SettingsError, match="one call"):
        scores["full"].minus(evaluate(models["partial"], data))


def test_balanced_difference_is_that_of_balanced_accuracy():
    X, y, task, weight = rows()
    data = Dataset.from_arrays(X, y > 2, task, weight)
    models = {str(w): MultiTaskPSVC(class_weight=w).fit(data) for w in (None, "balanced")}
    plain, balanced = evaluate(models, data).values()
    gain = balanced.overall["balanced_accuracy"] - plain.overall["balanced_accuracy"]
    assert gain > 0
    assert plain.minus(balanced, "error", balanced=True).mean == pytest.approx(gain)


def test_past_its_room_ranking_stays_within_its_bounds_however_it_is_chunked(monkeypatch, client):
    X, y, task, weight = rows(6000, tasks=20)
    X[17] *= 1e4
    order = np.argsort(task)
    model = MultiTaskPSVC().fit(Dataset.from_arrays(X[20:], y[20:] > 1, task[20:]))
    exact = evaluate(model, Dataset.from_arrays(X, y > 1, task, weight))
    monkeypatch.setattr(ranking, "ROOM", 5000)
    binned = evaluate(model, chunked(X, y > 1, task, weight, 700))
    again = evaluate(model, chunked(X[order], y[order] > 1, task[order], weight[order], 450))

    pd.testing.assert_frame_equal(binned.per_task, again.per_task)
    for name, bound in binned.error_bounds.items():
        assert 0 < abs(binned.overall[name] - exact.overall[name]) <= bound < 0.1
    assert binned.error_bounds["auc"] < 0.005
    for name in ("auc", "average_precision"):
        gap = (binned.per_task[name] - exact.per_task[name]).abs()
        assert (gap <= binned.per_task[f"{name}_error"] + 1e-12).all()


def test_a_ranking_stops_growing():
    rng, sketch, sizes = np.random.default_rng(0), Ranking(2**14), []
    for _ in range(30):
        score = rng.normal(size=10_000)
        sketch.add(rng.integers(500, size=10_000), score, score > 1, np.ones(10_000))
        sizes.append(len(pickle.dumps(sketch)))
    assert sizes[-1] < 1.01 * sizes[1]


def test_undefined_metrics_are_nan_and_weightless_rows_do_not_count():
    X, y, task, weight = rows()
    label = (y > 0) & (task != 1)
    model = MultiTaskPSVC().fit(Dataset.from_arrays(X, label, task))
    scores = evaluate(model, chunked(X, label, task, weight * (task != 3)))
    assert scores.per_task["auc"].isna().to_dict() == {t: t == 1 for t in (0, 1, 2, 4, 5)}
    assert scores.rows == (task != 3).sum()


def test_frames_are_matched_by_name():
    X, y, task, _ = rows()
    frame = pd.DataFrame(X, columns=["a", "b", "c"]).assign(store=task)
    models = {
        "all": MultiTaskPSVR(task_column="store").fit(frame, y),
        "fewer": MultiTaskPSVR(task_column="store").fit(frame[["c", "store", "a"]], y),
    }
    scores = evaluate(models, frame.iloc[:, ::-1], y)
    for name, model in models.items():
        assert scores[name].overall["r2"] == pytest.approx(model.score(frame, y))
        assert evaluate(model, frame, y).overall == pytest.approx(scores[name].overall)


def test_bad_input_is_named():
    X, y, task, _ = rows()
    model = MultiTaskPSVR().fit(Dataset.from_arrays(X, y, task))
    with pytest.raises(DataError, match="no target"):
        evaluate(model, Dataset.from_arrays(X, task=task))
    with pytest.raises(DataError, match="no rows"):
        evaluate(model, Dataset.from_arrays(X, y, task, 0 * y))
    y[5] = np.nan
    with pytest.raises(DataError, match="NaN in row 5"):
        evaluate(model, Dataset.from_arrays(X, y, task))
