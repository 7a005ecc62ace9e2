"""From the moments of classes to those of a regression: class weights, then ±1 targets."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from mtl_dask.errors import SettingsError
from mtl_dask.moments import Moments
from mtl_dask.moments.statistics import Statistics

ClassWeight: TypeAlias = Literal["balanced"] | Mapping[Any, float] | None


def class_factors(
    totals: np.ndarray, classes: np.ndarray, class_weight: ClassWeight, keep_totals: bool = False
) -> np.ndarray:
    """The factor on the weights of each task's rows of each class, given their totals.

    "balanced" gives each class of a task a total of one, as the proximal models were published.
    With `keep_totals`, the classes share the task's own total.
    """
    if class_weight == "balanced":
        of_task = totals.sum(axis=1, keepdims=True)
        # Totals that come from the mean of ±1 leave rounding for a class that is absent.
        present = totals > 1e-12 * of_task * keep_totals
        share = of_task / present.sum(axis=1, keepdims=True) if keep_totals else 1.0
        return np.divide(share, totals, out=np.ones(totals.shape), where=present)
    labels, given = classes.tolist(), class_weight or {}
    unknown = [label for label in given if label not in labels]
    if unknown and not set(labels) <= set(given):
        raise SettingsError(f"class_weight names {unknown[0]!r}, but the classes are {labels}")
    factors = np.array([given.get(label, 1.0) for label in labels], float)
    if not (factors > 0).all() or not np.isfinite(factors).all():
        raise SettingsError(f"class_weight must be positive and finite, not {class_weight}")
    return np.broadcast_to(factors, totals.shape)


def class_totals(
    task: np.ndarray, label: np.ndarray, weight: np.ndarray, of: Moments
) -> np.ndarray:
    """(tasks, classes): the sums of weights whose codes refer to the labels of some moments."""
    shape = len(of.tasks), len(of.classes)
    return np.bincount(task * shape[1] + label, weight, shape[0] * shape[1]).reshape(shape)


def class_weighted(moments: Moments, class_weight: ClassWeight) -> Moments:
    if not class_weight:
        return moments
    totals = class_totals(moments.task, moments.label, moments.cells.weight, moments)
    factors = class_factors(totals, moments.classes, class_weight)
    return moments.reweighted(factors[moments.task, moments.label])


def with_targets(moments: Moments, class_weight: ClassWeight = None) -> Moments:
    """Moments that have target columns, weighted as the objective weights them."""
    return moments if moments.n_targets else class_weighted(moments, class_weight).one_vs_rest()


def regression_statistics(statistics: Statistics, class_weight: ClassWeight) -> Statistics:
    """One cell with targets for each task."""
    return statistics.view(partial(regression_moments, class_weight))


def regression_moments(class_weight: ClassWeight, moments: Moments) -> Moments:
    moments = moments.collapsed(classes=False)
    if moments.n_targets or not len(moments.cells):
        return moments
    return class_weighted(moments, class_weight).one_vs_rest_by_task()
