"""Dates as a trend and as positions in the week, the year and the day."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block
from mtl_dask.formula.arrays import Evaluation
from mtl_dask.formula.dates import DATE_COLUMNS, DATE_PARTS, date_features
from mtl_dask.formula.graph import Formula

_FORMULA = Formula()
_FEATURES = date_features(("number", "days"), _FORMULA.step)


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
    evaluate = Evaluation(lambda _: days, len(days), formula=_FORMULA)
    columns = np.column_stack([evaluate(feature) for feature in _FEATURES])
    columns[np.isnan(days)] = np.nan
    return columns


def chosen_columns(
    parts: Sequence[str] | str, spans: np.ndarray, means: np.ndarray, drifts: bool
) -> list[int]:
    """Positions in DATE_COLUMNS, given their means and the ranges of the days and the hours.

    A cycle that the data does not span would be mistaken for the trend, and extrapolated. Where
    levels drift there is no trend, and a cycle needs more repeats to be told from their moves.
    """
    if parts == "auto":
        days, hours = spans
        weekdays = np.count_nonzero(means[np.isin(DATE_COLUMNS, DATE_PARTS["weekday"])])
        spanned = {
            "trend": not drifts,
            "weekday": (days >= 20 and weekdays > 1) if drifts else days >= 13,
            "season": days >= (540 if drifts else 360),
            "hour": hours > 1,
        }
        parts = [part for part in spanned if spanned[part]]
    wanted = {column for part in parts for column in DATE_PARTS[part]}
    return [position for position, column in enumerate(DATE_COLUMNS) if column in wanted]
