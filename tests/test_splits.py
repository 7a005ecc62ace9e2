"""Splits go by a row's identity, and scores by time where there is one."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import chi2_contingency

from mtl_dask import Dataset, MultiTaskLogistic, evaluate, ingest, load
from mtl_dask.core.block import Block
from mtl_dask.engine.scan import scan
from mtl_dask.pipeline.loading import build_pipeline
from mtl_dask.pipeline.runner import run_pipeline
from mtl_dask.selection.folds import in_row_folds, row_fold, row_fraction
from tests.nights import Chain, command, day, sales


def clicks(rows, seed):
    """There are only 360 different rows."""
    effect, rng = np.random.default_rng(0).normal(0, 1.2, 30), np.random.default_rng(seed)
    store, device, promo = (rng.integers(levels, size=rows) for levels in (30, 3, 2))
    clicked = rng.random(rows) < expit(effect[store] + device + 1.5 * promo - 1.7)
    columns = {"store": store, "device": np.array(list("abc"))[device], "promo": promo}
    return pd.DataFrame(columns | {"units": clicked})


def auc(model, rows):
    return evaluate(model, rows.drop(columns="units"), rows.units).overall["auc"]


def fit(folder, rows, model=None, **data):
    rows.to_parquet(folder / "rows.parquet")
    data |= {"source": str(folder / "rows.parquet"), "task": "store", "target": "units"}
    fields = {"name": "a", "data": data, "model": model or {}, "out": str(folder / "model")}
    return run_pipeline(build_pipeline(fields))


def rmse(errors):
    return np.sqrt(np.mean(np.square(errors)))


def test_the_score_of_repeated_rows_is_that_of_fresh_ones(tmp_path):
    shown = fit(tmp_path, clicks(30_000, 1)).scores["multi-task"]["auc"]
    assert shown == pytest.approx(auc(load(tmp_path / "model"), clicks(30_000, 2)), abs=0.015)


def test_penalties_of_repeated_rows_are_those_of_rows_that_differ():
    rows, fresh = clicks(10_000, 1), clicks(10_000, 2)
    X, noise = rows.drop(columns="units"), np.random.default_rng(0).normal(0, 1e-9, len(rows))
    exact, jittered = (
        auc(MultiTaskLogistic("store").fit(each, rows.units), fresh)
        for each in (X, X.assign(promo=X.promo + noise))
    )
    assert exact == pytest.approx(jittered, abs=1e-3)
    assert exact > 0.78


def folds_by_target(source):
    def pairs(blocks):
        return np.vstack([np.column_stack([block.y, block.fold]) for block in blocks])

    found = scan(in_row_folds(source, 5), pairs, np.vstack)
    return found[found[:, 0].argsort(), 1].tolist()


def test_folds_do_not_depend_on_containers_chunks_files_or_features(tmp_path):
    rows = sales(0).drop(columns="day").sample(frac=1, random_state=0, ignore_index=True)
    rows["units"] = np.arange(len(rows), dtype=float)
    X, y = rows.drop(columns="units"), rows.units
    for number, piece in enumerate([rows[:70], rows[70:]]):
        unlabelled = piece[:3].assign(units=np.nan)
        pd.concat([piece[:9], unlabelled, piece[9:]]).to_csv(
            tmp_path / f"{number}.csv", index=False
        )
    files, roles = tmp_path / "*.csv", {"task": "store", "target": "units", "incomplete": "skip"}
    lazy = dd.from_pandas(rows, 7)
    sources = [
        Dataset.from_arrays(X, y),
        Dataset.from_arrays(X[["price"]].to_numpy(), y),
        Dataset.from_arrays(da.from_array(X.to_numpy(), 33), y.to_numpy()),
        Dataset.from_arrays(lazy[list(X)], lazy.units),
        Dataset.from_files(files, **roles),
        ingest(files, tmp_path / "store", **roles).in_any_order(),
    ]
    expected = row_fold(Block(X.to_numpy()), 5).tolist()
    assert [folds_by_target(source) == expected for source in sources] == [True] * len(sources)


def test_folds_are_independent_of_the_holdout_and_of_a_cycle_of_tasks():
    block = Block(np.empty((50_000, 0)))
    fold, held = row_fold(block, 5), row_fraction(block) < 0.2
    assert held.mean() == pytest.approx(0.2, abs=0.005)
    for other in (held, *(np.arange(len(fold)) % cycle for cycle in (2, 5, 64))):
        assert chi2_contingency(pd.crosstab(fold, other)).pvalue > 1e-3


@pytest.mark.parametrize("written", [pd.to_datetime, lambda d: d.astype(str), lambda d: d.dt.day])
def test_scores_are_of_the_latest_period_predicted_from_the_earlier(tmp_path, written):
    rows = pd.concat([sales(n).eval(f"units = units + {n}") for n in range(10)], ignore_index=True)
    late = rows.day >= pd.Timestamp(day(8))
    rows["day"] = written(rows.day)
    shuffled = rows.sample(frac=1, random_state=0)
    # The last level that drift can have seen is 7, and the scored days have 8 and 9.
    assert 1.8 < fit(tmp_path, shuffled, time="day").scores["multi-task"]["rmse"] < 3
    record = fit(tmp_path, shuffled, {"drift": False}, time="day")
    earlier, latest = rows[~late], rows[late]
    means = earlier.groupby("store").units.mean()[latest.store].to_numpy()
    assert record.held_out_rows == late.sum()
    assert record.scores["task-mean"]["rmse"] == pytest.approx(rmse(latest.units - means))
    assert record.scores["multi-task"]["rmse"] == pytest.approx(np.hypot(5, 1.1), rel=0.03)
    assert record.held_out_period in ("day 2024-03-12 to 2024-03-13", "day 12 to 13")


def test_fit_says_which_rows_it_scored(tmp_path):
    rows = pd.concat(map(sales, range(5)), ignore_index=True)
    rows.assign(day=rows.day.mask(rows.index == 0)).to_csv(tmp_path / "rows.csv", index=False)
    flags = ["--task", "store", "--target", "units", "--out", tmp_path / "model"]
    out = command("fit", tmp_path / "rows.csv", *flags, "--time", "day").out
    assert "400 held-out rows" in out
    assert "the latest, of day 2024-03-08, predicted from the earlier rows" in out
    assert load(tmp_path / "model").coef_names_.tolist() == ["price", "visits"]


@pytest.mark.parametrize("time", ["day", None])
def test_a_date_feature_that_worsens_the_forecast_worsens_the_score(tmp_path, time):
    level = [0, 1, 2, 3, 4, 5, 6, 7, 3, 3]
    rows = pd.concat(sales(n).eval(f"units = units + {level[n]}") for n in range(10))
    without = fit(tmp_path, rows, {"drift": False}, time="day").scores["multi-task"]["rmse"]
    dated = fit(tmp_path, rows, {"drift": False}, time=time, features=["price", "visits", "day"])
    assert dated.scores["multi-task"]["rmse"] > 2 * without


@pytest.mark.parametrize("model", [{}, {"type": "dirty-regressor", "lambda_b": 1, "lambda_s": 1}])
def test_a_nightly_score_is_that_of_a_fit_in_place(tmp_path, model):
    chain = Chain(tmp_path, model=model)
    for numbers in (range(9), [9]):
        chain.land(*numbers)
        record = chain.run()
    once = fit(tmp_path, chain.rows(), model, time="day")
    assert record.held_out_period == once.held_out_period == "day 2024-03-12 to 2024-03-13"
    for name, scores in once.scores.items():
        assert record.scores[name] == pytest.approx(scores, rel=1e-3)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("model", [{}, {"class_weight": "balanced"}], ids=str)
def test_the_baseline_of_a_classifier_is_each_tasks_class_rates(tmp_path, classes, model):
    rows = pd.concat(map(sales, range(5)))
    rows["units"] = pd.qcut(rows.units, classes, labels=list("abc")[:classes]).astype(str)
    earlier, latest = rows[:1600], rows[1600:]
    counts = pd.crosstab(earlier.store, earlier.units) + earlier.units.value_counts(normalize=True)
    rates = counts.div(counts.sum(axis=1), axis=0).stack()
    expected = -np.log(rates[pd.MultiIndex.from_frame(latest[["store", "units"]])]).mean()
    found = fit(tmp_path, rows, model, time="day").scores["task-mean"]["log_loss"]
    assert found == pytest.approx(expected)
