"""The paper's 144-point grid in five folds, and metrics out of core."""

import warnings

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import Ridge
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, PredefinedSplit

from benchmarks.harness import Comparison, case
from benchmarks.peers import expanded_design
from benchmarks.workloads import MANY, TALL
from mtl_dask import Dataset, MultiTaskPSVC, MultiTaskPSVR, MultiTaskSearchCV, evaluate
from mtl_dask.core.block import Block
from mtl_dask.core.threads import thread_count
from mtl_dask.estimators.search import GridEdgeWarning
from mtl_dask.selection.folds import row_fold

PAPER = {"standardize": False, "intercept": "penalized"}
AXIS = 2.0 ** np.arange(-2, 10)
GRID = {"nu": AXIS, "lam": AXIS}
#: The peer gets these four, spread over the grid. Its design for 20M rows would take 20 GB.
SUBSET = {"nu": AXIS[[3, 8]], "lam": AXIS[[3, 8]]}
PEER_ROWS = 400_000


class SameModel(RegressorMixin, BaseEstimator):
    """Ridge on the expanded design. The task is X's last column."""

    def __init__(self, nu=1.0, lam=1.0):
        self.nu, self.lam = nu, lam

    def fit(self, X, y):
        ridge = Ridge(1 / self.nu, solver="sparse_cg", tol=1e-6, fit_intercept=False, copy_X=False)
        self.ridge_ = ridge.fit(self._design(X), y)
        return self

    def predict(self, X):
        return self.ridge_.predict(self._design(X))

    def _design(self, X):
        return expanded_design(X[:, :-1], X[:, -1].astype(np.int32), self.lam)


def searched(data, grid):
    with warnings.catch_warnings(action="ignore", category=GridEdgeWarning):
        return MultiTaskSearchCV(MultiTaskPSVR(**PAPER), grid).fit(data)


@case
def grid(settings):
    workload = TALL.sized(settings.rows(20_000_000))
    data, work = Dataset.open(workload.zarr(settings.data)), f"144 points × 5 folds, {workload}"
    fixed, _ = settings.time(lambda: MultiTaskPSVR(nu=1, lam=64, **PAPER).fit(data))
    ours, _ = settings.time(lambda: searched(data, GRID))
    yield Comparison(work, "a fixed fit", ours, fixed, within=2)

    X, y, task = TALL.sized(PEER_ROWS).arrays()
    folds = PredefinedSplit(row_fold(Block(X, y, task), 5))
    options = {"scoring": "neg_mean_squared_error", "refit": False, "n_jobs": thread_count()}
    peer = GridSearchCV(SameModel(), SUBSET, cv=folds, **options)
    joined = np.column_stack([X, task.astype(X.dtype)])
    # A first small search starts its worker processes.
    GridSearchCV(SameModel(), {"nu": [1.0]}, cv=2, **options).fit(joined[:20_000], y[:20_000])
    theirs, _ = settings.time(lambda: peer.fit(joined, y), repeats=1, warm_up=False)
    same = searched(Dataset.from_arrays(X, y, task), SUBSET).cv_results_["mean_test_score"]
    np.testing.assert_allclose(same, peer.cv_results_["mean_test_score"], rtol=1e-3)
    scaled = theirs * (len(AXIS) ** 2 / len(same)) * (workload.rows / PEER_ROWS)
    note = f"scaled from {theirs:.1f} s for {len(same)} candidates on {PEER_ROWS:,} rows in RAM"
    yield Comparison(work, "`GridSearchCV`, same model", ours, scaled, faster=100, note=note)


@case
def grid_of_many_tasks(settings):
    workload = MANY.sized(settings.rows(MANY.rows))
    data, work = Dataset.open(workload.zarr(settings.data)), f"144 points × 5 folds, {workload}"
    fixed, _ = settings.time(lambda: MultiTaskPSVR(nu=1, lam=64, **PAPER).fit(data))
    ours, _ = settings.time(lambda: searched(data, GRID))
    yield Comparison(work, "720 fixed fits", ours, len(AXIS) ** 2 * 5 * fixed)


@case
def metrics(settings):
    for workload in (TALL.sized(settings.rows(TALL.rows)), MANY.sized(settings.rows(MANY.rows))):
        yield ranking_metrics(settings, workload)


def ranking_metrics(settings, workload, sampled=200):
    X, y, task = workload.arrays()
    data = Dataset.from_arrays(X, y > 0, task)
    model = MultiTaskPSVC(nu=1, lam=workload.tasks).fit(data)
    ours, scores = settings.time(lambda: evaluate(model, data))
    rows = pd.DataFrame({"y": y > 0, "score": model.decision_function(data)})

    def areas(rows):
        return roc_auc_score(rows.y, rows.score), average_precision_score(rows.y, rows.score)

    overall, (auc, _) = settings.time(lambda: areas(rows), repeats=1, warm_up=False)
    groups = rows[task < sampled].groupby(task[task < sampled])
    by_task, _ = settings.time(lambda: groups.apply(areas), repeats=1, warm_up=False)
    assert abs(scores.overall["auc"] - auc) <= scores.error_bounds["auc"] + 1e-12
    return Comparison(
        f"Predictions and all metrics, overall and per task, {workload}",
        "scikit-learn's AUC and average precision of given scores",
        ours,
        overall + by_task * workload.tasks / sampled,
        note=f"scaled from {sampled} tasks" * (sampled < workload.tasks),
    )
