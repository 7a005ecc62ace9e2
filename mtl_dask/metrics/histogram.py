"""The weight of positive and negative rows by score, for many groups in a fixed space.

A group's bins have the least power-of-two width that covers its scores, and their edges are
multiples of that width. Bins therefore nest, and the result does not depend on the rows' order.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mtl_dask.kernels.compilation import frozen, kernel

FEWEST_BINS, MOST_BINS = 32, 2**16


def bins_for(groups: int, room: int) -> int:
    """The most bins per group, a power of two, that stay within `room` bins in all."""
    most = max(room // max(groups, 1), 1)
    return int(np.clip(2 ** (most.bit_length() - 1), FEWEST_BINS, MOST_BINS))


@dataclass
class Histogram:
    low: np.ndarray
    high: np.ndarray
    #: (groups, bins, 2): negative and positive weight. Bin k is stored at k modulo the bins.
    weight: np.ndarray

    @classmethod
    def empty(cls, groups: int, bins: int) -> Self:
        return cls(np.full(groups, np.inf), np.full(groups, -np.inf), np.zeros((groups, bins, 2)))

    def add(
        self, group: np.ndarray, score: np.ndarray, positive: np.ndarray, weight: np.ndarray
    ) -> None:
        # Linear near zero and logarithmic beyond, so that an outlier cannot claim the whole range.
        rows = frozen(group, np.intp), frozen(np.arcsinh(score)), frozen(positive), frozen(weight)
        _add_rows(*rows, self.low, self.high, self.weight)

    def absorb(self, other: Self, target: np.ndarray) -> None:
        """Add the other's group i, which has no fewer bins, to our group target[i]."""
        theirs = frozen(other.low), frozen(other.high), frozen(other.weight)
        _add_groups(*theirs, frozen(target, np.intp), self.low, self.high, self.weight)

    def descending(self) -> tuple[np.ndarray, np.ndarray]:
        """The group and the two weights of each occupied bin, by group and falling score."""
        groups, bins, _ = self.weight.shape
        top = _top_bins(frozen(self.low), frozen(self.high), bins)
        ordered = self.weight[np.arange(groups)[:, None], (top[:, None] - np.arange(bins)) % bins]
        occupied = ordered[..., 0] + ordered[..., 1] > 0
        return np.nonzero(occupied)[0], ordered[occupied]


@kernel
def _scale(low: float, high: float, bins: int) -> float:
    """One over the width of a bin."""
    scale = 2.0**40
    while np.floor(high * scale) - np.floor(low * scale) >= bins:
        scale /= 2
    return scale


@kernel
def _top_bins(low: np.ndarray, high: np.ndarray, bins: int) -> np.ndarray:
    top = np.zeros(len(low), np.int64)
    for group in np.flatnonzero(low <= high):
        top[group] = np.floor(high[group] * _scale(low[group], high[group], bins))
    return top


@kernel
def _pour(source: np.ndarray, low: float, high: float, scale: float, target: np.ndarray) -> None:
    """Add one group's bins to wider ones."""
    own = _scale(low, high, len(source))
    for k in range(int(np.floor(low * own)), int(np.floor(high * own)) + 1):
        wider = int(np.floor(k * (scale / own))) & (len(target) - 1)
        target[wider, 0] += source[k & (len(source) - 1), 0]
        target[wider, 1] += source[k & (len(source) - 1), 1]


@kernel
def _widen(
    new_low: np.ndarray, new_high: np.ndarray, low: np.ndarray, high: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """Make the groups cover new ranges too, and return the scales of those that got one."""
    scales, bins = np.zeros(len(low)), weight.shape[1]
    for group in np.flatnonzero(new_low <= new_high):
        old_low, old_high = low[group], high[group]
        low[group], high[group] = min(old_low, new_low[group]), max(old_high, new_high[group])
        scales[group] = _scale(low[group], high[group], bins)
        if old_low <= old_high and scales[group] != _scale(old_low, old_high, bins):
            narrow = weight[group].copy()
            weight[group] = 0
            _pour(narrow, old_low, old_high, scales[group], weight[group])
    return scales


@kernel
def _add_rows(
    group: np.ndarray,
    score: np.ndarray,
    positive: np.ndarray,
    row_weight: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    weight: np.ndarray,
) -> None:
    new_low, new_high = np.full(len(low), np.inf), np.full(len(low), -np.inf)
    for row in range(len(score)):
        new_low[group[row]] = min(new_low[group[row]], score[row])
        new_high[group[row]] = max(new_high[group[row]], score[row])
    scales = _widen(new_low, new_high, low, high, weight)
    for row in range(len(score)):
        k = int(np.floor(score[row] * scales[group[row]])) & (weight.shape[1] - 1)
        weight[group[row], k, int(positive[row])] += row_weight[row]


@kernel
def _add_groups(
    their_low: np.ndarray,
    their_high: np.ndarray,
    their_weight: np.ndarray,
    target: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    weight: np.ndarray,
) -> None:
    new_low, new_high = np.full(len(low), np.inf), np.full(len(low), -np.inf)
    for theirs, ours in enumerate(target):
        new_low[ours], new_high[ours] = their_low[theirs], their_high[theirs]
    scales = _widen(new_low, new_high, low, high, weight)
    for theirs, ours in enumerate(target):
        if their_low[theirs] <= their_high[theirs]:
            span = their_low[theirs], their_high[theirs]
            _pour(their_weight[theirs], span[0], span[1], scales[ours], weight[ours])
