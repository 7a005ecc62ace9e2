"""The baseline that uses no features: each task's own mean, or its class rates."""

from dataclasses import replace

import numpy as np
from scipy.special import logit

from mtl_dask.core.labels import positive_classes
from mtl_dask.engine.source import Source
from mtl_dask.model import Model
from mtl_dask.model.products import Coefficients
from mtl_dask.moments import Moments
from mtl_dask.selection.cross_validation import fold_moments
from mtl_dask.selection.wide import without_features


def target_moments(source: Source, like: Model) -> Moments:
    """All that `task_means` needs, for a fit that keeps no moments."""
    return fold_moments(without_features(source), like.classes is not None, None)


def task_means(moments: Moments, like: Model) -> Model:
    """A model that takes the rows that `like` does. A new task gets the mean of all rows."""
    weight, tasks = moments.cells.weight, len(moments.tasks)
    if moments.n_targets:
        values = moments.cells.mean[:, -1:] + moments.origin[-1]
        # The columns of a 2-D y of classes hold ±1.
        values = values if like.classes is None else (values + 1) / 2
    else:
        values = np.eye(len(moments.classes))[moments.label][:, positive_classes(moments.classes)]
    sums = np.column_stack([np.bincount(moments.task, weight * v, tasks) for v in values.T])
    totals = np.bincount(moments.task, weight, tasks)[:, None]
    overall = sums.sum(axis=0) / totals.sum()
    calibration = None
    if like.classes is None:
        levels = np.vstack([sums / totals, overall])
    else:
        # One more row at the overall rates, or a class that a task lacks would cost without bound.
        row = weight.sum() / moments.rows.sum()
        rates = np.vstack([(sums + row * overall) / (totals + row), overall])
        levels = logit(rates.clip(1e-12, 1 - 1e-12))
        calibration = np.tile([1.0, 0.0], (levels.shape[1], 1))
    return replace(
        like,
        tasks=like.tasks if like.columns_are_tasks else moments.tasks,
        coefficients=Coefficients(np.zeros((*levels.shape, len(like.encoder.names))), levels),
        calibration=calibration,
        task_odds=None,
    )
