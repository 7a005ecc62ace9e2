"""How the levels of a grouping, or the level of all rows, have moved over time."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mtl_dask.features.periods import Periods, reached


@dataclass(frozen=True, eq=False)
class Drift:
    """A random walk, which is zero at its latest level, or the transient effects of periods.

    Arrays have a row for each level and a last one for a new level, or one row for all rows.
    """

    #: Those of its term.
    group: str
    name: str
    is_transient: bool
    periods: Periods
    #: Where each column of the values starts, but for the first: the periods, then times ahead.
    starts: np.ndarray
    #: (rows, columns, outputs). Ahead, a walk is zero unless it reverts toward its mean.
    values: np.ndarray
    #: (rows, outputs): the variance of a forecast, and what each period ahead adds to it.
    variance: np.ndarray
    step_variance: np.ndarray

    def of_levels(self, rows: np.ndarray) -> Self:
        arrays = {name: vars(self)[name][rows] for name in ("values", "variance", "step_variance")}
        return replace(self, **arrays)

    def scores(self, codes: np.ndarray, times: np.ndarray) -> np.ndarray:
        columns = reached(self.starts, np.where(np.isnan(times), self.periods.bounds[-1], times))
        cells = self.values.reshape(-1, self.values.shape[2])
        return cells.take(codes * self.values.shape[1] + columns, axis=0)

    def forecast_variance(self, codes: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Zero where rows have shown the value. A row with no time is one period ahead."""
        periods = self.periods
        ahead = np.fmax((times - periods.bounds[-2]) / periods.length, 1)[:, None]
        is_forecast = periods.codes(times)[:, None] == len(periods)
        if self.is_transient:
            # A period in which a level had no rows has the same value as those ahead.
            is_forecast = self.scores(codes, times) == self.values[codes, -1]
        return is_forecast * (self.variance[codes] + ahead * self.step_variance[codes])
