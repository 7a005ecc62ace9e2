"""From the moments of classes to those of a regression: class weights, then ±1 targets."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from mtl_dask.errors import SettingsError
from mtl_dask.moments import Moments
from mtl_dask.moments.statistics import Statistics

ClassWeight: TypeAlias = Literal["balanced"] | Mapping[Any, float] | None


def class_factors(classes: np.ndarray, class_weight: Mapping[Any, float]) -> np.ndarray:
    labels = classes.tolist()
    unknown = [label for label in class_weight if label not in labels]
    if unknown and not set(labels) <= set(class_weight):
        raise SettingsError(f"class_weight names {unknown[0]!r}, but the classes are {labels}")
    factors = np.array([class_weight.get(label, 1.0) for label in labels], float)
    if not (factors > 0).all() or not np.isfinite(factors).all():
        raise SettingsError(f"class_weight must be positive and finite, not {class_weight}")
    return factors


def class_weighted(moments: Moments, class_weight: ClassWeight) -> Moments:
    if class_weight == "balanced":
        return moments.reweighted(moments.balancing(moments.task))
    if class_weight:
        return moments.reweighted(class_factors(moments.classes, class_weight)[moments.label])
    return moments


def with_targets(moments: Moments, class_weight: ClassWeight = None) -> Moments:
    """Moments that have target columns, weighted as the objective weights them."""
    return moments if moments.n_targets else class_weighted(moments, class_weight).one_vs_rest()


def regression_statistics(statistics: Statistics, class_weight: ClassWeight) -> Statistics:
    """One cell with targets for each task."""
    return statistics.view(partial(_regression_moments, class_weight))


def _regression_moments(class_weight: ClassWeight, moments: Moments) -> Moments:
    moments = moments.collapsed(classes=False)
    if moments.n_targets or not len(moments.cells):
        return moments
    return class_weighted(moments, class_weight).one_vs_rest_by_task()
