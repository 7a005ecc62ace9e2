"""Reference rows as if they were still to come.

A model with drift scores a row by the level of its own period, so a wrong day can take over the
latest level, and with it every forecast, and leave the scores of earlier rows as they were.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import date
from functools import partial

import numpy as np
import pandas as pd

from mtl_dask.pipeline.gate.reference import Evidence
from mtl_dask.pipeline.gate.sample import Sample

#: A challenger's latest level may be twice as far from the window's levels as the champion's is.
#: That adds so many times what the champion loses by forecasting.
SWINGS = 3


def moved_ahead(evidence: Evidence, time: str, days: Collection[int]) -> Evidence | None:
    """Dates move to the week after the window's days, and numbers to the step after the last."""
    found = [each.column(time) for each in (evidence.current, evidence.new) if len(each)]
    if any(times is None for times in found) or not len(evidence.kept):
        return None
    if last := max(days):
        # A week or less shows no weekdays, and says little about a whole week to come.
        cycle = np.timedelta64(7 if last - min(days) >= 7 else 1, "D")
        move = partial(_next_cycle, np.datetime64(date.fromordinal(last + 1), "us"), cycle)
    elif all(times.dtype.kind in "iuf" for times in found):
        steps = np.unique(pd.Series(np.concatenate(found)).dropna())
        if len(steps) < 2:
            return None
        move = partial(np.full_like, fill_value=2 * steps[-1] - steps[-2])
    else:
        return None
    kept, current = (_moved(each, time, move) for each in (evidence.kept, evidence.current))
    return replace(evidence, kept=kept, current=current)


def latest_rows(sample: Sample, time: str) -> np.ndarray:
    """The last quarter."""
    return pd.Series(sample.column(time)).rank(method="max", pct=True).to_numpy() > 0.75


def allowance(swings: np.ndarray, tasks: np.ndarray | None = None) -> np.ndarray:
    """What a challenger may add to each loss, given what forecasting adds to the champion's."""
    overall = np.maximum(swings.mean(axis=0), 0)
    if tasks is None:
        return SWINGS * overall
    by_task = pd.DataFrame(swings).groupby(pd.factorize(tasks)[0]).transform("mean")
    return SWINGS * np.maximum(by_task.to_numpy(), overall)


def _next_cycle(start: np.datetime64, cycle: np.timedelta64, times: np.ndarray) -> np.ndarray:
    """Each keeps its place in the cycle."""
    return start + (times - start) % cycle


def _moved(sample: Sample, time: str, move: Callable[[np.ndarray], np.ndarray]) -> Sample:
    times = sample.column(time)
    return sample if times is None else sample.with_column(time, move(times))
