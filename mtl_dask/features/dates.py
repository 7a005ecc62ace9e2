"""Dates as a trend and as positions in the week, the year and the day."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block

_WAVES = ("sin", "cos", "sin2", "cos2")
_PARTS = {
    "trend": ["days"],
    "weekday": ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"],
    "season": [f"season {wave}" for wave in _WAVES],
    "hour": [f"hour {wave}" for wave in _WAVES],
}
#: Every column that a date can become.
DATE_COLUMNS = [column for columns in _PARTS.values() for column in columns]


def distinct_days(name: str, block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Each row's code among the distinct times, and those in days since 1970; NaN for a gap."""
    column = block.columns[name]
    if column.dtype.kind != "M":
        block.require(pd.isna(column), f"column {name!r} holds something other than a date")
        return np.zeros(len(block), np.intp), np.array([np.nan])
    codes, times = pd.factorize(column, use_na_sentinel=False)
    return codes, (times - np.datetime64(0, "D")) / np.timedelta64(1, "D")


def date_columns(days: np.ndarray) -> np.ndarray:
    """All of DATE_COLUMNS."""
    # 1 January 1970 was a Thursday.
    weekday = (np.floor(days)[:, None] + 3) % 7 == np.arange(7)
    waves = [
        wave(2 * np.pi * harmonic * turns)
        for turns in (days / 365.2425 % 1, days % 1)
        for harmonic in (1, 2)
        for wave in (np.sin, np.cos)
    ]
    # Rounded, or a wave that should be constant would be standardised into noise.
    columns = np.column_stack([days, weekday, *np.round(waves, 9)])
    columns[np.isnan(days)] = np.nan
    return columns


def chosen_columns(parts: Sequence[str] | str, days: float, hours: float) -> list[int]:
    """Positions in DATE_COLUMNS, given the ranges of the dates and of their times of day.

    A cycle that the data does not span would be mistaken for the trend, and extrapolated.
    """
    if parts == "auto":
        spanned = {"trend": True, "weekday": days >= 13, "season": days >= 360, "hour": hours > 1}
        parts = [part for part in spanned if spanned[part]]
    wanted = {column for part in parts for column in _PARTS[part]}
    return [position for position, column in enumerate(DATE_COLUMNS) if column in wanted]
