import pickle
import subprocess
import sys
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
import zarr
from sklearn.datasets import dump_svmlight_file

import mtl_dask
from mtl_dask import (
    Dataset,
    MultiTaskClassifier,
    MultiTaskPSVC,
    MultiTaskPSVR,
    MultiTaskRegressor,
    load,
)
from mtl_dask.io.files import ReadOptions
from mtl_dask.moments import scanning as statistics
from mtl_dask.pipeline.config.model_types import MODEL_TYPES
from mtl_dask.pipeline.config.spec import Reading
from mtl_dask.pipeline.loading import build_pipeline, load_pipeline
from mtl_dask.pipeline.runner import run_pipeline
from tests.nights import Chain, assert_same_model, command, day, sales

SMALLEST = """\
name: demand
data: {source: "drops/*.parquet", task: store, target: units, time: day}
model: {type: psvr}
workdir: work
"""
COLUMNS = ("--task", "store", "--target", "units")


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = sales(0).drop(columns="day")
    frame.to_csv("sales.csv", index=False)
    return frame


def test_fit_counts_incomplete_rows_and_refuses_them_on_request(table):
    table.assign(units=table.units.mask(table.index < 3)).to_csv("sales.csv", index=False)
    line = ("fit", "sales.csv", *COLUMNS, "--out", "model")
    code, out, err = command(*line, "--incomplete", "refuse")
    assert code == 1
    assert "'units' has no value in row 0" in err
    code, out, err = command(*line)
    assert code == 0
    assert "Set aside 3 rows" in out + err
    assert load("model").model_.details["task_rows"].sum() == len(table) - 3


def test_help_imports_no_heavy_library():
    heavy = "{'dask', 'sklearn', 'numba', 'pandas', 'numpy'}"
    report = f"import atexit, sys; atexit.register(lambda: print({heavy} & set(sys.modules)))"
    script = f"{report}\nfrom mtl_dask.cli import main; main()"
    shown = subprocess.check_output([sys.executable, "-c", script, "--help"], text=True)
    assert "schedule" in shown
    assert shown.endswith("set()\n")


def test_the_smallest_pipeline_runs_as_written_from_another_folder(tmp_path):
    chain = Chain(tmp_path)
    chain.file.write_text(SMALLEST)
    chain.land(0, 1)
    code, out, _ = command("run", chain.file)
    assert code == 0
    assert all(f"\n{name} " in out for name in ("multi-task", "pooled", "separate"))
    chain.assert_fitted_on(chain.rows())
    (report,) = tmp_path.glob("work/runs/*/report.html")
    assert "Version 1 was promoted" in report.read_text()
    command("predict", tmp_path / "work", chain.path(day(0)), "--out", tmp_path / "s.parquet")
    scores = pd.read_parquet(tmp_path / "s.parquet")
    np.testing.assert_allclose(scores.prediction, chain.model().predict(sales(0)))
    assert set(scores.model_version) == {1}
    assert pickle.loads(pickle.dumps(pipeline := load_pipeline(chain.file))) == pipeline


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("workdir", "workdirr", "workdirr: unknown key; did you mean 'workdir'?"),
        ("target", "tagret", "data.tagret: unknown key; did you mean 'target'?"),
        ("psvr", "forest", "there is no type 'forest'"),
        ("psvr", "psvr, lamda: 1", "did you mean 'lam'?"),
        ("psvr", "psvr, nu: -1", "'nu' parameter"),
        ("name: demand", "workdir: other", "line 4: a key is repeated"),
        ("day}", "day", "line 3"),
        ("name: demand", "window: {days: 0}", "window.days"),
        ("name: demand", "window: 90", "window: this must hold keys"),
        ("name: demand", "features: {map: {type: pca, components: 1, sed: 1}}", "'seed'?"),
        ("name: demand", "schedule: {cron: '61 * * * *'}", "bad minute"),
        ("name: demand", "schedule: {cron: '0 3 * * *', timezone: Mars}", "no time zone"),
        ("name: demand", "holdout: 0", "the gate needs held-out rows"),
        (", time: day}", "}\nwindow: {days: 3}", "needs data.time"),
        ("workdir: work", "", "give workdir"),
        ("workdir: work", "workdir: drops", "overlaps the input"),
        (SMALLEST, "- a list", "must hold keys"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(tmp_path, old, new, message):
    (file := tmp_path / "p.yaml").write_text(SMALLEST.replace(old, new))
    code, _, err = command("run", file)
    assert (code, len(err.splitlines())) == (1, 1)
    assert message in err
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    text = SMALLEST.replace("psvr", "psvr, nu: 1e-3").replace("store", "no").replace("units", "24")
    (tmp_path / "p.yaml").write_text(text, encoding, newline="\r\n")
    pipeline = load_pipeline(tmp_path / "p.yaml")
    assert (pipeline.data.task, pipeline.data.target) == ("no", ("24",))
    assert pipeline.model.parameters == {"nu": 0.001}


def test_an_infinite_parameter_is_recorded(tmp_path):
    (tmp_path / "p.yaml").write_text(SMALLEST.replace("psvr", "dirty-regressor, lambda_b: .inf"))
    assert load_pipeline(tmp_path / "p.yaml").recipe["model"]["lambda_b"] == "Infinity"


def test_the_file_has_every_reading_option_and_model():
    assert {*Reading.model_fields, "storage_options"} == {f.name for f in fields(ReadOptions)}
    assert set(MODEL_TYPES.values()) <= set(mtl_dask.__all__)


@pytest.mark.parametrize("holdout", [0, 0.2])
def test_fit_saves_the_model_of_all_rows(table, holdout):
    table = table.assign(w=np.linspace(0.5, 2, len(table)), note="12 kg")
    table.to_csv("sales.csv", index=False, sep=";", decimal=",")
    flags = ["--nu", 2, "--weight", "w", "--drop", "note", "--decimal", ",", "--holdout", holdout]
    code, out, _ = command("fit", "sales.csv", *COLUMNS, *flags, "--out", "model")
    assert (code, "held-out rows" in out) == (0, bool(holdout))
    X = table[["store", "price", "visits"]]
    expected = MultiTaskPSVR("store", nu=2).fit(X, table.units, table.w)
    assert_same_model(load("model"), expected)
    np.testing.assert_allclose(load("model").predict(X), expected.predict(X), atol=1e-6)


def test_three_models_are_scored_on_unseen_rows_after_one_pass(table, monkeypatch):
    accumulated, accumulate = [], statistics._accumulate

    def counted(start, blocks):
        accumulated.extend(blocks := list(blocks))
        return accumulate(start, blocks)

    monkeypatch.setattr(statistics, "_accumulate", counted)
    data = {"source": "sales.csv", "task": "store", "target": "units"}
    fields = {"name": "a", "data": data, "model": {"type": "psvr"}, "out": "model"}
    record = run_pipeline(build_pipeline(fields))
    (block,) = accumulated
    held, X = block.fold == 1, table.drop(columns="units")
    assert len(block) == len(table)
    assert record.held_out_rows == held.sum() == pytest.approx(0.2 * len(table), rel=0.3)
    for name, pooling in {"multi-task": "partial", "pooled": "full", "separate": "none"}.items():
        model = MultiTaskPSVR("store", pooling=pooling).fit(X[~held], table.units[~held])
        rmse = np.sqrt(np.mean((model.predict(X[held]) - table.units[held]) ** 2))
        assert record.scores[name]["rmse"] == pytest.approx(rmse)


@pytest.mark.parametrize("labels", [[False, True], ["low", "high"]])
@pytest.mark.parametrize("weights", [None, "balanced"])
def test_a_target_of_labels_gets_a_classifier(table, labels, weights):
    table["units"] = np.array(labels)[(table.units > 10) * 1]
    table.to_parquet("sales.parquet")
    flags = ["--class-weight", weights] if weights else []
    assert "auc" in command("fit", "sales.parquet", *COLUMNS, *flags, "--out", "model").out
    expected = (
        MultiTaskPSVC("store", class_weight=weights) if weights else MultiTaskClassifier("store")
    )
    assert_same_model(load("model"), expected.fit(table.drop(columns="units"), table.units))


@pytest.mark.parametrize("name", sorted(MODEL_TYPES.keys() - {"psvr", "psvc"}))
def test_every_type_of_model(table, name):
    expected = getattr(mtl_dask, MODEL_TYPES[name])(task_column="store")
    if hasattr(expected, "decision_function"):
        table = table.assign(units=table.units > 10)
    table[::4].to_parquet("sales.parquet")
    code, out, err = command("fit", "sales.parquet", *COLUMNS, "--model", name, "--out", "model")
    assert (code, err) == (0, "")
    assert "held-out rows" in out
    expected.fit(table[::4].drop(columns="units"), table.units[::4])
    assert_same_model(load("model"), expected, 1e-4)


@pytest.mark.parametrize("data", ["rows.zarr", "rows.svm"])
def test_arrays_need_no_column_names(table, tmp_path, data):
    X, y, task = (table[c].to_numpy(copy=True) for c in (["price", "visits"], "units", "store"))
    zarr.save_group("rows.zarr", X=X, y=y, task=task)
    dump_svmlight_file(X, y, "rows.svm", query_id=task)
    before = set(tmp_path.iterdir())
    assert command("fit", data, "--out", "model").code == 0
    assert set(tmp_path.iterdir()) - before == {tmp_path / "model"}
    expected = MultiTaskRegressor().fit(Dataset.from_arrays(X, y, task))
    np.testing.assert_allclose(load("model").coef_, expected.coef_, atol=1e-6)
    (tmp_path / "p.yaml").write_text(f"data: {{source: {data}, settle_seconds: 0}}\nworkdir: w")
    assert command("run", "p.yaml").code == 0
    assert command("predict", "w", data, "--out", "s.csv").code == 0
    np.testing.assert_allclose(
        pd.read_csv("s.csv").prediction, load("model").predict(Dataset.from_arrays(X, task=task))
    )


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_too_few_rows_to_hold_any_out(table, rows):
    table[:rows].to_csv("sales.csv", index=False)
    assert command("fit", "sales.csv", *COLUMNS, "--out", "model").code == 0
    assert load("model").model_.details["task_rows"].sum() == rows


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target", "units", "--out", "m"], "--task"),
        (["--task", "store", "--out", "m"], "--target"),
        ([*COLUMNS, "--features", "prise", "--out", "m"], "did you mean 'price'?"),
        ([*COLUMNS, "--out", "."], "overlaps the input"),
        ([*COLUMNS, "--out", "m", "--set", "nu"], "NAME=VALUE"),
        ([*COLUMNS, "--out", "m", "--report", "m/r.html"], "for the model alone"),
    ],
)
def test_wrong_flags(table, flags, message):
    code, _, err = command("fit", "sales.csv", *flags)
    assert code == 1
    assert message in err


@pytest.mark.filterwarnings("ignore:The best point")
def test_a_search_and_scores_without_a_work_directory(table, tmp_path):
    (tmp_path / "p.yaml").write_text(
        "data: {source: sales.csv, task: store, target: units}\n"
        "search: {nu: [0.1, 1, 10], lam: [0.1, 1, 10]}\n"
        "scoring: {source: sales.csv, out: s.csv, keys: price}\nout: model\nreport: r.html\n"
    )
    assert "The search chose" in command("run", "p.yaml").out
    grid, X = {"nu": [0.1, 1, 10], "lam": [0.1, 1, 10]}, table.drop(columns="units")
    expected = mtl_dask.MultiTaskSearchCV(MultiTaskPSVR("store"), grid).fit(X, table.units)
    np.testing.assert_allclose(pd.read_csv("s.csv").prediction, expected.predict(X))
    assert (tmp_path / "r.html").is_file()


def test_init_writes_a_pipeline_that_runs_and_a_dry_run_writes_nothing(tmp_path, monkeypatch):
    chain = Chain(tmp_path)
    chain.land(0, 1)
    monkeypatch.chdir(tmp_path)
    assert "exists already" in command("init", "drops").err
    chain.file.unlink()
    assert command("init", "drops", "--task", "store").out.count("a guess") == 2
    out = command("run", chain.file, "--dry-run").out
    assert "Would read 2 file(s)" in out
    assert "800 rows, 5 tasks, 2 features" in out
    assert "Memory: about" in out
    assert not (tmp_path / "work").exists()
    assert command("run", chain.file).code == 0
    chain.assert_fitted_on(chain.rows())
    chain.land(2)
    assert (
        f"2 unchanged\n  read {chain.path(day(2))}" in command("run", chain.file, "--dry-run").out
    )


def test_wide_data_is_fitted_without_moments(table):
    noise = np.random.default_rng(0).normal(size=(50, 3000))
    table = table[::8].reset_index(drop=True).join(pd.DataFrame(noise).add_prefix("x"))
    table.to_parquet("wide.parquet")
    assert "\nseparate " in command("fit", "wide.parquet", *COLUMNS, "--out", "model").out
    expected = MultiTaskPSVR("store").fit(table.drop(columns="units"), table.units)
    assert_same_model(load("model"), expected)
