"""Whether the served versions have lost accuracy, and for long enough to say so.

A period is judged by its loss over that of each task's mean on the same rows, since a stormy day
or a larger season raises both.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mtl_dask.pipeline.config.spec import Decay
from mtl_dask.pipeline.registry.history import HistoryEntry, sums_in

#: The usual loss is the median of so many earlier periods, at least and at most.
FEWEST_USUAL, MOST_USUAL = 5, 56
#: A period with fewer rows is joined to the one before it.
FEWEST_ROWS = 30
#: A period is worse only if it is so many robust standard deviations above the usual.
DEVIATIONS = 1.5


def decay_in(entries: Sequence[HistoryEntry], settings: Decay) -> str:
    """In words, or "" if there is none."""
    return decay_of(relative_losses(entries), settings)


def decay_of(ratios: pd.Series, settings: Decay) -> str:
    recent, earlier = ratios.iloc[-settings.periods :], ratios.iloc[: -settings.periods]
    if len(earlier := np.log(earlier.iloc[-MOST_USUAL:])) < FEWEST_USUAL:
        return ""
    usual = earlier.median()
    noise = 1.4826 * (earlier - usual).abs().median()
    if np.log(recent.min()) <= usual + max(np.log1p(settings.tolerance), DEVIATIONS * noise):
        return ""
    return (
        f"in each of the last {len(recent)} periods, since {recent.index[0]}, the realised loss "
        f"was at least {recent.min():.3g} times that of the tasks' means, "
        f"where {np.exp(usual):.3g} is usual"
    )


def relative_losses(entries: Sequence[HistoryEntry]) -> pd.Series:
    """By day, or without dates by run."""
    if (sums := sums_in(entries)).empty:
        return pd.Series()
    sums = sums[(sums["metric"] == sums["metric"].iloc[-1]) & sums["baseline_loss"].notna()]
    dated = sums["day"].notna()
    sums = sums[dated == dated.iloc[-1]] if len(sums) else sums
    runs = {entry.number: f"run {entry.run}" for entry in entries}
    period = sums["day"] if dated.iloc[-1:].all() else sums["entry"]
    sums = sums.groupby(period)[["rows", "loss", "baseline_loss"]].sum()
    losses, baselines, rows, ratios = 0.0, 0.0, 0, {}
    for label, each in sums.iloc[::-1].iterrows():
        losses, baselines = losses + each["loss"], baselines + each["baseline_loss"]
        if (rows := rows + each["rows"]) >= FEWEST_ROWS and baselines > 0:
            # An exact fit has a loss that differs only by rounding.
            ratios[runs.get(label, label)] = max(losses / baselines, 1e-9)
            losses, baselines, rows = 0.0, 0.0, 0
    return pd.Series(ratios, dtype=float).iloc[::-1]
