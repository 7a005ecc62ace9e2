"""The forecasts that need no model: each task's mean, and its last value."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from mtl_dask.core import labels
from mtl_dask.core.block import Block, as_numbers
from mtl_dask.core.labels import LabelCodes
from mtl_dask.metrics.level_sums import LevelSums


class Target(NamedTuple):
    """What the rows' y is."""

    names: tuple[str, ...]
    is_class: bool
    #: Whether an offset is the log of an exposure. Otherwise it is added to the forecast.
    has_log_link: bool
    #: The key of the time in `Block.columns`.
    time: str

    def by_task(self, block: Block) -> Block:
        """Without features, and with a row for each row and column of a 2-D y."""
        block = replace(block, X=np.empty((len(block), 0)))
        if not self.is_class:
            block = replace(block, y=as_numbers(block.y, "the target"))
            block.require_finite(block.y, self.names)
        if (count := len(self.names)) == 1:
            task = np.zeros(len(block), np.int64) if block.task is None else block.task
            return replace(block, task=task)
        task = np.tile(np.array(self.names, object), len(block))
        repeated = replace(block, y=None).take(np.arange(len(block)).repeat(count))
        return replace(repeated, y=block.y.ravel(), task=task)


@dataclass(frozen=True)
class Baselines:
    tasks: np.ndarray
    #: Empty for numbers.
    classes: np.ndarray
    #: (tasks, 2, columns), over all of a task's rows and over those of its last time: the sums of
    #: the weight and of y, or the weight of each class.
    sums: np.ndarray
    last_time: np.ndarray
    rows: int

    @classmethod
    def of(cls, target: Target, blocks: Iterator[Block]) -> Self:
        none = np.empty(0, np.int64)
        total = cls(none, none, np.empty((0, 2, 0 if target.is_class else 2)), np.empty(0), 0)
        for block in filter(len, (each.counted().exposed() for each in blocks)):
            total = cls.merge([total, cls._of_block(target, target.by_task(block))])
        return total

    @classmethod
    def _of_block(cls, target: Target, block: Block) -> Self:
        codes, tasks = labels.distinct(block.task, block, "task")
        classes, offset = np.empty(0, np.int64), 0.0 if block.offset is None else block.offset
        if target.is_class:
            label, found = labels.distinct(block.y, block, "class")
            classes, (order,) = labels.union([found], "class")
            values = np.eye(len(classes))[order[label]]
        else:
            values = np.empty((len(block), 2))
            if target.has_log_link:
                values[:, 0], values[:, 1] = np.exp(offset), block.y
            else:
                values[:, 0], values[:, 1] = 1, block.y - offset
        times, last = block.columns[target.time], np.full(len(tasks), -np.inf)
        np.maximum.at(last, codes, times)
        weights = block.weights, block.weights * (times == last[codes])
        sums = np.stack([LevelSums.of(codes, tasks, values, w).values for w in weights], axis=1)
        return cls(tasks, classes, sums, last, len(block))

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        if len(parts := [part for part in parts if part.rows] or parts[:1]) == 1:
            return parts[0]
        tasks, task_codes = labels.union([part.tasks for part in parts], "task")
        classes, class_codes = labels.union([part.classes for part in parts], "class")
        sums, last = np.zeros((len(tasks), 2, len(classes) or 2)), np.full(len(tasks), -np.inf)
        for part, codes in zip(parts, task_codes, strict=True):
            last[codes] = np.maximum(last[codes], part.last_time)
        for part, codes, columns in zip(parts, task_codes, class_codes, strict=True):
            own = np.zeros((len(codes), *sums.shape[1:]))
            own[..., columns if len(classes) else slice(None)] = part.sums
            own[:, 1] *= (part.last_time == last[codes])[:, None]
            sums[codes] += own
        return cls(tasks, classes, sums, last, sum(part.rows for part in parts))

    def scaled(self, factor: float) -> Self:
        return replace(self, sums=self.sums * factor)

    @property
    def naive(self) -> "NaiveForecasts":
        total = self.sums[:, 0].sum(axis=0)
        sums = np.concatenate([self.sums, np.tile(total, (1, 2, 1))])
        if not len(self.classes):
            return NaiveForecasts(self.tasks, sums[..., 1] / sums[..., 0])
        # One more row at the overall rates, or a class that a task has not had would cost infinity.
        sums += total / self.rows
        return NaiveForecasts(self.tasks, sums / sums.sum(axis=2, keepdims=True))


@dataclass(frozen=True)
class NaiveForecasts:
    tasks: np.ndarray
    #: (tasks + 1, 2): the mean and the last value; for classes, an axis of their chances. The last
    #: row is for a new task, which gets the mean of all rows.
    levels: np.ndarray

    @cached_property
    def _codes(self) -> LabelCodes:
        return LabelCodes("task", self.tasks)

    def forecasts(self, target: Target, block: Block) -> list[np.ndarray]:
        """By the mean and by the last value, for rows as `Target.by_task` gives them."""
        found = list(self.levels.take(self._codes.find(block.task, block), axis=0).swapaxes(0, 1))
        if target.is_class or (offset := block.offset) is None:
            return found
        return [each * np.exp(offset) if target.has_log_link else each + offset for each in found]
