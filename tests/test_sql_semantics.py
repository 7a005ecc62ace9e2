"""Each database gives Python's answer where databases are known to disagree."""

from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sqlglot
from sqlglot.optimizer.qualify import qualify

from mtl_dask import MultiTaskPSVC, MultiTaskPSVR
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.formula.arrays import Evaluation, Texts
from mtl_dask.formula.graph import Formula
from mtl_dask.formula.operations import OPERATIONS
from mtl_dask.formula.sql import Query
from tests.warehouses import exported, tables_of

A, B, S, T = ("number", "a"), ("number", "b"), ("verbatim", "s"), ("verbatim", "t")
NUMBERS = [None, 0.0, -1.0, 0.25, 3.0, -2.75, 800.0, -800.0, 1e20]
TEXTS = [None, "", "a", "a:b\\", "TRUE", "7.0", "2.50", "2024-03-01 00:00:00", "$1"]
#: The days around some new years, whose weeks may belong to the other year.
DAYS = [None, -1.0, 0.0, 18627.0, 18630.0, 19782.0, 20087.0, 20088.0, -25567.0]


def operation_examples(step):
    a, b, s, t, days = map(step, (A, B, S, T, ("number", "days")))
    less, negative = ("<", a, b), ("<", b, 0.0)
    arguments = {
        **dict.fromkeys(["+", "-", "*", "/", "power", "least", "greatest", "=", "<"], (a, b)),
        **dict.fromkeys(["ln", "log10", "exp", "sqrt", "sin", "cos", "abs", "sign"], (a,)),
        **dict.fromkeys(["floor", "fraction", "nearest", "is_gap"], (a,)),
        **dict.fromkeys(["year", "month", "day", "week", "dayofyear"], (days,)),
        **dict.fromkeys(["same_text", "concat", "combination"], (s, t)),
        **dict.fromkeys(["is_no_text", "spelling", "value_spelling"], (s,)),
        **dict.fromkeys(["gap", "no_text"], ()),
        **dict.fromkeys(["not", "indicator"], (less,)),
        "is_finite": (("coalesce", a, 0.0),),
        "clip": (a, -1.5, 2.0),
        "ramp": (a, -1.0, 0.5, 0.25, 0.125),
        "and": (less, negative),
        "case": (less, a, b),
        "coalesce": (a, b),
        "number_label": (days,),
    }
    return {name: (name, *own) for name, own in arguments.items()}


def test_each_operation_gives_what_numpy_does_or_null(warehouse, tmp_path):
    formula = Formula()
    examples = operation_examples(formula.step)
    assert OPERATIONS.keys() - examples.keys() == {"time_label"}
    first, second = np.array(list(product(range(len(NUMBERS)), repeat=2))).T
    numbers, texts = np.array(NUMBERS, float), np.array(TEXTS, object)
    columns = {"a": numbers[first], "b": numbers[second], "s": texts[first], "t": texts[second]}
    columns["days"] = np.array(DAYS, float)[first]
    outputs = {f"result{number}": each for number, each in enumerate(examples.values())}
    query = Query(formula, outputs, warehouse.dialect, "unused", {})
    (tmp_path / "score.sql").write_text(query.text, "utf-8")
    found = warehouse.run(tmp_path, pd.DataFrame(columns))
    evaluate = Evaluation(columns.get, len(first), formula=formula)
    for name, expression in outputs.items():
        expected = evaluate(expression)
        values = [None if pd.isna(value) else value for value in found[name]]
        if isinstance(expected, Texts):
            assert values == [expected.values[code] for code in expected.codes], expression[0]
        else:
            expected = np.where(np.isfinite(expected), expected, np.nan)
            np.testing.assert_allclose(
                np.array(values, float), expected, rtol=1e-12, atol=1e-200, err_msg=expression[0]
            )


def fit(X, y, task="shop", **features):
    return MultiTaskPSVR(task, nu=100.0, lam=1.0, features=features).fit(X, y)


def scores(warehouse, model, rows, folder):
    found = warehouse.run(exported(model, warehouse.dialect, folder), rows)
    return found.prediction.astype(float).to_numpy()


def test_a_row_that_python_refuses_gets_null_and_a_gap_does_not(warehouse, tmp_path):
    derive = {
        "log_a": "ln(a)",
        "ratio": "coalesce(a / b, 0)",
        "root": "case when a > 2 then sqrt(b) else 0 end",
        "most": "greatest(b, 0)",
    }
    X = pd.DataFrame(np.random.default_rng(0).uniform(1, 4, (50, 2)), columns=["a", "b"])
    model = fit(X.assign(shop=1), np.log(X.a) + X.b, derive=derive, drop=["a", "b"])
    values = [np.nan, 0.0, -1.0, 1.0, 3.0]
    rows = pd.DataFrame(product(values, values), columns=["a", "b"]).assign(shop=1)

    def in_python(row):
        try:
            return model.predict(rows.loc[[row]])[0]
        except DataError:
            return np.nan

    expected = np.array([in_python(row) for row in rows.index])
    assert np.isfinite(expected).sum() == 12
    np.testing.assert_allclose(scores(warehouse, model, rows, tmp_path), expected, atol=1e-9)


def test_floats_that_databases_write_with_an_exponent_match_their_labels(warehouse, tmp_path):
    ids = np.array([7, 9_999_999, 10_000_001, -40_123_456, 10**15, 2**52 + 1, 20_000_000, 0])
    doses = np.array([-2.5, 0.0005, 0.00005, 1.5e-7, 12_345_678.25, 1e-12, 3.0, np.nan])
    codes = ["1.0E7", "10000000", "1e+15", "5.0E-4", "0.0005", "a", "b", "c"]
    rng = np.random.default_rng(0)
    picks = rng.integers(len(ids), size=(4, 200))
    X = pd.DataFrame({"shop": ids[picks[0]], "dose": doses[picks[1]]})
    X = X.assign(code=np.array(codes)[picks[2]], barcode=ids[picks[3]].clip(max=10**9) * 100 + 7)
    derive = {"maker": "floor(barcode / 100)"}
    features = {"derive": derive, "categorical": ["dose", "maker"], "drop": ["barcode"]}
    model = fit(X, picks.sum(axis=0), **features)
    rows = X.astype({"shop": float})
    found = scores(warehouse, model, rows, tmp_path)
    np.testing.assert_allclose(found, model.predict(rows), atol=1e-9)


def test_a_float_task_that_is_nan_is_missing(warehouse, tmp_path):
    model = fit(pd.DataFrame({"shop": [1, 1, 2, 2], "x": [0, 1, 0, 1]}), [0, 1, 2, 3])
    rows = pa.table({"shop": [1.0, np.nan], "x": [0.0, 0.0]})
    assert np.isnan(scores(warehouse, model, rows, tmp_path)).tolist() == [False, True]


@pytest.mark.parametrize("zone", [None, "UTC", "Europe/London"])
def test_hours_are_right_around_the_changes_of_any_clock(warehouse, zone, tmp_path):
    changes = ["2024-03-10", "2024-03-31", "2024-10-27", "2024-11-03"]
    hours = [pd.date_range(f"{day} 00:30", periods=9, freq="h", tz=zone) for day in changes]
    X = pd.DataFrame({"shop": 1, "time": hours[0].append(hours[1:])})
    model = fit(X, X.time.dt.hour, derive={"hour": "hour(time)"}, drop=["time"])
    np.testing.assert_allclose(scores(warehouse, model, X, tmp_path), X.time.dt.hour, atol=0.1)


CLASSES = ["St. Louis", "n/a (other)", "it's $1\\"]


def classifier(classes=CLASSES, **features):
    X = pd.DataFrame({"shop": list("ab") * 30, "price (net)": np.arange(60.0)})
    model = MultiTaskPSVC("shop", nu=100.0, lam=1.0, features=features)
    return model.fit(X, np.repeat(classes, 20)), X


def test_users_text_stays_text(warehouse, tmp_path):
    variable = "case when shop = 'a' then '${spark.master}' else 'b' end"
    model, X = classifier(derive={"kind": variable})
    found = warehouse.run(exported(model, warehouse.dialect, tmp_path), X)
    assert found.prediction.tolist() == model.predict(X).tolist()
    np.testing.assert_allclose(
        found.filter(regex="^probability"), model.predict_proba(X), atol=1e-9
    )


@pytest.mark.parametrize(
    ("dialect", "classes", "message"),
    [
        ("bigquery", ["a.b", "a/b", "c"], "'probability_a.b' and 'probability_a/b' as different"),
        ("databricks", ["${a}", "b", "c"], r"the name 'probability_\$\{a\}'"),
    ],
)
def test_names_that_a_database_would_change_are_refused(dialect, classes, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        exported(classifier(classes)[0], dialect, tmp_path)


def test_bigquerys_names_have_only_the_characters_that_it_allows(tmp_path):
    text = (exported(classifier()[0], "bigquery", tmp_path) / "score.sql").read_text("utf-8")
    names = sqlglot.parse_one(text, "bigquery").find_all(sqlglot.exp.Identifier)
    assert {name.name for name in names if name.quoted} == {
        *("shop", "price _net_", "prediction", "new_task", "probability_St_ Louis"),
        *("probability_n_a _other_", "probability_it's _1_"),
    }


@pytest.mark.parametrize("loaded_as", ['"{}"', "{}"])
def test_snowflake_finds_the_exported_tables_with_or_without_quotes(loaded_as, tmp_path):
    model, X = classifier()
    export = exported(model, "snowflake", tmp_path)
    schema = {
        loaded_as.format(name): {loaded_as.format(each): "double" for each in table.column_names}
        for name, table in tables_of(export, X).items()
        if name != "input"
    }
    schema["input"] = {f'"{name}"': "double" for name in X}
    query = sqlglot.parse_one((export / "score.sql").read_text("utf-8"), "snowflake")
    resolved = qualify(query, dialect="snowflake", schema=schema)
    assert resolved.named_selects[:3] == [*X, "prediction"]
    tables = {table.name for table in resolved.find_all(sqlglot.exp.Table)}
    assert {path.stem for path in export.glob("*.parquet")} < tables
