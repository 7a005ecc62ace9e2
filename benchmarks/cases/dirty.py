"""The dirty model beside cvxpy, skglm and MuTaR, and its passes over stored data."""

import shutil
import time
from importlib.util import find_spec

import numpy as np
import pandas as pd
import zarr

from benchmarks.cases.scale import worker_state
from benchmarks.harness import Comparison, case
from benchmarks.workloads import TALL, local_cluster
from mtl_dask import Dataset, DirtyClassifier, DirtyRegressor


def yeast(settings):
    """The training rows, standardised, with labels of ±1."""
    frame = pd.read_parquet(settings.public / "yeast.parquet").query("split == 'train'")
    X = np.ascontiguousarray(frame.filter(like="att"), float)
    return (X - X.mean(axis=0)) / X.std(axis=0), 2.0 * frame.filter(like="class").to_numpy() - 1


@case(slow=True)
def dirty_cvxpy(settings):
    import cvxpy as cp

    if not settings.public.is_dir():
        return
    X, Y = yeast(settings)
    B, S = (cp.Variable((X.shape[1], Y.shape[1])) for _ in range(2))
    scores = X @ (B + S) + np.ones((len(X), 1)) @ cp.Variable((1, Y.shape[1]))
    loss = cp.sum(cp.logistic(-cp.multiply(Y, scores))) / len(X)
    penalty = 0.06 * cp.sum(cp.max(cp.abs(B), axis=1)) + 0.01 * cp.sum(cp.abs(S))
    problem = cp.Problem(cp.Minimize(loss + penalty))
    ours, model = settings.time(lambda: DirtyClassifier(lambda_b=0.06, lambda_s=0.01).fit(X, Y))
    theirs, value = settings.time(lambda: problem.solve(cp.CLARABEL), repeats=1, warm_up=False)
    note = f"objectives {model.objective_:.8f} and {value:.8f}"
    yield Comparison("Dirty logistic, Yeast", "cvxpy + Clarabel", ours, theirs, 300, note=note)


@case
def dirty_skglm(settings):
    if not (settings.public.is_dir() and find_spec("skglm")):
        return
    from skglm import SparseLogisticRegression

    X, Y = yeast(settings)
    by_column = np.asfortranarray(X)

    def lassos():
        return [SparseLogisticRegression(0.01).fit(by_column, y) for y in Y.T]

    ours, model = settings.time(lambda: DirtyClassifier(lambda_b=np.inf, lambda_s=0.01).fit(X, Y))
    theirs, fits = settings.time(lassos)
    value = sum(
        np.logaddexp(0, -y * (X @ fit.coef_[0] + fit.intercept_)).mean()
        + 0.01 * np.abs(fit.coef_).sum()
        for fit, y in zip(fits, Y.T, strict=True)
    )
    note = f"objectives {model.objective_:.8f} and {value:.8f}"
    yield Comparison(
        "Dirty logistic, B = 0, Yeast", "skglm's 14 lassos", ours, theirs, 2, note=note
    )


@case
def dirty_mutar(settings):
    """MuTaR builds with `pip install Cython` and then `pip install --no-build-isolation mutar`."""
    if not find_spec("mutar"):
        return
    from mutar import DirtyModel

    tasks, rows, n = 50, 2000, 100
    rng = np.random.default_rng(0)
    X = rng.standard_normal((tasks, rows, n))
    slopes = rng.standard_normal((tasks, n)) * (rng.random((tasks, n)) < 0.02)
    slopes[:, :10] += rng.choice([-1, 1], (tasks, 10))
    y = np.einsum("tij,tj->ti", X, slopes) + rng.standard_normal((tasks, rows))
    task = np.arange(tasks).repeat(rows)

    def fit():
        data = Dataset.from_arrays(X.reshape(-1, n), y.ravel(), task=task)
        return DirtyRegressor(lambda_b=1.5, lambda_s=0.06).fit(data)

    ours, model = settings.time(fit)
    # Its block norm is l1/l2, so the same pull on weights of one size takes λ_b / √tasks.
    theirs, peer = settings.time(lambda: DirtyModel(1.5 / tasks**0.5, 0.06).fit(X, y))
    errors = [np.sqrt(np.mean((found - slopes) ** 2)) for found in (model.coef_, peer.coef_.T)]
    note = "slope errors {:.4f} and {:.4f}".format(*errors)
    yield Comparison("Dirty squared, 50 × 2,000 × 100", "MuTaR", ours, theirs, 20, note=note)


@case(slow=True)
def dirty_out_of_core(settings):
    workload = TALL.sized(settings.rows(20e6))
    group = zarr.open_group(workload.zarr(settings.data), mode="r")
    path = settings.data / "labels.zarr"
    labels = zarr.create_array(path, data=group["y"][:] > 0, chunks=group["y"].chunks)
    model = DirtyClassifier(lambda_b=0.05, lambda_s=0.001)
    try:
        with local_cluster(workers=2, memory_limit="1 GiB") as client:
            before, start = client.run(worker_state), time.perf_counter()
            model.fit(Dataset.from_arrays(group["X"], labels, task=group["task"]))
            seconds, after = time.perf_counter() - start, client.run(worker_state)
    finally:
        shutil.rmtree(path)
    processes, peaks, spilled = zip(*after.values(), strict=True)
    restarts = len(set(processes) - {state[0] for state in before.values()})
    note = (
        f"gap {model.gap_:.1e} in {seconds:.0f} s; 1 GiB workers peaked at {max(peaks):.0f} MiB, "
        f"spilled {sum(spilled):.0f} bytes, restarted {restarts} times"
    )
    work = f"Dirty logistic, {workload}"
    yield Comparison(work, "the allowance", model.n_passes_, 10, within=1, unit="passes", note=note)
