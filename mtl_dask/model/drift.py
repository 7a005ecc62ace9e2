"""How the levels of a grouping, or the level of all rows, have moved over time."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mtl_dask.features.periods import Periods


@dataclass(frozen=True, eq=False)
class Drift:
    """A random walk, which is zero at its latest level, or the transient effects of periods.

    Arrays have a row for each level and a last one for a new level, or one row for all rows.
    """

    #: Those of its term.
    group: str
    name: str
    periods: Periods
    #: (rows, periods + 1, outputs). The last column is for later times, and is zero.
    values: np.ndarray
    #: (rows, outputs): the variance of a forecast, and what each period ahead adds to it.
    variance: np.ndarray
    step_variance: np.ndarray

    def of_levels(self, rows: np.ndarray) -> Self:
        arrays = {name: vars(self)[name][rows] for name in ("values", "variance", "step_variance")}
        return replace(self, **arrays)

    def scores(self, codes: np.ndarray, times: np.ndarray) -> np.ndarray:
        return self.values[codes, self.periods.codes(times)]

    def forecast_variance(self, codes: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Zero within the history. A row with no time is one period ahead."""
        periods = self.periods
        ahead = np.fmax((times - periods.bounds[-2]) / periods.length, 1)[:, None]
        is_forecast = periods.codes(times)[:, None] == len(periods)
        return is_forecast * (self.variance[codes] + ahead * self.step_variance[codes])
