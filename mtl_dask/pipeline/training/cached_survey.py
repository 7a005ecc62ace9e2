"""The survey of a window's rows, as a run adds it up and caches it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import pandas as pd

from mtl_dask.core.block import Block
from mtl_dask.core.schema import Schema
from mtl_dask.engine.partitions import Partitions
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source
from mtl_dask.features import Summary
from mtl_dask.pipeline.training.cache import Cache
from mtl_dask.pipeline.training.window import Piece, days_in
from mtl_dask.selection.ageing import reweighted_summary


@dataclass(frozen=True)
class WindowSurvey:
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
class SurveyAggregator:
    schema: Schema
    time: str | None
    name: str = "survey"

    def scan(self, source: Source) -> WindowSurvey:
        return scan(source, partial(_survey, self.schema, self.time), self.merge)

    @staticmethod
    def merge(parts: Sequence[WindowSurvey]) -> WindowSurvey:
        summaries = [part.summary for part in parts if part.summary]
        days = sum((part.days for part in parts), Counter[int]())
        summary = Summary.merge(summaries) if summaries else None
        return WindowSurvey(summary, days, max(part.tasks for part in parts))

    def scaled(self, total: WindowSurvey, factor: float) -> WindowSurvey:
        return replace(total, summary=reweighted_summary(total.summary, factor))

    def projected_bytes(self, rows: int) -> int:
        return 4096 + 64 * len(self.schema.features)

    def put(self, cache: Cache, name: str, total: WindowSurvey, at_most: int) -> None:
        cache.put(name, Partitions([total]), WindowSurvey.to_document, at_most)

    def get(self, cache: Cache, name: str, pieces: Sequence[Piece]) -> WindowSurvey | None:
        found = cache.get(name, WindowSurvey.from_document)
        return found.gathered()[0] if found else None


def _survey(schema: Schema, time: str | None, blocks: Iterator[Block]) -> WindowSurvey:
    survey = WindowSurvey(Summary.empty(schema) if schema.tabular else None, Counter(), 1)
    for block in blocks:
        days = pd.Series(days_in(block, time)).value_counts().to_dict() if time else {0: len(block)}
        summary = Summary.of(schema, [block]) if schema.tabular else None
        tasks = 1 if block.task is None else len(pd.unique(block.task))
        survey = SurveyAggregator.merge([survey, WindowSurvey(summary, Counter(days), tasks)])
    return survey
