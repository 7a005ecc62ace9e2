"""Landmine: the paper's Figs. 2 and 3

Mean AUC over the 29 fields, in percent. Each field's training rows are drawn at random, and its
other rows are halved into validation and test. Parameters maximise the validation rows' AUC.
"""

from benchmarks.reproduce.page import summary
from benchmarks.reproduce.protocol import (
    AS_PUBLISHED,
    DEFAULTS,
    Rows,
    chosen,
    percent,
    searched,
    shuffled_ranks,
    three_way,
    validated,
)
from mtl_dask import MED, GMTLFeatClassifier, MTLFeatClassifier, MultiTaskPSVC
from mtl_dask.datasets import fetch_landmine

METRIC, SIZES, ROWS = "mean_task_auc", range(20, 161, 20), "Training rows per task"

PROXIMAL = {
    "PSVM": MultiTaskPSVC(pooling="none", **AS_PUBLISHED),
    "B_PSVM": MultiTaskPSVC(pooling="none", class_weight="balanced", **AS_PUBLISHED),
    "MTPSVM": MultiTaskPSVC(**AS_PUBLISHED),
    "B_MTPSVM": MultiTaskPSVC(class_weight="balanced", **AS_PUBLISHED),
}
GAMMAS = [3, 0.01, 0.1, 0.3, 1, 10, 30, 100]
OTHERS = {
    "MTL-FEAT": (MTLFeatClassifier(tol=1e-4, **AS_PUBLISHED), {"gamma": GAMMAS}),
    "GMTL-FEAT": (GMTLFeatClassifier(tol=1e-4, **AS_PUBLISHED), {"gamma": GAMMAS, "groups": [2]}),
    "MED": (MED(standardize=False, tol=1e-3), {"C": [0.1, 0.01, 1, 10], "alpha": [1, 30]}),
}
UNTUNED = {
    DEFAULTS: MultiTaskPSVC(),
    "Balanced, untuned": MultiTaskPSVC(class_weight="balanced"),
}


def split(rows, count, seed):
    return three_way(rows, shuffled_ranks(rows.task, seed)[0], count)


def models(settings, train, validation):
    for name, estimator in PROXIMAL.items():
        yield name, searched(estimator, train, validation, METRIC)
    for name, (estimator, grid) in OTHERS.items():
        yield name, validated(estimator, settings.grid(grid), train, validation, METRIC)
    for name, estimator in UNTUNED.items():
        yield name, estimator.fit(train.data)


def measure(settings, rows):
    for count in settings.some(SIZES):
        for seed in settings.draws(10):
            train, validation, test = split(rows, count, seed)
            for name, model in models(settings, train, validation):
                auc = percent(model, test, METRIC)
                yield {"method": name, ROWS: count, "seed": seed, "AUC": auc, "at": chosen(model)}


def run(settings, page):
    results = page.record(measure(settings, Rows.of(settings.load(fetch_landmine))))
    page.table("AUC", summary(results, "AUC", "method", ROWS, digits=1))
    panels = {
        "Fig. 2": results[results.method.isin(PROXIMAL)],
        "Fig. 3": results[results.method.isin(["B_MTPSVM", *OTHERS, DEFAULTS])],
    }
    page.plot("AUC against training rows", panels, ROWS, "AUC")
