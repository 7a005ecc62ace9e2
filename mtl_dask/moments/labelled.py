"""Moments by task, fold and class, and the ways to merge, select and reweight them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from mtl_dask.core import labels
from mtl_dask.core.labels import positive_classes
from mtl_dask.errors import SettingsError
from mtl_dask.moments.cells import Cells, packed_size
from mtl_dask.moments.parents import Parents, merge_parents


@dataclass(frozen=True, eq=False)
class Moments:
    """The moments of [features, targets] for each occupied (task, fold, class) cell.

    A regression has one class. A classification has no target columns until `one_vs_rest`.
    After `merge`, which ends every scan, labels and cells are sorted.
    """

    tasks: np.ndarray
    classes: np.ndarray
    #: For each cell: its codes in `tasks`, its fold, its code in `classes`, its row count.
    task: np.ndarray
    fold: np.ndarray
    label: np.ndarray
    rows: np.ndarray
    cells: Cells
    #: Means are relative to this row of the data, so that a large offset costs them no digits.
    origin: np.ndarray
    n_features: int
    #: Whether weights count repeated rows. Otherwise they are precisions, of no matter what scale.
    frequency_weights: bool = False
    #: For each fold, over all tasks: the moments of the columns that the cells omit.
    shared: "Moments | None" = None
    parents: Parents = field(default_factory=dict)
    #: The features on which no task has a slope. They come first in the cells.
    shared_only: tuple[int, ...] = ()

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """The moments of all the parts' rows together."""
        parts = [part for part in parts if len(part.cells)] or parts[:1]
        first = parts[0]
        if len({(part.cells.scatter.shape[1], part.shared_only) for part in parts}) > 1:
            raise SettingsError(
                "moments with other features, or other shared ones, cannot be merged"
            )
        tasks, task_codes = labels.union([part.tasks for part in parts], "task")
        classes, class_codes = labels.union([part.classes for part in parts], "class")
        (task, fold, label), target = _distinct_keys(
            np.concatenate([c[part.task] for c, part in zip(task_codes, parts, strict=True)]),
            np.concatenate([part.fold for part in parts]),
            np.concatenate([c[part.label] for c, part in zip(class_codes, parts, strict=True)]),
        )
        width, omitted = first.cells.width, first.cells.omitted
        Cells.require_room(len(task), width, first.n_features, 3, omitted)
        cells, start = Cells.zeros(len(task), width, omitted), 0
        for part in parts:
            cells.add(part.cells_about(first.origin), target[start : start + len(part.cells)])
            start += len(part.cells)
        rows = _sum_rows(target, np.concatenate([part.rows for part in parts]))
        shared = [part.shared for part in parts if part.shared]
        return replace(
            first,
            tasks=tasks,
            classes=classes,
            task=task,
            fold=fold,
            label=label,
            rows=rows,
            cells=cells,
            shared=Moments.merge(shared) if shared else None,
            parents=merge_parents([part.parents for part in parts], task_codes, len(tasks)),
        )

    @property
    def order(self) -> np.ndarray:
        """The feature at each position in the cells."""
        return shared_only_first(self.shared_only, self.n_features)

    @property
    def n_targets(self) -> int:
        return self.cells.width - self.n_features

    @property
    def cell_observations(self) -> np.ndarray:
        """How much evidence each cell's rows carry."""
        return self.cells.weight if self.frequency_weights else self.rows

    @property
    def observations(self) -> float:
        return float(self.cell_observations.sum())

    @property
    def task_rows(self) -> np.ndarray:
        return _sum_rows(self.task, self.rows)

    def cells_about(self, origin: np.ndarray) -> Cells:
        """The cells, with their means taken from another origin."""
        if np.array_equal(origin, self.origin):
            return self.cells
        return replace(self.cells, mean=self.cells.mean + (self.origin - origin))

    def feature_means(self) -> np.ndarray:
        return (self.origin + self.cells.overall_mean())[np.argsort(self.order)]

    def select(self, cells: np.ndarray | slice) -> Self:
        """Some of the cells. The labels stay, so that codes keep their meaning."""
        keys = {name: getattr(self, name)[cells] for name in ("task", "fold", "label", "rows")}
        return replace(self, cells=self.cells[cells], **keys)

    def of_folds(self, folds: Collection[int]) -> Self:
        """Their rows, with only the tasks that those have."""
        chosen = self.select(np.isin(self.fold, list(folds)))
        shared = self.shared and self.shared.of_folds(folds)
        return replace(chosen, shared=shared).without_unused_labels().with_classes(self.classes)

    def of_tasks(self, tasks: np.ndarray) -> Self:
        """Their rows, without the products that were summed over all tasks."""
        chosen = self.select(pd.Index(self.tasks).isin(tasks)[self.task])
        return replace(chosen, shared=None).without_unused_labels().with_classes(self.classes)

    def without_unused_labels(self) -> Self:
        used_tasks, task = np.unique(self.task, return_inverse=True)
        used_classes, label = np.unique(self.label, return_inverse=True)
        tasks, classes = self.tasks[used_tasks], self.classes[used_classes]
        parents = {name: of_task[used_tasks] for name, of_task in self.parents.items()}
        return replace(self, tasks=tasks, classes=classes, task=task, label=label, parents=parents)

    def with_classes(self, classes: np.ndarray) -> Self:
        """Know of these classes too, though no row has them yet."""
        every, (codes, _) = labels.union([self.classes, classes], "class")
        return replace(self, classes=every, label=codes[self.label])

    def reweighted(self, factor: np.ndarray | float) -> Self:
        """Multiply the weight of every row by one factor, or by its cell's."""
        shared = self.shared and self.shared.reweighted(float(factor))
        factor = np.broadcast_to(factor, len(self.cells))
        weight, scatter = self.cells.weight * factor, self.cells.scatter * factor[:, None]
        return replace(self, cells=Cells(weight, self.cells.mean, scatter), shared=shared)

    def balancing(self, group: np.ndarray) -> np.ndarray:
        """The factor on each cell that gives each class a weight of one within its group."""
        key = group * len(self.classes) + self.label
        return 1 / np.bincount(key, self.cells.weight)[key]

    def signs(self) -> np.ndarray:
        """Each class's ±1 targets: one per class, or with two classes, the second's alone."""
        return 2.0 * np.eye(len(self.classes))[:, positive_classes(self.classes)] - 1

    def one_vs_rest(self) -> Self:
        """Append the classes' signs as target columns."""
        targets = self.signs()
        origin = np.concatenate([self.origin, np.zeros(targets.shape[1])])
        return replace(self, cells=self.cells.with_constants(targets[self.label]), origin=origin)

    def one_vs_rest_by_task(self) -> Self:
        """`one_vs_rest().collapsed()` in closed form, without widening each class's cell."""
        by_class, tasks = self.collapsed(classes=False), self.collapsed()
        n, total = self.n_features, tasks.cells.weight[:, None]
        task, chosen = np.searchsorted(tasks.task, by_class.task), positive_classes(self.classes)
        weight = np.zeros((len(total), len(self.classes)))
        gap = np.zeros((*weight.shape, n))
        weight[task, by_class.label] = by_class.cells.weight
        gap[task, by_class.label] = by_class.cells.mean - tasks.cells.mean[task]
        weight, gap = weight[:, chosen], gap[:, chosen]
        share, count = weight / total, weight.shape[1]
        # A sign is twice an indicator, less one.
        rows = 2 * weight[:, :, None] * np.dstack([gap, 2 * (np.eye(count) - share[:, None])])
        cells = Cells(
            tasks.cells.weight,
            np.hstack([tasks.cells.mean, 2 * share - 1]),
            np.hstack([tasks.cells.scatter, rows[:, np.tri(count, n + count, n, bool)]]),
        )
        return replace(tasks, cells=cells, origin=np.pad(self.origin, (0, count)))

    def collapsed(self, *, folds: bool = True, classes: bool = True) -> Self:
        """Pool each task's cells over folds, classes or both."""
        none = np.zeros_like(self.task)
        fold, label = none if folds else self.fold, none if classes else self.label
        if not (folds and self.fold.any()) and not (classes and self.label.any()):
            return self
        (task, fold, label), target = _distinct_keys(self.task, fold, label)
        cells, rows = self.cells.grouped(target, len(task)), _sum_rows(target, self.rows)
        shared = self.shared and self.shared.collapsed(folds=folds)
        return replace(
            self, task=task, fold=fold, label=label, rows=rows, cells=cells, shared=shared
        )

    def as_one_task(self) -> Self:
        """One cell for each fold and class."""
        one = replace(self, tasks=np.zeros(1, np.int64), task=0 * self.task, parents={})
        if not len(self.cells) or self.fold.any() or self.label.any():
            return self.merge([one])
        return replace(
            one.select(slice(1)), cells=self.cells.pooled(), rows=self.rows.sum(keepdims=True)
        )

    def counts(self) -> Self:
        """The weight and the rows of each cell, with no columns."""
        cells = Cells(self.cells.weight, *np.empty((2, len(self.cells), 0)))
        return replace(
            self, cells=cells, origin=np.zeros(0), n_features=0, shared=None, shared_only=()
        )

    def leading(self, width: int) -> Self:
        """Without the targets past so many columns."""
        return replace(self, cells=self.cells.leading(width), origin=self.origin[:width])

    def total(self) -> Cells:
        """All rows as one cell that omits nothing."""
        total = self.cells.pooled()
        if self.shared is None:
            omitted = np.zeros((1, packed_size(total.omitted)))
        else:
            omitted = self.shared.total().scatter
        return replace(total, scatter=np.hstack([omitted, total.scatter]))

    def to_document(self) -> dict[str, Any]:
        """JSON values and arrays."""
        return vars(self) | {
            "cells": self.cells.arrays,
            "shared": self.shared and self.shared.to_document(),
        }

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        shared = document["shared"] and cls.from_document(document["shared"])
        rich: dict[str, Any] = {
            "cells": Cells(*document["cells"]),
            "shared": shared,
            "shared_only": tuple(document["shared_only"]),
        }
        return cls(**document | rich)

    def __sizeof__(self) -> int:
        """Dask places and spills results by this."""
        return self.cells.nbytes

    def targets_as_tasks(self) -> Self:
        """Turn each target column into a task of its own on the same rows."""
        n, count = self.n_features, self.n_targets
        Cells.require_room(count * len(self.cells), n + 1, n, copies=2)
        views = [self.cells.select(np.r_[:n, n + column]) for column in range(count)]
        cells = Cells(*map(np.concatenate, zip(*(v.arrays for v in views), strict=True)))
        cells.mean[:, n] += np.repeat(self.origin[n:] - self.origin[n], len(self.cells))
        return replace(
            self,
            tasks=np.arange(count),
            task=np.repeat(np.arange(count), len(self.cells)),
            fold=np.tile(self.fold, count),
            label=np.tile(self.label, count),
            rows=np.tile(self.rows, count),
            cells=cells,
            origin=self.origin[: n + 1],
        )

    def mean_and_deviation(self) -> tuple[np.ndarray, np.ndarray]:
        """Each column's mean, relative to `origin`, and its standard deviation over all rows."""
        total = self.total()
        return total.mean[0], np.sqrt(np.maximum(total.squares()[0], 0) / total.weight[0])


def shared_only_first(shared_only: Sequence[int], features: int) -> np.ndarray:
    first = np.array(shared_only, np.intp)
    return np.concatenate([first, np.delete(np.arange(features), first)])


def _distinct_keys(*keys: np.ndarray) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """The sorted distinct combinations, and where each given one lies among them."""
    present = np.zeros([int(key.max(initial=0)) + 1 for key in keys], bool)
    present[keys] = True
    return present.nonzero(), present.cumsum(dtype=np.int32).reshape(present.shape)[keys] - 1


def _sum_rows(target: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.bincount(target, rows).astype(np.int64)
