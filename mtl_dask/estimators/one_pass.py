"""The one pass of a proximal fit, and the forms in which it can leave the rows."""

from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Self

import numpy as np

from mtl_dask.engine.executor import current_client
from mtl_dask.engine.few_rows import if_wide
from mtl_dask.engine.label_columns import columns_as_tasks, signed_columns
from mtl_dask.engine.source import Source
from mtl_dask.features import Encoder
from mtl_dask.features.fitting import encoded
from mtl_dask.moments import Moments
from mtl_dask.moments.scanning import accumulation, scan_or_shard
from mtl_dask.selection.cross_validation import FOLDS, fold_moments
from mtl_dask.selection.folds import group_fold, in_row_folds
from mtl_dask.solvers.mixed.rows import Rows
from mtl_dask.solvers.mixed.shards import Shards
from mtl_dask.solvers.mixed.targets import ClassWeight


@dataclass(frozen=True)
class OnePass:
    #: Encoded, and with each row's fold if there are folds.
    source: Source
    classifies: bool
    class_weight: ClassWeight
    folds: int

    @classmethod
    def of(
        cls, source: Source, encoder: Encoder, classifies: bool, weights: ClassWeight, folded: bool
    ) -> Self:
        folds = FOLDS if folded else 1
        return cls(encoded(in_row_folds(source, folds), encoder), classifies, weights, folds)

    def moments(self) -> Moments:
        return fold_moments(self.source, self.classifies, self.class_weight, self.folds)

    def moments_or_shards(self) -> Moments | Shards:
        source = self.source
        if source.in_memory or source.schema.task is None or not (client := current_client()):
            return self.moments()
        accumulate = accumulation(source, self.classifies, self.folds)
        found = scan_or_shard(
            source, client, accumulate, partial(group_fold, column=attrgetter("task"))
        )
        return found if isinstance(found, Moments) else Shards.of(client, found)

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
            rows
            if classes is None
            else replace(rows, outline=replace(rows.outline, classes=classes))
        )
