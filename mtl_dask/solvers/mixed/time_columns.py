"""Drift as further columns, for all rows and for groupings whose walks cannot be filtered.

A level has a value in each period: a random walk with steps of variance q, plus a transient effect
of variance τ. The columns are the principal components of that walk, so their coefficients are
independent, with the variances q λ + τ. Old periods are merged, which bounds their number.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.core.matrices import dense
from mtl_dask.features.basis import PIECE_ENTRIES
from mtl_dask.features.periods import TIME, Periods

#: The periods after merging: of the level of all rows, and of a grouping, where each costs a slope.
SHARED_PERIODS, GROUP_PERIODS = 64, 16


@dataclass(frozen=True, eq=False)
class TimeColumns:
    periods: Periods
    #: Their positions among the features.
    columns: range
    #: (periods, columns), and each column's λ.
    values: np.ndarray
    walk_scales: np.ndarray

    @classmethod
    def of(cls, periods: Periods, first: int) -> Self:
        root = np.sqrt(periods.sizes)
        # The mean over time is left to the intercept.
        centring = np.eye(len(root)) - np.outer(root, root) / (root @ root)
        covariance = np.minimum.outer(periods.ages, periods.ages) * np.outer(root, root)
        scales, vectors = np.linalg.eigh(centring @ covariance @ centring)
        columns = range(first, first + len(root) - 1)
        return cls(periods, columns, vectors[:, 1:] / root[:, None], scales[1:].clip(min=1e-12))

    def series(self, slopes: np.ndarray, walk: float, transient: float) -> np.ndarray:
        """(levels, 2, periods): the walk and the transient effects that some slopes stand for."""
        share = walk * self.walk_scales / (walk * self.walk_scales + transient)
        return np.stack([slopes * share, slopes * (1 - share)], axis=1) @ self.values.T

    def latest_variance(self, weight: np.ndarray, walk: float, transient: float) -> np.ndarray:
        """That of the walk's last value, for levels whose weight is spread evenly over time."""
        own = walk * self.walk_scales
        weight = weight[:, None] / self.periods.sizes.sum()
        return (own - own**2 * weight / (1 + (own + transient) * weight)) @ self.values[-1] ** 2


def with_time_columns(added: Sequence[TimeColumns], block: Block) -> Iterator[Block]:
    width = added[-1].columns.stop
    for piece in block.split(PIECE_ENTRIES // width):
        X = np.empty((len(piece), width))
        X[:, : piece.X.shape[1]] = dense(piece.X)
        for each in added:
            codes = each.periods.training_codes(piece.columns[TIME])
            X[:, each.columns.start : each.columns.stop] = each.values.take(codes, axis=0)
        yield replace(piece, X=X)
