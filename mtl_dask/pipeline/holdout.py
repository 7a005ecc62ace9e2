"""Which rows are held out. It follows from a row's values, so it is the same every night."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import is_classifier

from mtl_dask.block import Block
from mtl_dask.data.encoding import encoded
from mtl_dask.data.source import Source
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
    #: The columns that decide, beside the task and target: those in X, and the others.
    numeric: tuple[str, ...]
    others: tuple[str, ...]

    @classmethod
    def of(cls, share: float, schema: Schema, time: str | None) -> Self:
        others = {*schema.categorical, *schema.dates, *filter(None, [time])}
        return cls(share, schema.numeric, tuple(sorted(others)))

    def held(self, source: Source) -> Source:
        return source.filter(partial(self._is_held, source.schema.numeric))

    def rest(self, source: Source) -> Source:
        return source.filter(partial(self._is_not_held, source.schema.numeric))

    def marked(self, source: Source) -> Source:
        return source.map(partial(self._mark, source.schema.numeric))

    def _is_held(self, numeric: tuple[str, ...], block: Block) -> np.ndarray:
        X = block.X
        if numeric != self.numeric:
            position = {name: number for number, name in enumerate(numeric)}
            X = X[:, [position[name] for name in self.numeric]]
        columns = {name: block.columns[name] for name in self.others}
        return row_fraction(replace(block, X=X, columns=columns), _SEED) < self.share

    def _is_not_held(self, numeric: tuple[str, ...], block: Block) -> np.ndarray:
        return ~self._is_held(numeric, block)

    def _mark(self, numeric: tuple[str, ...], block: Block) -> Block:
        held = self._is_held(numeric, block).astype(np.intp)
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
