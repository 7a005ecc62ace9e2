"""Columns whose levels group the rows, alone or in combination."""

from dataclasses import dataclass

import numpy as np

from mtl_dask.core.block import Block, Column
from mtl_dask.core.labels import canonical, factorize
from mtl_dask.features.derived import as_categorical
from mtl_dask.formula.arrays import Evaluation
from mtl_dask.formula.operations import group_label


@dataclass(frozen=True)
class Group:
    columns: tuple[str, ...]
    #: A category with too many levels for a column each. Unlike a named group, it may have gaps.
    is_category: bool = False

    @property
    def name(self) -> str:
        return ":".join(self.columns)

    def labels(self, block: Block, task: str | None, training: bool) -> Column:
        """Integers, or else text. A gap is an error in training, and a new level when scoring."""
        columns = {n: block.task if n == task else block.columns[n] for n in self.columns}
        first, is_plain = columns[self.columns[0]], len(columns) == 1 and not self.is_category
        if is_plain and first.dtype.kind == "i":
            return first
        if is_plain and training:
            codes, values = factorize(first)
            if values.dtype.kind in "iuf":
                block.require(codes >= 0, f"the group {self.name!r} has no label")
                return canonical(np.asarray(values), self.name)[codes]
        evaluate = Evaluation(columns.__getitem__, len(block), block.place, factorize=factorize)
        own = [("label", name) for name in self.columns]
        labels = as_categorical(evaluate(group_label(own, self.is_category)))
        for label in own if training and labels.isna().any() else ():
            is_missing = evaluate(("is_no_text", group_label([label])))
            block.require(is_missing == 0, f"the group {label[1]!r} has no label")
        return labels
