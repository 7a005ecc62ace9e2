"""The one pass of a proximal fit, and the forms in which it can leave the rows."""

from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Self

import numpy as np

from mtl_dask.data.columns import columns_as_tasks, signed_columns
from mtl_dask.data.encoding import encoded
from mtl_dask.data.executor import current_client
from mtl_dask.data.few_rows import few_rows
from mtl_dask.data.shards import Shards
from mtl_dask.data.source import Source, read_part
from mtl_dask.data.statistics import FoldOf, accumulation, scan_or_shard
from mtl_dask.evaluation.cross_validation import FOLDS, fold_moments
from mtl_dask.evaluation.folds import fold_column, group_fold, row_fold, with_folds
from mtl_dask.features import Encoder
from mtl_dask.moments import Moments
from mtl_dask.solvers.rows import Rows
from mtl_dask.solvers.targets import ClassWeight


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
        source = with_folds(source, partial(row_fold, folds=FOLDS)) if folded else source
        return cls(encoded(source, encoder), classifies, weights, FOLDS if folded else 1)

    def moments(self) -> Moments:
        return fold_moments(
            self.source, self.classifies, self.class_weight, self.folds, self._fold_of
        )

    def moments_or_shards(self) -> Moments | Shards:
        source = self.source
        if source.in_memory or source.schema.task is None or not (client := current_client()):
            return self.moments()
        accumulate = accumulation(source, self.classifies, self.folds, self._fold_of)
        return scan_or_shard(
            source, client, accumulate, partial(group_fold, column=attrgetter("task"))
        )

    def if_wide(self) -> Self | None:
        """The same pass over a copy of the rows in memory, if they are fewer than the features."""
        schema = self.source.schema
        few = few_rows(self.source, -(-len(schema.numeric) // len(schema.target)))
        return replace(self, source=few) if few and few.n_rows else None

    def rows(self) -> Rows:
        source, classes = self.source, None
        if len(source.schema.target) > 1:
            source, classes = signed_columns(source) if self.classifies else (source, None)
            source = columns_as_tasks(source)
        blocks = [block for part in source.parts for block in read_part(part, (), source.steps)]
        known = None if classes is None else np.array([-1, 1])
        rows = Rows.of(blocks, source.schema, self.classifies, self._fold_of, known)
        return (
            rows
            if classes is None
            else replace(rows, outline=replace(rows.outline, classes=classes))
        )

    @property
    def _fold_of(self) -> FoldOf:
        return fold_column if self.folds > 1 else None
