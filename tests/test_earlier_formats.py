"""What any release stored still opens, whole. tests/fixtures/write.py wrote these folders."""

import shutil

import numpy as np
import pandas as pd
import pytest

from mtl_dask import Dataset, load
from mtl_dask.pipeline.loading import load_pipeline
from mtl_dask.pipeline.registry.record import Outcome
from mtl_dask.pipeline.runner import run_pipeline
from tests.conftest import ROOT
from tests.files import as_frame
from tests.nights import command


@pytest.fixture(params=sorted(ROOT.glob("tests/fixtures/format-*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def rows_in(stored):
    return pd.read_csv(stored / "rows.csv", dtype={"shop": str}, parse_dates=["day"])


@pytest.mark.parametrize("name", ["regressor", "classifier", "dirty"])
def test_models_score_as_they_did(stored, name):
    model, expected = load(stored / name), pd.read_csv(stored / f"{name}.csv")
    assert model.predict(rows_in(stored)).tolist() == pytest.approx(expected.prediction.tolist())
    assert len(model.coefficient_table()) == model.coef_.size + 3
    if name == "classifier":
        np.testing.assert_allclose(
            model.predict_proba(rows_in(stored))[:, 1], expected.probability_yes
        )
    if name == "regressor":
        assert (model.standard_errors()[0] > 0).all()


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", ["grouped", "drifting"])
def test_models_with_groups_curves_and_drift_score_as_they_did(name, version):
    stored = ROOT / f"tests/fixtures/format-{version}"
    model, expected = load(stored / name), pd.read_csv(stored / f"{name}.csv")
    np.testing.assert_allclose(model.predict(rows_in(stored)), expected.prediction)
    assert {"shop", "colour"} <= set(model.variances_.group)


@pytest.mark.filterwarnings("ignore::mtl_dask.errors.FarOutWarning")
def test_a_model_with_logs_bounds_and_closures_scores_as_it_did():
    stored = ROOT / "tests/fixtures/format-3"
    model, rows = load(stored / "counts"), pd.read_csv(stored / "later.csv", parse_dates=["day"])
    assert model.model_.closures
    assert "log(size)" in set(model.variances_.column)
    np.testing.assert_allclose(model.predict(rows), pd.read_csv(stored / "counts.csv").prediction)


def test_a_history_of_realised_accuracy_opens():
    result = command("models", "list", ROOT / "tests/fixtures/format-2/nights")
    assert result.code == 0
    assert result.out.split()[-5:] == ["35", "0.236", "10.6%", "+1.1%", "91.4%"]


def test_the_store_holds_its_rows(stored):
    found, expected = as_frame(Dataset.open(stored / "store")), rows_in(stored)
    for name in expected:
        assert (
            found[name].astype(str).fillna("").tolist()
            == expected[name].astype(str).fillna("").tolist()
        )


def test_the_registry_serves_its_champion_and_takes_a_new_version(stored):
    pipeline = stored / "pipeline.yaml"
    scoring = "scoring: {source: rows.csv, out: scores.csv}\ngate: {min_rows: 1000}\n"
    pipeline.write_text(pipeline.read_text() + scoring)
    rows_in(stored)[:80].to_csv(stored / "rows.csv", index=False)
    record = run_pipeline(load_pipeline(pipeline))
    assert (record.outcome, record.version, record.champion) == (Outcome.REJECTED, 2, 1)
    expected = pd.read_csv(stored / "workdir.csv")[:80]
    pd.testing.assert_frame_equal(pd.read_csv(stored / "scores.csv"), expected)
