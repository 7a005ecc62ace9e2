"""Input that would give a wrong model is refused, in the user's own terms."""

import numpy as np
import pandas as pd
import pytest

import mtl_dask
from mtl_dask import Dataset, MultiTaskPSVR, MultiTaskRegressor, backtest, ingest
from mtl_dask.errors import DataError
from mtl_dask.serving import Scorer
from tests.files import sales
from tests.nights import Chain, command

PLAIN = {"slopes": False, "curves": False, "task_curves": False, "interactions": False}
#: The spacing of the times, and the form that they are written in.
CODES = [("D", "%Y%m%d"), ("MS", "%Y%m"), ("W-MON", "%G%V"), ("h", "%Y%m%d%H")]


def history(spacing, form):
    """With dates, and with numbers for them. It runs past the end of a year."""
    times = pd.date_range(end="2025-01-14", periods=40, freq=spacing)
    rows = pd.MultiIndex.from_product([range(3), times], names=["shop", "when"]).to_frame(False)
    rng = np.random.default_rng(0)
    rows["income"] = rng.integers(20_000, 90_000, len(rows))
    rows["y"] = rng.normal(size=(3, 40)).cumsum(axis=1).ravel() + rows.income / 1e4
    return rows, rows.assign(when=rows.when.dt.strftime(form).astype(int))


@pytest.mark.parametrize(("spacing", "form"), CODES)
def test_dates_written_as_numbers_are_refused_with_their_form(spacing, form):
    _, coded = history(spacing, form)
    X, message = coded.drop(columns="y"), f"'when' holds dates written as numbers.*'{form}'"
    with pytest.raises(DataError, match=message):
        MultiTaskRegressor("shop", time_column="when").fit(X, coded.y)
    with pytest.raises(DataError, match=message):
        backtest(MultiTaskPSVR("shop"), X, coded.y, time_column="when")


@pytest.mark.parametrize("first", [0, 1985, 199_990, 20_240_101.5, 1_700_000_000, 2_000_010_100])
def test_other_numbers_serve_as_times(first):
    rows, _ = history("D", "%Y")
    steps = np.tile(np.arange(40), 3)

    def predictions(times):
        X = rows.drop(columns="y").assign(when=times)
        model = MultiTaskRegressor("shop", time_column="when", drift=True, **PLAIN)
        return model.fit(X, rows.y).predict(X)

    np.testing.assert_allclose(predictions(first + steps), predictions(steps), atol=1e-6)


@pytest.mark.parametrize("extension", ["csv", "parquet"])
@pytest.mark.parametrize(("spacing", "form"), CODES)
def test_with_their_form_they_give_the_dates_model(spacing, form, extension, tmp_path):
    dated, coded = history(spacing, form)
    dated.to_parquet(tmp_path / "dated.parquet")
    getattr(coded, f"to_{extension}")(file := tmp_path / f"coded.{extension}", index=False)
    flags = ["--task", "shop", "--target", "y", "--time", "when", "--holdout", 0, "--out"]
    assert command("fit", tmp_path / "dated.parquet", *flags, tmp_path / "expected").code == 0
    assert repr(form) in command("fit", file, *flags, tmp_path / "model").err
    assert command("fit", file, *flags, tmp_path / "model", "--date-format", form).code == 0
    assert command("predict", tmp_path / "model", file, "--out", tmp_path / "y.parquet").code == 0
    expected = mtl_dask.load(tmp_path / "expected").predict(dated)
    np.testing.assert_allclose(pd.read_parquet(tmp_path / "y.parquet").prediction, expected)
    np.testing.assert_allclose(Scorer.load(tmp_path / "model").predict(coded), expected)


def test_a_nightly_run_reads_numbers_as_dates(tmp_path):
    _, coded = history("D", "%Y%m%d")
    data = {"task": "shop", "target": "y", "time": "when", "date_format": "%Y%m%d"}
    chain = Chain(tmp_path, data, window={"days": 20})
    chain.drop("all", coded)
    assert command("run", chain.file, "--as-of", "2025-01-14").code == 0
    assert chain.model().model_.details["task_rows"].tolist() == [20, 20, 20]


@pytest.mark.parametrize("extension", ["csv", "parquet"])
@pytest.mark.parametrize("column", ["store", "units", "day", "share", "base"])
def test_a_needed_column_that_is_empty_is_named(column, extension, tmp_path):
    rows = sales().assign(share=1.0, base=0.5).assign(**{column: np.nan})
    getattr(rows, f"to_{extension}")(file := tmp_path / f"rows.{extension}", index=False)
    flags = ["--task", "store", "--target", "units", "--time", "day"]
    flags += ["--weight", "share", "--offset", "base", "--out", tmp_path / "model"]
    features = {"weight": "share", "offset": "base"}
    chain = Chain(tmp_path, {"source": file.name, "incomplete": "skip"}, features=features)
    for result in (command("fit", file, *flags), command("run", chain.file)):
        assert result.code == 1
        assert f"column {column!r}" in result.err


def test_rows_that_all_lack_their_task_or_their_target_name_both(tmp_path):
    rows = sales()
    rows = rows.assign(store=rows.store.mask(rows.index < 30), units=rows.units[:30])
    rows.to_csv(file := tmp_path / "rows.csv", index=False)
    settings = {"task": "store", "target": "units", "incomplete": "skip"}
    message = "every row lacks a value in column 'store' or 'units'"
    with pytest.raises(DataError, match=message):
        Dataset.from_files(file, **settings)
    with pytest.raises(DataError, match=message):
        ingest(file, tmp_path / "store", **settings)


@pytest.mark.parametrize(
    "line",
    [
        "fit rows.csv --task store --target units --target visits --out model",
        "fit rows.csv --task store --target units --drop day --drop=visits --out model",
        "ingest rows.csv --task store --task region --target units --out model",
    ],
)
def test_a_flag_of_one_value_cannot_be_repeated(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sales().to_csv("rows.csv", index=False)
    result = command(*line.split())
    assert result.code == 2
    assert "takes one value, but was given 2 times" in result.err
    assert not (tmp_path / "model").exists()
