"""Variances, dispersions and means under a log link, against those of glmmTMB 1.1.5."""

import numpy as np
import pandas as pd
import pytest

from mtl_dask import MultiTaskRegressor
from tests.mixed_oracles import NAMED, learned_sds

#: For `y ~ x + (1 | task)` on the rows below, with Tweedie's power held at 1.5: the tasks'
#: variance, φ or α, the intercept and the slope. They maximise Laplace's approximation.
GLMMTMB = {
    ("gamma", 2): (0.46216, 0.69456**2, 1.01940, 0.40788),
    ("gamma", 4): (0.46628, 0.70484**2, 1.00215, 0.38728),
    ("gamma", 40): (0.48827, 0.69940**2, 1.13596, 0.40413),
    ("tweedie", 2): (0.43629, 2.97284, 1.03280, 0.38633),
    ("tweedie", 4): (0.49654, 3.03081, 1.02384, 0.36731),
    ("tweedie", 40): (0.55928, 3.04596, 1.13631, 0.38422),
    ("negative_binomial", 2): (0.45823, 1 / 2.25120, 1.00486, 0.42902),
    ("negative_binomial", 4): (0.48319, 1 / 2.07357, 1.00093, 0.38313),
    ("negative_binomial", 40): (0.49730, 1 / 2.11178, 1.13079, 0.41274),
}


def rows(family, size):
    rng = np.random.default_rng([0, size])
    X = pd.DataFrame({"task": np.arange(4000) // size, "x": rng.normal(size=4000)})
    mean = np.exp(1 + rng.normal(0, 0.7, 4000 // size)[X.task] + 0.4 * X.x.to_numpy())
    if family == "gamma":
        return X, rng.gamma(2, mean / 2)
    if family == "tweedie":
        return X, rng.gamma(rng.poisson(2 * mean**0.5 / 3), 3 * mean**0.5 / 2)
    return X, rng.poisson(mean * rng.gamma(2, 0.5, 4000))


@pytest.mark.parametrize(
    "settings", [NAMED | {"shrinkage": 0, "likelihood": "ml"}, {}], ids=["plain", "default"]
)
@pytest.mark.parametrize(("family", "size"), GLMMTMB)
def test_the_fit_is_glmmtmbs(family, size, settings):
    variance, dispersion, intercept, slope = GLMMTMB[family, size]
    X, y = rows(family, size)
    model = MultiTaskRegressor("task", family=family, **settings).fit(X, y)
    # On two rows, Laplace's approximation and ours each err by a few percent.
    tolerance = 0.08 if size == 2 else 0.035
    assert learned_sds(model)["task", "(intercept)"] ** 2 == pytest.approx(variance, rel=tolerance)
    found = getattr(model.model_.family, "alpha", model.noise_variance_)
    assert found == pytest.approx(dispersion, rel=tolerance)
    assert model.shared_intercept_ == pytest.approx(intercept, abs=0.015)
    assert model.shared_coef_[0] == pytest.approx(slope, abs=0.003)
    assert model.predict(X).mean() == pytest.approx(y.mean(), rel=0.02)
