"""The two things that a run adds up over rows and caches: a survey, and moments."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from mtl_dask.core.block import Block
from mtl_dask.core.schema import Schema
from mtl_dask.engine.partitions import Partitions
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source
from mtl_dask.estimators.passes import OnePass
from mtl_dask.features import Encoder, Summary
from mtl_dask.features.carry import carry_matrix
from mtl_dask.moments import Cells, Moments
from mtl_dask.moments.labelled import shared_only_first
from mtl_dask.moments.merging import merge_statistics
from mtl_dask.moments.statistics import Statistics
from mtl_dask.pipeline.registry.workdir import digest
from mtl_dask.pipeline.training.cache import Cache
from mtl_dask.pipeline.training.holdout import Holdout
from mtl_dask.pipeline.training.window import Piece, days_in


@dataclass(frozen=True)
class Census:
    #: None for arrays, which need no encoding.
    summary: Summary | None
    #: The rows of each day.
    days: Counter[int]
    #: The most tasks in any one block, which tells how large moments are likely to be.
    tasks: int

    def to_document(self) -> Any:
        return [self.summary and self.summary.to_document(), [*self.days.items()], self.tasks]

    @classmethod
    def from_document(cls, document: Any) -> Self:
        summary, days, tasks = document
        return cls(summary and Summary.from_document(summary), Counter(dict(days)), tasks)


@dataclass
class Surveying:
    schema: Schema
    time: str | None
    name: str = "survey"

    def scan(self, source: Source) -> Census:
        return scan(source, partial(_survey, self.schema, self.time), self.merge)

    @staticmethod
    def merge(parts: Sequence[Census]) -> Census:
        summaries = [part.summary for part in parts if part.summary]
        days = sum((part.days for part in parts), Counter[int]())
        summary = Summary.merge(summaries) if summaries else None
        return Census(summary, days, max(part.tasks for part in parts))

    def scaled(self, total: Census, factor: float) -> Census:
        assert total.summary is not None
        totals = total.summary.totals * [[factor], [factor], [1]]
        return replace(total, summary=replace(total.summary, totals=totals))

    def projected_bytes(self, rows: int) -> int:
        return 4096 + 64 * len(self.schema.features)

    def put(self, cache: Cache, name: str, total: Census, at_most: int) -> None:
        cache.put(name, Partitions([total]), Census.to_document, at_most)

    def get(self, cache: Cache, name: str, pieces: Sequence[Piece]) -> Census | None:
        found = cache.get(name, Census.from_document)
        return found.gathered()[0] if found else None


def _survey(schema: Schema, time: str | None, blocks: Iterator[Block]) -> Census:
    survey = Census(Summary.empty(schema) if schema.tabular else None, Counter(), 1)
    for block in blocks:
        days = pd.Series(days_in(block, time)).value_counts().to_dict() if time else {0: len(block)}
        summary = Summary.of(schema, [block]) if schema.tabular else None
        tasks = 1 if block.task is None else len(pd.unique(block.task))
        survey = Surveying.merge([survey, Census(summary, Counter(days), tasks)])
    return survey


@dataclass
class Accumulating:
    """Moments are cached with the encoder of their night, and carried over to tonight's."""

    one_pass: OnePass
    holdout: Holdout
    tasks: int
    survey_of: Callable[[Sequence[Piece]], Census]

    def __post_init__(self) -> None:
        own = self.one_pass
        margins = [m for each in own.basis.expansions for m in each.margins] if own.basis else []
        curves = [np.concatenate([*vars(margin).values()]).tolist() for margin in margins]
        layout = sorted(own.layout.items())
        self.name = digest(own.classifies, own.weighs_classes, own.folds, layout, curves)
        self.name += repr(self.holdout)

    def scan(self, source: Source) -> Statistics:
        return self.one_pass.statistics(source, self.holdout.is_held)

    def merge(self, parts: Sequence[Statistics]) -> Statistics:
        return merge_statistics(parts, self.one_pass.may_shard)

    def scaled(self, total: Statistics, factor: float) -> Statistics:
        return total.view(methodcaller("reweighted", factor))

    def projected_bytes(self, rows: int) -> int:
        own = self.one_pass
        features = own.basis.width if own.basis else len(own.encoder.names)
        omitted = len(own.layout["shared_only"]) if own.layout.get("pooled") else 0
        return Cells.projected_bytes(min(2 * self.tasks, rows), features + 1, omitted)

    def put(self, cache: Cache, name: str, total: Statistics, at_most: int) -> None:
        cache.put(name, total.partitions, partial(_document, self.one_pass.encoder), at_most)

    def get(self, cache: Cache, name: str, pieces: Sequence[Piece]) -> Statistics | None:
        if not cache.has(name):
            return None
        found = cache.get(name, partial(_restored, self.one_pass, self.survey_of(pieces).summary))
        if found and found.client:
            return Statistics.sharded(found.client, list(found.parts))
        return self.merge(list(map(Statistics.whole, found.parts))) if found else None


def _document(encoder: Encoder, moments: Moments) -> Any:
    return {"encoder": encoder.to_document(), "moments": moments.to_document()}


def _restored(one_pass: OnePass, rows: Summary | None, document: Any) -> Moments | None:
    moments = Moments.from_document(document["moments"])
    old, new = Encoder.from_document(document["encoder"]), one_pass.encoder
    if rows is None:
        return moments if old.map is None and new.map is None else None
    if (matrix := carry_matrix(old, new, rows)) is None:
        return None
    if np.array_equal(matrix, np.eye(len(matrix))):
        return moments
    return None if one_pass.basis else _carried(moments, matrix)


def _carried(moments: Moments, matrix: np.ndarray) -> Moments | None:
    """None if the new features would need products that the cells omit."""
    features, omitted = matrix.shape[1], moments.cells.omitted
    matrix = matrix[np.ix_(moments.order, shared_only_first(moments.shared_only, features))]
    if matrix[:omitted, omitted:].any() or matrix[omitted:, :omitted].any():
        return None
    whole = block_diag(matrix, np.eye(moments.n_targets))
    return replace(
        moments,
        cells=moments.cells.transformed(whole, omitted),
        origin=moments.origin @ whole,
        n_features=features,
        shared=moments.shared and _carried(moments.shared, matrix[:omitted, :omitted]),
    )
