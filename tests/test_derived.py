"""Derived columns, against DuckDB's reading of the same SQL and against columns made beforehand."""

import duckdb
import numpy as np
import pandas as pd
import pytest

from mtl_dask import Dataset, MultiTaskPSVR, MultiTaskSearchCV, evaluate, load
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.estimators.inputs import as_source
from mtl_dask.features import FeatureSettings
from mtl_dask.pipeline.gate.sample import Sample
from mtl_dask.serving import Scorer

rng = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "shop": rng.integers(5, size=200),
        "price": rng.lognormal(size=200).round(2) + 0.01,
        "change": pd.Series(rng.integers(-9, 9, 200) / 2).mask(rng.random(200) < 0.1),
        "colour": pd.Series(rng.choice(["red", "it's", "blue"], 200)).mask(rng.random(200) < 0.1),
        "on sale": rng.random(200) < 0.5,
        "day": pd.Timestamp("1969-06-01") + pd.to_timedelta(rng.integers(10**8, size=200), "s"),
    }
)
Y = np.log(ROWS.price) * ROWS.shop + rng.normal(size=200)


def psvr(task="shop", **features):
    return MultiTaskPSVR(task, nu=1.0, lam=1.0, features=features)


@pytest.mark.parametrize(
    "text",
    [
        "-price + 2 * change - 1 / price + shop",
        "ln(price) + log10(price) + log2(price) + log(3, price) + exp(change) + sqrt(price)",
        "power(price, change) + price ^ 2 + sin(price) * cos(pi() * price)",
        "abs(change) + sign(change) + floor(change) + ceil(change) + round(change) + change % 2",
        "round(price * pi(), 1)",
        "least(price, change, 1) + greatest(change, 0)",
        "coalesce(nullif(change, 1), price)",
        "case when change > 0 then ln(change) when change <= -2 then 1 / change end",
        "case colour when 'red' then 1 when 'it''s' then 2 else change end",
        "case when price >= 1 then colour else 'cheap' end",
        "coalesce(colour, 'none')",
        'change < 0 or not "on sale"',
        "change <> 1 and colour != 'red'",
        "change between -1 and price",
        "colour not in ('red', 'blue') or shop in (1, 2)",
        "change is null or colour is not null and false",
        "cast(price > 1 as double)",
        "year(day) + quarter(day) / 10 + month(day) * 1e4 + day(day) * 1e6",
        "week(day) + 100 * dayofyear(day) + dayofweek(day) / 10 + isodow(day) / 100",
        "hour(day) + date_part('minute', day) / 100 + extract(dow from day) * 100",
        "day >= '1971-01-01'",
        "cast(day as date) - date '1970-03-01'",
    ],
)
def test_an_expression_means_what_it_does_in_duckdb(text):
    source = as_source(ROWS, Y, None, "shop", FeatureSettings(derive={"new": text}))
    (block,) = source.blocks()
    with duckdb.connect() as database:
        expected = database.from_df(ROWS).select(text).df().iloc[:, 0]
    if "new" in block.columns:
        assert pd.Series(block.columns["new"]).astype(object).fillna("").tolist() == [
            *expected.fillna("")
        ]
    else:
        np.testing.assert_allclose(block.X[:, -1], expected.astype(float), rtol=1e-13, atol=1e-13)


def test_derived_features_weights_offsets_and_tasks_are_as_if_given(tmp_path):
    derive = {"log": "ln(price)", "w": "1 + shop", "base": "log / 2", "half": "shop % 2"}
    made = ROWS.assign(log=np.log(ROWS.price), w=1.0 + ROWS.shop, half=ROWS.shop % 2)
    made = made.assign(base=made.log / 2)
    roles = {"weight": "w", "offset": "base", "drop": ["price", "shop"]}
    expected = psvr("half", **roles).fit(made, Y)
    psvr("half", derive=derive, **roles).fit(ROWS, Y).save(tmp_path / "model")
    model, scorer = load(tmp_path / "model"), Scorer.load(tmp_path / "model")
    np.testing.assert_allclose(model.predict(ROWS), expected.predict(made))
    np.testing.assert_allclose(scorer.predict(dict(ROWS.items())), expected.predict(made))
    assert evaluate(model, ROWS, Y).overall == pytest.approx(evaluate(expected, made, Y).overall)

    ROWS.assign(y=Y).to_csv(tmp_path / "rows.csv", index=False)
    files = Dataset.from_files(tmp_path / "rows.csv", target="y")
    np.testing.assert_allclose(model.predict(files), expected.predict(made))
    again = psvr("half", derive=derive, **roles).fit(files)
    np.testing.assert_allclose(again.predict(ROWS), expected.predict(made))


def test_two_models_each_derive_their_own_column_of_one_name():
    texts = ("ln(price)", "price * price")
    models = {text: psvr(derive={"new": text}).fit(ROWS, Y) for text in texts}
    together = evaluate(models, ROWS, Y)
    for text, model in models.items():
        assert together[text].overall == pytest.approx(evaluate(model, ROWS, Y).overall)


@pytest.mark.parametrize("split", [{}, {"time_column": "day"}])
def test_a_search_derives_and_combines(split):
    model = psvr(["shop", "on sale"], derive={"log": "ln(price)"}, drop=["price"])
    search = MultiTaskSearchCV(model, {"nu": [0.1, 10.0]}, cv=2, **split).fit(ROWS, Y)
    assert len(search.best_estimator_.tasks_) == 10
    assert search.score(ROWS, Y) > 0.7


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ln(price - price)", r"'new' needs ln\(0\), which is not finite, in row 0"),
        ("1 / (shop - 2)", rf"'new' needs 1 / 0, .* in row {(ROWS.shop == 2).argmax()}"),
        ("colour * 2", "column 'colour' holds '.*', not a number, in row"),
        ("ln(prise)", "derive: the data has no column 'prise': did you mean 'price'"),
        ("new + 1", "not derived before it"),
        ("log(price)", "use ln or log10"),
        ("price +", "is not one SQL expression"),
        ("price; drop table input", "is not one SQL expression"),
        ("price from input", "is not one SQL expression"),
        ("", "is not one SQL expression"),
        ("(select 1)", "is not among the functions"),
        ("read_text('notes.txt')", "is not among the functions"),
        ("sum(price)", "is not among the functions"),
        ("day + 1", "a date where a number is needed"),
        ("day", "must give a number"),
        ("day > 'soon'", "'soon', not a date"),
        ("1+" * 200 + "1", "nested"),
        ("(" * 3000 + "1" + ")" * 3000, "is not one SQL expression"),
        ("price" + " " * 10_000, "10,000 characters"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_expression_is_named(text, message):
    with pytest.raises((SettingsError, DataError), match=message):
        psvr(derive={"new": text}).fit(ROWS, Y)


def test_names_that_would_mislead_are_refused(tmp_path):
    with pytest.raises(SettingsError, match="has a column of that name"):
        psvr(derive={"price": "ln(price)"}).fit(ROWS, Y)
    ROWS.assign(y=Y).to_parquet(tmp_path / "rows.parquet")
    with pytest.raises(SettingsError, match="cannot use the target"):
        psvr(derive={"new": "y"}).fit(Dataset.from_files(tmp_path / "rows.parquet", target="y"))


def test_expressions_that_double_each_other_meet_a_limit():
    derive = {"a0": "price"} | {f"a{n + 1}": f"a{n} + a{n}" for n in range(50)}
    with pytest.raises(SettingsError, match="5,000 operations"):
        psvr(derive=derive).fit(ROWS, Y)


def test_the_gate_gives_each_model_its_own_derived_columns():
    texts = ("ln(price)", "price * 100")
    models = [psvr(derive={"new": text}, drop=["price"]).fit(ROWS, Y) for text in texts]
    sample = Sample.read(models[0].training_rows(ROWS, Y, None)[0])
    for model in models:
        scores, _ = model.model_.score(sample.conformed(model.model_.schema).rows)
        np.testing.assert_allclose(scores[:, 0], model.predict(ROWS))
