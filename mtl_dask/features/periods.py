"""Each row's time as a number, and the periods that a history divides into."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

#: Among an encoded block's columns: its times, in days for dates, and NaN for a gap.
TIME = "(time)"
#: Beyond so many distinct times only the first and the last are kept.
MOST_TIMES = 2**14
#: Dates that span so many days go by whole days.
FEWEST_DAYS = 28


@dataclass(frozen=True)
class Times:
    """The distinct times of some rows, in a form that merges alike however they are chunked."""

    values: np.ndarray
    is_complete: bool = True

    @classmethod
    def of(cls, times: np.ndarray) -> Self:
        values = pd.unique(times)
        return cls.merge([cls(values[~np.isnan(values)])])

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        values = np.unique(np.concatenate([part.values for part in parts]))
        is_complete = len(values) <= MOST_TIMES and all(part.is_complete for part in parts)
        return cls(values if is_complete else values[[0, -1]], is_complete)


def reached(starts: np.ndarray, times: np.ndarray) -> np.ndarray:
    """How many of the sorted starts each time has reached. A gap has reached them all."""
    # Times repeat, and hashing them is several times as fast as searching for each.
    codes, distinct = pd.factorize(times, use_na_sentinel=False)
    return np.searchsorted(starts, distinct, side="right").take(codes)


NO_TIMES = Times(np.empty(0))


@dataclass(frozen=True, eq=False)
class Periods:
    #: When each period starts, and then when the last one ends.
    bounds: np.ndarray
    #: The usual time from one period to the next, which is the unit of a drift's speed.
    length: float
    #: For each: how many lengths it lies before the last, and how many periods were merged into it.
    ages: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, times: Times, are_days: bool) -> Self | None:
        """None for rows that are all of one time."""
        starts = times.values
        if len(starts) < 2:
            return None
        if are_days and starts[-1] - starts[0] >= FEWEST_DAYS:
            starts = np.unique(np.floor(starts))
            if not times.is_complete:
                days = np.ceil((starts[-1] - starts[0]) / MOST_TIMES)
                starts = np.arange(starts[-1], starts[0] - days, -days)[::-1]
        elif not times.is_complete:
            starts = np.linspace(starts[0], starts[-1], MOST_TIMES // 16)
        gaps = np.diff(starts)
        length = float(np.quantile(gaps, 0.5, method="lower"))
        # A number may come back a little smaller, as from float32.
        bounds = np.append(starts, starts[-1] + gaps.min()) - 0.01 * gaps.min() * (not are_days)
        return cls(bounds, length, (starts[-1] - starts) / length, np.ones(len(starts)))

    def __len__(self) -> int:
        return len(self.sizes)

    def codes(self, times: np.ndarray) -> np.ndarray:
        """Each time's period. A later time, or a gap, has the code after the last."""
        return reached(self.bounds[1:], times)

    def training_codes(self, times: np.ndarray) -> np.ndarray:
        """A row with no time is taken to be of the last period."""
        return np.minimum(self.codes(times), len(self) - 1)

    def merged(self, count: int) -> Self:
        """As at most so many. They grow by a constant factor with age, and the last stays whole."""
        if len(self) <= count:
            return self
        factors = np.geomspace(1 + 1 / count**2, len(self) ** (1 / (count - 1)), 1000)
        factor = factors[np.searchsorted((factors**count - 1) / (factors - 1), len(self))]
        ends = np.floor(np.cumsum(factor ** np.arange(count))).astype(np.intp)
        first = np.unique(len(self) - ends.clip(max=len(self)))
        first[0] = 0
        sizes = np.add.reduceat(self.sizes, first)
        ages = np.add.reduceat(self.sizes * self.ages, first) / sizes
        return replace(self, bounds=self.bounds[[*first, -1]], ages=ages, sizes=sizes)
