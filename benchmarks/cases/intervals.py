"""How often the intervals of grocery sales hold the units that were sold."""

import numpy as np
import pandas as pd

from benchmarks.coverage import covered
from benchmarks.harness import Comparison, case
from mtl_dask import MultiTaskRegressor
from mtl_dask.datasets import load_grocery

FEATURES = ["rel_price", "discount", "display", "mailer", "lag4"]
ORIGINS, HORIZON = (40, 44, 48), 4


def coverage_by_fifth(data, family, splits):
    """That of 90% intervals over all splits, by fifths of the products' mean training units."""
    X, y, found = data.X[["product_id", "category", *FEATURES]], data.y, []
    model = MultiTaskRegressor(
        "product_id",
        ["category"],
        family=family,
        slopes={"product_id": FEATURES, "category": FEATURES},
        curves=["rel_price", "discount", "lag4"],
        task_curves=False,
        interactions=False,
    )
    for train, test in splits:
        size = y[train].groupby(X["product_id"]).mean().rank(method="first")
        fifth = pd.qcut(size, 5, labels=False)[X["product_id"][test]]
        found.append(
            pd.Series(covered(model.fit(X[train], y[train]), X[test], y[test], 0.9), fifth)
        )
    return 100 * pd.concat(found).groupby(level=0).mean()


@case(slow=True)
def grocery_intervals(settings):
    data = load_grocery()
    week, held_out = data.X["week"], np.random.default_rng(0).random(len(data.y)) < 0.25
    forecasts = [(week <= last, week.between(last + 1, last + HORIZON)) for last in ORIGINS]
    for name, splits in {"random rows": [(~held_out, held_out)], "forecasts": forecasts}.items():
        for family in ("poisson", "negative_binomial"):
            fifths = coverage_by_fifth(data, family, splits)
            yield Comparison(
                f"90% intervals on grocery, {name}, {family}: the worst fifth's gap",
                "87 to 93%",
                (fifths - 90).abs().max(),
                3.0,
                within=1,
                unit="points",
                note=", ".join(f"{share:.1f}%" for share in fifths),
            )
