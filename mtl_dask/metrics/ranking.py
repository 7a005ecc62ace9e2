"""AUC and average precision by group: exact while the rows fit, then from a histogram."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from mtl_dask.kernels.compilation import frozen, kernel
from mtl_dask.metrics.histogram import Histogram, bins_for

#: The rows that are kept whole, or else the bins that are, over all rankings of one scan.
ROOM = 2**23


class Areas(NamedTuple):
    """One value per group, NaN where a class is absent. The errors are bounds, zero if exact."""

    auc: np.ndarray
    average_precision: np.ndarray
    auc_error: np.ndarray
    average_precision_error: np.ndarray


class Ranking:
    """How one column of scores orders the positive rows among the negative ones."""

    def __init__(self, room: int) -> None:
        self._room, self._groups, self._count = room, 0, 0
        self._rows: list[tuple[np.ndarray, ...]] = []
        self._histogram: Histogram | None = None

    def add(
        self, group: np.ndarray, score: np.ndarray, positive: np.ndarray, weight: np.ndarray
    ) -> None:
        self._rows.append((group, score, positive, weight))
        self._expect(int(group.max(initial=-1)) + 1, len(group))

    @classmethod
    def merge(cls, parts: Sequence[Self], groups: Sequence[np.ndarray]) -> Self:
        """All the parts' rows, where group i of a part becomes groups[part][i]."""
        merged = cls(parts[0]._room)
        for part, target in zip(parts, groups, strict=True):
            merged._rows += [(target[group], *rest) for group, *rest in part._rows]
        count = max(int(target.max(initial=-1)) + 1 for target in groups)
        merged._expect(count, sum(part._count for part in parts))
        for part, target in zip(parts, groups, strict=True):
            if merged._histogram and part._histogram:
                merged._histogram.absorb(part._histogram, target[: part._groups])
        return merged

    def areas(self, groups: int) -> Areas:
        group, weight = self._histogram.descending() if self._histogram else self._descending()
        areas = np.full((4, groups), np.nan)
        _add_up(frozen(group, np.intp), frozen(weight), self._histogram is not None, areas)
        return Areas(*areas)

    def _expect(self, groups: int, rows: int) -> None:
        """Count further rows, and once there are too many, move those held to the histogram."""
        self._groups, self._count = max(self._groups, groups), self._count + rows
        if self._count <= self._room:
            return
        old = self._histogram
        if old is None or len(old.low) < self._groups:
            self._histogram = Histogram.empty(self._groups, bins_for(self._groups, self._room))
            if old:
                self._histogram.absorb(old, np.arange(len(old.low)))
        while self._histogram and self._rows:
            self._histogram.add(*self._rows.pop(0))

    def _descending(self) -> tuple[np.ndarray, np.ndarray]:
        """As `Histogram.descending`, with a bin for each distinct score."""
        if not self._count:
            return np.empty(0, np.intp), np.empty((0, 2))
        group, score, positive, weight = map(np.concatenate, zip(*self._rows, strict=True))
        order = np.argsort(-score)
        if self._groups > 1:
            # NumPy sorts small integers by radix.
            codes = group[order].astype(np.min_scalar_type(self._groups))
            order = order[np.argsort(codes, kind="stable")]
        group, score = group[order], score[order]
        first = np.append(True, (score[1:] != score[:-1]) | (group[1:] != group[:-1]))
        slot = 2 * (first.cumsum() - 1) + positive[order]
        return group[first], np.bincount(slot, weight[order], 2 * first.sum()).reshape(-1, 2)


@kernel
def _add_up(group: np.ndarray, weight: np.ndarray, binned: bool, areas: np.ndarray) -> None:
    """Rows in a bin count as tied. Any other order among them stays within the errors."""
    false = true = pairs = precision = tied = doubt = 0.0
    for k in range(len(group)):
        negative, positive = weight[k, 0], weight[k, 1]
        pairs += negative * (true + positive / 2)
        tied += negative * positive / 2
        if positive > 0:
            found = true + positive
            value = found / (found + false + negative)
            worst = true / (true + false + negative) if false + negative > 0 else 1.0
            precision += positive * value
            doubt += positive * max(found / (found + false) - value, value - worst)
        false, true = false + negative, true + positive
        if k + 1 == len(group) or group[k + 1] != group[k]:
            if true > 0 and false > 0:
                areas[0, group[k]], areas[1, group[k]] = pairs / (true * false), precision / true
                areas[2, group[k]] = binned * tied / (true * false)
                areas[3, group[k]] = binned * doubt / true
            false = true = pairs = precision = tied = doubt = 0.0
