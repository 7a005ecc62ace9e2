"""Forecasts of weekly grocery sales from three origins, beside LightGBM."""

import time

import numpy as np
import pandas as pd
from sklearn.metrics import mean_poisson_deviance, root_mean_squared_error

from benchmarks.coverage import covered
from benchmarks.harness import Comparison, case
from mtl_dask import MultiTaskRegressor
from mtl_dask.datasets import load_grocery

FEATURES = ["rel_price", "discount", "display", "mailer", "lag4"]
COLUMNS = ["product_id", "category", "date", *FEATURES]
ORIGINS, HORIZON = (40, 44, 48), 4


def estimator():
    return MultiTaskRegressor("product_id", ["category"], family="poisson", time_column="date")


def lightgbm(X, y, train, test):
    """Poisson, with the log of each product's mean as its offset."""
    from lightgbm import LGBMRegressor

    offset = np.log(X["product_id"].map(y[train].groupby(X["product_id"]).mean()) + 0.01)
    ids = dict.fromkeys(["product_id", "category"], "category")
    X = X.drop(columns="date").astype(ids).assign(level=offset)
    model = LGBMRegressor(
        objective="poisson", n_estimators=150, learning_rate=0.08, num_leaves=63, verbose=-1
    ).fit(X[train], y[train], init_score=offset[train])
    return np.exp(model.predict(X[test], raw_score=True) + offset[test])


def covered_by_fifth(model, X, y, train, test):
    """Whether each 90% interval holds, indexed by the fifth of its product's mean sales."""
    size = y[train].groupby(X["product_id"]).mean().rank(method="first")
    fifth = pd.qcut(size, 5, labels=False)[X["product_id"][test]]
    return pd.Series(covered(model, X[test], y[test], 0.9), fifth)


def coverage(name, found):
    fifths = 100 * pd.concat(found).groupby(level=0).mean()
    work = f"90% intervals on grocery, {name}: the worst fifth's gap"
    note = ", ".join(f"{share:.1f}%" for share in fifths)
    return Comparison(
        work, "87 to 93%", (fifths - 90).abs().max(), 3.0, within=1, unit="points", note=note
    )


@case(slow=True)
def grocery_forecasts(settings):
    data = load_grocery()
    X, y, week = data.X[COLUMNS], data.y, data.X["week"]
    actual, ours, theirs, held, seconds = [], [], [], [], np.zeros(2)
    for last in ORIGINS:
        train, test = week <= last, week.between(last + 1, last + HORIZON)
        start = time.perf_counter()
        model = estimator().fit(X[train], y[train])
        middle = time.perf_counter()
        theirs.append(lightgbm(X, y, train, test))
        seconds += middle - start, time.perf_counter() - middle
        actual.append(y[test])
        ours.append(model.predict(X[test]))
        held.append(covered_by_fifth(model, X, y, train, test))
    for name, loss, goal in [
        ("Poisson deviance", mean_poisson_deviance, 2.30),
        ("RMSE", root_mean_squared_error, 4.80),
    ]:
        own, peer = (loss(np.concatenate(actual), np.concatenate(p)) for p in (ours, theirs))
        note = f"{own:.3f}; LightGBM {peer:.3f}"
        yield Comparison(f"Grocery forecasts, {name}", "the goal", own, goal, None, 1, "", note)
    yield Comparison("One such fit", "LightGBM, not tuned", *seconds / len(ORIGINS))
    yield coverage("forecasts", held)


@case(slow=True)
def grocery_intervals(settings):
    data = load_grocery()
    X, y, test = data.X[COLUMNS], data.y, np.random.default_rng(0).random(len(data.y)) < 0.25
    undated = X.drop(columns="date")
    for name, model, rows in [
        ("poisson with drift", estimator(), X),
        ("poisson", estimator().set_params(time_column=None), undated),
        (
            "negative_binomial",
            estimator().set_params(time_column=None, family="negative_binomial"),
            undated,
        ),
    ]:
        model.fit(rows[~test], y[~test])
        yield coverage(f"random rows, {name}", [covered_by_fifth(model, rows, y, ~test, test)])
