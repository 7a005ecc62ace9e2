"""The learned covariance beside mixed-model packages, and what uncertainty costs."""

from functools import partial

import numpy as np

from benchmarks.harness import Comparison, case
from benchmarks.workloads import MANY
from mtl_dask import Dataset, MultiTaskPSVR

FEATURES, TASKS = 8, 1000


def random_slopes(settings):
    """Every coefficient, the intercept included, varies between tasks by its own amount."""
    rng, rows = np.random.default_rng(0), settings.rows(200_000)
    Z = np.column_stack([rng.normal(size=(rows, FEATURES)), np.ones(rows)])
    task = rng.integers(0, TASKS, rows)
    own = rng.normal(size=(TASKS, FEATURES + 1)) * np.linspace(0.1, 0.9, FEATURES + 1)
    y = np.einsum("ij,ij->i", Z, rng.normal(size=FEATURES + 1) + own[task])
    return Z, y + rng.normal(size=rows), task


def time_ours(settings, covariance, Z, y, task):
    model = MultiTaskPSVR(covariance=covariance, shrinkage=0, likelihood="ml", standardize=False)
    X = np.ascontiguousarray(Z[:, :-1])
    return settings.time(lambda: model.fit(Dataset.from_arrays(X, y, task=task)))


def compare(form, peer, ours, model, theirs, log_likelihood, faster):
    note = f"log-likelihood {model.log_likelihood_:.4f} against {log_likelihood:.4f}"
    assert model.log_likelihood_ > log_likelihood - 1e-3, note
    work = f"Learned {form} covariance, {model.model_.details['task_rows'].sum():,} × {FEATURES}"
    return Comparison(work, peer, ours, theirs, faster, note=note)


@case
def diagonal_covariance(settings):
    import gpboost

    Z, y, task = random_slopes(settings)

    def peer():
        model = gpboost.GPModel(
            group_data=task,
            group_rand_coef_data=Z[:, :-1],
            ind_effect_group_rand_coef=[1] * FEATURES,
        )
        model.fit(y=y, X=Z)
        return -model.get_current_neg_log_likelihood()

    ours = time_ours(settings, "diagonal", Z, y, task)
    yield compare("diagonal", "GPBoost", *ours, *settings.time(peer), faster=5)


@case(slow=True)
def full_covariance(settings):
    from statsmodels.regression.mixed_linear_model import MixedLM

    Z, y, task = random_slopes(settings)
    ours = time_ours(settings, "full", Z, y, task)
    theirs = settings.time(
        lambda: MixedLM(y, Z, task, Z).fit(reml=False, method="lbfgs").llf, repeats=1, warm_up=False
    )
    yield compare("full", "statsmodels MixedLM", *ours, *theirs, faster=200)


@case
def standard_errors(settings):
    workload = MANY.sized(settings.rows(MANY.rows))
    X, y, task = workload.arrays()
    fit = partial(MultiTaskPSVR(nu=1, lam=5e5).fit, Dataset.from_arrays(X, y, task=task))
    with_errors, _ = settings.time(lambda: fit().standard_errors())
    yield Comparison(
        f"Fit and standard errors, {workload}", "the fit alone", with_errors, settings.time(fit)[0]
    )
