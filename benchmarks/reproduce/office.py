"""Office-Caltech: a stand-in for the paper's Table 1

The paper's images are unpublished, so its figures are for other data. Average precision, in
percent, is a mean over the four domains. Histograms are scaled to sum to one and go through the
additive χ² map. Ten images of each class in each domain train, or half where there are under
twenty; the others are halved into validation and test. Parameters maximise the validation MAP.
"""

import numpy as np
import pandas as pd
from sklearn.kernel_approximation import AdditiveChi2Sampler
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import normalize
from sklearn.svm import SVC

from benchmarks.reproduce.page import summary
from benchmarks.reproduce.protocol import (
    AS_PUBLISHED,
    DEFAULTS,
    Rows,
    Split,
    chosen,
    searched,
    shuffled_ranks,
    three_way,
    validated,
)
from mtl_dask import MED, GMTLFeatClassifier, MTLFeatClassifier, MultiTaskPSVC
from mtl_dask.datasets import fetch_office_caltech
from mtl_dask.metrics.ranking import ROOM, Ranking

METRIC = "mean_task_average_precision"
PUBLISHED = {
    "Pooling PSVM": 45.94,
    "Pooling LIBSVM": 45.46,
    "MED": 46.99,
    "MTL-FEAT": 47.02,
    "GMTL-FEAT": 44.87,
    "MTPSVM": 48.58,
}
POOLING = {"Pooling PSVM": "full", "PSVM": "none", "MTPSVM": "partial"}
GAMMAS = {"gamma": [0.1, 0.3, 0.03, 1, 0.01]}
MED_GRID = {"C": [4, 1, 16, 64], "alpha": [1, 10]}


def split(rows, seed):
    rank, size = shuffled_ranks(rows.task * (rows.y.max() + 1) + rows.y, seed)
    mapped = AdditiveChi2Sampler(sample_steps=2).transform(normalize(rows.X, "l1"))
    return three_way(rows._replace(X=mapped), rank, np.minimum(10, size // 2))


def in_span(parts):
    """Coordinates in the training rows' span: all that a model of inner products can use."""
    basis = np.linalg.qr(parts.train.X.T)[0]
    return Split(*(rows._replace(X=rows.X @ basis) for rows in parts))


def proximal(name, parts):
    estimator = MultiTaskPSVC(pooling=POOLING[name], **AS_PUBLISHED)
    return searched(estimator, parts.train, parts.validation, METRIC)


def precisions(scores, rows):
    """Each class's average precision, as a mean over the domains."""
    means = []
    for column, label in zip(scores.T, np.unique(rows.y), strict=True):
        ranking = Ranking(ROOM)
        ranking.add(rows.task, column, rows.y == label, np.ones(len(column)))
        means.append(100 * ranking.areas(rows.task.max() + 1).average_precision.mean())
    return np.array(means)


def libsvm(parts, costs):
    train, validation, test = (rows.X @ parts.train.X.T for rows in parts)
    fits = [
        OneVsRestClassifier(SVC(C=cost, kernel="precomputed")).fit(train, parts.train.y)
        for cost in costs
    ]
    best = max(
        fits, key=lambda m: precisions(m.decision_function(validation), parts.validation).sum()
    )
    return best.estimator, best.decision_function(test)


def scored_models(settings, parts):
    """Each method's name, model and scores of the test rows."""
    models = {name: proximal(name, parts) for name in POOLING}
    med = MED(standardize=False, tol=1e-3)
    models["MED"] = validated(med, settings.grid(MED_GRID), *parts[:2], METRIC)
    models[DEFAULTS] = MultiTaskPSVC().fit(parts.train.data)
    models["Not standardised, untuned"] = MultiTaskPSVC(standardize=False).fit(parts.train.data)
    for name, model in models.items():
        yield name, model, model.decision_function(parts.test.data)
    narrow = in_span(parts)
    for name, kind in {"MTL-FEAT": MTLFeatClassifier, "GMTL-FEAT": GMTLFeatClassifier}.items():
        estimator = kind(tol=1e-4, **AS_PUBLISHED)
        model = validated(estimator, settings.grid(GAMMAS), *narrow[:2], METRIC)
        yield name, model, model.decision_function(narrow.test.data)
    yield "Pooling LIBSVM", *libsvm(narrow, settings.some(4.0 ** np.arange(-1, 4)))


def measure(settings, rows):
    for seed in settings.draws(10):
        parts = split(rows, seed)
        for name, model, scores in scored_models(settings, parts):
            values = precisions(scores, parts.test)
            for label, value in [*enumerate(values, 1), ("MAP", values.mean())]:
                yield {
                    "method": name,
                    "class": label,
                    "seed": seed,
                    "AP": value,
                    "at": chosen(model),
                }


def run(settings, page):
    results = page.record(measure(settings, Rows.of(settings.load(fetch_office_caltech))))
    measured = summary(results[results["class"] == "MAP"], "AP", "method")
    table = pd.DataFrame(
        {"Paper, on its own images": PUBLISHED, "Measured": measured}, measured.index
    )
    page.table("Mean average precision", table)
    page.table("By class", summary(results, "AP", "class", "method", digits=1))
