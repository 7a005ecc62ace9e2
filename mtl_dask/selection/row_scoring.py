"""Metrics that need rows, for every candidate of a search in one pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from mtl_dask.core.block import Block, as_numbers
from mtl_dask.core.labels import LabelCodes
from mtl_dask.core.limits import require_memory
from mtl_dask.core.threads import slices, thread_count
from mtl_dask.engine.executor import current_client
from mtl_dask.engine.label_columns import columns_as_tasks
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source
from mtl_dask.metrics import ranking
from mtl_dask.metrics.histogram import FEWEST_BINS
from mtl_dask.metrics.ranking import Ranking
from mtl_dask.metrics.scores import defined_mean, macro_areas
from mtl_dask.model import Coefficients
from mtl_dask.model.products import row_scores
from mtl_dask.selection.cross_validation import Split
from mtl_dask.selection.held_out import Folded

#: The most scores, of rows × candidates, that are worked on at once.
PIECE_ENTRIES = 2**21


class _Sums(NamedTuple):
    #: (splits, classes) weights, and (splits, classes, candidates) weighted hits or errors.
    weight: np.ndarray
    total: np.ndarray
    #: By split, then by candidate and output.
    rankings: list[list[Ranking]]


@dataclass(frozen=True)
class _RowScoring:
    scoring: str
    folds: list[int]
    #: For each split, the outputs of all candidates side by side.
    models: list[Coefficients]
    candidates: int
    tasks: LabelCodes
    classes: LabelCodes
    room: int

    def __call__(self, blocks: Iterator[Block]) -> _Sums:
        shape, columns = (len(self.folds), len(self.classes.labels)), self.models[0].slopes.shape[1]
        ranked = columns if _ranks(self.scoring) else 0
        rankings = [[Ranking(self.room) for _ in range(ranked)] for _ in self.folds]
        sums = _Sums(np.zeros(shape), np.zeros((*shape, self.candidates)), rankings)
        for block in map(Block.counted, blocks):
            fold, codes = block.fold, np.zeros(len(block), np.intp)
            if block.task is not None:
                codes = self.tasks.find(block.task, block)
            # In order of task, each task's many coefficients are fetched from memory once.
            order = np.argsort(codes, kind="stable")
            for split, held_out in enumerate(self.folds):
                rows = order[fold[order] == held_out]
                for piece in slices(len(rows), PIECE_ENTRIES // columns):
                    self._add(sums, split, block.take(rows[piece]), codes[rows[piece]])
        return sums

    def _add(self, sums: _Sums, split: int, block: Block, codes: np.ndarray) -> None:
        scores = row_scores(block.X, codes, self.models[split])
        if block.offset is not None:
            scores += block.offset[:, None]
        weight = block.weights
        outputs, label = scores.shape[1] // self.candidates, np.zeros(len(block), np.intp)
        if self.scoring == "mae":
            values = np.abs(scores - as_numbers(block.y, "the target")[:, None])
        else:
            label = self.classes.find(block.y, block)
            if _ranks(self.scoring):
                group = codes * self.scoring.startswith("mean_task_")
                positives = [label == k for k in (range(outputs) if outputs > 1 else [1])]
                for column, each in enumerate(sums.rankings[split]):
                    each.add(group, scores[:, column].copy(), positives[column % outputs], weight)
                return
            chosen = (
                scores.reshape(len(block), -1, outputs).argmax(2) if outputs > 1 else scores > 0
            )
            values = chosen == label[:, None]
        by_class = (label == np.arange(len(self.classes.labels))[:, None]) * weight
        sums.weight[split] += by_class.sum(axis=1)
        sums.total[split] += by_class @ values


def held_out_row_scores(
    source: Source, folded: Folded, splits: Sequence[Split], pairs: np.ndarray, scoring: str
) -> np.ndarray:
    """(candidates, splits): the metric on the held-out rows among encoded ones."""
    moments, candidates = folded.targets, len(pairs)
    outputs = len(moments.classes) if len(moments.classes) > 2 else 1
    tasks, columns = len(moments.tasks), candidates * outputs
    groups = tasks if scoring.startswith("mean_task_") else 1
    runs = 1 if current_client() else min(thread_count(), len(source.parts))
    coefficient_bytes = 8 * tasks * (len(source.schema.numeric) + 1)
    per_column = coefficient_bytes + 16 * FEWEST_BINS * groups * (runs + 1)
    require_memory(
        (len(splits) + 2) * columns * per_column,
        f"Scoring {candidates:,} candidates by {scoring} on {tasks:,} tasks",
        'Try fewer candidates, or the scoring "mse", which keeps none of them.',
    )
    models = []
    for split in splits:
        slopes = np.empty((tasks, candidates, outputs, len(source.schema.numeric)))
        intercepts = np.empty(slopes.shape[:3])
        for solutions in folded.solutions(split, pairs):
            found, rows = solutions.of_tasks(moments.tasks), solutions.candidates
            slopes[:, rows] = found.slopes.reshape(tasks, len(rows), outputs, -1)
            intercepts[:, rows] = found.intercepts.reshape(tasks, len(rows), outputs)
        models.append(
            Coefficients(slopes.reshape(tasks, columns, -1), intercepts.reshape(tasks, -1))
        )

    codes = LabelCodes("task", moments.tasks), LabelCodes("class", moments.classes)
    folds, room = [split.held_out for split in splits], ranking.ROOM // (len(splits) * columns)
    job = _RowScoring(scoring, folds, models, candidates, *codes, room)
    source = columns_as_tasks(source) if len(source.schema.target) > 1 else source
    sums = scan(source, job, partial(_merge, groups), "Scoring candidates")
    if _ranks(scoring):
        metric = scoring.removeprefix("mean_task_")
        areas = [
            [getattr(macro_areas(ranked[piece], groups), metric) for ranked in sums.rankings]
            for piece in slices(columns, outputs)
        ]
        return defined_mean(np.moveaxis(np.array(areas), 2, 0))
    if scoring == "balanced_accuracy":
        present = np.where(sums.weight > 0, sums.weight, np.nan)
        return defined_mean((sums.total / present[:, :, None]).transpose(1, 2, 0))
    return sums.total.sum(axis=1).T / sums.weight.sum(axis=1)


def _ranks(scoring: str) -> bool:
    return scoring.endswith(("auc", "average_precision"))


def _merge(groups: int, parts: Sequence[_Sums]) -> _Sums:
    weights, totals, rankings = zip(*parts, strict=True)
    same = [np.arange(groups)] * len(parts)
    merged = [
        [Ranking.merge(column, same) for column in zip(*split, strict=True)]
        for split in zip(*rankings, strict=True)
    ]
    return _Sums(np.sum(weights, axis=0), np.sum(totals, axis=0), merged)
