"""The one pass of a proximal fit, and the forms in which it can leave the rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from mtl_dask.engine.few_rows import if_wide
from mtl_dask.engine.label_columns import columns_as_tasks, signed_columns
from mtl_dask.engine.source import Source
from mtl_dask.features import Encoder
from mtl_dask.features.fitting import encoded
from mtl_dask.moments.scanning import scan_statistics
from mtl_dask.moments.statistics import Statistics
from mtl_dask.selection.cross_validation import FOLDS, fold_moments
from mtl_dask.selection.folds import in_row_folds
from mtl_dask.solvers.mixed.rows import Rows
from mtl_dask.solvers.mixed.targets import ClassWeight


@dataclass(frozen=True)
class OnePass:
    #: Encoded, and with each row's fold if there are folds.
    source: Source
    classifies: bool
    class_weight: ClassWeight
    folds: int
    #: As for an `Accumulator`.
    layout: Mapping[str, Any]

    @classmethod
    def of(
        cls,
        source: Source,
        encoder: Encoder,
        classifies: bool,
        weights: ClassWeight,
        folded: bool,
        layout: Mapping[str, Any],
    ) -> Self:
        folds = FOLDS if folded else 1
        return cls(
            encoded(in_row_folds(source, folds), encoder), classifies, weights, folds, layout
        )

    def statistics(self, shard: bool = True) -> Statistics:
        if len(self.source.schema.target) > 1:
            return Statistics.whole(
                fold_moments(self.source, self.classifies, self.class_weight, self.folds)
            )
        return scan_statistics(
            self.source, classes=self.classifies, shard=shard, folds=self.folds, **self.layout
        )

    def if_wide(self) -> Self | None:
        """The same pass over a copy of the rows in memory, if they are fewer than the features."""
        held = if_wide(self.source)
        return replace(self, source=held) if held else None

    def rows(self) -> Rows:
        source, classes = self.source, None
        if len(source.schema.target) > 1:
            source, classes = signed_columns(source) if self.classifies else (source, None)
            source = columns_as_tasks(source)
        known = None if classes is None else np.array([-1, 1])
        rows = Rows.of(list(source.blocks()), source.schema, self.classifies, known)
        return (
            rows if classes is None else replace(rows, counts=replace(rows.counts, classes=classes))
        )
