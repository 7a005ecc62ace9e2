"""The pass that adds up the errors of one origin's forecasts, by time, task and group."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import ndtri

from mtl_dask.core import labels
from mtl_dask.core.block import Block
from mtl_dask.core.labels import LabelCodes
from mtl_dask.errors import LimitError
from mtl_dask.metrics.baselines import NaiveForecasts, Target
from mtl_dask.metrics.level_sums import LevelSums
from mtl_dask.metrics.tally import deviance_family, require_supported
from mtl_dask.model import Model, intervals
from mtl_dask.model.families import bounded_exp

MODELS = ("multi-task", "task-mean", "last-value")
#: What is added up for the rows, and then for each model: of numbers, or of classes.
#: "covered" is of the rows that got an interval, whose weight is "sampled".
ROW_SUMS = ("rows", "weight", "actual", "magnitude", "covered", "sampled")
NUMBER_SUMS = ("forecast", "absolute_error", "squared_error", "deviance")
CLASS_SUMS = ("forecast", "log_loss", "brier", "accuracy")
#: The share of outcomes that an interval is to hold.
LEVEL = 0.9
#: In a deviance, a baseline counts as at least this share of the overall mean: 0 has no bound.
LEAST_BASELINE = 0.01
#: Where intervals would cost far more than the forecasts, so many rows get one.
INTERVAL_ROWS = 2000

#: For each row, one over its chance of getting an interval; or zero if it gets none.
Sampling = Callable[[Block], np.ndarray]


class ErrorSums(NamedTuple):
    by_time: LevelSums
    by_task: LevelSums
    by_group: dict[str, LevelSums]

    @classmethod
    def merge(cls, parts: Sequence[Self | None]) -> Self | None:
        """None stands for no rows."""
        if not (found := [part for part in parts if part]):
            return None
        times, tasks, groups = zip(*found, strict=True)
        by_group = {name: LevelSums.merge([own[name] for own in groups]) for name in groups[0]}
        return cls(LevelSums.merge(times), LevelSums.merge(tasks), by_group)


def share_in_common(level: LevelSums, is_class: bool) -> float:
    """The share of the model's squared error that is its labels' mean errors, beyond chance."""
    names = ROW_SUMS + (CLASS_SUMS if is_class else NUMBER_SUMS)
    sums = dict(zip(names, level.values.T, strict=False))
    squares = sums["brier" if is_class else "squared_error"]
    common = np.square(sums["forecast"] - sums["actual"]) / sums["weight"] - squares / sums["rows"]
    return float(common.sum() / (squares.sum() or 1))


@dataclass(frozen=True)
class ForecastScorer:
    model: Model
    has_intervals: bool
    baselines: NaiveForecasts
    target: Target
    sampling: Sampling | None

    @classmethod
    def of(
        cls, model: Model, baselines: NaiveForecasts, target: Target, sampling: Sampling | None
    ) -> Self:
        try:
            uncertainty = None if target.is_class else intervals.uncertainty_for_intervals(model)
            has_intervals = not target.is_class
        except LimitError:
            uncertainty, has_intervals = None, False
        light = replace(model.for_workers(), uncertainty=uncertainty)
        return cls(light, has_intervals, baselines, target, sampling)

    def __call__(self, blocks: Iterator[Block]) -> ErrorSums | None:
        total = None
        for block in filter(len, map(Block.counted, blocks)):
            total = ErrorSums.merge([total, self.errors(block)])
        return total

    def errors(self, block: Block) -> ErrorSums:
        groups = [group for group in self.model.encoder.groups if not group.is_category]
        named = {g.name: g.labels(block, self.model.schema.task, training=True) for g in groups}
        rows = self.target.by_task(replace(block, columns={**block.columns, **named}))
        columns = (self._of_classes if self.target.is_class else self._of_numbers)(block, rows)
        weight = rows.weights
        values = np.array([1 / weight, np.ones(len(rows)), *columns]).T.copy()

        def by(codes: np.ndarray, found: np.ndarray) -> LevelSums:
            return LevelSums.of(codes, found, values, weight)

        return ErrorSums(
            by(*pd.factorize(rows.columns[self.target.time], sort=True)),
            by(*labels.distinct(rows.task, rows, "task")),
            {name: by(*labels.distinct(rows.columns[name], rows, name)) for name in named},
        )

    def _of_numbers(self, block: Block, rows: Block) -> list[np.ndarray]:
        model, y = self.model, rows.y.astype(np.float64)
        mean, family = model.prediction(model.score(block)[0]).ravel(), deviance_family(model)
        require_supported(model, rows)
        columns, least = [y, np.abs(y), *self._coverage(block, y, mean)], 0.0
        for forecast in (mean, *self.baselines.forecasts(self.target, rows)):
            squares = np.square(error := forecast - y)
            if family and forecast is not mean:
                exposure = 1.0 if rows.offset is None else bounded_exp(rows.offset)
                least = max(LEAST_BASELINE * self.baselines.levels[-1, 0], 1e-12) * exposure
            deviance = family.deviance(y, np.maximum(forecast, least)) if family else squares
            columns += [forecast, np.abs(error), squares, deviance]
        return columns

    def _coverage(self, block: Block, y: np.ndarray, mean: np.ndarray) -> list[np.ndarray]:
        """The columns "covered" and "sampled"."""
        if not self.has_intervals:
            return [np.full(len(y), np.nan), np.ones(len(y))]
        if self.sampling is None:
            return [self._covered(block, y, mean), np.ones(len(y))]
        of_rows, covered = self.sampling(block), np.zeros(len(y))
        sampled = of_rows.repeat(len(self.target.names))
        if (chosen := sampled > 0).any():
            covered[chosen] = self._covered(block.take(of_rows > 0), y[chosen], mean[chosen])
        return [covered * sampled, sampled]

    def _covered(self, block: Block, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Whether the interval holds each y. A value with a chance of its own may count in part."""
        tail = (1 - LEVEL) / 2
        if deviance_family(self.model) is None:
            deviations = intervals.deviations(self.model, block).ravel()
            return np.abs(y - mean) <= -ndtri(tail) * deviations
        outcomes = intervals.outcomes(self.model, block)
        upto = outcomes.cdf(y)
        below = outcomes.cdf(y - outcomes.unit) if outcomes.are_counts else upto * (y > 0)
        inside = upto.clip(tail, 1 - tail) - below.clip(tail, 1 - tail)
        whole = 1.0 * ((tail <= upto) & (upto <= 1 - tail))
        return np.divide(inside, upto - below, out=whole, where=upto > below)

    def _of_classes(self, block: Block, rows: Block) -> list[np.ndarray]:
        model, unknown = self.model, np.full(len(rows), np.nan)
        assert model.classes is not None
        scores, classes = model.score(block)[0], LabelCodes("class", model.classes)
        label, is_binary = classes.find(rows.y, rows), len(model.classes) == 2
        # A class that is new after the origin has no column, and so no chance.
        truth = label[:, None] == np.arange(len(model.classes))
        own = np.full(truth.shape, np.nan)
        if model.calibration is not None:
            own = model.probability(scores, model.task_codes(block))
        if model.columns_are_tasks and model.calibration is not None:
            own = np.column_stack([1 - own.ravel(), own.ravel()])
        actual = truth[:, 1] if is_binary else unknown
        columns = [actual, actual, unknown, np.ones(len(rows))]
        for chances in (own, *self.baselines.forecasts(self.target, rows)):
            chosen = chances.argmax(axis=1)
            if chances is own:
                chosen = classes.find(model.prediction(scores).ravel(), rows)
            given = np.maximum((chances * truth).sum(axis=1), np.finfo(float).eps)
            squares = np.square(chances - truth).sum(axis=1) + (label < 0)
            forecast = chances[:, 1] if is_binary else unknown
            columns += [forecast, -np.log(given), squares / (1 + is_binary), chosen == label]
        return columns
