"""Which rows are held out. It follows from a row's values, so it is the same every night."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import is_classifier

from mtl_dask.core.block import Block
from mtl_dask.core.schema import Schema
from mtl_dask.engine.source import Source
from mtl_dask.estimators.proximal import ProximalEstimator
from mtl_dask.features import Encoder
from mtl_dask.features.fitting import encoded
from mtl_dask.features.roles import conformer
from mtl_dask.moments import Moments
from mtl_dask.moments.scanning import scan_moments
from mtl_dask.selection.folds import row_fraction, with_folds

_SEED = 0x401D


@dataclass(frozen=True)
class Holdout:
    share: float
    #: A model's columns. They decide, with the time: any others that a source has do not.
    schema: Schema
    time: str | None = None

    def held(self, source: Source) -> Source:
        return source.filter(self.sides(source, held=True))

    def rest(self, source: Source) -> Source:
        return source.filter(self.sides(source, held=False))

    def sides(self, source: Source, held: bool) -> Callable[[Block], np.ndarray]:
        """Tells which rows of a block are on one side."""
        return partial(self._is, held, conformer(source, self.schema))

    def _is(self, held: bool, conform: Callable[[Block], Block], block: Block) -> np.ndarray:
        block = conform(block)
        names = (*self.schema.categorical, *self.schema.dates, *filter(None, [self.time]))
        own = replace(block, columns={name: block.columns[name] for name in names})
        return (row_fraction(own, _SEED) < self.share) == held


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
    rows = encoded(with_folds(source, holdout.sides(source, held=True)), encoder)
    both = scan_moments(rows, classes=is_classifier(estimator), folds=2)
    halves = (both.select(both.fold == side).without_unused_labels() for side in (0, 1))
    return Halves(*(replace(half, fold=0 * half.fold) for half in halves))
