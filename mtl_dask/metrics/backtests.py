"""What a backtest found, as frames."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from mtl_dask.metrics.forecast_errors import (
    CLASS_SUMS,
    LEVEL,
    MODELS,
    NUMBER_SUMS,
    ROW_SUMS,
    ErrorSums,
)
from mtl_dask.metrics.level_sums import LevelSums


@dataclass(frozen=True, eq=False)
class Backtest:
    """The errors of forecasts from rolling origins, beside each task's mean and last value.

    `overall` is indexed by model: "multi-task", "task-mean" and "last-value". The others are
    indexed by model and then by what they are named for. A metric that is undefined is NaN.
    """

    overall: pd.DataFrame
    by_origin: pd.DataFrame = field(repr=False)
    by_horizon: pd.DataFrame = field(repr=False)
    by_task: pd.DataFrame = field(repr=False)
    by_group: dict[str, pd.DataFrame] = field(repr=False)
    #: Indexed by time alone: its "origin", "horizon" and "rows", and the totals "actual" and
    #: "forecast", the "low" and "high" of a band, "task-mean" and "last-value".
    by_date: pd.DataFrame = field(repr=False)

    @property
    def origins(self) -> pd.Index:
        return self.by_origin.index.unique("origin")

    def to_dict(self) -> dict[str, Any]:
        """Each frame as a list of records, with dates as text."""
        frames = {name: _records(own) for name, own in vars(self).items() if name != "by_group"}
        return frames | {"by_group": {name: _records(own) for name, own in self.by_group.items()}}


def backtest_of(errors: ErrorSums, dates: pd.DataFrame, is_class: bool) -> Backtest:
    """`dates` has the "origin" and the "horizon" of each time of the errors."""
    sums = errors.by_time.values

    def by(name: str, level: LevelSums) -> pd.DataFrame:
        return _metrics(level.values, pd.Index(level.labels, name=name), is_class)

    def over_dates(name: str, keys: Any) -> pd.DataFrame:
        return by(name, LevelSums.by(keys, sums))

    return Backtest(
        over_dates("all", np.ones(len(dates))).droplevel("all"),
        over_dates("origin", dates["origin"]),
        over_dates("horizon", dates["horizon"]),
        by("task", errors.by_task),
        {name: by("level", own) for name, own in errors.by_group.items()},
        _totals(sums, dates),
    )


def _named(sums: np.ndarray, model: int, names: Sequence[str]) -> dict[str, np.ndarray]:
    own = np.split(sums[:, len(ROW_SUMS) :], len(MODELS), axis=1)[model]
    return dict(zip(ROW_SUMS, sums.T, strict=False)) | dict(zip(names, own.T, strict=True))


def _metrics(sums: np.ndarray, index: pd.Index, is_class: bool) -> pd.DataFrame:
    frames = {}
    for number, model in enumerate(MODELS):
        own = _named(sums, number, CLASS_SUMS if is_class else NUMBER_SUMS)
        weight, magnitude = own["weight"], np.where(own["magnitude"] > 0, own["magnitude"], np.nan)
        bias = (own["forecast"] - own["actual"]) / magnitude
        if is_class:
            metrics = {name: own[name] / weight for name in CLASS_SUMS[1:]} | {"bias": bias}
        else:
            # The baselines have no intervals.
            sampled = np.where((own["sampled"] > 0) & (number == 0), own["sampled"], np.nan)
            metrics = {
                "wape": own["absolute_error"] / magnitude,
                "bias": bias,
                "rmse": np.sqrt(own["squared_error"] / weight),
                "mae": own["absolute_error"] / weight,
                "deviance": own["deviance"] / weight,
                "coverage": own["covered"] / sampled,
            }
        frames[model] = pd.DataFrame({"rows": own["rows"].round().astype(int), **metrics}, index)
    return pd.concat(frames, names=["model"])


def _totals(sums: np.ndarray, dates: pd.DataFrame) -> pd.DataFrame:
    """Rows of one date err together, so the band comes from the totals' errors, not the rows'.

    Those are the errors that were known at each origin, which leaves the first without a band.
    """
    own, *baselines = (_named(sums, number, NUMBER_SUMS) for number in range(len(MODELS)))
    known = dates["origin"].searchsorted(dates["origin"])
    half_width = band_half_width(own["forecast"] - own["actual"], own["weight"], known)
    return dates.assign(
        rows=own["rows"].round().astype(int),
        actual=own["actual"],
        forecast=own["forecast"],
        low=own["forecast"] - half_width,
        high=own["forecast"] + half_width,
        **{name: each["forecast"] for name, each in zip(MODELS[1:], baselines, strict=True)},
    )


def band_half_width(error: np.ndarray, weight: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Half the width of each total's band, from the first `known` errors. NaN where that is 0."""
    variance = np.r_[np.nan, np.square(error / weight).cumsum()][known] / np.maximum(known, 1)
    return np.asarray(stdtrit(np.maximum(known, 1), (1 + LEVEL) / 2) * np.sqrt(variance) * weight)


def _records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    frame = frame.reset_index()
    frame = frame.astype(dict.fromkeys(frame.select_dtypes("datetime"), str))
    return list(frame.astype(object).where(frame.notna(), None).to_dict("records"))
