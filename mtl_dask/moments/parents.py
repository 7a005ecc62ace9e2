"""The label that each task has in the groupings that it may be nested in.

A grouping in which some task has two labels is crossed with the tasks, and is left out.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from mtl_dask.core import labels
from mtl_dask.core.block import Block
from mtl_dask.core.labels import LabelCodes
from mtl_dask.kernels.compilation import frozen, kernel

#: By grouping, a label for each task.
Parents = Mapping[str, np.ndarray]


class ParentFinder:
    """Follows some columns as blocks of rows arrive."""

    def __init__(self, names: Sequence[str]) -> None:
        self._labels = {name: LabelCodes(name) for name in names}
        self._of_task = {name: np.empty(0, np.intp) for name in names}

    def add(self, block: Block, task: np.ndarray, tasks: int) -> None:
        for name, known in list(self._of_task.items()):
            parent = self._labels[name].encode(block.columns[name], block)
            self._of_task[name] = np.pad(known, (0, tasks - len(known)), constant_values=-1)
            if not assign_once(frozen(task, np.intp), frozen(parent, np.intp), self._of_task[name]):
                del self._of_task[name]

    def result(self) -> Parents:
        return {name: self._labels[name].labels[codes] for name, codes in self._of_task.items()}


def merge_parents(
    parts: Sequence[Parents], task_codes: Sequence[np.ndarray], tasks: int
) -> Parents:
    """`task_codes` place each part's tasks among all of them."""
    merged = {}
    for name in [name for name in parts[0] if all(name in part for part in parts)]:
        distinct, codes = labels.union([part[name] for part in parts], name)
        # A part with no rows has one placeholder task, and no parent for it.
        placed = [own[: len(part[name])] for own, part in zip(task_codes, parts, strict=True)]
        task, parent = (frozen(np.concatenate(each), np.intp) for each in (placed, codes))
        if assign_once(task, parent, of_task := np.full(tasks, -1)):
            merged[name] = distinct[of_task] if len(distinct) else distinct
    return merged


@kernel
def assign_once(child: np.ndarray, parent: np.ndarray, of_child: np.ndarray) -> bool:
    """Note each child's parent, where -1 stands. Says whether no child has had two."""
    for row in range(len(child)):
        if of_child[child[row]] < 0:
            of_child[child[row]] = parent[row]
        elif of_child[child[row]] != parent[row]:
            return False
    return True
