"""What a mixed model shows of itself: its tables, contributions, new levels and report."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit, softmax
from typer.testing import CliRunner

from mtl_dask import MultiTaskClassifier, MultiTaskRegressor, evaluate, load
from mtl_dask.cli.app import app
from mtl_dask.errors import DataError, NewLevelWarning, SettingsError
from mtl_dask.report import render_report

TERMS = {"slopes": {"store": ["x"], "region": ["x"]}, "curves": ["x"], "interactions": False}
SDS = {"store": 0.5, "region": 0.8, "day": 0.3}


@pytest.fixture(scope="module")
def rows():
    """Stores lie in regions, and days cross both."""
    rng = np.random.default_rng(0)
    store, x = rng.integers(60, size=3000), rng.uniform(-2, 2, 3000)
    X = pd.DataFrame({"store": store, "region": store % 15, "day": rng.integers(20, size=3000)})
    eta = np.abs(x) / 2 + 0.2 * x * (rng.normal(size=60)[store] + rng.normal(size=15)[store % 15])
    for name, sd in SDS.items():
        draws = rng.normal(size=X[name].nunique())
        eta += sd * (draws / draws.std())[X[name]]
    return X.assign(x=x), eta, eta + 0.4 * rng.normal(size=3000)


def regressor(family="gaussian", **settings):
    settings = {"task_curves": False} | TERMS | settings
    return MultiTaskRegressor("store", ["region", "day"], family=family, **settings)


@pytest.fixture(scope="module")
def model(rows):
    return regressor(task_curves=["x"]).fit(rows[0], rows[2])


@pytest.mark.filterwarnings("ignore:.*not seen in fit")
@pytest.mark.parametrize(
    "family",
    ["gaussian", "poisson", "negative_binomial", "tweedie", "gamma", "binomial", "multinomial"],
)
def test_variances_are_found_and_contributions_add_up_to_the_link(rows, family, tmp_path):
    (X, eta, noisy), rng = rows, np.random.default_rng(1)
    asked = pd.concat([X[:50], X[:5].assign(store=99), X[:5].assign(day=99, x=50.0)])
    if family in ("binomial", "multinomial"):
        edges = [0.5] if family == "binomial" else [-0.5, 1.5]
        model = MultiTaskClassifier("store", ["region", "day"], task_curves=False, **TERMS)
        model.fit(X, np.digitize(eta + rng.logistic(size=len(X)), edges))
        parts, probability = model.contributions(asked), model.predict_proba(asked)
        if family == "multinomial":
            sums = parts.to_numpy().reshape(len(asked), 3, -1).sum(axis=2)
            np.testing.assert_allclose(softmax(sums, axis=1), probability)
            assert set(model.variances_["class"]) == {0, 1, 2}
            model.save(tmp_path)
            np.testing.assert_array_equal(load(tmp_path).predict_proba(asked), probability)
            return
        link = logit(probability[:, 1])
    else:
        mean = np.exp(eta)
        y = {"gaussian": noisy, "gamma": rng.gamma(4, mean / 4)}.get(family, rng.poisson(mean))
        model = regressor(family).fit(X, y)
        parts, link = model.contributions(asked), model.predict(asked)
        link = link if family == "gaussian" else np.log(link)
    np.testing.assert_allclose(parts.sum(axis=1), link, atol=1e-9)
    assert (parts["store"][50:55] == 0).all()
    assert (parts["day"][55:] == 0).all()
    found = model.variances_.query("column == '(intercept)'").set_index("group")["sd"]
    assert found.to_dict() == pytest.approx(SDS, rel=0.35)


def test_the_tables_rebuild_the_predictions(rows, model):
    X, table = rows[0], model.coefficient_table()
    linear = table[table["knot"].isna()].pivot(
        index="task", columns="feature", values="coefficient"
    )
    np.testing.assert_allclose(linear[["x", "(intercept)"]], np.c_[model.coef_, model.intercept_])
    parts = table[["shared", "inherited", "deviation"]].sum(axis=1)
    np.testing.assert_allclose(parts, table["coefficient"])
    assert table["coefficient_se"].isna().equals(table["knot"].notna())

    days = model.coefficient_table(group="day").query("feature == '(intercept)'")
    for store in (0, 17):
        own, curve = X[X["store"] == store], table.query("task == @store and feature == 'curve(x)'")
        rebuilt = (
            linear.loc[store, "(intercept)"]
            + linear.loc[store, "x"] * own["x"]
            + np.interp(own["x"], curve["knot"], curve["coefficient"])
            + days["deviation"].to_numpy()[own["day"]]
        )
        np.testing.assert_allclose(rebuilt, model.predict(own))
    region = model.coefficient_table([2], group="region")
    np.testing.assert_allclose(region["deviation"], table.query("task == 17")["inherited"])
    with pytest.raises(SettingsError, match="no group 'week'; its groups are"):
        model.coefficient_table(group="week")
    with pytest.raises(DataError, match="no level '99'"):
        model.coefficient_table([99], group="day")


def test_new_levels_are_flagged_and_named(rows, model):
    X = rows[0][10:20].assign(day=[0, 1, 2, *range(31, 38)])
    flags = model.new_levels(X)
    assert flags.sum().to_dict() == {"store": 0, "region": 0, "day": 7}
    assert flags.index.equals(X.index)
    message = "7 row.* 'day' .* a zero effect for it: '31', '32', '33', '34', '35' and others"
    with pytest.warns(NewLevelWarning, match=message):
        model.predict(X)


def test_explain_says_where_the_variation_lies(model, tmp_path):
    model.save(saved := str(tmp_path / "model"))
    text = CliRunner().invoke(app, ["explain", saved]).output
    places = ["levels of region", "levels of store", "in the noise", "levels of day"]
    assert sorted(places, key=text.index) == places
    assert "Standard errors are approximate" in text
    out = str(tmp_path / "regions.parquet")
    CliRunner().invoke(app, ["explain", saved, "--group", "region", "--out", out])
    expected = model.coefficient_table(group="region")
    pd.testing.assert_frame_equal(pd.read_parquet(out), expected, check_dtype=False)


def test_the_report_follows_the_family_and_draws_the_curves(rows):
    X, y = rows[0].rename(columns={"x": "<x>"}), np.random.default_rng(2).poisson(np.exp(rows[1]))
    model = regressor("poisson", slopes=False, curves=["<x>"]).fit(X, y)
    page = render_report("sales", model.model_, {"multi-task": evaluate(model, X, y)})
    for words in ("By Deviance", "Where the variation lies", "Effect of &lt;x&gt;", "log link"):
        assert words in page
    assert "Tuning" not in page
