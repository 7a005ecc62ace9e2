"""Every kind of frame, cut in any way, gives the model and the scores that pandas gives."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from mtl_dask import Dataset, MultiTaskPSVC, MultiTaskPSVR
from mtl_dask.engine.source import read_part
from mtl_dask.errors import DataError
from mtl_dask.io.memory import frames, held_frame
from tests.test_features import fixed, sales

pytestmark = pytest.mark.filterwarnings("error")


def partitioned(data, *bounds):
    pieces = [data.iloc[a:b] for a, b in zip((0, *bounds), (*bounds, len(data)), strict=True)]
    return dd.from_map(lambda number: pieces[number], range(len(pieces)), meta=data.iloc[:0])


def split(lazy):
    return lazy.drop(columns="y"), lazy.y


def as_nullable(X, y, folder):
    return X.convert_dtypes(), pd.Series(y).convert_dtypes()


def as_arrow_backed(X, y, folder):
    return X.convert_dtypes(dtype_backend="pyarrow"), y


def as_objects(X, y, folder):
    return X.astype(object).assign(day=X.day.dt.date), list(y)


def as_categorical(X, y, folder):
    unused = pd.CategoricalDtype(["red", "black", "green", "blue"])
    return X.astype({"colour": unused, "store": "category"}), y


def as_arrow(X, y, folder):
    return pa.concat_tables([pa.table(X)[:70], pa.table(X)[70:]]), pa.array(y)


def as_polars(X, y, folder):
    return pl.from_pandas(X), pl.Series(y)


def as_lazy_polars(X, y, folder):
    return pl.from_pandas(X).lazy().cast({"colour": pl.Categorical, "day": pl.Date}), y


def as_dask_with_empty_partitions(X, y, folder):
    return split(partitioned(X.assign(y=y), 0, 50, 50, 51, 300))


def as_dask_cut_unlike_y(X, y, folder):
    return partitioned(X, 10, 10, 200), partitioned(pd.Series(y), 100, 150, 150)


def as_dask_beside_an_array(X, y, folder):
    return partitioned(X, 120), da.from_array(y, 70)


def as_dask_of_unknown_sizes(X, y, folder):
    lazy = dd.from_pandas(pd.concat([X.assign(y=y), X.assign(y=-999.0)], ignore_index=True), 5)
    X, y = split(lazy[lazy.y > -999])
    return X, y.values


def as_dask_of_unknown_categories(X, y, folder):
    return partitioned(X, 2, 100).astype({"colour": "category", "store": "category"}), y


def as_dask_from_parquet(X, y, folder):
    """Dask groups small files by how many of their columns an expression reads."""
    dd.from_pandas(X.assign(y=y), 12).to_parquet(folder)
    return split(dd.read_parquet(folder))


def as_pandas_beside_dask(X, y, folder):
    return X.set_index(X.index[::-1]), partitioned(pd.Series(y), 100)


FORMS = [function for name, function in list(globals().items()) if name.startswith("as_")]
TASKS = {
    "text": np.array(["01", "1", "<b>", "é"]),
    "huge": 2**63 + np.arange(4, dtype=np.uint64),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("labels", TASKS)
def test_every_frame_gives_the_same_model(form, labels, tmp_path, monkeypatch):
    frame, y = sales()
    expected = fixed().fit(frame, y)
    monkeypatch.setattr(held_frame, "SHORT_ROWS", 100)
    monkeypatch.setattr(frames, "BLOCK_BYTES", 3000)
    X, target = form(frame.assign(store=TASKS[labels][frame.store]), y, tmp_path)
    model = fixed().fit(X, target)
    assert model.tasks_.tolist() == TASKS[labels].tolist()
    assert model.coef_names_.tolist() == expected.coef_names_.tolist()
    scores = model.predict(X)
    assert isinstance(scores, da.Array if isinstance(X, dd.DataFrame) else np.ndarray)
    np.testing.assert_allclose(np.asarray(scores), expected.predict(frame), atol=1e-7)


@pytest.mark.parametrize("dtype", ["string", "category"])
@pytest.mark.parametrize("aligned", [True, False])
def test_text_classes_in_a_dask_series(dtype, aligned):
    frame, y = sales()
    labels = np.where(y > 8, "high", "low")
    X, target = split(partitioned(frame.assign(y=labels), 1, 100))
    target = (target if aligned else target.repartition(npartitions=2)).astype(dtype)
    expected = MultiTaskPSVC("store").fit(frame, labels).predict(frame)
    assert MultiTaskPSVC("store").fit(X, target).predict(X).compute().tolist() == expected.tolist()


def test_categories_are_matched_by_value_across_partitions():
    days = [
        pd.DataFrame({"c": pd.Categorical(list(levels) * 5), "y": values * 5})
        for levels, values in (("ac", [1, 3]), ("ab", [1, 2]))
    ]
    meta = days[0].iloc[:0]
    lazy = dd.from_map(lambda day: days[day], [0, 1], meta=meta, enforce_metadata=False)
    model = MultiTaskPSVR(nu=1e6, pooling="full").fit(*split(lazy))
    assert model.coef_names_.tolist() == ["c=a", "c=b", "c=c"]
    scores = model.predict(pd.DataFrame({"c": list("cba")}))
    np.testing.assert_allclose(scores, [3, 2, 1], atol=1e-4)


@pytest.mark.parametrize("wrap", [lambda X: X, pl.from_pandas, lambda X: partitioned(X, 100)])
def test_different_lengths_are_both_named(wrap):
    frame, y = sales()
    with pytest.raises(DataError, match="X has 300, y has 299"):
        fixed().fit(wrap(frame), y[1:])


def test_a_row_major_frame_is_not_copied():
    X = np.random.default_rng(0).random((5000, 3), np.float32)
    data = Dataset.from_arrays(pd.DataFrame(X, copy=False))
    (block,) = read_part(data.parts[0], (), data.steps)
    assert np.shares_memory(block.X, X)


def test_binned_columns_are_categories():
    frame, y = sales()
    model = fixed().fit(frame.assign(price=pd.cut(frame.price, [0, 5, 10])), y)
    assert {"price=(0, 5]", "price=(5, 10]", "price (missing)"} < set(model.coef_names_)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X: X.assign(price=[1.5, "12 kg"] * 150), "'price' cannot be read as one type"),
        (lambda X: X.assign(price=[[1]] * 300), "'price' holds list.*convert or drop"),
        (lambda X: X.rename(columns={"promo": "price"}), "2 columns called 'price'"),
        (lambda X: X.assign(store=X.store.astype("Int64").shift()), "task label is missing.*row 0"),
    ],
)
def test_unusable_columns_are_named(change, message):
    frame, y = sales()
    with pytest.raises(DataError, match=message):
        fixed().fit(change(frame), y)
