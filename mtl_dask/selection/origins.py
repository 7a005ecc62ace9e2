"""The origins and the horizon of a backtest, from the times that its rows have."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from mtl_dask.errors import DataError, SettingsError

ORIGINS = 4
MONTH = 365.25 / 12
#: The periods that are forecast by default, for dates that are so many days apart. Else one.
USUAL_HORIZONS = {1: 7, 7: 4, MONTH: 3}


class Origin(NamedTuple):
    #: The last time that the model sees, and the last that it forecasts.
    time: float
    end: float


@dataclass(frozen=True)
class Calendar:
    """Times as periods of equal length, counted back from the last. Dates are days since 1970."""

    #: Those that have rows, in order.
    times: np.ndarray
    are_dates: bool
    spacing: float

    @classmethod
    def of(cls, times: np.ndarray, are_dates: bool) -> Self:
        if len(times) < 2:
            raise DataError(f"a backtest needs rows of at least two times, not {len(times)}")
        spacing = float(np.quantile(np.diff(times), 0.5, method="lower"))
        if are_dates and (months := round(spacing / MONTH)) and abs(spacing - months * MONTH) <= 3:
            spacing = months * MONTH
        periods = (times[-1] - times) / spacing
        if np.abs(periods - periods.round()).max() < 0.3 and np.diff(periods.round()).all():
            return cls(times, are_dates, spacing)
        if (times % 1).any():
            raise DataError("times must be dates, whole numbers or evenly spaced numbers")
        return cls(times, are_dates, 1.0)

    def origins(self, count: int | None, horizon: float | None) -> list[Origin]:
        """A horizon apart, with the last one's forecasts ending at the last time.

        By default they leave at least half the history before the first, if there can be one.
        """
        if count is not None and not (isinstance(count, int | np.integer) and count > 0):
            raise SettingsError(f"origins is a whole number above 0, not {count!r}")
        ages, periods = self._ages(self.times), self._periods_in(horizon)
        origins, end = list[Origin](), 0
        while len(origins) < (count or ORIGINS) and (age := end + periods) <= ages[0]:
            if origins and not count and 2 * age > ages[0] + 1:
                break
            origins.append(Origin(self._time_at(age, ages), self._time_at(end, ages)))
            # Stretches with no rows are passed over.
            end = ages[ages >= age][-1]
        if len(origins) < (count or 1):
            first, last = self.labels(self.times[[0, -1]]).astype(str)
            raise DataError(
                f"the times from {first} to {last} have room for {len(origins)} origin(s) with a "
                f"horizon of {self._in_words(periods * self.spacing)}, not for {count or 1}"
            )
        return origins[::-1]

    def distance(self, origin: Any, times: Any) -> Any:
        """From an origin to later times, in days or the numbers' units. Months are all alike."""
        distance = (self._ages(origin) - self._ages(times)) * self.spacing
        return distance.round().astype(np.int64) if self._are_whole else distance.round(9)

    def labels(self, times: Any) -> pd.Index:
        """Times as the data has them."""
        times = np.asarray(times, np.int64 if self._are_whole else np.float64)
        return pd.Index(times.astype("datetime64[D]") if self.are_dates else times)

    @property
    def _are_whole(self) -> bool:
        return not (self.times % 1).any()

    def _ages(self, times: Any) -> Any:
        return np.rint((self.times[-1] - times) / self.spacing)

    def _time_at(self, age: int, ages: np.ndarray) -> float:
        if (ages == age).any():
            return float(self.times[ages == age][0])
        time = float(self.times[-1] - age * self.spacing)
        return round(time) if self._are_whole else time

    def _periods_in(self, horizon: float | None) -> int:
        if horizon is None:
            periods = int(self._ages(self.times[0])) + 1
            usual = USUAL_HORIZONS.get(self.spacing, 1) if self.are_dates else periods // 12
            return max(1, min(usual, periods // 4))
        if not (isinstance(horizon, Real) and 0 < horizon < np.inf):
            unit = "days" if self.are_dates else "the time's units"
            raise SettingsError(f"horizon is a number of {unit} above 0, not {horizon!r}")
        # The margin makes 30 days a month, and 90 three.
        if not (periods := int(horizon / self.spacing + 0.1)):
            raise SettingsError(
                f"a horizon of {self._in_words(horizon)} reaches no rows: "
                f"the times are {self._in_words(self.spacing)} apart"
            )
        return periods

    def _in_words(self, length: float) -> str:
        return f"{length:.0f} day(s)" if self.are_dates else f"{length:g}"
