"""Weights that halve with age: of rows, and of what has been added up over rows."""

from dataclasses import replace
from operator import methodcaller
from typing import Any

import numpy as np

from mtl_dask.features import Summary
from mtl_dask.moments.statistics import Statistics


def age_factor(age: Any, half_life: float | None) -> Any:
    return np.exp2(-age / half_life) if half_life else 1.0


def reweighted_summary(summary: Summary | None, factor: float) -> Summary | None:
    """The count of gaps is no weight, and stays."""
    return summary and replace(summary, totals=summary.totals * [[factor], [factor], [1]])


def reweighted_statistics(statistics: Statistics, factor: float) -> Statistics:
    return statistics.view(methodcaller("reweighted", factor))
