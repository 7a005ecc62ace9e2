"""Two synthetic tasks: the poster's figure

y = sign(x·θ) for standard normal x. Each task uses 10 of 100 features, with weights of ±1, and the
overlap is the share that both use. With unequal weights, the overlap is 0.7 and one task's weight
on each common feature is halved. The figures are the share of draws in which a bisection over the
penalty finds a fit with exactly the true features, or exactly the true weights' signs. That uses
the truth, alike for every method: it measures what a method can recover, not how to tune it.
"""

from functools import cache
from itertools import product

import numpy as np

from mtl_dask import DirtyClassifier

FEATURES, SUPPORT = 100, 10
SIZES = [300, 600, 100, 150, 200, 400, 900]
#: The common features, and the factor on the smaller of their two weights.
CASES = {"Overlap 0.9": (9, 1.0), "Overlap 0.3": (3, 1.0), "Unequal weights": (7, 0.5)}
#: λ_b and λ_s, as multiples of one penalty. Both parts are in use for ratios between 1 and 2.
METHODS = {"Dirty": (np.sqrt(2), 1), "Lasso": (np.inf, 1), "l1/l∞": (np.sqrt(2), np.inf)}
#: What of the weights must be right.
GOALS = {"Features": lambda coef: coef.any(axis=0), "Signs": np.sign}


def draw(rows, common, factor, seed):
    rng, coef = np.random.default_rng(seed), np.zeros((2, FEATURES))
    coef[0, :SUPPORT] = coef[1, SUPPORT - common : 2 * SUPPORT - common] = 1
    both = np.arange(SUPPORT - common, SUPPORT)
    coef[both % 2, both] = factor
    coef *= rng.choice([-1, 1], FEATURES)
    X = rng.standard_normal((rows, FEATURES))
    return X, X @ coef.T > 0, coef


def recoveries(X, y, truth, ratios):
    """For each goal, whether some penalty meets it."""
    model = DirtyClassifier(fit_intercept=False, standardize=False, tol=1e-4)

    @cache
    def fit(position):
        lambda_b, lambda_s = np.exp(position) * np.array(ratios)
        return model.set_params(lambda_b=lambda_b, lambda_s=lambda_s).fit(X, y).coef_

    def meets(goal):
        low, high, wanted = np.log(0.01), np.log(0.25), goal(truth)
        for _ in range(7):
            middle = (low + high) / 2
            found = goal(fit(middle))
            wrong = found != wanted
            extra, missing = found[wrong].any(), wanted[wrong].any()
            if extra == missing:
                # Right, or wrong both ways, which neither a larger nor a smaller penalty mends.
                return not extra
            low, high = (middle, high) if extra else (low, middle)
        return False

    return {name: meets(goal) for name, goal in GOALS.items()}


def measure(settings):
    for case, rows, seed in product(CASES, sorted(settings.some(SIZES)), settings.draws(50)):
        X, y, truth = draw(rows, *CASES[case], seed)
        for name, ratios in METHODS.items():
            place = {"case": case, "method": name, "Rows": rows, "seed": seed}
            yield place | recoveries(X, y, truth, ratios)


def run(settings, page):
    results = page.record(measure(settings))
    for goal in GOALS:
        title = f"Probability of recovering the {goal.lower()}"
        shares = results.pivot_table(goal, ["case", "method"], "Rows", sort=False)
        page.table(title, shares.map("{:.2f}".format))
        panels = dict(list(results.rename(columns={goal: title}).groupby("case", sort=False)))
        page.plot(title, panels, "Rows", title, ylim=(-0.03, 1.03))
