"""School: the paper's Tables 2 and 3

Explained variance, in percent, is 1 − the squared errors over the squared differences from each
school's test mean. Table 2 uses the ten published splits and Table 3 ten random ones. Parameters
are chosen by 5-fold cross-validation on the training rows; those of the Gaussian kernel on a
quarter of the training rows.
"""

import numpy as np
import pandas as pd

from benchmarks.reproduce.page import summary
from benchmarks.reproduce.protocol import (
    AS_PUBLISHED,
    DEFAULTS,
    Rows,
    chosen,
    percent,
    searched,
    shuffled_ranks,
    validated,
)
from mtl_dask import MTLFeat, MultiTaskPSVR
from mtl_dask.datasets import fetch_school

METRIC, SHARE, SCORE = "explained_variance", "Training share (%)", "Explained variance"
TABLE_2 = {
    "Aggregate": "22.7 ± 1.3",
    "Independent": "23.8 ± 2.1",
    "MTL-FEAT, variable selection": "24.8 ± 2.0",
    "MTL-FEAT, linear": "26.7 ± 2.0",
    "MTL-FEAT, Gaussian kernel": "26.4 ± 1.9",
    "PSVR": "22.6 ± 1.6",
    "MTPSVR": "28.0 ± 1.3",
}
TABLE_3 = {
    20: "25.35 ± 0.53",
    30: "26.81 ± 0.59",
    40: "27.58 ± 0.54",
    50: "27.74 ± 0.51",
    60: "27.97 ± 0.89",
    70: "28.07 ± 1.14",
}
WIDE_GRID = {"nu": 2.0 ** np.arange(-8, 10), "lam": 2.0 ** np.arange(-2, 17)}
KERNEL_GRID = {
    "gamma": [0.003, 0.015, 0.075],
    "features": [
        {"map": {"type": "gaussian", "components": 100, "gamma": width}}
        for width in (0.0003, 0.003)
    ],
}


def published_splits(data):
    rows = Rows.of(data)
    return [(rows.take(~test), rows.take(test)) for test in data.test_rows]


def random_split(rows, share, seed):
    rank, size = shuffled_ranks(rows.task, seed)
    train = rank <= np.rint(share / 100 * size)
    return rows.take(train), rows.take(~train)


def gaussian_kernel(settings, train):
    estimator, grid = MTLFeat(tol=1e-4, **AS_PUBLISHED), settings.grid(KERNEL_GRID)
    return validated(estimator, grid, *random_split(train, 75, 0), METRIC).fit(train.data)


def proximal(**parameters):
    return lambda _, train: searched(MultiTaskPSVR(**parameters), train)


def fitted(estimator):
    """For an estimator that chooses its own parameters."""
    return lambda _, train: estimator.fit(train.data)


METHODS = {
    "Aggregate": proximal(pooling="full", **AS_PUBLISHED),
    "Independent": proximal(pooling="none", standardize=False),
    "MTL-FEAT, variable selection": fitted(MTLFeat(norm="l21", **AS_PUBLISHED)),
    "MTL-FEAT, linear": fitted(MTLFeat(**AS_PUBLISHED)),
    "MTL-FEAT, Gaussian kernel": gaussian_kernel,
    "PSVR": proximal(pooling="none", **AS_PUBLISHED),
    "MTPSVR": proximal(**AS_PUBLISHED),
    DEFAULTS: fitted(MultiTaskPSVR()),
    "Learned covariance, untuned": fitted(MultiTaskPSVR(covariance="full")),
}


def measure(settings, data):
    def result(name, model, test, share, seed):
        score = percent(model, test, METRIC)
        return {"method": name, SHARE: share, "split": seed, SCORE: score, "at": chosen(model)}

    rows, splits = Rows.of(data), published_splits(data)
    for seed in settings.draws(10):
        for train, test in splits[seed : seed + 1]:
            for name, method in METHODS.items():
                yield result(name, method(settings, train), test, 75, seed)
        for share in settings.some(TABLE_3):
            train, test = random_split(rows, share, seed)
            model = searched(MultiTaskPSVR(**AS_PUBLISHED), train, **WIDE_GRID)
            yield result("MTPSVR", model, test, share, seed)
            yield result(DEFAULTS, METHODS[DEFAULTS](settings, train), test, share, seed)


def run(settings, page):
    results = page.record(measure(settings, settings.load(fetch_school)))
    published, drawn = results[results[SHARE] == 75], results[results[SHARE] < 75]
    measured = summary(published, SCORE, "method")
    page.table("Table 2", pd.DataFrame({"Paper": TABLE_2, "Measured": measured}, measured.index))
    table = summary(drawn, SCORE, SHARE, "method")
    table.insert(0, "Paper", pd.Series(TABLE_3))
    page.table("Table 3", table)
    means = [float(text.split()[0]) for text in TABLE_3.values()]
    paper = pd.DataFrame({"method": "Paper", SHARE: list(TABLE_3), SCORE: means})
    page.plot("Table 3", {"Table 3": pd.concat([drawn, paper])}, SHARE, SCORE)
