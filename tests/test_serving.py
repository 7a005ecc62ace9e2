"""The scorer as a server uses it, and the export as an operator does."""

import json
import pickle
import subprocess
import sys
import tarfile
import venv
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import mtl_dask
from mtl_dask import MultiTaskPSVR
from mtl_dask.errors import DataError, StaleModelWarning, StorageError
from mtl_dask.model import Model
from mtl_dask.serving import Scorer
from mtl_dask.storage import model_files
from tests.conftest import ROOT
from tests.nights import Chain, command, sales
from tests.warehouses import in_duckdb

ROWS = pd.concat([sales(number, each=5) for number in range(20)], ignore_index=True)
X, Y = ROWS.drop(columns="units"), ROWS.units
ROW = {"store": 3, "price": 2.5, "visits": 1, "day": "2024-03-01"}
DERIVE = {"log_price": "ln(price)"}


def fit(X=X, y=Y, **parameters):
    return MultiTaskPSVR("store", nu=1.0, lam=1.0, **parameters).fit(X, y)


def frame(*rows):
    return pd.DataFrame(rows).astype({"day": "datetime64[us]"})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    fit(features={"derive": DERIVE}).save(folder := tmp_path_factory.mktemp("model"))
    return folder


def test_a_value_may_come_as_any_type_that_holds_it(saved):
    scorer, (expected,) = Scorer.load(saved), mtl_dask.load(saved).predict(frame(ROW))
    forms = {
        "store": ["3", 3.0, np.int8(3), Decimal("3.00"), " 3.0"],
        "price": ["2.5", np.float32(2.5), Decimal("2.5")],
        "visits": [True, "1"],
        "day": [date(2024, 3, 1), datetime(2024, 3, 1), np.datetime64("2024-03-01T00", "ns")],
        "other": [[1, 2]],
    }
    rows = [ROW | {name: value} for name in forms for value in forms[name]]
    assert [scorer.predict(row) for row in rows] == pytest.approx([expected] * len(rows))
    assert scorer.predict(rows * 20) == pytest.approx(np.full(20 * len(rows), expected))
    assert type(scorer.predict(ROW)) is float
    assert sorted(scorer.columns) == sorted(ROW)
    assert scorer.predict([]).shape == (0,)
    assert pickle.loads(pickle.dumps(scorer)).predict(ROW) == scorer.predict(ROW)


def test_columns_may_be_lists_arrays_or_series(saved):
    scorer, expected = Scorer.load(saved), mtl_dask.load(saved).predict(X)
    arrays = {name: column.to_numpy() for name, column in X.items()}
    for columns in (X, X.to_dict("list"), arrays, pl.from_pandas(X).to_dict()):
        np.testing.assert_allclose(scorer.predict(columns), expected)
    with pytest.raises(DataError, match=r"is not a list of 1 value|'price' is not"):
        scorer.predict(arrays | {"price": [1.0]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"price": 0}, r"'log_price' needs ln\(0\)"),
        ({"price": "cheap"}, "'price' holds 'cheap', not a number"),
        ({"visits": np.inf}, "'visits' holds infinity"),
        ({"day": "1 March"}, "'day' holds '1 March', not a date"),
        ({"day": 20240301}, "not a date"),
        ({"day": datetime(2024, 3, 1, tzinfo=UTC)}, "has a time zone, though training had none"),
        ({"store": None}, "task label is missing"),
    ],
)
def test_a_bad_value_is_named_with_its_row(saved, change, message):
    scorer = Scorer.load(saved)
    with pytest.raises(DataError, match=f"{message}.* in row 0"):
        scorer.predict(ROW | change)
    with pytest.raises(DataError, match=f"{message}.* in row 2"):
        scorer.predict([ROW, ROW, ROW | change])


def test_an_absent_column_is_no_gap(saved):
    with pytest.raises(DataError, match="no column 'visits'"):
        Scorer.load(saved).predict({name: ROW[name] for name in ROW if name != "visits"})


def test_a_model_file_cannot_hold_code(saved, tmp_path):
    header = json.loads((saved / "model.json").read_text())
    header["model"]["encoder"]["schema"]["derived"] = [["log_price", ["print", "hello"]]]
    header["model_sha256"] = model_files.digest(header["model"])
    (tmp_path / "model.json").write_text(json.dumps(header))
    (tmp_path / header["arrays"]).write_bytes((saved / header["arrays"]).read_bytes())
    for load in (Scorer.load, mtl_dask.load):
        with pytest.raises(StorageError, match="damaged: there is no operation 'print'"):
            load(tmp_path)


def test_every_part_of_a_model_is_served_or_known_not_to_count():
    served = {"parameters", "encoder", "tasks", "coefficients", "classes", "calibration", "basis"}
    served |= {"task_odds", "effects", "drifts", "family", "averaged", "decides_by_odds"}
    served |= {"closures", "most_variance", "bounds"}
    others = {"estimator", "details", "uncertainty", "terms", "centre", "noise"}
    assert set(Model.__dataclass_fields__) == served | others


def test_threads_see_one_whole_model_while_it_is_replaced(tmp_path):
    models = [fit(), fit(X.drop(columns="visits"), -Y)]
    expected = {round(model.predict(frame(ROW))[0], 8) for model in models}
    models[0].save(tmp_path)
    scorer, found = Scorer.load(tmp_path, follow=0), set()
    with ThreadPoolExecutor(4) as pool:
        for model in models * 3:
            calls = [pool.submit(scorer.predict, [ROW] * rows) for rows in (1, 50, 200) * 4]
            model.save(tmp_path)
            found |= {round(value, 8) for call in calls for value in call.result()}
            found.add(round(scorer.predict(ROW), 8))
    assert found == expected


def test_a_pipeline_derives_exports_and_is_followed(tmp_path):
    features = {"derive": DERIVE | {"weekend": "isodow(day) > 5", "w": "1 + price"}, "weight": "w"}
    chain = Chain(
        tmp_path, features=features | {"drop": ["price"]}, export={"sql": "duckdb", "out": "sql"}
    )

    def assert_serves(version):
        expected = chain.model(version).predict(X)
        assert following.version == version
        np.testing.assert_allclose(following.predict(X), expected)
        np.testing.assert_allclose(mtl_dask.load(tmp_path / "work").predict(X), expected)
        np.testing.assert_allclose(in_duckdb(tmp_path / "sql", X).prediction, expected)

    chain.land(3, 4, 5)
    chain.run(5)
    following, fixed = Scorer.load(tmp_path / "work", follow=0), Scorer.load(tmp_path / "work")
    assert chain.model().coef_names_.tolist() == ["visits", "log_price", "weekend"]
    assert_serves(1)
    first = sorted((tmp_path / "sql").iterdir())
    chain.land(6)
    chain.run(6)
    assert_serves(2)
    assert (fixed.version, fixed.refresh(), fixed.version, fixed.refresh()) == (1, True, 2, False)
    assert command("models", "rollback", chain.file).code == 0
    chain.run(6)
    assert_serves(1)
    assert sorted((tmp_path / "sql").iterdir()) == first

    (tmp_path / "work/registry/log/0000000099.json").write_text("{")
    with pytest.warns(StaleModelWarning, match="damaged"):
        assert following.version == 1


def test_the_export_command_harms_nothing(saved, tmp_path):
    assert command("export", saved, "--sql", "duckdb", "--out", tmp_path / "sql").code == 0
    found = in_duckdb(tmp_path / "sql", frame(ROW, ROW | {"visits": np.inf}, ROW | {"store": 9}))
    assert found.prediction[0] == pytest.approx(Scorer.load(saved).predict(ROW))
    assert found.prediction.isna().tolist() == [False, True, False]
    assert found.new_task[2]
    (tmp_path / "own").mkdir()
    (tmp_path / "own/score.sql").write_text("select 1")
    for dialect, out, message in [
        ("duckdb", tmp_path / "own", "no part of an export"),
        ("duckdb", saved / "sql", "for the model alone"),
        ("mysql", tmp_path / "sql", "they are duckdb, postgres"),
    ]:
        result = command("export", saved, "--sql", dialect, "--out", out)
        assert result.code == 1
        assert message in result.err
    assert (tmp_path / "own/score.sql").read_text() == "select 1"


def test_what_sql_cannot_express_is_refused_by_name(tmp_path):
    fit(X.assign(Price=X.price**2)).save(tmp_path / "model")
    result = command("export", tmp_path / "model", "--sql", "duckdb", "--out", tmp_path / "sql")
    assert "cannot express the columns 'Price' and 'price'" in result.err
    assert not (tmp_path / "sql").exists()


@pytest.mark.parametrize("built_from", ["the checkout", "its sdist"])
def test_the_light_wheel_scores_with_numpy_alone(saved, tmp_path, built_from):
    def build(target, project):
        command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", tmp_path]
        subprocess.run(command, cwd=project, check=True, capture_output=True)

    project = ROOT / "serving"
    if built_from == "its sdist":
        build("sdist", project)
        with tarfile.open(*tmp_path.glob("*.tar.gz")) as archive:
            archive.extractall(tmp_path / "unpacked", filter="data")
        (project,) = (tmp_path / "unpacked").iterdir()
    build("wheel", project)
    venv.create(tmp_path / "env")
    python, (wheel,) = tmp_path / "env/bin/python", tmp_path.glob("*.whl")
    install = ["--python", python, "install", "--no-index", "--no-deps", "--no-compile", wheel]
    subprocess.run(
        [sys.executable, "-m", "pip", "--isolated", *install], check=True, capture_output=True
    )
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    for name in ("numpy", "numpy.libs"):
        (packages / name).symlink_to(Path(np.__file__).parents[1] / name)
    program = f"from mtl_dask.serving import Scorer; s = Scorer.load({str(saved)!r})\n"
    program += f"print(s.predict({ROW}), s.predict([{ROW}] * 200)[0])"
    found = subprocess.check_output([python, "-I", "-c", program], text=True).split()
    assert [*map(float, found)] == pytest.approx([Scorer.load(saved).predict(ROW)] * 2)
