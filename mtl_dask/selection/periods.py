"""Cut rows into periods of time, for validation that trains on the past alone."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block, Column
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError, first_line
from mtl_dask.selection.folds import ColumnOf

#: Beyond this many distinct times, those with the least hashes stand for the rest.
MOST_TIMES = 2**16


def as_times(values: Column) -> np.ndarray:
    """Numbers as they are; dates, and ISO 8601 text, in microseconds."""
    values = np.asarray(values)
    if values.dtype.kind in "iuf":
        return values
    try:
        dates = pd.to_datetime(values, format="ISO8601")
    except (ValueError, TypeError) as error:
        problem = first_line(error).removesuffix(" You might want to try:")
        raise DataError(f"times must be numbers, dates or ISO 8601 text: {problem}") from error
    return dates.tz_localize(None).as_unit("us").to_numpy()


def period_of(block: Block, cuts: np.ndarray, column: ColumnOf) -> np.ndarray:
    """How many of the cuts each row's time has reached."""
    times = times_of(block, column)
    if (times.dtype.kind == "M") != (cuts.dtype.kind == "M"):
        raise DataError(f"times such as {times[0]} cannot be compared with the cut {cuts[0]}")
    return np.searchsorted(cuts, times, side="right")


def even_cuts(source: Source, column: ColumnOf, periods: int) -> np.ndarray:
    """The times that start all periods but the first, so that each has about as many rows."""
    counts = scan(source, partial(_count_times, column), _merge_counts, "Reading times")
    if len(counts) < 2:
        raise DataError(f"time-ordered folds need at least two distinct times, not {len(counts)}")
    before = counts.to_numpy().cumsum()[:-1] / counts.sum()
    nearest = [np.abs(before - number / periods).argmin() for number in range(1, periods)]
    return counts.index.to_numpy()[1:][np.unique(nearest)]


def latest_period(source: Source, column: ColumnOf, share: float) -> tuple[Any, Any] | None:
    """The first and last of the latest times, among the rows that have one."""
    dated = source.filter(partial(has_time, column))
    counts = scan(dated, partial(_count_times, column), _merge_counts, "Reading times")
    if len(counts) < 2:
        return None
    times = counts.index.to_numpy()
    return times[first_of_latest(counts.to_numpy(), share)], times[-1]


def first_of_latest(counts: np.ndarray, share: float) -> int:
    """Where the latest times start that hold about a share of the rows: some, but never all."""
    return 1 + int(np.abs(counts.cumsum()[:-1] / counts.sum() - (1 - share)).argmin())


def kept_column(name: str, block: Block) -> Column:
    return block.columns[name]


def has_time(column: ColumnOf, block: Block) -> np.ndarray:
    return ~pd.isna(column(block))


def times_of(block: Block, column: ColumnOf) -> np.ndarray:
    values = column(block)
    block.require(~pd.isna(values), "the time is missing")
    if isinstance(values, pd.Categorical):
        return as_times(values.categories)[values.codes]
    return as_times(values)


def _count_times(column: ColumnOf, blocks: Iterator[Block]) -> pd.Series:
    counts = pd.Series([], dtype=np.int64)
    for block in blocks:
        counts = _merge_counts(
            [counts, pd.Series(times_of(block, column)).value_counts(sort=False)]
        )
    return counts


def _merge_counts(parts: Sequence[pd.Series]) -> pd.Series:
    counts = pd.concat([part for part in parts if len(part)] or parts).groupby(level=0).sum()
    if len(counts) <= MOST_TIMES:
        return counts
    hashes = pd.util.hash_array(counts.index.to_numpy().astype(np.float64))
    # The latest always stays, since it ends the latest period.
    hashes[-1] = 0
    return counts.iloc[np.sort(np.argpartition(hashes, MOST_TIMES)[:MOST_TIMES])]
