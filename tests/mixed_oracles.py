"""Mixed models as one dense regression, with a column for every coefficient."""

import numpy as np
import pandas as pd

#: No term is chosen: those that a test wants, it names.
NAMED = {"slopes": False, "curves": False, "task_curves": False, "interactions": False}


def grouped_rows(seed=0, rows=600):
    """Stores in regions in countries, crossed with items in brands, and with days."""
    rng = np.random.default_rng(seed)
    store, item = rng.integers(0, 40, rows), np.minimum(rng.zipf(1.3, rows), 45)
    X = pd.DataFrame({"store": store, "region": store % 8, "country": store % 2})
    X["item"], X["brand"] = [f"i{each}" for each in item], item % 5
    X["day"], X["a"], X["b"] = rng.integers(0, 7, rows), rng.normal(3, 2, rows), rng.random(rows)
    effects = rng.normal(size=(6, 50))
    eta = effects[0, store] + effects[1, store % 8] + effects[2, item] + effects[3, X.day]
    eta += (0.5 + 0.3 * effects[4, store] + 0.2 * effects[5, item]) * (X.a - 3) - X.b
    return X, eta.to_numpy(), rng


def expanded_design(X, features, variances, centre, like=None):
    """The columns, and the prior precision of each: none on the intercept and the shared slopes."""
    values = {name: X[name].to_numpy() - centre[name] for name in features}
    values["(intercept)"] = np.ones(len(X))
    blocks, precision = [np.column_stack(list(values.values()))], [np.zeros(len(values))]
    for group, sds in variances.items():
        if group != "(noise)":
            levels = np.unique((X if like is None else like)[group])
            for name, sd in (sds if isinstance(sds, dict) else {"(intercept)": sds}).items():
                blocks.append((X[group].to_numpy()[:, None] == levels) * values[name][:, None])
                precision.append(np.full(len(levels), sd**-2.0))
    return np.hstack(blocks), np.concatenate(precision)


def dense_predictions(X, y, new, features, variances, weight=None):
    weight = np.ones(len(X)) if weight is None else weight
    centre = {name: np.average(X[name], weights=weight) for name in features}
    Z, precision = expanded_design(X, features, variances, centre)
    system = (Z.T * weight) @ Z + np.diag(precision * variances["(noise)"] ** 2)
    coefficients = np.linalg.solve(system, Z.T @ (weight * y))
    return expanded_design(new, features, variances, centre, X)[0] @ coefficients


def slopes_of(variances):
    return {
        group: [name for name in sds if name != "(intercept)"]
        for group, sds in variances.items()
        if isinstance(sds, dict)
    }


def learned_sds(model):
    table = model.variances_
    return dict(zip(zip(table.group, table.column, strict=True), table.sd, strict=True))
