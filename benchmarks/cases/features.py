"""Groups, links and drift with their terms chosen: through each interface, and ten times larger."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil

from benchmarks.harness import Comparison, case
from benchmarks.workloads import local_cluster
from mtl_dask import Dataset, MultiTaskRegressor

#: For each: its groups, its other parameters, and the same as flags.
MODELS = {
    "nested": (["region"], {}, []),
    "crossed": (["item"], {}, []),
    "counts": (["region"], {"family": "poisson"}, ["--family", "poisson"]),
    "drift": (["region"], {"time_column": "day"}, ["--time", "day"]),
}
NUMBERS = ["price", "display", "weather", "size"]


def sales(name, rows, stores=300, days=60, regions=10):
    """Stores of uneven sizes, whose slopes on one number differ, and a curve in another."""
    rng = np.random.default_rng(0)
    store, day = (rng.random(rows) ** 1.5 * stores).astype(int), rng.integers(0, days, rows)
    X = pd.DataFrame(rng.normal(size=(rows, len(NUMBERS))), columns=NUMBERS)
    X["store"], X["region"], X["item"] = store, store % regions, rng.integers(0, stores, rows)
    effects = rng.normal(0, 0.4, (4, max(stores, regions)))
    eta = effects[0, store] + effects[1, X.region] + np.tanh(2 * X.weather) / 2
    eta += (effects[2, store] - 0.5) * X.price / 2 + (name == "crossed") * effects[3, X["item"]]
    if name == "drift":
        X["day"] = day
        eta += rng.normal(0, 0.08, (stores, days)).cumsum(axis=1)[store, day]
    y = rng.poisson(np.exp(eta + 1)) if name == "counts" else eta + rng.normal(size=rows)
    return X.drop(columns={"region", "item"} - {*MODELS[name][0]}), np.asarray(y)


def estimator(name):
    groups, parameters, _ = MODELS[name]
    return MultiTaskRegressor("store", groups, **parameters)


@contextmanager
def watching_memory():
    """Gives a list whose item is the most that this process and its children have added, in MiB."""
    process, done, peak = psutil.Process(), threading.Event(), [0.0]

    def used():
        return sum(p.memory_info().rss for p in (process, *process.children(True))) / 2**20

    def watch(start):
        while not done.wait(0.05):
            try:
                peak[0] = max(peak[0], used() - start)
            except psutil.NoSuchProcess:
                continue

    watcher = threading.Thread(target=watch, args=[used()])
    watcher.start()
    yield peak
    done.set()
    watcher.join()


def measured(settings, work):
    with watching_memory() as peak:
        seconds, _ = settings.time(work, warm_up=False)
    return seconds, f"{peak[0]:.0f} MiB more"


def interfaces(name, X, y, path):
    import polars as pl

    (groups, parameters, flags), model, place = MODELS[name], estimator(name), X.columns.get_loc
    by_position = MultiTaskRegressor(place("store"), [*map(place, groups)], **parameters)
    by_position.set_params(time_column=place("day") if "day" in X else None)
    lazy = dd.from_pandas(X.assign(y=y), npartitions=4)
    files = Dataset.from_files(path, task="store", target="y", categorical=groups)
    command = [sys.executable, "-m", "mtl_dask", "fit", path, "--task", "store", "--target", "y"]
    command += ["--group", *groups, *flags, "--holdout", "0", "--out", f"{path}.model"]
    return {
        "pandas": partial(model.fit, X, y),
        "NumPy": partial(by_position.fit, X.to_numpy(float), y),
        "polars": partial(model.fit, pl.from_pandas(X), y),
        "a Dask frame": partial(model.fit, lazy.drop(columns="y"), lazy.y),
        "a Dataset": partial(model.fit, files),
        "the command line": partial(subprocess.run, command, check=True, capture_output=True),
    }


@case(slow=True)
def features_by_interface(settings):
    jobs = []
    for name in MODELS:
        for rows in 20_000, settings.rows(2_000_000):
            X, y = sales(name, rows)
            X.assign(y=y).to_parquet(path := os.fspath(settings.data / f"{name}-{rows}.parquet"))
            fits = interfaces(name, X, y, path)
            estimator(name).fit(X[:20_000], y[:20_000])
            times = {interface: measured(settings, fit) for interface, fit in fits.items()}
            for interface, (seconds, note) in times.items():
                work = f"{name}, {rows:,} rows, {interface}"
                yield Comparison(work, "pandas", seconds, times["pandas"][0], note=note)
            jobs.append((f"{name}, {rows:,} rows, two workers", fits["a Dataset"], times))
    with local_cluster(2):
        for work, fit, times in jobs:
            if "20,000 rows" in work:
                fit()
            seconds, note = measured(settings, fit)
            yield Comparison(work, "pandas", seconds, times["pandas"][0], note=note)


@case(slow=True)
def features_ten_times_larger(settings):
    rows = settings.rows(500_000)
    larger = {"rows": {"rows": 10 * rows}, "levels": {"stores": 3000}}
    for name in MODELS:
        fit = estimator(name).fit
        base, _ = settings.time(partial(fit, *sales(name, rows)))
        periods = {"periods": {"days": 600}} if name == "drift" else {}
        regions = {"groups": {"regions": 100}} if name != "crossed" else {}
        for what, change in (larger | regions | periods).items():
            seconds, note = measured(
                settings, partial(fit, *sales(name, **{"rows": rows} | change))
            )
            work = f"{name}, ten times the {what}"
            yield Comparison(work, f"{rows:,} rows", seconds, base, within=11, note=note)


@case
def drift_by_periods(settings):
    """One row for each store and day, so that the rows grow with the periods."""
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    model, times = MultiTaskRegressor("store", time_column="day", drift=["store"]), []
    for days in 200, 2000:
        rng, (store, day) = np.random.default_rng(0), np.indices((200, days)).reshape(2, -1)
        y = rng.normal(0, 0.1, (200, days)).cumsum(axis=1) + rng.normal(size=(200, days))
        X = pd.DataFrame({"store": store, "day": day})
        times.append(settings.time(partial(model.fit, X, y.ravel()))[0])
    yield Comparison("Drift of 200 stores over 2,000 days", "200 days", *times[::-1], within=11)
    each = [UnobservedComponents(series, "local level") for series in y[:10]]
    theirs, _ = settings.time(lambda: [one.fit(disp=False) for one in each], repeats=1)
    note = f"a step's sd of 0.1 is learned as {model.variances_.sd[1]:.4f}"
    peer = "statsmodels for each store, scaled up from 10"
    yield Comparison("The same", peer, times[1], 20 * theirs, note=note)
