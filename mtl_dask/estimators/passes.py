"""The one pass that turns an estimator's rows into the statistics that it is solved from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.engine.label_columns import columns_as_tasks, signed_columns
from mtl_dask.engine.source import Source
from mtl_dask.features import Encoder
from mtl_dask.features.basis import Basis
from mtl_dask.features.fitting import encoded
from mtl_dask.moments import Moments
from mtl_dask.moments.scanning import scan_moments, scan_statistics
from mtl_dask.moments.statistics import Statistics
from mtl_dask.selection.folds import in_row_folds, row_fold, with_folds


@dataclass(frozen=True)
class OnePass:
    encoder: Encoder
    classifies: bool = False
    #: Whether classes get weights, so that the columns of a 2-D y cannot share their moments.
    weighs_classes: bool = False
    #: Those that the estimator cross-validates on.
    folds: int = 1
    #: As for an `Accumulator`.
    layout: Mapping[str, Any] = field(default_factory=dict, hash=False)
    basis: Basis | None = None
    may_shard: bool = True

    def statistics(
        self, source: Source, is_held: Callable[[Block], np.ndarray] | None = None
    ) -> Statistics:
        """Of raw rows. Any that are held out get folds of their own: see `rest` and `whole`."""
        if is_held is None:
            return self.scan(self.encoded(in_row_folds(source, self.folds)))
        rows = self.encoded(with_folds(source, partial(_fold, self.folds, is_held)))
        return replace(self, folds=2 * self.folds).scan(rows)

    def rest(self, statistics: Statistics) -> Statistics:
        return statistics.of_folds(range(self.folds))

    def whole(self, statistics: Statistics) -> Statistics:
        """As if no row had been held out."""
        return statistics.view(partial(_rejoined, self.folds))

    def serves(self, other: "OnePass") -> bool:
        """Whether its statistics will do for another pass, of the same features as they are."""
        has_room = set(self.layout.get("shared_only", ())) <= set(self.encoder.shared_only)
        same_cells = self.weighs_classes == other.weighs_classes and self.folds >= other.folds
        return self.basis is None and has_room and same_cells

    def encoded(self, source: Source) -> Source:
        rows = encoded(source, self.encoder)
        return rows if self.basis is None else self.basis.expanded(rows)

    def scan(self, rows: Source) -> Statistics:
        """Of rows that are encoded, and have their folds."""
        if len(rows.schema.target) > 1:
            return Statistics.whole(self._of_columns(rows))
        return scan_statistics(
            rows, classes=self.classifies, shard=self.may_shard, folds=self.folds, **self.layout
        )

    def _of_columns(self, rows: Source) -> Moments:
        """Each column of a 2-D y is a task."""
        accumulate = partial(scan_moments, folds=self.folds)
        if not self.classifies:
            return accumulate(rows).targets_as_tasks()
        rows, classes = signed_columns(rows)
        if not self.weighs_classes:
            return replace(accumulate(rows).targets_as_tasks(), classes=classes)
        moments = accumulate(columns_as_tasks(rows), classes=True)
        return replace(moments.with_classes(np.array([-1, 1])), classes=classes)


def _fold(folds: int, is_held: Callable[[Block], np.ndarray], block: Block) -> np.ndarray:
    return folds * is_held(block) + (row_fold(block, folds) if folds > 1 else 0)


def _rejoined(folds: int, moments: Moments) -> Moments:
    shared = moments.shared and _rejoined(folds, moments.shared)
    return Moments.merge([replace(moments, fold=moments.fold % folds, shared=shared)])
