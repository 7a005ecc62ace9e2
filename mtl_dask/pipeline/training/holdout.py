"""Which rows a trial model does not see: a random share, or the latest period."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from mtl_dask.core.block import Block
from mtl_dask.engine.source import Source
from mtl_dask.estimators.proximal import ProximalEstimator
from mtl_dask.features import Encoder
from mtl_dask.features.fitting import encoded
from mtl_dask.moments import Moments
from mtl_dask.moments.scanning import scan_moments
from mtl_dask.selection.folds import row_fraction, with_folds
from mtl_dask.selection.periods import period_of
from mtl_dask.selection.row_ids import with_row_ids


class Holdout(ABC):
    @abstractmethod
    def is_held(self, block: Block) -> np.ndarray: ...

    def is_rest(self, block: Block) -> np.ndarray:
        return ~self.is_held(block)

    def held(self, source: Source) -> Source:
        return with_row_ids(source).filter(self.is_held)

    def rest(self, source: Source) -> Source:
        return with_row_ids(source).filter(self.is_rest)

    def describe(self) -> str:
        """Which rows it holds, unless they are random."""
        return ""


@dataclass(frozen=True)
class RandomRows(Holdout):
    """It goes by the rows' ids, so a file's rows keep their side from night to night."""

    share: float

    def is_held(self, block: Block) -> np.ndarray:
        return row_fraction(block) < self.share


@dataclass(frozen=True)
class LatestPeriod(Holdout):
    time: str
    #: The first and last time that is held out: NumPy dates, or numbers.
    first: Any
    last: Any

    def is_held(self, block: Block) -> np.ndarray:
        """A row without a time is not held out."""
        held = ~pd.isna(times := block.columns[self.time])
        dated = block if held.all() else block.take(held)
        held[held] = period_of(dated, np.array([self.first]), lambda _: times[held]) > 0
        return held

    def describe(self) -> str:
        first, last = pd.Index(np.array([self.first, self.last])).astype(str)
        return f"{self.time} {first}" + (f" to {last}" if last != first else "")


class Halves(NamedTuple):
    """The moments of the rows that are not held out, and of those that are."""

    rest: Moments
    held: Moments


def scan_halves(estimator: Any, source: Source, encoder: Encoder, holdout: Holdout) -> Halves:
    plain = isinstance(estimator, ProximalEstimator) and estimator.class_weight is None
    if not plain or len(source.schema.target) > 1:
        # These lay out their cells in ways of their own.
        sides = holdout.rest(source), holdout.held(source)
        return Halves(*(estimator.scan(side, encoder) for side in sides))
    rows = encoded(with_folds(source, holdout.is_held), encoder)
    both = scan_moments(rows, classes=is_classifier(estimator), folds=2)
    halves = (both.select(both.fold == side).without_unused_labels() for side in (0, 1))
    return Halves(*(replace(half, fold=0 * half.fold) for half in halves))
