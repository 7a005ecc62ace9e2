"""All that an encoder learns from rows, in a form that can be merged and stored."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import compress
from typing import Any, Self

import numpy as np

from mtl_dask.core import labels
from mtl_dask.core.block import Block
from mtl_dask.core.matrices import dense
from mtl_dask.core.schema import Schema
from mtl_dask.features.categories import Counts
from mtl_dask.features.dates import DATE_COLUMNS, date_columns, distinct_days
from mtl_dask.features.sides import checked_sides
from mtl_dask.kernels.compilation import frozen, frozen_floats, kernel


@dataclass(frozen=True, eq=False)
class Summary:
    """The merged summaries of the pieces of some data give the same encoder as that of the whole.

    It does not depend on the settings, except those that give columns their roles.
    Rows of weight zero are left out.
    """

    schema: Schema
    #: Three rows: the weighted sum of the values, their weight, and the number of gaps. There is
    #: a column for each numeric feature, then DATE_COLUMNS for each date.
    totals: np.ndarray
    #: (dates, 2): the least and the greatest day, and hour of the day.
    earliest: np.ndarray
    latest: np.ndarray
    counts: tuple[Counts, ...]
    #: The distinct tasks, where there are categories, whose width must suit their number.
    tasks: np.ndarray

    @classmethod
    def of(cls, schema: Schema, blocks: Iterable[Block]) -> Self:
        summary = cls.empty(schema)
        for block in blocks:
            summary = cls.merge(
                [summary, cls._of_block(schema, checked_sides(schema, block).counted())]
            )
        return summary

    @classmethod
    def empty(cls, schema: Schema) -> Self:
        totals = np.zeros((3, len(schema.numeric) + len(schema.dates) * len(DATE_COLUMNS)))
        unknown, none = np.full((len(schema.dates), 2), np.nan), np.empty(0, np.int64)
        counts = tuple(Counts(name, none.astype(object), none, 0) for name in schema.categories)
        return cls(schema, totals, unknown, unknown, counts, none)

    @classmethod
    def _of_block(cls, schema: Schema, block: Block) -> Self:
        X, weight = dense(block.X), block.weights
        totals = [_totals(frozen_floats(X), frozen(weight))]
        if not np.isfinite(totals[0]).all():
            block.require_finite(np.where(np.isnan(X), 0, X), schema.numeric)
        earliest, latest = np.empty((2, len(schema.dates), 2))
        for number, name in enumerate(schema.dates):
            codes, days = distinct_days(name, block)
            totals.append(_totals(frozen(date_columns(days)), frozen(np.bincount(codes, weight))))
            times = np.column_stack([days, days % 1 * 24])
            earliest[number] = np.fmin.reduce(times, initial=np.nan)
            latest[number] = np.fmax.reduce(times, initial=np.nan)
        counts = tuple(Counts.of(name, block) for name in schema.categories)
        tasks = np.empty(0, np.int64)
        if counts and block.task is not None:
            _, tasks = labels.distinct(block.task, block, "task")
        return cls(schema, np.hstack(totals), earliest, latest, counts, tasks)

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """The summary of all the parts' rows, which must have the same columns."""
        return cls(
            parts[0].schema,
            np.sum([part.totals for part in parts], axis=0),
            np.fmin.reduce([part.earliest for part in parts]),
            np.fmax.reduce([part.latest for part in parts]),
            tuple(map(Counts.merge, zip(*(part.counts for part in parts), strict=True))),
            labels.union([part.tasks for part in parts], "task")[0],
        )

    @property
    def means(self) -> np.ndarray:
        """Zero for a column with no values."""
        total, weight, _ = self.totals
        return np.divide(total, weight, out=np.zeros_like(total), where=weight > 0)

    @property
    def columns_with_gaps(self) -> tuple[str, ...]:
        """Among the numeric columns, then the dates."""
        gaps, numeric = self.totals[2], self.schema.numeric
        dates = compress(self.schema.dates, gaps[len(numeric) :: len(DATE_COLUMNS)])
        return (*compress(numeric, gaps), *dates)

    def to_document(self) -> dict[str, Any]:
        """JSON values and arrays, for `documents.dump`."""
        return asdict(self)

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        counts = tuple(Counts(**fields) for fields in document["counts"])
        fields: dict[str, Any] = {"schema": Schema.from_json(document["schema"]), "counts": counts}
        return cls(**document | fields)


@kernel
def _totals(X: np.ndarray, weight: np.ndarray) -> np.ndarray:
    total, present, gaps = np.zeros(X.shape[1]), np.zeros(X.shape[1]), np.zeros(X.shape[1])
    for row in range(len(X)):
        share = weight[row]
        for j in range(X.shape[1]):
            gap = np.isnan(X[row, j])
            total[j] += 0.0 if gap else share * X[row, j]
            present[j] += 0.0 if gap else share
            gaps[j] += 1.0 if gap else 0.0
    return np.stack((total, present, gaps))
