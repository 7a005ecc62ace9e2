"""Over random models and awkward rows, the estimator, the scorer and the databases agree."""

import re
import warnings
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
import sqlglot

import mtl_dask
from mtl_dask.serving import Scorer
from tests.conftest import ROOT
from tests.warehouses import exported, tables_of

ODD = 'a "b"; --{0}%s\\'
SHOPS = ["O'Brien", "x'); DROP TABLE input; --", "a:b", "back\\slash", "Café au lait", "07", "7"]
COLOURS = ["red", "NA", "1.1", "1.10", "2.5", "true", "2024-03-01", "é"]
DERIVE = {
    "log_price": "case when price > 0 then ln(price) else -1 end",
    "ratio": 'coalesce(price / nullif(size, 0), 0) + round(log_price, 1) + "size" % 3',
    "weekend": "dayofweek(day) in (0, 6) or extract(month from day) = 12 and not promo",
    "band": "case colour when 'red' then 'it''s' when '2.5' then 'two' else 'other' end",
    "hue": "nullif(band, 'other')",
    "log_size": "log10(greatest(size, 1)) + week(day) * 0",
    "quarter": "quarter(day)",
}
FIXED = {"slopes": ["price"], "curves": False, "task_curves": False, "interactions": False}
CURVED = FIXED | {"curves": ["price", "day"], "task_curves": ["price"]}
CURVED |= {"interactions": [("price", ODD), ("colour", "price")], "slopes": ["price", "colour"]}
PENALTIES = {"nu": 1.0, "lam": 1.0}
#: The estimator, its target and its parameters.
MODELS = {
    "curves": ("MultiTaskRegressor", "amount", CURVED | {"groups": ["region", ["shop", "promo"]]}),
    "poisson": (
        "MultiTaskRegressor",
        "count",
        FIXED
        | {"family": "poisson", "groups": ["band", "quarter"]}
        | {"features": {"derive": DERIVE | {"base": "coalesce(log_size, 0)"}, "offset": "base"}},
    ),
    "binomial": ("MultiTaskClassifier", "two", FIXED | {"groups": ["region"], "curves": ["price"]}),
    "multinomial": ("MultiTaskClassifier", "three", FIXED | {"groups": ["region"]}),
    "drift": ("MultiTaskRegressor", "count", FIXED | {"time_column": "day", "drift": True}),
    "drift by a number": (
        "MultiTaskClassifier",
        "three",
        FIXED | {"groups": ["region"], "time_column": "size", "drift": True},
    ),
    "combined task": (
        "MultiTaskPSVR",
        "amount",
        PENALTIES | {"task_column": ["shop", "promo"], "features": {"derive": DERIVE}},
    ),
    "psvc": ("MultiTaskPSVC", "three", PENALTIES | {"features": {"max_levels": 3}}),
    "balanced": ("MultiTaskPSVC", "two", PENALTIES | {"class_weight": "balanced"}),
    "logistic": ("MultiTaskLogistic", "two", PENALTIES | {"task_column": "region"}),
    "columns as tasks": ("MultiTaskPSVC", ["two", "other"], PENALTIES | {"task_column": None}),
    "dirty": ("DirtyRegressor", "amount", {"lambda_b": 0.05, "lambda_s": 0.03}),
    "features": ("MTLFeatClassifier", "two", {"gamma": 10.0}),
    "med": ("MED", "two", {}),
    **{
        kind: ("MultiTaskPSVR", "amount", PENALTIES | {"features": {"map": {"type": kind} | more}})
        for kind, more in [
            ("pca", {"components": 2}),
            ("gaussian", {"components": 9}),
            ("chi2", {}),
        ]
    },
}


def random_rows(rng, count, zone):
    seconds = rng.integers(0, 500 * 86400, count) + rng.random(count).round(6)
    day = pd.Timestamp("2023-01-01", tz=zone) + pd.to_timedelta(seconds, "s").as_unit("us")
    rows = pd.DataFrame(
        {
            "shop": rng.choice(SHOPS, count),
            "region": rng.choice([1, 2, 3, -4, 2**60 + 1], count),
            "price": rng.lognormal(size=count).round(2),
            "size": rng.integers(0, 9, count),
            ODD: rng.random(count).astype(np.float32).astype(float),
            "promo": rng.random(count) < 0.4,
            "colour": rng.choice(COLOURS, count),
            "day": day,
            "item": rng.integers(45, size=count).astype(str),
        }
    )
    for name in rng.choice(["price", "colour", "item"], 2, replace=False):
        rows[name] = rows[name].mask(rng.random(count) < 0.1)
    return rows


def awkward_rows(rng, zone):
    rows = random_rows(rng, 120, zone)
    changes = {
        "shop": ["new", " Cafe\u0301\u00a0 au\tlait ", "o'brien", "a\\:b"],
        "region": [99, 2**60],
        "price": [np.nan, 0.0, 1e4, 1e-9],
        ODD: [np.nan, 30.0],
        "colour": [
            None,
            "",
            "null",
            "new",
            "2.50",
            "TRUE",
            "1",
            "1.100",
            "e\u0301",
            "2024-03-01 00:00:00",
        ],
        "day": [
            pd.NaT,
            pd.Timestamp("1965-06-01 12:00", tz=zone),
            pd.Timestamp("2040-02-29", tz=zone),
        ],
        "item": [None, "new", "3.0", " 4"],
    }
    for name, values in changes.items():
        for value in values:
            rows.loc[rng.integers(len(rows), size=3), name] = value
    return rows


@cache
def fitted(name):
    (kind, target, parameters), seed = MODELS[name], list(MODELS).index(name)
    rng, zone = np.random.default_rng(seed), [None, "America/New_York", "+05:30"][seed % 3]
    rows = random_rows(rng, 400, zone)
    shop = rng.normal(size=len(SHOPS))[pd.factorize(rows.shop)[0]]
    signal = (
        shop * np.sin(rows.price.fillna(1))
        + rows.region % 3 / 2
        - rows[ODD] * rows.price.fillna(0) / 3
    )
    signal += (rows.colour == "red") * shop + rows.item.fillna("0").astype(int) % 2 - 1
    noisy = signal + rng.normal(size=len(rows)) / 2
    targets = pd.DataFrame(
        {"amount": noisy, "count": rng.poisson(np.exp(signal)), "two": noisy > 0}
    )
    targets = targets.assign(
        other=shop > 0, three=np.array(["a'b", "c", "d e"])[np.digitize(noisy, [-0.5, 0.5])]
    )
    if not kind.endswith(("MultiTaskRegressor", "MultiTaskClassifier")):
        rows = rows.drop(columns="item")
    if "region" not in [*parameters.get("groups", ()), parameters.get("task_column")]:
        rows = rows.drop(columns="region")
    estimator = getattr(mtl_dask, kind)(**{"task_column": "shop"} | parameters)
    with warnings.catch_warnings(action="ignore"):
        return estimator.fit(rows, targets[target]), awkward_rows(rng, zone)


def results(scorer, rows, like):
    with warnings.catch_warnings(action="ignore"):
        methods = ("predict", "predict_proba", "decision_function")
        return {name: getattr(scorer, name)(rows) for name in methods if hasattr(like, name)}


def assert_same(found, expected):
    found = np.asarray(found).reshape(expected.shape)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found.astype(float), expected, rtol=1e-9, atol=1e-9)
    else:
        assert found.tolist() == expected.tolist()


def assert_scorer_agrees(estimator, rows, folder):
    estimator.save(folder)
    scorer, records = Scorer.load(folder), rows.to_dict("records")
    for method, expected in results(estimator, rows, estimator).items():
        score = getattr(scorer, method)
        assert_same([score(record) for record in records], expected)
        assert_same(score(records), expected)
        assert_same(score(dict(rows.items())), expected)


def assert_query_agrees(estimator, rows, folder, warehouse):
    found = warehouse.run(exported(estimator, warehouse.dialect, folder), rows)
    expected = results(estimator, rows, estimator)
    assert list(found)[: rows.shape[1]] == list(rows)
    assert_same(found.filter(regex="^prediction"), expected["predict"])
    if "predict_proba" in expected:
        assert_same(found.filter(regex="^probability"), expected["predict_proba"])
    elif "decision_function" in expected:
        assert_same(found.filter(regex="^score"), expected["decision_function"])


@cache
def with_lattice():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.integers(0, [5, 12, 12], (3000, 3)), columns=["task", "a", "b"])
    y = rng.normal(size=(12, 12))[rows.a, rows.b] + rng.normal(size=len(rows)) / 5
    estimator = mtl_dask.MultiTaskRegressor("task", slopes=False, task_curves=False)
    assert estimator.fit(rows / [1, 1, 4], y).model_.basis.lattices
    values = np.random.default_rng(1).integers(-1, [6, 14, 14], (60, 3))
    return estimator, pd.DataFrame(values / [1, 1, 4], columns=["task", "a", "b"])


@cache
def with_logs_and_bounds():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"task": rng.integers(0, 30, 3000), "size": rng.lognormal(0, 1.5, 3000)})
    rows = rows.assign(age=rng.normal(size=len(rows)), base=rng.normal(size=len(rows)))
    slope = rng.normal(0.3, 0.3, 30)[rows.task]
    y = rng.poisson(rows["size"] * np.exp(slope * rows.age + rows.base))
    estimator = mtl_dask.MultiTaskRegressor("task", family="poisson", features={"offset": "base"})
    assert "log(size)" in set(estimator.fit(rows, y).variances_.column)
    far_out = {"size": [0, -5, 1e9, np.nan], "age": [9999, -9999, 8], "task": [77]}
    rows = rows[:60].copy()
    for name, values in (far_out | {"base": [-np.inf]}).items():
        rows.loc[rng.choice(60, 3 * len(values), replace=False), name] = values * 3
    return estimator, rows


@cache
def with_closures():
    rng, days = np.random.default_rng(0), pd.date_range("2024-01-01", periods=100, unit="us")
    rows = pd.MultiIndex.from_product([range(9), days], names=["task", "day"]).to_frame(index=False)
    is_open = (rows.task > 2) | (rows.day < days[30 + 20 * rows.task.clip(upper=2)])
    past = rows.day < days[80]
    estimator = mtl_dask.MultiTaskRegressor("task", family="poisson", time_column="day")
    estimator.fit(
        rows[past & (rows.task < 8)], (rng.poisson(50, 900) * is_open)[past & (rows.task < 8)]
    )
    assert estimator.model_.closures
    return estimator, rows[::7].reset_index(drop=True)


def of_format_1(name):
    fixtures = ROOT / "tests/fixtures/format-1"
    estimator, rows = mtl_dask.load(fixtures / name), pd.read_csv(fixtures / "rows.csv")
    return estimator, rows.astype(dict.fromkeys(estimator.model_.schema.dates, "datetime64[us]"))


#: Each gives an estimator, and rows to score.
CASES = {name: partial(fitted, name) for name in MODELS} | {"lattice": with_lattice}
CASES |= {"logs and bounds": with_logs_and_bounds, "closures": with_closures}
CASES |= {
    f"format 1 {name}": partial(of_format_1, name)
    for name in ("regressor", "classifier", "dirty", "workdir")
}


@pytest.mark.parametrize("name", CASES)
def test_the_scorer_agrees(name, tmp_path):
    assert_scorer_agrees(*CASES[name](), tmp_path)


@pytest.mark.parametrize("name", CASES)
def test_the_query_agrees(name, warehouse, tmp_path):
    assert_query_agrees(*CASES[name](), tmp_path, warehouse)


def test_classes_share_their_joins_and_no_key_is_a_float(tmp_path):
    estimator, rows = fitted("drift by a number")
    export = exported(estimator, "databricks", tmp_path)
    joins = re.findall(r"LEFT JOIN \w+ AS t\d+ ON t\d+\.(.*)", (export / "score.sql").read_text())
    tables = tables_of(export, rows)
    del tables["input"]
    assert len(joins) == len(set(joins)) == len(tables)
    assert {str(table.schema[0].type) for table in tables.values()} == {"int64", "string"}


def test_snowflakes_query_parses_as_one_select_over_the_exported_tables(tmp_path):
    export = exported(fitted("poisson")[0], "snowflake", tmp_path)
    (query,) = sqlglot.parse((export / "score.sql").read_text("utf-8"), "snowflake")
    stages = {stage.alias for stage in query.ctes}
    tables = {table.name for table in query.find_all(sqlglot.exp.Table)} - stages
    assert tables == {"input", *(path.stem for path in export.glob("*.parquet"))}
    assert ODD in {column.name for column in query.find_all(sqlglot.exp.Column)}
