"""The proximal fit beside its floor and its peers."""

import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge, RidgeClassifier

from benchmarks import peers
from benchmarks.harness import Comparison, case
from benchmarks.workloads import MANY, TALL, local_cluster
from mtl_dask import Dataset, MultiTaskPSVC, MultiTaskPSVR

NU = 1.0


def fixed(workload, **settings):
    return MultiTaskPSVR(nu=NU, lam=10.0 * workload.tasks, **settings)


def fit_zarr(estimator, path):
    return estimator.fit(Dataset.open(path))


def against_same_model(settings, workload, ours, faster):
    """The peer's design takes 8 bytes an entry and several copies, so it is timed on a part."""
    part = workload.sized(min(workload.rows, 260e6 // workload.features // 4))
    X, y, task = part.arrays()
    paper = fixed(part, standardize=False, intercept="penalized")
    solve = partial(peers.same_model, X, y, task, NU, paper.lam)
    theirs, slopes = settings.time_slow(solve)
    gap = np.abs(paper.fit(Dataset.from_arrays(X, y, task)).coef_ - slopes).max()
    note = f"slopes differ by {gap:.0e}"
    if part.rows < workload.rows:
        note += f"; peer on {part.rows / 1e6:.1f}M rows and scaled up"
    theirs *= workload.rows / part.rows
    return Comparison(f"{workload}, zarr", "same model, in RAM", ours, theirs, faster, note=note)


def tall_at(settings, rows):
    workload = TALL.sized(settings.rows(rows))
    path, work = workload.zarr(settings.data), f"{workload}, zarr"
    ours, _ = settings.time(partial(fit_zarr, fixed(workload), path))
    yield Comparison(work, "floor", ours, settings.time(partial(peers.floor, path))[0], within=1.15)
    theirs, _ = settings.time(partial(peers.dask_gram, path))
    yield Comparison(work, "Dask `X.T @ X`", ours, theirs, faster=2)
    theirs, _ = settings.time_slow(partial(peers.dask_ml_pooled, path))
    yield Comparison(work, "dask-ml lbfgs, pooled", ours, theirs, faster=10)
    yield against_same_model(settings, workload, ours, faster=30)

    X, y, task = workload.arrays()
    ours, _ = settings.time(lambda: fixed(workload).fit(Dataset.from_arrays(X, y, task)))
    theirs, _ = settings.time(partial(peers.ridge_per_task, X, y, task, NU))
    yield Comparison(f"{workload}, in RAM", "`Ridge` per task", ours, theirs, faster=2)


def many_at(settings, rows):
    workload = MANY.sized(settings.rows(rows))
    ours, _ = settings.time(partial(fit_zarr, fixed(workload), workload.zarr(settings.data)))
    ridges = partial(peers.ridge_per_task, *workload.arrays(), NU)
    theirs, _ = settings.time_slow(ridges)
    yield Comparison(f"{workload}, zarr", "`Ridge` per task", ours, theirs, 60)
    yield against_same_model(settings, workload, ours, faster=25)


@case
def tall(settings):
    yield from tall_at(settings, 4e6)
    workload = TALL.sized(settings.rows(4e6))
    path = workload.zarr(settings.data, compressed=True)
    ours, _ = settings.time(partial(fit_zarr, fixed(workload), path))
    theirs, _ = settings.time(partial(peers.floor, path))
    yield Comparison(f"{workload}, zstd zarr", "floor", ours, theirs, within=1.15)


@case
def many(settings):
    yield from many_at(settings, 4e6)


@case(slow=True)
def tall_20m(settings):
    yield from tall_at(settings, 20e6)


@case(slow=True)
def many_20m(settings):
    yield from many_at(settings, 20e6)


@case
def defaults(settings):
    for workload, within in [(TALL, 1.2), (MANY, 2)]:
        workload = workload.sized(settings.rows(20e6))
        path = workload.zarr(settings.data)
        ours, _ = settings.time(partial(fit_zarr, MultiTaskPSVR(), path))
        theirs, _ = settings.time(partial(fit_zarr, fixed(workload), path))
        yield Comparison(f"{workload}, ν and λ chosen", "fixed ν, λ", ours, theirs, within=within)


PEAK_MEMORY = """
import re, sys
from mtl_dask import Dataset, MultiTaskPSVR
MultiTaskPSVR(nu=1, lam=1000).fit(Dataset.open(sys.argv[1]))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@case
def ten_times_the_rows(settings):
    for workload in (TALL, MANY):
        sizes = [workload.sized(settings.rows(rows)) for rows in (20e6, 2e6)]
        paths = [size.zarr(settings.data) for size in sizes]
        times = [settings.time(partial(fit_zarr, fixed(workload), path))[0] for path in paths]
        yield Comparison(f"{sizes[0]}, time", str(sizes[1]), *times, within=11)
        if sys.platform == "linux":
            command = [sys.executable, "-c", PEAK_MEMORY]
            peaks = [int(subprocess.check_output([*command, path])) / 1024 for path in paths]
            yield Comparison(
                f"{sizes[0]}, peak memory", str(sizes[1]), *peaks, within=1.15, unit="MiB"
            )


@case
def two_workers(settings):
    workload = TALL.sized(settings.rows(20e6))
    fit = partial(fit_zarr, fixed(workload), workload.zarr(settings.data))
    threads, _ = settings.time(fit)
    with local_cluster(workers=2):
        workers, _ = settings.time(fit)
    yield Comparison(f"{workload}, two workers", "threads", workers, threads, within=1.2)


@case
def school(settings):
    if not (path := settings.public / "school.csv").exists():
        return
    frame = pd.read_csv(path)
    y = frame.pop("score")
    array = np.ascontiguousarray(frame, float)
    for form, X, features in [
        ("NumPy", array, array[:, 1:].copy()),
        ("pandas", frame, frame.iloc[:, 1:]),
    ]:
        ours, _ = settings.time(partial(MultiTaskPSVR(0, 0.25, 512).fit, X, y), repeats=51)
        theirs, _ = settings.time(partial(Ridge(4).fit, features, y), repeats=51)
        yield Comparison(f"School, {form}", "one pooled `Ridge`", ours, theirs, within=3)


@case
def wide(settings):
    """Office-Caltech's training rows under the additive χ² map."""
    from sklearn.kernel_approximation import AdditiveChi2Sampler
    from sklearn.preprocessing import normalize

    if not (path := settings.public / "office_caltech_surf.parquet").exists():
        return
    frame = pd.read_parquet(path)
    groups = frame.groupby(["domain", "label"]).label
    frame = frame[groups.cumcount() < np.minimum(10, groups.transform("size") // 2)]
    X = AdditiveChi2Sampler(sample_steps=2).fit_transform(normalize(frame.iloc[:, 2:], "l1"))
    y, task = frame.label.to_numpy(), pd.factorize(frame.domain)[0]
    model = MultiTaskPSVC(nu=NU, lam=8, standardize=False, intercept="penalized")
    ours, _ = settings.time(lambda: model.fit(Dataset.from_arrays(X, y, task)), repeats=21)
    design = peers.expanded_design(X, task, 8).toarray()
    peer = RidgeClassifier(1 / NU, fit_intercept=False)
    theirs, _ = settings.time(partial(peer.fit, design, y), repeats=21)
    scores = model.decision_function(Dataset.from_arrays(X, task=task))
    note = f"scores differ by {np.abs(scores - peer.decision_function(design)).max():.0e}"
    work = f"wide, {X.shape[0]} × {X.shape[1]:,}"
    yield Comparison(work, "`RidgeClassifier`, expanded design", ours, theirs, faster=2, note=note)
