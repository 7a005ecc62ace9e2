"""Columns whose levels group the rows, alone or in combination."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block, Column
from mtl_dask.core.labels import canonical, factorize
from mtl_dask.features.levels import level_texts

#: The level of the rows that have none, in a category that became a group.
MISSING = "(missing)"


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
        columns = [block.task if name == task else block.columns[name] for name in self.columns]
        if len(columns) == 1 and columns[0].dtype.kind == "i" and not self.is_category:
            return columns[0]
        codes, values = zip(*map(factorize, columns), strict=True)
        texts = [np.append(level_texts(each), "") for each in values]
        if self.is_category:
            return _categorical(codes[0], np.where(texts[0] == "", MISSING, texts[0]))
        for name, own, text in zip(self.columns, codes, texts, strict=True):
            if training:
                block.require((text != "")[own], f"the group {name!r} has no label")
        if len(columns) > 1:
            return _combined(codes, texts)
        if training and values[0].dtype.kind in "iuf":
            return canonical(np.asarray(values[0]), self.name)[codes[0]]
        return _categorical(codes[0], texts[0])


def _combined(codes: Sequence[np.ndarray], texts: Sequence[np.ndarray]) -> pd.Categorical:
    """Labels are joined by colons, and their own colons and backslashes get a backslash."""
    rows, labels = np.zeros(len(codes[0]), np.intp), np.array([""], object)
    for number, (own, text) in enumerate(zip(codes, texts, strict=True)):
        escaped = np.array([t.replace("\\", "\\\\").replace(":", "\\:") for t in text], object)
        rows, pairs = pd.factorize(rows * len(text) + own % len(text))
        labels = labels[pairs // len(text)] + ":" * bool(number) + escaped[pairs % len(text)]
    return _categorical(rows, labels)


def _categorical(codes: np.ndarray, texts: np.ndarray) -> pd.Categorical:
    """Different values may have had the same text."""
    same, distinct = pd.factorize(texts)
    return pd.Categorical.from_codes(same[codes], pd.Index(distinct, object), validate=False)
