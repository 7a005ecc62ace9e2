"""The two things that a run adds up over rows and caches: a survey, and moments."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from mtl_dask.core.block import Block
from mtl_dask.core.schema import Schema
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source
from mtl_dask.features import Encoder, Summary
from mtl_dask.features.carry import carry_matrix
from mtl_dask.moments import Cells, Moments
from mtl_dask.pipeline.registry.workdir import digest
from mtl_dask.pipeline.training.holdout import Halves, Holdout, scan_halves
from mtl_dask.pipeline.training.window import Piece, days_in


@dataclass(frozen=True)
class Census:
    #: None for arrays, which need no encoding.
    summary: Summary | None
    #: The rows of each day.
    days: Counter[int]
    #: The most tasks in any one block, which tells how large moments are likely to be.
    tasks: int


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

    def dump(self, total: Census) -> Any:
        return [total.summary and total.summary.to_document(), [*total.days.items()], total.tasks]

    def restore(self, document: Any, pieces: Sequence[Piece]) -> Census:
        summary, days, tasks = document
        return Census(summary and Summary.from_document(summary), Counter(dict(days)), tasks)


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

    estimator: Any
    encoder: Encoder
    holdout: Holdout
    tasks: int
    survey_of: Callable[[Sequence[Piece]], Census]

    def __post_init__(self) -> None:
        estimator = self.estimator
        weighted = getattr(estimator, "class_weight", None) is not None
        folded = estimator.deals_folds(self.encoder)
        self.name = digest(type(estimator).__name__, weighted, folded, self.holdout)

    def scan(self, source: Source) -> Halves:
        return scan_halves(self.estimator, source, self.encoder, self.holdout)

    def merge(self, parts: Sequence[Halves]) -> Halves:
        return Halves(*map(Moments.merge, zip(*parts, strict=True)))

    def scaled(self, total: Halves, factor: float) -> Halves:
        return Halves(*(half.reweighted(factor) for half in total))

    def projected_bytes(self, rows: int) -> int:
        return Cells.projected_bytes(min(2 * self.tasks, rows), len(self.encoder.names) + 1)

    def dump(self, total: Halves) -> Any:
        halves = [half.to_document() for half in total]
        return {"encoder": self.encoder.to_document(), "halves": halves}

    def restore(self, document: Any, pieces: Sequence[Piece]) -> Halves | None:
        halves = list(map(Moments.from_document, document["halves"]))
        old, new = Encoder.from_document(document["encoder"]), self.encoder
        if (summary := self.survey_of(pieces).summary) is None:
            return Halves(*halves) if old.map is None and new.map is None else None
        if (matrix := carry_matrix(old, new, summary)) is None:
            return None
        if np.array_equal(matrix, np.eye(len(matrix))):
            return Halves(*halves)
        return Halves(*(_carried(half, matrix) for half in halves))


def _carried(moments: Moments, matrix: np.ndarray) -> Moments:
    whole = block_diag(matrix, np.eye(moments.n_targets))
    cells, origin = moments.cells.transformed(whole), moments.origin @ whole
    return replace(moments, cells=cells, origin=origin, n_features=matrix.shape[1])
