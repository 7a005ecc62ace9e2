"""How unlike the known rows each night's new ones are, which sets how much harm is let through.

Where new rows are unlike any before, a little harm to the known ones gives them away.
"""

from dataclasses import dataclass

import numpy as np

#: A night surprises at so many times the median size of the last nights', within bounds.
TIMES_USUAL, LEAST, MOST = 5, np.log(1.15), np.log(3)
FEWEST_NIGHTS, NIGHTS = 5, 28
#: With a limit below this, days hardly differ, so a model has no reason to drift.
STEADY = np.log(1.5)


def surprise(new: np.ndarray, known: np.ndarray, min_rows: int) -> float:
    """The log of the champion's mean loss on new rows over that on known ones. NaN for too few."""
    if min(len(new), len(known)) < min_rows:
        return np.nan
    tiny = np.finfo(float).tiny
    return float(np.log(new.mean() + tiny) - np.log(known.mean() + tiny))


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
        if self.limit < STEADY and (self.earlier[:nights] > self.limit).any():
            return min(drifting, 0.5)
        return drifting

    def handed_on(self) -> list[float]:
        return [self.tonight, *self.earlier.tolist()][:NIGHTS]
