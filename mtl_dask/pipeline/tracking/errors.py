"""One pass over some rows: a model's errors at each time, in all and for a few tasks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source
from mtl_dask.features.roles import conformed
from mtl_dask.metrics.baselines import NaiveForecasts, Target
from mtl_dask.metrics.forecast_errors import (
    CLASS_SUMS,
    INTERVAL_ROWS,
    LEVEL,
    NUMBER_SUMS,
    ROW_SUMS,
    ForecastScorer,
)
from mtl_dask.metrics.tally import deviance_family
from mtl_dask.model import Model, intervals
from mtl_dask.pipeline.tracking.means import task_labels

#: What `SumsByTime.totals` has. `covered` is of a sample, whose weight is `sampled`.
SUMS = [
    *("rows", "weight", "actual", "magnitude", "forecast", "absolute_error", "loss"),
    *("baseline_absolute_error", "baseline_loss", "covered", "sampled"),
]
_TIME = "row:period"


class SumsByTime(NamedTuple):
    #: By "time".
    totals: pd.DataFrame
    #: By "task" and "time": rows, weight, actual and forecast; for a single row, low and high.
    tasks: pd.DataFrame

    @classmethod
    def merge(cls, parts: Sequence[Self | None]) -> Self | None:
        """None stands for no rows."""
        if len(found := [part for part in parts if part]) < 2:
            return found[0] if found else None
        return cls(*(_added(pd.concat(frames)) for frames in zip(*found, strict=True)))


def loss_name(model: Model) -> str:
    if model.classes is not None:
        return "error rate" if model.calibration is None else "log-loss"
    family = deviance_family(model)
    return f"{family.name} deviance" if family else "squared error"


def sums_by_time(
    source: Source,
    model: Model,
    means: NaiveForecasts | None,
    time_of: Callable[[Block], np.ndarray],
    tasks: Sequence[int],
) -> SumsByTime | None:
    """`tasks` are positions among the model's. A new task gets the shared model."""
    has_log_link = deviance_family(model) is not None
    target = Target(model.schema.target, model.classes is not None, has_log_link, _TIME)
    baselines = means or _unknown_means(model)
    scorer = ForecastScorer.of(
        replace(model, parameters={}), baselines, target, _some_of_each_block
    )
    job = _Summing(scorer, time_of, np.array(tasks, np.intp))
    sums = scan(conformed(source, model.schema), job, SumsByTime.merge, "Scoring")
    if sums is None:
        return None
    if means is None:
        sums.totals[["baseline_absolute_error", "baseline_loss"]] = np.nan
    sums.tasks.loc[sums.tasks["rows"] > 1, ["low", "high"]] = np.nan
    return sums


def figures_of(sums: pd.DataFrame) -> pd.DataFrame:
    """What compares across versions and nights, for each row of sums. NaN where it is undefined."""

    def ratio(top: pd.Series, bottom: str) -> pd.Series:
        return top / sums[bottom].where(sums[bottom] > 0)

    figures = {
        "rows": sums["rows"].round().astype(int),
        "loss": ratio(sums["loss"], "weight"),
        "relative_loss": ratio(sums["loss"], "baseline_loss"),
        "wape": ratio(sums["absolute_error"], "magnitude"),
        "bias": ratio(sums["forecast"] - sums["actual"], "magnitude"),
        "coverage": ratio(sums["covered"], "sampled"),
    }
    return pd.DataFrame(figures)


def by_version(totals: pd.DataFrame) -> list[dict[str, Any]]:
    """The figures of each version, given rows of the history. Undefined ones are left out."""
    if totals.empty:
        return []
    facts = totals.groupby("version").agg(
        first_day=("day", "min"), last_day=("day", "max"), metric=("metric", "last")
    )
    rows = facts.join(figures_of(added_by(totals, "version"))).reset_index().to_dict("records")
    return [{name: value for name, value in row.items() if pd.notna(value)} for row in rows]


def added_by(sums: pd.DataFrame, key: str) -> pd.DataFrame:
    return _added(sums.set_index(key)[SUMS].astype(float))


@dataclass(frozen=True)
class _Summing:
    scorer: ForecastScorer
    time_of: Callable[[Block], np.ndarray]
    tasks: np.ndarray

    def __call__(self, blocks: Iterator[Block]) -> SumsByTime | None:
        total = None
        for block in blocks:
            # Weights that only age the rows would shrink the earlier totals.
            weight = block.weight if self.scorer.model.schema.weight else None
            columns = {**block.columns, _TIME: self.time_of(block)}
            if len(block := replace(block, weight=weight, columns=columns).counted()):
                total = SumsByTime.merge(
                    [total, SumsByTime(self._totals(block), self._of_tasks(block))]
                )
        return total

    def _totals(self, block: Block) -> pd.DataFrame:
        times, values = self.scorer.errors(block).by_time
        is_class = self.scorer.target.is_class
        of_model = CLASS_SUMS if is_class else NUMBER_SUMS
        names = (*ROW_SUMS, *of_model, *(f"baseline_{name}" for name in of_model))
        sums = dict(zip(names, values.T, strict=False))
        for prefix in ("", "baseline_"):
            if not is_class:
                sums[f"{prefix}loss"] = sums[f"{prefix}deviance"]
            elif self.scorer.model.calibration is None:
                sums[f"{prefix}loss"] = sums["weight"] - sums[f"{prefix}accuracy"]
            else:
                sums[f"{prefix}loss"] = sums[f"{prefix}log_loss"]
        columns = {name: sums.get(name, np.nan) for name in SUMS}
        return pd.DataFrame(columns, pd.Index(times, name="time"))

    def _of_tasks(self, block: Block) -> pd.DataFrame:
        model, columns = self.scorer.model, ["rows", "weight", "actual", "forecast", "low", "high"]
        if not model.columns_are_tasks:
            block = block.take(np.isin(model.task_codes(block), self.tasks))
        if not len(block) or not len(self.tasks):
            index = pd.MultiIndex.from_arrays([np.empty(0, int)] * 2, names=["task", "time"])
            return pd.DataFrame(index=index, columns=columns, dtype=float)
        # Each array has a column for each target.
        scores, y = model.score(block)[0], np.asarray(block.y).reshape(len(block), -1)
        codes = (
            np.arange(y.shape[1]) if model.columns_are_tasks else model.task_codes(block)[:, None]
        )
        if model.classes is None:
            forecast = model.prediction(scores).reshape(y.shape)
        else:
            chances = model.probability(scores, model.task_codes(block))
            y, forecast = y == model.classes[1], chances[:, -y.shape[1] :]
        times, band = block.columns[_TIME][:, None], np.full((*y.shape, 2), np.nan)
        cells = pd.DataFrame({"task": model.task_codes(block), "time": times[:, 0]})
        if self.scorer.has_intervals and (alone := ~cells.duplicated(keep=False).to_numpy()).any():
            levels = np.array([1 - LEVEL, 1 + LEVEL]) / 2
            found = intervals.quantiles(levels, model, block.take(alone), scores[alone])
            band[alone] = found.reshape(alone.sum(), -1, 2)
        amounts = np.ones(y.shape), y.astype(float), forecast, band[..., 0], band[..., 1]
        arrays = np.broadcast_arrays(
            codes, times, 1.0, *(block.weights[:, None] * a for a in amounts)
        )
        frame = pd.DataFrame(
            dict(zip(["task", "time", *columns], map(np.ravel, arrays), strict=True))
        )
        return _added(frame[frame["task"].isin(self.tasks)].set_index(["task", "time"]))


def _some_of_each_block(block: Block) -> np.ndarray:
    count, weight = min(len(block), INTERVAL_ROWS), np.zeros(len(block))
    weight[np.random.default_rng(0).choice(len(block), count, replace=False)] = len(block) / count
    return weight


def _added(sums: pd.DataFrame) -> pd.DataFrame:
    """Over the rows with the same index. A sum with an unknown part is unknown."""
    levels = sums.index.names
    return sums.groupby(level=levels).sum().mask(sums.isna().groupby(level=levels).any())


def _unknown_means(model: Model) -> NaiveForecasts:
    """They stand in for those that a version of an earlier release lacks."""
    shape = (2, 2) if model.classes is None else (2, 2, len(model.classes))
    return NaiveForecasts(task_labels(model)[:1], np.ones(shape))
