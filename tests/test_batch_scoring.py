import csv
import io
import json
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from typer.testing import CliRunner

from mtl_dask import Dataset, MultiTaskPSVC, MultiTaskPSVR, ingest
from mtl_dask.cli.app import app
from mtl_dask.errors import DataError, NewTaskWarning, SettingsError, StorageError
from mtl_dask.io import output, streaming
from mtl_dask.io.formats import pieces, writers
from mtl_dask.io.scoring import score_files
from mtl_dask.storage.folder import Folder
from tests.files import sales

FRAME = sales(200)
ROWS = FRAME.drop(columns="units")


def fitted(rows=ROWS, **parameters):
    return MultiTaskPSVR(task_column="store", nu=1, lam=1, **parameters).fit(rows, FRAME.units)


@pytest.fixture(scope="module")
def model():
    return fitted()


def load_scores(place):
    above, name = place.split()
    if name.endswith(".zarr"):
        group = zarr.open_group(place.zarr_store(), mode="r")
        return pd.DataFrame({column: group[column][:] for column in group.attrs["columns"]})
    content = io.BytesIO(above.read(name))
    return pd.read_csv(content) if name.endswith(".csv") else pd.read_parquet(content)


@pytest.fixture
def score(tmp_path):
    def score(model, rows, name="rows.parquet", out="scores.parquet", **settings):
        getattr(rows, f"to_{name.rpartition('.')[2]}")(tmp_path / name, index=False)
        score_files(model.model_, [tmp_path / name], Folder.at(tmp_path / out), **settings)
        return load_scores(Folder.at(tmp_path / out))

    return score


@pytest.mark.parametrize("name", ["rows.parquet", "rows.csv"])
@pytest.mark.parametrize(
    "rows",
    [FRAME, ROWS, ROWS[7:8], ROWS[ROWS.columns[::-1]], ROWS.assign(note="12 kg")],
    ids=["all", "no target", "one row", "reordered", "extra column"],
)
def test_each_row_gets_the_answer_it_has_in_the_full_batch(model, score, rows, name):
    scores = score(model, rows, name)
    assert list(scores) == ["store", "prediction", "new_task"]
    assert scores.store.tolist() == rows.store.tolist()
    np.testing.assert_allclose(scores.prediction, model.predict(ROWS)[rows.index], rtol=1e-12)


@pytest.mark.parametrize("out", ["scores.parquet", "scores.csv", "scores.zarr"])
@pytest.mark.parametrize("where", ["disk", "s3"])
def test_a_rewrite_with_fewer_rows_leaves_nothing_old(
    model, tmp_path, monkeypatch, request, where, out
):
    monkeypatch.setattr(writers, "GROUP_ROWS", 64)
    root = Folder.at(tmp_path if where == "disk" else request.getfixturevalue("s3_url"))
    for rows, keep in [(ROWS, ["region", "day"]), (ROWS[:10], [])]:
        root.write("rows.parquet", rows.to_parquet())
        score_files(model.model_, [root / "rows.parquet"], root / out, keep)
        scores = load_scores(root / out)
        assert list(scores) == [*keep, "store", "prediction", "new_task"]
        np.testing.assert_allclose(scores.prediction, model.predict(rows), rtol=1e-12)
    assert root.children() == ["rows.parquet", out]
    assert not [name for name in root.names() if "region" in name or name.endswith("c/1")]


@pytest.mark.parametrize("held_rows", [0, 10**6], ids=["streamed", "on workers"])
def test_many_parts_on_a_cluster_come_in_input_order(model, score, client, monkeypatch, held_rows):
    monkeypatch.setattr(pieces, "SMALL_BYTES", 0)
    monkeypatch.setattr(pieces, "RANGE_BYTES", 400)
    monkeypatch.setattr(streaming, "BLOCK_BYTES", 1)
    monkeypatch.setattr(streaming, "HELD_ROWS", held_rows)
    scores = score(model, ROWS.assign(key=range(200)), "rows.csv", keep=["key"])
    assert scores.key.tolist() == list(range(200))
    np.testing.assert_allclose(scores.prediction, model.predict(ROWS), rtol=1e-12)


def test_a_store_is_scored_in_the_order_of_its_files(model, tmp_path):
    FRAME.assign(key=range(200)).to_csv(tmp_path / "rows.csv", index=False)
    data = ingest(
        tmp_path / "rows.csv", tmp_path / "store", task="store", target="units", keep="key"
    )
    score_files(model.model_, [tmp_path / "store"], out := Folder.at(tmp_path / "s.csv"), ["key"])
    assert load_scores(out).key.tolist() == list(range(200))
    np.testing.assert_allclose(load_scores(out).prediction, model.predict(ROWS), rtol=1e-12)
    np.testing.assert_allclose(model.predict(data), model.predict(ROWS), rtol=1e-12)


@pytest.mark.parametrize("label", ["1", "01", "2.0"])
def test_ids_in_text_follow_a_model_of_text_ids(score, label):
    rows = ROWS.assign(store=ROWS.store.map({1: "1", 2: "01", 3: "2.0", 4: "b"}))
    model, ones = fitted(rows), rows[rows.store == label]
    scores = score(model, ones, "rows.csv")
    assert (set(scores.store), set(scores.new_task)) == ({label}, {False})
    np.testing.assert_allclose(scores.prediction, model.predict(ones), rtol=1e-12)


def test_ids_that_are_no_integers_are_new_to_a_model_of_integer_ids(model, score):
    rows = ROWS[:4].assign(store=["1", "x7", "01", "99"])
    scores = score(model, rows, "rows.csv")
    assert scores.store.tolist() == rows.store.tolist()
    assert scores.new_task.tolist() == [False, True, True, True]
    with pytest.warns(NewTaskWarning):
        expected = model.predict(rows.assign(store=[1, 99, 99, 99]))
    np.testing.assert_allclose(scores.prediction, expected, rtol=1e-12)
    with pytest.raises(DataError, match="task x7 in row 1"):
        score(fitted(unknown_task="error"), rows, "rows.csv")


def test_a_column_that_the_model_needs_is_demanded_with_its_kind(model, score):
    with pytest.raises(DataError, match=r"rows\.csv has no column 'visits'"):
        score(model, ROWS.drop(columns="visits"), "rows.csv")
    with pytest.raises(DataError, match=r"'visits' holds 'many' in row 0"):
        score(model, ROWS.assign(visits="many"), "rows.csv")
    with pytest.raises(DataError, match=r"'visits' of .*rows\.parquet holds string"):
        score(model, ROWS.assign(visits="many"))


def test_kept_columns_keep_their_types_and_values(model, score, tmp_path):
    kept = {
        "id": pd.array([2**53 + 1, None], "Int64"),
        "at": pd.to_datetime(["2024-10-27T00:30Z", "2024-10-27T01:30Z"]).tz_convert("Europe/Paris"),
        "on": [pd.Timestamp("2024-03-01").date()] * 2,
        "cost": [Decimal("0.10"), Decimal("1.25")],
    }
    score(model, ROWS[:2].assign(**kept), keep=[*kept, "visits"])
    given, scores = (pq.read_table(tmp_path / f"{n}.parquet") for n in ("rows", "scores"))
    assert scores.select([*kept, "visits"]) == given.select([*kept, "visits"])


def test_users_text_stays_text_in_a_spreadsheet(score, tmp_path):
    labels = ["=1+1", "<script>", "@SUM(A1)", "-2+3"]
    rows = ROWS.assign(store=np.resize(labels, 200))
    model, rows = fitted(rows), rows[:4].assign(**{"=note": "-5"})
    assert score(model, rows).store.tolist() == labels
    score(model, rows, out="scores.csv", keep=["=note"])
    header, *lines = csv.reader((tmp_path / "scores.csv").read_text().splitlines())
    assert header[:2] == ["'=note", "store"]
    assert [line[1] for line in lines] == ["'=1+1", "<script>", "'@SUM(A1)", "'-2+3"]
    assert lines[0][0] == "-5"


def test_a_classifier_writes_its_labels_and_their_probabilities(score):
    labels = np.where(FRAME.units > 12, "high", "low")
    model = MultiTaskPSVC(task_column="store").fit(ROWS, labels)
    scores = score(model, ROWS)
    assert scores.prediction.tolist() == model.predict(ROWS).tolist()
    probabilities = scores[["probability_high", "probability_low"]]
    np.testing.assert_allclose(probabilities, model.predict_proba(ROWS), rtol=1e-12)


def test_a_failure_late_in_the_input_leaves_the_old_output(model, tmp_path):
    (folder := tmp_path / "in").mkdir()
    ROWS.to_parquet(folder / "a.parquet")
    score_files(model.model_, [folder], Folder.at(out := tmp_path / "scores.csv"))
    before = out.read_bytes()
    ROWS.assign(store=None).to_parquet(folder / "b.parquet")
    with pytest.raises(DataError, match=r"b\.parquet"):
        score_files(model.model_, [folder], Folder.at(out))
    assert out.read_bytes() == before
    assert sorted(tmp_path.iterdir()) == [folder, out]


@pytest.mark.parametrize(
    ("data", "out"),
    [
        ("in/a.parquet", "in/a.parquet"),
        ("in/a.parquet", "link/../link/a.parquet"),
        ("in", "in/scores.csv"),
        ("in/*.parquet", "in/scores.parquet"),
        ("in", "mine.parquet"),
        ("in", "mine.zarr"),
        ("in", "scores.xlsx"),
    ],
)
def test_a_harmful_output_is_refused_before_anything_is_written(model, tmp_path, data, out):
    root = Folder.at(tmp_path)
    root.write("in/a.parquet", ROWS.to_parquet())
    root.write("mine.parquet/part.0.parquet", b"mine")
    zarr.save_group(tmp_path / "mine.zarr", X=np.ones(3))
    (tmp_path / "link").symlink_to(tmp_path / "in")
    before = root.fingerprints()
    with pytest.raises((StorageError, SettingsError), match=r"overlaps|something else|must end"):
        score_files(model.model_, [tmp_path / data], Folder.at(tmp_path / out))
    assert root.fingerprints() == before


def test_any_function_of_a_dask_collection_can_be_written(tmp_path):
    import dask.array as da

    data = Dataset.from_arrays(da.arange(40.0, chunks=7).reshape(-1, 1))
    output.write_output(
        data, lambda block: {"twice": 2 * block.X[:, 0]}, Folder.at(tmp_path / "a.pq")
    )
    assert pq.read_table(tmp_path / "a.pq") == pa.table({"twice": np.arange(0.0, 80, 2)})


def test_the_commands_ingest_describe_and_predict(tmp_path, monkeypatch):
    def run(line):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    monkeypatch.chdir(tmp_path)
    FRAME.assign(units=FRAME.units.mask(FRAME.index < 3)).to_csv("a.csv", sep=";", decimal=",")
    line = (
        "ingest a.csv --task store --target units --time day --out db --decimal , --incomplete skip"
    )
    assert "Set aside 3 rows" in run(line)
    assert "1 unchanged" in run(line)
    facts = json.loads(run("info db --verify --json"))
    assert (facts["rows"], facts["rows_verified"], facts["categorical"]) == (197, 197, ["region"])
    model = MultiTaskPSVR().fit(Dataset.open("db"))
    model.save("model")
    assert "MultiTaskPSVR" in run("info model")

    # A fresh process, with the training data gone.
    Folder.at("db").remove()
    command = [sys.executable, "-c", "from mtl_dask.cli import main; main()"]
    flags = ["predict", "model", "a.csv", "--out", "scores.parquet", "--decimal", ","]
    subprocess.run(command + flags, check=True)
    np.testing.assert_array_equal(pd.read_parquet("scores.parquet").prediction, model.predict(ROWS))
