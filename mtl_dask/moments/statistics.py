"""Moments in partitions: one in memory, or many on a cluster. No task is in more than one."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from operator import methodcaller
from typing import Any, Self

import numpy as np

from mtl_dask.core import labels
from mtl_dask.engine.partitions import Partitions
from mtl_dask.moments.labelled import Moments


@dataclass(frozen=True)
class Statistics:
    """Folds, holdouts and class weights are views of it."""

    partitions: Partitions[Moments]

    @classmethod
    def whole(cls, moments: Moments) -> Self:
        return cls(Partitions([moments]))

    @classmethod
    def sharded(cls, client: Any, futures: list[Any]) -> "Statistics":
        """Every partition then knows of every class."""
        classes = Partitions[Moments](futures, client).map(_used_classes)
        filled = cls(Partitions(list(compress(futures, map(len, classes))) or futures[:1], client))
        known, _ = labels.union([each for each in classes if len(each)] or classes, "class")
        return filled.view(methodcaller("with_classes", known))

    @property
    def is_sharded(self) -> bool:
        return self.partitions.client is not None

    @cached_property
    def partition_counts(self) -> list[Moments]:
        return self.partitions.map(Moments.counts)

    @cached_property
    def counts(self) -> Moments:
        """The weight and the rows of each task, fold and class, with no columns."""
        return _merged(self.partition_counts)

    @cached_property
    def pooled(self) -> Moments:
        """All rows as one task."""
        return _merged(self.partitions.map(Moments.as_one_task))

    def view(self, step: Callable[[Moments], Moments]) -> "Statistics":
        """After a step that treats each task on its own."""
        return Statistics(self.partitions.view(step))

    def of_folds(self, folds: Collection[int]) -> "Statistics":
        """Without the partitions that have no rows in them."""
        present = [np.isin(counts.fold, list(folds)) for counts in self.partition_counts]
        if all(map(np.all, present)):
            return self
        parts = list(compress(self.partitions.parts, map(np.any, present)))
        filled = replace(self.partitions, parts=parts or self.partitions.parts[:1])
        return Statistics(filled).view(methodcaller("of_folds", folds))

    def without_unused_classes(self) -> "Statistics":
        used = self.view(Moments.without_unused_labels)
        return used.view(methodcaller("with_classes", used.counts.classes))

    def of_tasks(self, tasks: np.ndarray) -> Moments:
        """The moments of a few tasks, in this process."""
        return _merged(self.partitions.map(methodcaller("of_tasks", tasks)))

    def gathered(self) -> Moments:
        """All the moments, in this process."""
        return _merged(self.partitions.gathered())


def _used_classes(moments: Moments) -> np.ndarray:
    return moments.classes if len(moments.cells) else moments.classes[:0]


def _merged(parts: list[Moments]) -> Moments:
    return parts[0] if len(parts) == 1 else Moments.merge(parts)
