"""One problem's held-out loss, over that of the better of two plain baselines."""

import time
import warnings

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, RidgeCV, TweedieRegressor
from sklearn.metrics import log_loss, mean_tweedie_deviance

from mtl_dask import MultiTaskClassifier, MultiTaskRegressor

#: Of the deviance that judges each family.
POWERS = {"gaussian": 0, "poisson": 1, "negative_binomial": 1, "tweedie": 1.5, "gamma": 2}
#: This share of a constant's loss is added to both, so that two perfect fits have a ratio of one.
FLOOR = 0.01


def loss(family, y, predicted):
    """A chance or a mean count of next to nothing is taken to be small, and no less."""
    if family == "binomial":
        return log_loss(y, predicted.clip(1e-4, 1 - 1e-4), labels=[0, 1])
    if family not in ("gaussian", "gamma"):
        predicted = predicted.clip(min=1e-3 * y.mean())
    return mean_tweedie_deviance(y, predicted, power=POWERS[family])


def task_means(problem):
    """Each has one more row, at the overall mean."""
    (X, y), (new, _) = problem.training, problem.held_out
    by_task = y.groupby(X[problem.task])
    means = (by_task.sum() + y.mean()) / (by_task.size() + 1)
    return means.reindex(new[problem.task], fill_value=y.mean()).to_numpy()


def penalised_glm(problem):
    """On standardised numbers, and an indicator for each task and each level of a category."""
    X, (_, y), is_training = problem.X, problem.training, ~problem.is_held_out
    numbers = X.drop(columns=problem.task).select_dtypes(["number", "bool"]).astype(float)
    numbers = (numbers - numbers[is_training].mean()).fillna(0)
    numbers /= numbers[is_training].std(ddof=0).replace(0, 1)
    indicators = pd.get_dummies(X.drop(columns=numbers.columns).astype(str), dummy_na=True)
    design = np.hstack([numbers, indicators], dtype=float)
    training, new = design[is_training], design[~is_training]
    if problem.family == "binomial":
        return LogisticRegression().fit(training, y).predict_proba(new)[:, 1]
    if problem.family == "gaussian":
        return RidgeCV(np.logspace(-2, 3, 6)).fit(training, y).predict(new)
    glm = TweedieRegressor(power=POWERS[problem.family], link="log", alpha=1 / len(y))
    return glm.fit(training, y / y.mean()).predict(new) * y.mean()


def trial(problem):
    """The figures of one problem. A fit that raises has only its `error`."""
    family, (new, actual) = problem.family, problem.held_out
    figures = {"table": problem.table, "target": problem.y.name, "family": family}
    with warnings.catch_warnings(action="ignore"):
        baseline = min(loss(family, actual, each(problem)) for each in (task_means, penalised_glm))
        try:
            predicted, own = _ours(problem)
        except Exception as error:
            return figures | {"error": repr(error)}
    floor = FLOOR * loss(family, actual, np.full(len(new), problem.training[1].mean()))
    return figures | own | {"ratio": (loss(family, actual, predicted) + floor) / (baseline + floor)}


def _ours(problem):
    new, actual = problem.held_out
    model = MultiTaskClassifier(problem.task)
    if problem.family != "binomial":
        model = MultiTaskRegressor(problem.task, family=problem.family)
    start = time.process_time()
    details = model.fit(*problem.training).model_.details
    figures = {"seconds": time.process_time() - start, "converged": details["converged"]}
    figures["stepped_down"] = ", ".join(details["stepped_down"])
    if problem.family == "binomial":
        return model.predict_proba(new)[:, 1], figures
    low, high = model.predict_quantiles(new, [0.05, 0.95]).T
    return model.predict(new), figures | {"covered": actual.between(low, high).mean()}
