"""Which cell each (task, fold, class) has. Cells are numbered as rows first bring them."""

from collections.abc import Sequence

import numpy as np

from mtl_dask.core.block import Block, Column
from mtl_dask.core.labels import LabelCodes
from mtl_dask.kernels.compilation import frozen, kernel
from mtl_dask.moments.parents import ParentFinder


class Directory:
    def __init__(self, folds: int, parents: Sequence[str]) -> None:
        self._tasks, self._classes = LabelCodes("task"), LabelCodes("class")
        self.parents = ParentFinder(parents)
        #: The cell of each (task, fold, class), or -1.
        self._cells, self.count = np.full((0, folds, 0), -1, np.int32), 0

    def cells_of(self, block: Block, classes: Column | None) -> np.ndarray:
        """The cell of each row, given the rows' classes if they have any."""
        no_tasks = block.task is None
        task = np.zeros(len(block), np.intp) if no_tasks else self._tasks.encode(block.task, block)
        self.parents.add(block, task, len(self._tasks.labels))
        label = None if classes is None else self._classes.encode(classes, block)
        return self._numbered(task, block.fold, label)

    def keys(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The labels of the tasks and the classes, and each cell's task, fold and class."""
        occupied = np.nonzero(self._cells >= 0)
        task, fold, label = keys = np.empty((3, self.count), np.intp)
        keys[:, self._cells[occupied]] = occupied
        return _labels_or_zero(self._tasks), _labels_or_zero(self._classes), task, fold, label

    def _numbered(self, task: np.ndarray, fold: Column, label: np.ndarray | None) -> np.ndarray:
        tasks, classes = (len(_labels_or_zero(codes)) for codes in (self._tasks, self._classes))
        known_tasks, folds, known_classes = self._cells.shape
        if (tasks, classes) != (known_tasks, known_classes):
            padding = ((0, tasks - known_tasks), (0, 0), (0, classes - known_classes))
            self._cells = np.pad(self._cells, padding, constant_values=-1)
        key = task if folds == 1 else task * folds + fold
        key = key if label is None else key * classes + label
        cells, self.count = _number_cells(frozen(key, np.intp), self._cells.ravel(), self.count)
        return cells


def _labels_or_zero(codes: LabelCodes) -> np.ndarray:
    """Rows with no task, or no class, all have label 0."""
    return codes.labels if len(codes.labels) else np.zeros(1, np.int64)


@kernel
def _number_cells(key: np.ndarray, directory: np.ndarray, count: int) -> tuple[np.ndarray, int]:
    cell = np.empty(len(key), np.uint32)
    for row in range(len(key)):
        if directory[key[row]] < 0:
            directory[key[row]] = count
            count += 1
        cell[row] = directory[key[row]]
    return cell, count
