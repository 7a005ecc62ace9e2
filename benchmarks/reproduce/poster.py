"""The poster's tables: the dirty model against separate lassos, with a task for each label."""

import numpy as np
import pandas as pd

from benchmarks.reproduce.page import summary
from benchmarks.reproduce.protocol import DEFAULTS
from mtl_dask import DirtyClassifier, MultiTaskPSVC, evaluate

ROWS = "Training rows"
METHODS = {
    "Dirty": DirtyClassifier(tol=1e-4),
    "Lasso": DirtyClassifier(lambda_b=np.inf, tol=1e-4),
    f"MultiTaskPSVC {DEFAULTS.lower()}": MultiTaskPSVC(),
}
METRICS = {"Accuracy": "accuracy", "Balanced accuracy": "balanced_accuracy", "AUC": "auc"}


def measure(settings, train, test, sizes, draw):
    """`draw(count, seed)` gives the positions of some training rows."""
    for count in sizes[: 1 if settings.short else None]:
        for seed in settings.draws(10) if count < len(train.y) else [0]:
            rows, place = train.take(draw(count, seed)), {ROWS: count, "seed": seed}
            for name, estimator in METHODS.items():
                tasks = evaluate(estimator.fit(rows.data), test.data).per_task
                scores = {title: tasks[metric].mean() for title, metric in METRICS.items()}
                yield {"method": name, **place, **scores, "Support": (estimator.coef_ != 0).sum()}
            guesses = test.y == (rows.y.mean(axis=0) > 0.5)
            yield {"method": "Each task's commoner class", **place, "Accuracy": guesses.mean()}


def report(page, measurements, published):
    """`published` maps a measure to the poster's figures, by rows, for dirty and lasso."""
    results = page.record(measurements)
    for measure in (*METRICS, "Support"):
        digits = 0 if measure == "Support" else 3
        table = summary(results.dropna(subset=measure), measure, "method", ROWS, digits)
        names = pd.Index(["Dirty, poster", "Lasso, poster"], name="method")
        if measure in published:
            table = pd.concat([pd.DataFrame(published[measure], names).astype(str), table])
        page.table(measure, table)
