"""Which rows are held out. It follows from a row's values, so it is the same every night."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import is_classifier

from mtl_dask.block import Block
from mtl_dask.data.columns import conformed
from mtl_dask.data.encoding import encoded
from mtl_dask.data.source import Source, Step
from mtl_dask.data.statistics import scan_moments
from mtl_dask.estimators.proximal import ProximalEstimator
from mtl_dask.evaluation.folds import row_fraction
from mtl_dask.features import Encoder
from mtl_dask.moments import Moments
from mtl_dask.schema import Schema

_SEED = 0x401D
_MARK = "(held out)"


@dataclass(frozen=True)
class Holdout:
    share: float
    #: A model's columns. They decide, with the time: any others that a source has do not.
    schema: Schema
    time: str | None = None

    def held(self, source: Source) -> Source:
        return source.filter(partial(self._is, True, self._steps(source)))

    def rest(self, source: Source) -> Source:
        return source.filter(partial(self._is, False, self._steps(source)))

    def marked(self, source: Source) -> Source:
        return source.map(partial(self._marked, self._steps(source)))

    def _steps(self, source: Source) -> Sequence[Step]:
        return conformed(replace(source, steps=()), self.schema).steps

    def _is(self, held: bool, steps: Sequence[Step], block: Block) -> np.ndarray:
        for step in steps:
            (block,) = step(block)
        names = (*self.schema.categorical, *self.schema.dates, *filter(None, [self.time]))
        own = replace(block, columns={name: block.columns[name] for name in names})
        return (row_fraction(own, _SEED) < self.share) == held

    def _marked(self, steps: Sequence[Step], block: Block) -> Block:
        held = self._is(True, steps, block).astype(np.intp)
        return replace(block, columns={**block.columns, _MARK: held})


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
    rows = encoded(holdout.marked(source), encoder)
    both = scan_moments(rows, classes=is_classifier(estimator), folds=2, fold_of=_mark_of)
    halves = (both.select(both.fold == side).without_unused_labels() for side in (0, 1))
    return Halves(*(replace(half, fold=0 * half.fold) for half in halves))


def _mark_of(block: Block) -> np.ndarray:
    return block.columns[_MARK]
