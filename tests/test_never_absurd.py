"""The default fit on awkward data: generated, and a slice of the sweep over real tables."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

from benchmarks.coverage import covered
from benchmarks.sweep.problems import Problem, draw, tables
from benchmarks.sweep.trial import loss, task_means, trial
from mtl_dask import MultiTaskClassifier, MultiTaskRegressor

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*not seen in fit"),
    pytest.mark.filterwarnings("ignore::mtl_dask.errors.FarOutWarning"),
    pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.filterwarnings("error::RuntimeWarning:mtl_dask"),
]
FAMILIES = ["gaussian", "poisson", "negative_binomial", "tweedie", "gamma", "binomial"]


def awkward_problem(family, seed):
    """The size of the tasks, their zeros, the tails and the feature's skew all follow the seed."""
    rng = np.random.default_rng([seed, FAMILIES.index(family)])
    size, tails, skew = rng.choice([2, 5, 40]), rng.choice([0, 0.4, 0.8]), rng.choice([0.1, 1.2])
    level, spread = rng.choice([-2.0, 0.0, 3.0]), rng.choice([0, 0.7])
    tasks = 3000 // size
    X = pd.DataFrame({"task": np.arange(12_000) % tasks, "size": rng.lognormal(0, skew, 12_000)})
    X["junk"] = rng.standard_t(2, len(X))
    eta = level + rng.normal(0, spread, tasks)[X.task] + 0.6 * np.log(X["size"].to_numpy())
    mean = np.exp(eta + rng.normal(-(tails**2) / 2, tails, len(X)))
    y = {
        "gaussian": lambda: eta + rng.normal(size=len(X)) * rng.lognormal(0, tails, tasks)[X.task],
        "poisson": lambda: rng.poisson(mean),
        "negative_binomial": lambda: rng.poisson(mean * rng.gamma(2, 0.5, len(X))),
        "tweedie": lambda: rng.gamma(rng.poisson(mean**0.5), mean**0.5),
        "gamma": lambda: rng.gamma(2, mean / 2),
        "binomial": lambda: 1 * (rng.random(len(X)) < expit(np.log(mean))),
    }[family]()
    return Problem("", "task", family, X, pd.Series(y), X.index >= 3000)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_balance_and_coverage_on_rows_that_were_held_out(family, seed):
    problem = awkward_problem(family, seed)
    (X, y), (new, actual) = problem.training, problem.held_out
    if family == "binomial":
        predicted = MultiTaskClassifier("task").fit(X, y).predict_proba(new)[:, 1]
    else:
        model = MultiTaskRegressor("task", family=family).fit(X, y)
        predicted = model.predict(new)
    assert loss(family, actual, predicted) < 1.03 * loss(family, actual, task_means(problem))
    chance = np.hypot(stats.sem(y), stats.sem(actual))
    assert abs(predicted.mean() - actual.mean()) < 3.5 * chance
    if family == "gaussian":
        assert 0.86 < actual.between(*model.predict_quantiles(new, [0.05, 0.95]).T).mean() < 0.96
    elif family != "binomial":
        assert 0.85 < covered(model, new, actual, 0.9).mean() < 0.96


@pytest.mark.filterwarnings("ignore::RuntimeWarning:numpy")
def test_a_slice_of_the_real_tables():
    problems = filter(None, (draw(*table, seed=0) for table in tables(most_rows=1000)))
    figures = pd.DataFrame(map(trial, problems))
    assert len(figures) > 50
    assert figures.family.nunique() == len(FAMILIES)
    assert "error" not in figures
    assert figures.ratio.max() < 1.5
    assert figures.ratio.median() < 0.9
    assert (figures.covered < 0.8).mean() < 0.05
