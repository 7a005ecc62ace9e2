"""How often the intervals of grocery forecasts hold the units that were sold."""

import warnings

import pandas as pd

from benchmarks.coverage import covered
from benchmarks.harness import Comparison, case
from mtl_dask import MultiTaskRegressor
from mtl_dask.datasets import load_grocery
from mtl_dask.errors import NewLevelWarning

FEATURES = ["rel_price", "discount", "display", "mailer", "lag4"]
ORIGINS, HORIZON = (40, 44, 48), 4


def coverage_by_fifth(data, family, groups):
    """That of 90% intervals, over all origins, by fifths of the products' mean units so far."""
    week, y, found = data.X["week"], data.y, []
    X = data.X.assign(period=(week - 1) // HORIZON)
    X = X[["product_id", "category", *["period"] * (len(groups) > 1), *FEATURES]]
    model = MultiTaskRegressor(
        "product_id",
        groups,
        family=family,
        slopes={"product_id": FEATURES, "category": FEATURES},
        curves=["rel_price", "discount", "lag4"],
        task_curves=False,
        interactions=False,
    )
    for origin in ORIGINS:
        past, next_weeks = week <= origin, week.between(origin + 1, origin + HORIZON)
        size = y[past].groupby(X["product_id"]).mean().rank(method="first")
        fifth = pd.qcut(size, 5, labels=False)[X["product_id"][next_weeks]]
        with warnings.catch_warnings(action="ignore", category=NewLevelWarning):
            inside = covered(model.fit(X[past], y[past]), X[next_weeks], y[next_weeks], 0.9)
        found.append(pd.Series(inside, fifth))
    return 100 * pd.concat(found).groupby(level=0).mean()


@case(slow=True)
def grocery_intervals(settings):
    data = load_grocery()
    forms = {"": [], ", a level for each product and four weeks": [["product_id", "period"]]}
    for family in ("poisson", "negative_binomial"):
        for name, further in forms.items():
            fifths = coverage_by_fifth(data, family, ["category", *further])
            yield Comparison(
                f"90% intervals of grocery forecasts, {family}{name}: the worst fifth's gap",
                "87 to 93%",
                (fifths - 90).abs().max(),
                3.0,
                within=1,
                unit="points",
                note=", ".join(f"{share:.1f}%" for share in fifths),
            )
