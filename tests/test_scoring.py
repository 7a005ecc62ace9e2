"""A row's score depends on that row and the saved model alone."""

import subprocess
import sys
from dataclasses import replace

import dask.array as da
import numpy as np
import pandas as pd
import pytest

from mtl_dask import Dataset, MultiTaskPSVR
from mtl_dask.errors import DataError, NewLevelWarning, NewTaskWarning
from mtl_dask.model import Coefficients
from tests.test_features import fixed, sales


@pytest.fixture(scope="module")
def scored():
    frame, y = sales()
    model = fixed().fit(frame, y)
    return model, frame, model.predict(frame)


def test_one_row_scores_as_in_the_batch(scored):
    model, frame, scores = scored
    for row in [0, frame.price.isna().argmax(), frame.colour.isna().argmax()]:
        # Built afresh, so that a gap leaves its column with no type.
        record = {name: None if pd.isna(v) else v for name, v in frame.iloc[row].items()}
        for single in (frame[row : row + 1], pd.DataFrame([record])):
            assert model.predict(single) == pytest.approx([scores[row]])
    assert model.predict(frame[:0]).shape == (0,)


@pytest.mark.parametrize("wrap", [lambda X: X, Dataset.from_arrays])
def test_columns_are_matched_by_name(scored, wrap):
    model, frame, scores = scored
    shuffled = frame[frame.columns[::-1]].assign(extra=1.5, note="x")
    np.testing.assert_array_equal(model.predict(wrap(shuffled)), scores)
    with pytest.raises(DataError, match="no column 'price'"):
        model.predict(wrap(frame.drop(columns="price")))
    with pytest.raises(DataError, match=r"'price'.*numbers"):
        model.predict(wrap(frame.assign(price="5")))


def test_a_new_task_gets_the_shared_model_and_one_counted_warning():
    frame, y = sales()
    model = fixed().fit(frame[["store", "promo"]], y)
    rows = pd.DataFrame({"store": [77, 78, 1], "promo": True})
    with pytest.warns(NewTaskWarning, match="^2 row") as caught:
        scores = model.predict(rows)
    assert len(caught) == 1
    assert scores[:2] == pytest.approx(model.shared_coef_[0] + model.shared_intercept_)
    assert scores[2] == pytest.approx(model.coef_[1, 0] + model.intercept_[1])


def test_a_new_category_is_not_scored_as_a_gap(scored):
    model, frame, _ = scored
    with pytest.warns(NewLevelWarning, match="^1 row.*'colour'"):
        new, gap = model.predict(frame.iloc[[0, 0]].assign(colour=["pink", None]))
    assert new == pytest.approx(
        model.predict(frame.iloc[[0] * len(frame)].assign(colour=frame.colour.array)).mean()
    )
    assert gap != new


def test_a_fresh_process_gives_identical_scores(scored, tmp_path):
    model, frame, scores = scored
    model.save(tmp_path / "model")
    frame.to_parquet(tmp_path / "rows.parquet")
    code = (
        "import mtl_dask, numpy, pandas;"
        "numpy.save('scores', mtl_dask.load('model').predict(pandas.read_parquet('rows.parquet')))"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
    np.testing.assert_array_equal(np.load(tmp_path / "scores.npy"), scores)


def test_a_large_model_travels_once_to_each_worker(client):
    rng, tasks, width = np.random.default_rng(0), 100_000, 50
    model = MultiTaskPSVR(0, nu=1, lam=1).fit(rng.integers(0, 2, (9, width + 1)), rng.random(9))
    large = Coefficients(rng.random((tasks + 1, 1, width)), np.zeros((tasks + 1, 1)))
    model.model_ = replace(model.model_, tasks=np.arange(tasks), coefficients=large)
    X = rng.integers(0, tasks, (2000, width + 1)).astype(float)

    def received():
        return sum(
            client.run(
                lambda dask_worker: sum(t["total"] for t in dask_worker.transfer_incoming_log)
            ).values()
        )

    before = received()
    with pytest.warns(UserWarning, match=r"large graph of size (39|4\d)\.\d+ MiB"):
        scores = model.predict(da.from_array(X, (2, -1))).compute()
    np.testing.assert_allclose(scores, model.predict(X))
    assert received() - before < 1.5 * large.slopes.nbytes
