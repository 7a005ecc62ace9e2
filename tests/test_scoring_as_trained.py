"""A model sees a row as training did, in whichever form the row comes."""

import json
import unicodedata
from datetime import date
from decimal import Decimal
from uuid import UUID

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from mtl_dask import Dataset, MultiTaskPSVR, evaluate, ingest, load
from mtl_dask.errors import DataError, NewLevelWarning, NewTaskWarning
from mtl_dask.features import Encoder
from mtl_dask.features.constant import varies
from mtl_dask.io.files import ReadOptions
from mtl_dask.io.scoring import score_files
from mtl_dask.storage.folder import Folder
from tests.conftest import ROOT

pytestmark = pytest.mark.filterwarnings(
    "error::mtl_dask.errors.NewLevelWarning", "error::mtl_dask.errors.NewTaskWarning"
)

DAYS = pd.date_range("2020-01-01", periods=3)
IDS = {
    "text": ["a", "b", "c"],
    "markers": ["NA", "None", "null"],
    "numbers as text": ["1.0", "2.0", "3.5"],
    "leading zeros": ["01", "1", "001"],
    "grades": ["K", "1", "2"],
    "padded": ["a ", " b", "c\u00a0d"],
    "decomposed": [unicodedata.normalize("NFD", "Köln"), "Zürich", "東京"],
    "quotes": ['5" pipe', "a,b", "two\nlines"],
    "integers": [-1, 0, 7],
    "huge": [2**60, 2**60 + 1, 2**60 + 2],
    "past int64": [Decimal(10**20 + k) for k in range(3)],
    "whole floats": [1.0, 2.0, 30.0],
    "booleans": [True, False, True],
    "categorical": pd.Categorical(["x", "y", "z"]),
    "days": DAYS,
    "dates": [date(2020, 1, k) for k in (1, 2, 3)],
    "UUIDs": [UUID(int=7**k) for k in (40, 41, 42)],
}
LEVELS = IDS | {
    "text with gaps": ["NA", None, "EU"],
    "empty text": ["", "a", None],
    "integers with gaps": pd.array([1, None, 3], "Int64"),
    "floats with gaps": [1.0, np.nan, 2.5],
    "float32": np.array([0.1, 0.2, 1e-5], "f4"),
    "decimals": [Decimal("1.50"), Decimal("2.00"), Decimal("0.25")],
    "booleans with gaps": pd.array([True, None, False], "boolean"),
    "times": DAYS + pd.Timedelta("90min"),
    "times in a zone": DAYS.tz_localize("Europe/Paris"),
}
HOURS = pd.date_range("2024-03-01", periods=90, freq="7h")
TIMES = [HOURS, HOURS.normalize(), HOURS.tz_localize("UTC").tz_convert("America/Los_Angeles")]


def batch_scores(model, path, **options):
    out = path.with_name("scores.parquet")
    score_files(model.model_, [path], Folder.at(out), options=ReadOptions(**options))
    return pd.read_parquet(out).prediction.to_numpy()


def fixed(**parameters):
    return MultiTaskPSVR(nu=10, lam=1, **parameters)


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(LEVELS)))
def test_a_frame_its_csv_and_its_parquet_score_alike(seed, kind, tmp_path):
    rng = np.random.default_rng(seed)
    task, level = rng.integers(0, 3, (2, 90))
    frame = pd.DataFrame(
        {
            "task": pd.Series(list(IDS.values())[seed % len(IDS)]).array.take(task),
            "level": pd.Series(LEVELS[kind]).array.take(level),
            "x": np.where(rng.random(90) < 0.1, np.nan, rng.normal(size=90)),
            "when": TIMES[seed % len(TIMES)],
        }
    )
    y = 5 * task + 10 * level + HOURS.hour + rng.normal(size=90)
    fixed(task_column="task", features={"categorical": ["level"]}).fit(frame, y).save(
        tmp_path / "m"
    )
    model = load(tmp_path / "m")
    expected = model.predict(frame)
    assert np.corrcoef(expected, y)[0, 1] > 0.6
    # A few rows alone would suggest other types than all of them do.
    for rows in (np.arange(90), np.flatnonzero(level == rng.integers(3))[:4]):
        frame.iloc[rows].to_csv(tmp_path / "a.csv", index=False)
        frame.iloc[rows].to_parquet(tmp_path / "a.parquet")
        for path in (tmp_path / "a.csv", tmp_path / "a.parquet"):
            np.testing.assert_allclose(batch_scores(model, path), expected[rows], atol=1e-9)
            named = ["level"] if kind == "UUIDs" else []
            data = Dataset.from_files(path, task="task", categorical=named)
            np.testing.assert_allclose(model.predict(data), expected[rows], atol=1e-9)


@pytest.fixture(scope="module")
def hourly():
    # The clocks go back within these hours.
    times = pd.date_range("2024-10-25", periods=400, freq="h", tz="America/Los_Angeles")
    frame = pd.DataFrame({"t": 1, "when": times, "y": 10 * np.sin(2 * np.pi * times.hour / 24)})
    return frame, fixed(task_column="t").fit(frame[["t", "when"]], frame.y)


def in_zone(frame, zone):
    return frame.assign(when=frame.when.dt.tz_convert(zone))


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kolkata"])
def test_the_same_instants_score_alike_in_any_zone(hourly, zone, tmp_path):
    frame, model = hourly
    expected, moved = model.predict(frame), in_zone(frame, zone)
    np.testing.assert_allclose(expected, frame.y, atol=0.1)
    moved.to_parquet(tmp_path / "a.parquet")
    moved.to_csv(tmp_path / "a.csv", index=False)
    for rows in (
        moved,
        dd.from_pandas(moved, npartitions=2),
        Dataset.from_arrays(moved[["when"]], task=moved.t),
        Dataset.from_files(tmp_path / "a.parquet", task="t", target="y"),
        Dataset.from_files(tmp_path / "a.csv", task="t", target="y"),
        ingest(tmp_path / "a.parquet", tmp_path / "store", task="t", target="y"),
    ):
        np.testing.assert_allclose(model.predict(rows), expected, atol=1e-9)
    for name in ("a.csv", "a.parquet", "store"):
        np.testing.assert_allclose(batch_scores(model, tmp_path / name), expected, atol=1e-9)
    data = Dataset.from_files(tmp_path / "a.csv", task="t", target="y")
    assert evaluate(model, data).overall["r2"] > 0.999


def test_files_in_different_zones_are_put_on_one_clock(hourly, tmp_path):
    frame, model = hourly
    (drops := tmp_path / "drops").mkdir()
    for name, rows in (("a", frame[:100]), ("b", in_zone(frame, "UTC")[100:])):
        rows.to_parquet(drops / f"{name}.parquet")
        stored = ingest(drops, tmp_path / "store", task="t", target="y")
    for data in (Dataset.from_files(drops, task="t", target="y"), stored):
        np.testing.assert_allclose(fixed().fit(data).coef_, model.coef_, atol=1e-6)


def test_naive_against_aware_is_an_error(hourly, tmp_path):
    frame, model = hourly
    naive = frame.assign(when=frame.when.dt.tz_localize(None))
    naive.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "b.parquet")
    lacks = "'when'.* has no time zone, but the time zone America/Los_Angeles in training"
    with pytest.raises(DataError, match=lacks):
        model.predict(naive)
    with pytest.raises(DataError, match=lacks):
        batch_scores(model, tmp_path / "a.csv")
    with pytest.raises(DataError, match="but no time zone in training"):
        fixed(task_column="t").fit(naive[["t", "when"]], naive.y).predict(frame)
    with pytest.raises(DataError, match=r"b.parquet has the time zone .* no time zone in .*a.csv"):
        Dataset.from_files(tmp_path, task="t", target="y")


def test_a_model_of_local_offsets_refuses_utc(hourly, tmp_path):
    frame, _ = hourly
    frame.to_csv(tmp_path / "a.csv", index=False)
    model = fixed().fit(Dataset.from_files(tmp_path / "a.csv", task="t", target="y"))
    np.testing.assert_allclose(model.predict(frame), frame.y, atol=0.1)
    with pytest.raises(DataError, match="is in UTC, but had local offsets"):
        model.predict(in_zone(frame, "UTC"))


@pytest.mark.parametrize("stored", [False, True])
def test_a_model_remembers_how_its_files_were_read(stored, tmp_path):
    days = pd.date_range("2012-10-01", periods=30)
    frame = pd.DataFrame({"t": 1, "day": days, "x": np.r_[np.nan, np.arange(29) % 4 / 4]})
    frame["y"] = days.day + frame.x.fillna(0)
    saved = {"index": False, "sep": ";", "decimal": ",", "date_format": "%d-%m-%Y", "na_rep": "-9"}
    frame.to_csv(train := tmp_path / "train.csv", **saved)
    settings = {"task": "t", "target": "y", "decimal": ",", "null_values": ["-9"]}
    read = (lambda **k: ingest(train, tmp_path / "s", **k)) if stored else None
    data = read(**settings) if read else Dataset.from_files(train, **settings)
    fixed().fit(data).save(tmp_path / "model")
    model = load(tmp_path / "model")
    expected = model.predict(frame[:5])
    frame[:5].to_csv(few := tmp_path / "few.csv", **saved)
    np.testing.assert_allclose(batch_scores(model, few), expected)
    np.testing.assert_allclose(model.predict(Dataset.from_files(few, task="t")), expected)
    frame[:5].to_csv(few, index=False)
    np.testing.assert_allclose(batch_scores(model, few, decimal="."), expected)
    with pytest.raises(DataError, match="set decimal"):
        batch_scores(model, few)


@pytest.mark.parametrize("levels", [2, 60], ids=["dense", "sparse"])
def test_an_unseen_level_gets_the_training_mean_and_a_warning(levels, tmp_path):
    level = np.where(np.arange(1200) % 10, 0, 1 + np.arange(1200) // 10 % (levels - 1))
    frame = pd.DataFrame({"t": 1, "c": [f"L{k}" for k in level]})
    y = 5 + 100.0 * (level > 0)
    model = fixed(task_column="t").fit(frame, y)
    rows = pd.DataFrame({"t": 1, "c": ["new", "L0", "other"]})
    with pytest.warns(NewLevelWarning, match="^2 row.*'c'"):
        np.testing.assert_allclose(model.predict(rows), [y.mean(), 5, y.mean()], atol=0.1)
    rows.to_csv(tmp_path / "a.csv", index=False)
    scored = score_files(model.model_, [tmp_path / "a.csv"], Folder.at(tmp_path / "b.csv"))
    assert scored.new_level_rows == {"c": 2}
    assert list(pd.read_csv(tmp_path / "b.csv")) == ["t", "prediction", "new_task"]


def test_labels_that_look_alike_are_one():
    spellings = ["São Paulo", unicodedata.normalize("NFD", "São Paulo"), "São\u00a0Paulo ", "Rio"]
    frame = pd.DataFrame({"t": spellings * 4, "c": np.repeat(spellings, 4)})
    model = fixed(task_column="t").fit(frame, np.arange(16))
    assert model.tasks_.tolist() == ["Rio", "São Paulo"]
    assert model.coef_names_.tolist() == ["c=Rio", "c=São Paulo"]


def test_a_model_of_format_1_matches_labels_as_written_and_knows_no_zone():
    folder = ROOT / "tests/fixtures/format-1"
    model, rows = load(folder / "regressor"), pd.read_csv(folder / "rows.csv", dtype={"shop": str})
    rows["day"], (name,) = pd.to_datetime(rows.day), model.model_.schema.categorical
    expected = model.predict(rows)
    zoned = rows.assign(day=rows.day.dt.tz_localize("Asia/Tokyo"))
    np.testing.assert_array_equal(model.predict(zoned), expected)
    with pytest.warns(NewTaskWarning):
        model.predict(rows.assign(shop=rows.shop + " "))
    row = rows.dropna()[:1]
    column = model.coef_names_.tolist().index(f"{name}={row[name].item()}")
    effect = model.coef_[model.tasks_.tolist().index(row.shop.item()), column]
    padded = model.predict(row.assign(**{name: row[name] + " "}))
    assert model.predict(row) - padded == pytest.approx(effect)
    saved_again = model.model_.encoder.to_document()
    saved_again["schema"] = json.loads(json.dumps(saved_again["schema"]))
    assert Encoder.from_document(saved_again).schema.exact_labels


def test_row_numbers_are_no_features_unless_asked_for(tmp_path):
    frame = pd.DataFrame({"t": np.arange(20) % 2, "x": np.sin(np.arange(20))}).sort_values("x")
    model = fixed(task_column="t").fit(pa.Table.from_pandas(frame), frame.x)
    assert model.coef_names_.tolist() == ["x"]
    frame.assign(y=1).to_csv(path := tmp_path / "a.csv")
    pd.read_csv(path).to_csv(path, index=False)
    assert Dataset.from_files(path, task="t", target="y").schema.features == ("x",)
    asked = Dataset.from_files(path, task="t", target="y", features=["Unnamed: 0", "x"])
    model = fixed().fit(asked)
    assert model.coef_names_.tolist() == ["Unnamed: 0", "x"]
    np.testing.assert_allclose(model.predict(Dataset.from_files(path, task="t")), 1)


@pytest.mark.parametrize("value", [date(2024, 1, 5), Decimal("1.25")])
def test_objects_that_dask_turned_into_text_are_refused(value):
    frame = pd.DataFrame({"t": [1, 2] * 5, "c": value, "y": np.arange(10.0)})
    lazy = dd.from_pandas(frame, npartitions=2)
    with pytest.raises(DataError, match=r"'c' holds text such as .* Dask"):
        fixed(task_column="t").fit(lazy[["t", "c"]], lazy.y)
    model = fixed(task_column="t", features={"categorical": ["c"]}).fit(lazy[["t", "c"]], lazy.y)
    assert model.coef_names_.tolist() == [f"c={value}"]


@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame, da.from_array])
def test_one_sample_weight_stands_for_every_row(form):
    X = np.random.default_rng(0).normal(size=(30, 2))
    y = X @ [1, 2] + np.sin(np.arange(30))
    model = fixed().fit(form(X), y, sample_weight=0.01)
    np.testing.assert_allclose(model.coef_, fixed().fit(X, y, np.full(30, 0.01)).coef_)
    assert not np.allclose(model.coef_, fixed().fit(X, y).coef_)
    assert model.score(X, y, 2) == model.score(X, y)


def test_predictions_for_files_are_lazy_however_small(hourly, tmp_path):
    frame, model = hourly
    frame.to_parquet(tmp_path / "a.parquet")
    assert isinstance(model.predict(Dataset.from_files(tmp_path, task="t")), da.Array)
    assert isinstance(model.predict(Dataset.from_arrays(frame)), np.ndarray)


def test_rounding_residue_is_constant_but_tiny_units_are_not():
    rng = np.random.default_rng(0)
    k = rng.uniform(1, 9, 500)
    residues = [(0.1 + k) - k - 0.1, (0.3 + 100 * k) - 100 * k - 0.3, 1e9 + 0.1 + k - k]
    X = np.column_stack([*residues, 1e-15 * k, (1e-15 * k).astype("f4"), 1e-30 * (k > 5), k > 5])
    found = varies(X.mean(axis=0), (X - X[0]).std(axis=0), X[0])
    assert found.tolist() == [False] * 3 + [True] * 4
