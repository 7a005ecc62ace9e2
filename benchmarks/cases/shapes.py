"""Every interface, on shapes of data that nothing was tuned to. Each should be within 2×."""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import scipy.sparse as sp
import zarr
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from benchmarks import peers
from benchmarks.harness import Comparison, case
from benchmarks.workloads import Workload
from mtl_dask import Dataset, MultiTaskLogistic, MultiTaskPSVC, MultiTaskPSVR

PLAIN = Workload("plain", 2_000_000, 40, 1000)
FIXED = {"nu": 1.0, "lam": 1000.0}


def compare(settings, work, ours, against, theirs):
    return Comparison(work, against, settings.time(ours)[0], settings.time(theirs)[0], within=2)


def fit(*arrays, estimator=MultiTaskPSVR):
    return lambda: estimator(**FIXED).fit(Dataset.from_arrays(*arrays))


def as_frame(X, task):
    return pd.DataFrame({f"x{j}": column.copy() for j, column in enumerate(X.T)} | {"task": task})


@case
def shapes(settings):
    def beside_floor(work, X, *others, **options):
        floor = partial(peers.floor_in_memory, X)
        return compare(settings, work, fit(X, *others, **options), "floor, in RAM", floor)

    for rows, features, tasks in [(2e7, 3, 1000), (2e5, 500, 20)]:
        workload = Workload("", settings.rows(rows), features, tasks)
        yield beside_floor(f"{features} features", *workload.arrays())
    X, y, task = PLAIN.sized(settings.rows(PLAIN.rows)).arrays()
    yield beside_floor("40 features", X, y, task)
    yield beside_floor("One task has 90% of the rows", X, y, task * (np.arange(len(y)) % 10 == 0))
    yield beside_floor("Task ids as Python strings", X, y, task.astype(str).astype(object))
    yield beside_floor("float64", X.astype(float), y, task)
    classes = (y * 1000).astype(int) % 20
    yield beside_floor("20 classes", X, classes, task, estimator=MultiTaskPSVC)
    peer = partial(RidgeClassifier().fit, X, classes)
    ours = fit(X, classes, task, estimator=MultiTaskPSVC)
    yield compare(settings, "20 classes", ours, "pooled `RidgeClassifier`", peer)


@case
def interfaces(settings):
    X, y, task = PLAIN.sized(settings.rows(PLAIN.rows)).arrays()
    frame, rows = as_frame(X, task), len(X) // 8
    joined, lazy = np.column_stack([X, task.astype("f4")]), dd.from_pandas(frame.assign(y=y), 8)
    forms = {
        "NumPy with a task column": (joined, y, -1),
        "column-major NumPy": (np.asfortranarray(joined), y, -1),
        "pandas": (frame, y, "task"),
        "pandas, text ids": (frame.astype({"task": str}), y, "task"),
        "polars": (pl.from_pandas(frame), y, "task"),
        "Dask array": (da.from_array(joined, (rows, -1)), da.from_array(y, rows), -1),
        "Dask frame": (lazy.drop(columns="y"), lazy.y, "task"),
    }
    floor, _ = settings.time(partial(peers.floor_in_memory, X))
    ridge = Ridge().fit(frame.iloc[:, :-1], y)
    pooled, _ = settings.time(partial(ridge.predict, frame.iloc[:, :-1]))
    for name, (rows, targets, column) in forms.items():
        ours, model = settings.time(partial(MultiTaskPSVR(column, **FIXED).fit, rows, targets))
        yield Comparison(f"Fit, {name}", "floor, in RAM", ours, floor, within=2)
        ours, _ = settings.time(lambda model=model, rows=rows: np.asarray(model.predict(rows)))
        yield Comparison(f"Predict, {name}", "pooled `Ridge` on pandas", ours, pooled, within=2)

    for name, rows, peer_rows in [("pandas", frame, frame.iloc[:, :-1]), ("NumPy", joined, X)]:
        model, ridge = (
            MultiTaskPSVR(-1).fit(rows[:9999], y[:9999]),
            Ridge().fit(peer_rows[:99], y[:99]),
        )
        calls = (
            partial(model.predict, rows[:1]),
            "pooled `Ridge`",
            partial(ridge.predict, peer_rows[:1]),
        )
        yield compare(replace(settings, repeats=201), f"Predict one row, {name}", *calls)


@case
def sparse_and_categories(settings):
    rng, rows = np.random.default_rng(0), settings.rows(1e6)
    X = sp.random_array((rows, 1000), density=0.01, format="csr", rng=rng)
    y, task = X @ rng.normal(size=1000) + rng.normal(size=rows), rng.integers(0, 10, rows)
    yield compare(
        settings, "Sparse, 1,000 columns", fit(X, y, task), "SciPy `X.T @ X`", lambda: X.T @ X
    )

    X, y, task = Workload("", rows, 10, 10).arrays()
    frame = as_frame(X, task).assign(kind=pd.Series(rng.integers(0, 1000, rows)).astype(str))
    model = MultiTaskPSVR("task", features={"max_levels": 1000}, **FIXED)
    encoder = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
    peer = partial(make_pipeline(encoder, Ridge()).fit, frame.drop(columns="task"), y)
    ours, against = partial(model.fit, frame, y), "`OneHotEncoder`, pooled `Ridge`"
    yield compare(settings, "A category of 1,000 levels", ours, against, peer)


@case(slow=True)
def thousands_of_features(settings):
    """Both choose their penalties, and the peer has only one to choose."""
    X, y, task = Workload("", settings.rows(4000), 2000, 2).arrays()
    data, peer = Dataset.from_arrays(X, y, task), RidgeCV(np.geomspace(0.1, 1e5, 25))
    ours, _ = settings.time_slow(partial(MultiTaskPSVR().fit, data))
    theirs, _ = settings.time_slow(partial(peer.fit, X.astype(float), y))
    yield Comparison("2,000 features, ν and λ chosen", "pooled `RidgeCV`", ours, theirs, within=2)


@case
def logistic(settings):
    X, y, task = Workload("", settings.rows(1e6), 20, 100).arrays()
    peer = partial(LogisticRegression(solver="newton-cholesky").fit, X, y > 0)
    ours = fit(X, y > 0, task, estimator=MultiTaskLogistic)
    yield compare(settings, "Logistic, 1M × 20", ours, "pooled `LogisticRegression`", peer)


@case
def chunkings(settings):
    arrays = PLAIN.sized(settings.rows(PLAIN.rows)).arrays()
    layouts = {
        "zarr's default chunks": {},
        "chunks of 1,000 rows": {"chunks": (1000, 40)},
        "one chunk for each column": {"chunks": (len(arrays[0]), 1)},
        "shards": {"chunks": (10_000, 40), "shards": (200_000, 40)},
    }
    for name, layout in layouts.items():
        group = zarr.open_group(path := settings.data / "chunking.zarr", mode="w")
        for member, array in zip(("X", "y", "task"), arrays, strict=True):
            group.create_array(
                member, data=array, **{k: v[: array.ndim] for k, v in layout.items()}
            )

        def ours(path=path):
            return MultiTaskPSVR(**FIXED).fit(Dataset.open(path))

        yield compare(settings, f"zstd, {name}", ours, "floor", partial(peers.floor, path))


SCRIPT = """
import pickle, sys, pandas, sklearn.linear_model
command, model, data = sys.argv[1:]
X = pandas.read_csv(data, engine="pyarrow").drop(columns="task")
y = X.pop("y")
if command == "fit":
    pickle.dump(sklearn.linear_model.Ridge().fit(X, y), open(model, "wb"))
else:
    scores = pickle.load(open(model, "rb")).predict(X)
    pandas.DataFrame({"prediction": scores}).to_parquet(model + ".parquet")
"""


@case
def first_fit(settings):
    if not (school := settings.public / "school.csv").exists():
        return
    line = [
        sys.executable,
        "-m",
        "mtl_dask",
        "fit",
        school,
        "--task",
        "school",
        "--target",
        "score",
    ]

    def fit(cache=None):
        cache = cache or tempfile.mkdtemp(dir=scratch)
        env = os.environ | {"NUMBA_CACHE_DIR": cache}
        subprocess.run([*line, "--out", f"{scratch}/m"], env=env, check=True, capture_output=True)
        return cache

    with tempfile.TemporaryDirectory() as scratch:
        first, cache = settings.time(fit, warm_up=False)
        later, _ = settings.time(partial(fit, cache))
    yield Comparison("First `fit` of School", "a later one", first, later, within=2.5)


@case
def command_line(settings):
    def command(*arguments):
        line = [sys.executable, *map(str, arguments)]
        return partial(subprocess.run, line, check=True, capture_output=True, cwd=settings.data)

    ours, against = partial(command, "-m", "mtl_dask"), "a pandas and pooled `Ridge` script"
    yield Comparison(
        "`--help`",
        "`python -c pass`",
        *(settings.time(each)[0] for each in (ours("--help"), command("-c", "pass"))),
    )
    for rows in (10_000, settings.rows(1e6)):
        X, y, task = PLAIN.sized(rows).arrays()
        pl.from_pandas(as_frame(X, task).assign(y=y)).write_csv(settings.data / "rows.csv")
        lines = {
            "fit": ours("fit", "rows.csv", "--task", "task", "--target", "y", "--out", "model"),
            "predict": ours("predict", "model", "rows.csv", "--out", "scores.parquet"),
        }
        for name, line in lines.items():
            script = command("-c", SCRIPT, name, "ridge", "rows.csv")
            yield compare(settings, f"`{name}`, CSV of {rows:,} rows", line, against, script)
