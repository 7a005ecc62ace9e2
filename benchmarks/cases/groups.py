"""Learned variances, groups, chosen terms and links, beside the fastest peers."""

import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks import mixed_peers
from benchmarks.harness import Comparison, case
from benchmarks.workloads import MANY, TALL, Workload, local_cluster
from mtl_dask import Dataset, MultiTaskClassifier, MultiTaskPSVR, MultiTaskRegressor

INTERCEPTS = {"slopes": False, "curves": False, "task_curves": False, "interactions": False}


def as_frame(workload):
    X, y, task = workload.arrays()
    return pd.DataFrame(X).add_prefix("x").assign(task=task), y


@case
def by_group_from_polars(settings):
    import polars as pl
    import polars_ds

    for workload, faster, within in (MANY, 12, 3), (Workload("wide", 3_000_000, 60, 1000), 5, 1.5):
        workload = workload.sized(settings.rows(workload.rows))
        frame, y = as_frame(workload)
        X, names = pl.from_pandas(frame), list(frame.columns[:-1])
        regression = polars_ds.lin_reg(*names, target="y", add_bias=True, l2_reg=1.0)
        grouped = X.with_columns(y=y).group_by("task")
        fixed, _ = settings.time(partial(MultiTaskPSVR("task", 1, 10.0 * workload.tasks).fit, X, y))
        theirs, _ = settings.time_slow(partial(grouped.agg, regression))
        yield Comparison(f"Fixed ν and λ, {workload}", "polars-ds by group", fixed, theirs, faster)
        learned, _ = settings.time(partial(MultiTaskPSVR("task").fit, X, y))
        yield Comparison(
            f"Learned variances, {workload}", "a fixed fit", learned, fixed, within=within
        )


@case(slow=True)
def shared_only_columns(settings):
    X, y = as_frame(Workload("", settings.rows(500_000), 105, 50_000))

    def peak(count):
        model = MultiTaskPSVR("task", 1, 5e5, features={"shared_only": list(X.columns[:count])})
        tracemalloc.start()
        model.fit(X, y)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most / 2**20

    work = "100 shared-only columns and 5 others, 50,000 tasks"
    yield Comparison(work, "105 for each task", peak(100), peak(0), within=0.15, unit="MiB")


@case
def nested_groups(settings):
    X, y = as_frame(MANY.sized(settings.rows(MANY.rows)))
    nested, rng = X.assign(region=X.task % 500, country=X.task % 20), np.random.default_rng(0)
    y = y + rng.normal(size=500)[nested.region] + rng.normal(size=20)[nested.country]
    alone, _ = settings.time(partial(MultiTaskPSVR("task").fit, X, y))
    ours, model = settings.time(
        partial(MultiTaskPSVR("task", groups=["region", "country"]).fit, nested, y)
    )
    note = f"{model.model_.details['passes']} pass"
    yield Comparison(
        "Three nested levels, many", "the task alone", ours, alone, within=1.5, note=note
    )


def crossed_rows(rows, users, items, seed=0):
    """The levels' sizes are log-normal."""
    rng, columns, y = np.random.default_rng(0), {}, 0
    draws = np.random.default_rng(seed + 1)
    for name, levels, sd in ("user", users, 1.0), ("item", items, 0.5):
        bounds = rng.lognormal(size=levels).cumsum()
        columns[name] = np.searchsorted(bounds, draws.random(rows) * bounds[-1]).astype(np.int32)
        y = y + rng.normal(0, sd, levels)[columns[name]]
    return pd.DataFrame(columns), y + draws.normal(size=rows)


def against_gpboost(settings, rows, users, items):
    X, y = crossed_rows(settings.rows(rows), users, items)
    ours, model = settings.time(partial(MultiTaskRegressor("user", ["item"]).fit, X, y))
    fit = partial(mixed_peers.gpboost_intercepts, X.to_numpy(), y)
    theirs, peer = settings.time(fit, repeats=1, warm_up=False)
    noise, *variances = np.ravel(peer.get_cov_pars(format_pandas=False))[:3]
    gap = np.abs(model.variances_.sd / np.sqrt([*variances, noise]) - 1).max()
    work = f"Two crossed intercepts, {len(y) / 1e6:g}M, {users:,} × {items:,}"
    return Comparison(work, "GPBoost", ours, theirs, faster=50, note=f"sds within {gap:.2%}")


@case
def crossed_1m(settings):
    yield against_gpboost(settings, 1_000_000, 6000, 3700)


@case(slow=True)
def crossed_4m(settings):
    yield against_gpboost(settings, 4_000_000, 50_000, 20_000)


@case(slow=True)
def crossed_32m(settings):
    model, folder = MultiTaskRegressor("user", ["item"]), settings.data / "crossed"
    small, _ = settings.time(
        partial(model.fit, *crossed_rows(settings.rows(4_000_000), 50_000, 20_000))
    )
    folder.mkdir(exist_ok=True)
    for part in range(16):
        X, y = crossed_rows(settings.rows(2_000_000), 200_000, 85_000, part)
        X.assign(y=y).to_parquet(folder / f"{part}.parquet", index=False)
    X = pd.read_parquet(folder)
    large, _ = settings.time(partial(model.fit, X[["user", "item"]], X.y), repeats=3, warm_up=False)
    yield Comparison("Two crossed intercepts, 32M in RAM", "4M", large, small, within=10)
    del X
    with local_cluster(2, "1GiB") as client:
        workers = set(client.scheduler_info()["workers"])
        rows = Dataset.from_files(folder, task="user", target="y", categorical="item")
        seconds, _ = settings.time(partial(model.fit, rows), repeats=1, warm_up=False)
        restarts = len(set(client.scheduler_info()["workers"]) - workers)
    note = f"{restarts} restarts; sds {model.variances_.sd.round(3).tolist()}"
    yield Comparison(
        "The same from Parquet, two workers of 1 GiB", "in RAM", seconds, large, note=note
    )


@case(slow=True)
def random_intercepts(settings):
    from benchmarks.panel import load_split

    for name in ("InstEval", "star", "movielens", "airtime"):
        split = load_split(name)
        ours, _ = settings.time(
            partial(split.estimator(**INTERCEPTS, noise="common").fit, *split.training)
        )
        peers = {"GPBoost": mixed_peers.gpboost_seconds(split)}
        if mixed_peers.has_lme4():
            peers["lme4"] = mixed_peers.lme4(split)[1]
        faster = min(peers, key=peers.get)
        yield Comparison(f"Random intercepts, {name}", faster, ours, peers[faster], faster=5)


@case(slow=True)
def choosing_terms(settings):
    workload = TALL.sized(settings.rows(20_000_000))
    rows = Dataset.open(workload.zarr(settings.data))
    fixed, _ = settings.time(partial(MultiTaskPSVR(nu=1, lam=2000).fit, rows), repeats=3)
    ours, model = settings.time(partial(MultiTaskRegressor().fit, rows), repeats=3)
    note = f"{len(model.model_.terms)} terms"
    yield Comparison(f"Choosing terms, {workload}", "a fixed fit", ours, fixed, within=3, note=note)


@case
def links(settings):
    X, eta = as_frame(Workload("", settings.rows(1_000_000), 8, 10_000))
    rng, groups, numbers = (
        np.random.default_rng(0),
        X.task.to_numpy(),
        X.drop(columns="task").to_numpy(float),
    )
    eta = 0.7 * eta / eta.std() + rng.normal(0, 0.5, 10_000)[groups]
    for name, likelihood, y, estimator in [
        (
            "Logistic",
            "bernoulli_logit",
            1.0 * (rng.random(len(eta)) < expit(eta)),
            MultiTaskClassifier,
        ),
        (
            "Poisson",
            "poisson",
            1.0 * rng.poisson(np.exp(eta)),
            partial(MultiTaskRegressor, family="poisson"),
        ),
    ]:
        fit = partial(mixed_peers.gpboost_intercepts, groups, y, numbers, likelihood)
        theirs, _ = settings.time(fit, repeats=1, warm_up=False)
        for terms, chosen, faster in ("intercepts", INTERCEPTS, 5), ("chosen terms", {}, None):
            ours, model = settings.time(partial(estimator("task", **chosen).fit, X, y), repeats=3)
            note = f"{model.n_passes_} passes"
            yield Comparison(
                f"{name}, {terms}", "GPBoost, intercepts", ours, theirs, faster, note=note
            )
