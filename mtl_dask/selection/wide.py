"""Held-out error from the rows themselves, where they are fewer than their features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mtl_dask.engine.few_rows import if_wide
from mtl_dask.engine.source import Source
from mtl_dask.model.products import row_scores
from mtl_dask.moments import Cells, Moments
from mtl_dask.selection.cross_validation import Split
from mtl_dask.selection.held_out import Folded
from mtl_dask.solvers.mixed.problem import Problem
from mtl_dask.solvers.mixed.rows import Rows

#: Up to this many features, moments are cheap however few the rows.
WIDEST_MOMENTS = 256


def held_if_wide(source: Source) -> Source | None:
    """The encoded source read into memory, where a search is better off with its rows."""
    if len(source.schema.numeric) <= WIDEST_MOMENTS or len(source.schema.target) > 1:
        return None
    return if_wide(source)


@dataclass(frozen=True)
class FoldedRows(Folded):
    rows: Rows

    @cached_property
    def targets(self) -> Moments:
        rows, ones = self.rows, np.ones(len(self.rows.task), np.int64)
        weight = rows.class_weighted(self.class_weight)
        cells = Cells(weight, rows.targets[:, :1], np.zeros((len(ones), 1)))
        keys = rows.counts.tasks, rows.counts.classes, rows.task, rows.fold, rows.label
        return Moments.merge([Moments(*keys, ones, cells, np.zeros(1), 0)])

    def problem(self, folds: Sequence[int]) -> Problem:
        rows = self.rows.take(np.flatnonzero(np.isin(self.rows.fold, folds)))
        return rows.problem(self.structure, self.class_weight)

    def _errors(self, split: Split, candidates: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        chosen = np.flatnonzero(self.rows.fold == split.held_out)
        held_out, weight = self.rows.take(chosen), self.rows.class_weighted(self.class_weight)
        tasks, codes = np.unique(held_out.task, return_inverse=True)
        for solutions in self.solutions(split, candidates):
            scores = row_scores(held_out.X, codes, solutions.of_tasks(self.targets.tasks[tasks]))
            gaps = scores - np.tile(held_out.targets, len(solutions.candidates))
            yield solutions.candidates, weight[chosen] @ gaps**2
