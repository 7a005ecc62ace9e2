"""The coefficient table, and `mtl-dask explain`."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from mtl_dask import DirtyRegressor, MultiTaskPSVC, MultiTaskPSVR
from mtl_dask.cli.app import app
from mtl_dask.errors import DataError, StorageError
from tests.oracles import make_tasks

STORES = np.array(["01", "1", "=1+1", "[bold]x", "north"])


@pytest.fixture
def sales():
    X, y, task = make_tasks(0, rows=300, features=2)
    return pd.DataFrame(X, columns=["price", "@promo"]).assign(store=STORES[task]), y


def explain(*arguments):
    result = CliRunner().invoke(app, ["explain", *map(str, arguments)], catch_exceptions=False)
    return [line.split() for line in result.output.splitlines()]


def test_the_table_reproduces_the_scores_of_each_class(sales):
    X, y = sales
    labels = np.array(["high", "low", "mid"])[np.digitize(y, np.quantile(y, [0.3, 0.7]))]
    model = MultiTaskPSVC("store", nu=1, lam=5).fit(X, labels)
    table = model.coefficient_table()
    table["sum"] = table.shared + table.deviation
    wide = table.pivot_table("sum", ["class", "task"], "feature")
    for column, label in enumerate(model.classes_):
        rows = wide.loc[label].loc[X.store].reset_index()
        scores = rows.price * X.price + rows["@promo"] * X["@promo"] + rows["(intercept)"]
        np.testing.assert_allclose(scores, model.decision_function(X)[:, column])
    expected = table[table.task == "01"].drop(columns="sum")
    pd.testing.assert_frame_equal(model.coefficient_table("01"), expected)


def test_shows_the_shared_effects_and_one_task(sales, tmp_path):
    model = MultiTaskPSVR("store", covariance="diagonal").fit(*sales)
    model.save(tmp_path)
    header, price = explain(tmp_path)[-4:-2]
    assert header == ["feature", "shared", "shared_se", "task_sd", "lowest", "highest"]
    expected = [
        model.shared_coef_[0],
        model.standard_errors(shared=True)[0][0],
        model.task_covariance_[0, 0] ** 0.5,
        model.coef_[:, 0].min(),
        model.coef_[:, 0].max(),
    ]
    assert list(map(float, price[1:])) == pytest.approx(expected, rel=1e-5)

    header, *rows = explain(tmp_path, "--task", "[bold]x")[2:]
    assert [row[:2] for row in rows] == [["[bold]x", f] for f in ("price", "@promo", "(intercept)")]
    price = dict(zip(header, rows[0], strict=True))
    assert float(price["coefficient"]) == pytest.approx(model.coef_[3, 0], rel=1e-5)
    assert float(price["coefficient_se"]) == pytest.approx(model.standard_errors()[0][3, 0], 1e-5)
    with pytest.raises(DataError, match="no task '001'; its 5 tasks begin 01, 1,"):
        explain(tmp_path, "--task", "001")


def test_says_why_there_are_no_standard_errors(sales, tmp_path):
    X, y = sales
    MultiTaskPSVC("store", class_weight="balanced").fit(X, y > 0).save(tmp_path)
    assert " ".join(explain(tmp_path)[-1]).startswith("No standard errors: class weights")


def test_writes_parquet_exactly_and_csv_without_formulas(sales, tmp_path):
    model = MultiTaskPSVR("store").fit(*sales)
    model.save(saved := tmp_path / "model")
    explain(saved, "--out", tmp_path / "all.parquet")
    table = pd.read_parquet(tmp_path / "all.parquet")
    pd.testing.assert_frame_equal(table, model.coefficient_table(), check_exact=True)
    explain(saved, "--task", "=1+1", "--out", tmp_path / "one.csv")
    table = pd.read_csv(tmp_path / "one.csv")
    assert set(table.task) == {"'=1+1"}
    assert list(table.feature) == ["price", "'@promo", "(intercept)"]
    np.testing.assert_allclose(table.coefficient[:2], model.coef_[2])
    with pytest.raises(StorageError, match="overlaps"):
        explain(saved, "--out", saved / "inside.csv")


def test_a_sparse_model_says_which_features_are_shared(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(2000, 3)), columns=["everywhere", "local", "noise"])
    X["store"] = np.arange(2000) % 5
    y = 2 * X.everywhere + 3 * X.local * (X.store == 4) + 0.1 * rng.normal(size=2000)
    model = DirtyRegressor("store", lambda_b=0.4, lambda_s=0.2).fit(X, y)
    table = model.coefficient_table().set_index(["feature", "task"])
    assert set(table.role["everywhere"]) <= {"shared", "both"}
    assert list(table.role["local"]) == ["unused"] * 4 + ["own"]
    np.testing.assert_allclose(table.shared["everywhere"], model.block_coef_[:, 0])
    np.testing.assert_allclose(table.deviation["local"], model.sparse_coef_[:, 1])
    model.save(tmp_path)
    lines = {line[0]: line for line in explain(tmp_path) if line}
    assert lines["local"][-2:] == ["own", "4"]
    assert "noise" not in lines
