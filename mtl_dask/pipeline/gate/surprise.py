"""How unlike the known rows each night's new ones are, which sets how much harm is let through.

Where new rows are unlike any before, a little harm to the known ones gives them away.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

#: A night surprises at so many times the median size of the last nights', within bounds.
TIMES_USUAL, LEAST, MOST = 5, np.log(1.15), np.log(2)
FEWEST_NIGHTS, NIGHTS = 5, 28
#: A new day with so many times the usual rows surprises too: they may be duplicates.
TIMES_USUAL_ROWS = 3


def surprise(new: np.ndarray, known: np.ndarray, min_rows: int) -> float:
    """The log of the champion's mean loss on new rows over that on known ones. NaN for too few."""
    if min(len(new), len(known)) < min_rows:
        return np.nan
    tiny = np.finfo(float).tiny
    return float(np.log(new.mean() + tiny) - np.log(known.mean() + tiny))


def has_swollen_day(now: Mapping[int, int], before: Mapping[int, int]) -> bool:
    """Both give the rows of each day. Undated rows are all of day 0, which grows every night."""
    most = TIMES_USUAL_ROWS * np.median(list(before.values()))
    return any(day and rows > max(most, before.get(day, 0)) for day, rows in now.items())


@dataclass(frozen=True, eq=False)
class Surprises:
    tonight: float
    #: Of the nights that were promoted, latest first.
    earlier: np.ndarray

    @property
    def limit(self) -> float:
        sizes = np.abs(self.earlier[~np.isnan(self.earlier)])
        if len(sizes) < FEWEST_NIGHTS:
            return float(MOST)
        return float(np.clip(TIMES_USUAL * np.median(sizes), LEAST, MOST))

    def strictness(self) -> float:
        """The factor on the tolerance against the champion."""
        return 0.2 if self.tonight > self.limit else 1.0

    def leeway(self, nights: int, later_rows: float) -> float:
        """The factor against the champion of so many nights ago, given the share of later rows."""
        drifting = self.strictness() * (1 + 2 * later_rows)
        # A champion that has learned from wrong rows is less surprised by more of them.
        if (self.earlier[:nights] > self.limit).any():
            return min(drifting, 0.5)
        return drifting

    def handed_on(self) -> list[float]:
        return [self.tonight, *self.earlier.tolist()][:NIGHTS]
