"""Moments by task, fold and class, and the ways to merge, select and reweight them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mtl_dask.core import labels
from mtl_dask.core.labels import positive_classes
from mtl_dask.moments.cells import Cells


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
    #: Whether every sample weight was a whole number.
    whole_weights: bool = True

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """The moments of all the parts' rows together."""
        parts = [part for part in parts if len(part.cells)] or parts[:1]
        first = parts[0]
        tasks, task_codes = labels.union([part.tasks for part in parts], "task")
        classes, class_codes = labels.union([part.classes for part in parts], "class")
        (task, fold, label), target = _distinct_keys(
            np.concatenate([c[part.task] for c, part in zip(task_codes, parts, strict=True)]),
            np.concatenate([part.fold for part in parts]),
            np.concatenate([c[part.label] for c, part in zip(class_codes, parts, strict=True)]),
        )
        Cells.require_room(len(task), first.cells.width, first.n_features, copies=3)
        cells, start = Cells.zeros(len(task), first.cells.width), 0
        for part in parts:
            cells.add(part.cells_about(first.origin), target[start : start + len(part.cells)])
            start += len(part.cells)
        rows = _sum_rows(target, np.concatenate([part.rows for part in parts]))
        whole = all(part.whole_weights for part in parts)
        return cls(
            tasks, classes, task, fold, label, rows, cells, first.origin, first.n_features, whole
        )

    @property
    def n_targets(self) -> int:
        return self.cells.width - self.n_features

    @property
    def observations(self) -> float:
        """How much evidence the rows carry.

        Whole-number weights repeat rows, as everywhere in scikit-learn. Other weights are
        relative precisions, whose scale must not matter.
        """
        return float(self.cells.weight.sum() if self.whole_weights else self.rows.sum())

    @property
    def task_rows(self) -> np.ndarray:
        return _sum_rows(self.task, self.rows)

    def cells_about(self, origin: np.ndarray) -> Cells:
        """The cells, with their means taken from another origin."""
        if np.array_equal(origin, self.origin):
            return self.cells
        return replace(self.cells, mean=self.cells.mean + (self.origin - origin))

    def feature_means(self) -> np.ndarray:
        return (self.origin + self.cells.overall_mean())[: self.n_features]

    def select(self, cells: np.ndarray | slice) -> Self:
        """Some of the cells. The labels stay, so that codes keep their meaning."""
        keys = {name: getattr(self, name)[cells] for name in ("task", "fold", "label", "rows")}
        return replace(self, cells=self.cells[cells], **keys)

    def without_unused_labels(self) -> Self:
        used_tasks, task = np.unique(self.task, return_inverse=True)
        used_classes, label = np.unique(self.label, return_inverse=True)
        tasks, classes = self.tasks[used_tasks], self.classes[used_classes]
        return replace(self, tasks=tasks, classes=classes, task=task, label=label)

    def with_classes(self, classes: np.ndarray) -> Self:
        """Know of these classes too, though no row has them yet."""
        every, (codes, _) = labels.union([self.classes, classes], "class")
        return replace(self, classes=every, label=codes[self.label])

    def reweighted(self, factor: np.ndarray | float) -> Self:
        """Multiply the weight of every row by its cell's factor."""
        factor = np.broadcast_to(factor, len(self.cells))
        weight, scatter = self.cells.weight * factor, self.cells.scatter * factor[:, None]
        whole = self.whole_weights and bool((factor == np.rint(factor)).all())
        return replace(self, cells=Cells(weight, self.cells.mean, scatter), whole_weights=whole)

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
        return replace(self, task=task, fold=fold, label=label, rows=rows, cells=cells)

    def as_one_task(self) -> Self:
        return self.merge([replace(self, tasks=np.zeros(1, np.int64), task=0 * self.task)])

    def outline(self) -> Self:
        """The weight and row count of each task and class, with no columns."""
        cells = self.cells.select(np.arange(0))
        return replace(self, cells=cells, origin=np.zeros(0), n_features=0).collapsed(classes=False)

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
        weight, total = self.cells.weight, self.cells.weight.sum()
        mean = self.cells.overall_mean()
        gaps, ones = self.cells.mean - mean, np.ones((1, len(weight)))
        within = Cells(total, mean[None], ones @ self.cells.scatter).squares()[0]
        squares = within + weight @ np.square(gaps, out=gaps)
        return mean, np.sqrt(np.maximum(squares, 0) / total)


def _distinct_keys(*keys: np.ndarray) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """The sorted distinct combinations, and where each given one lies among them."""
    present = np.zeros([int(key.max(initial=0)) + 1 for key in keys], bool)
    present[keys] = True
    return present.nonzero(), present.cumsum(dtype=np.int32).reshape(present.shape)[keys] - 1


def _sum_rows(target: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.bincount(target, rows).astype(np.int64)
