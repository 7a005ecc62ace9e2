"""Held-out error from the rows themselves, where they are fewer than their features."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.engine.few_rows import if_wide
from mtl_dask.engine.source import Source, chained
from mtl_dask.model.products import row_scores
from mtl_dask.selection.cross_validation import Split, problem_solutions
from mtl_dask.solvers.mixed.grid import Solutions
from mtl_dask.solvers.mixed.problem import Structure
from mtl_dask.solvers.mixed.rows import Rows
from mtl_dask.solvers.mixed.targets import ClassWeight

#: Up to this many features, moments are cheap however few the rows.
WIDEST_MOMENTS = 256


def held_if_wide(sources: Sequence[Source]) -> list[Source] | None:
    """The encoded sources read into memory, where a search is better off with their rows."""
    schema = sources[0].schema
    if len(schema.numeric) <= WIDEST_MOMENTS or len(schema.target) > 1:
        return None
    held = []
    for source in sources:
        if (rows := if_wide(source)) is None:
            return None
        held.append(rows)
    return held


def without_features(source: Source) -> Source:
    return source.map(_without_features, replace(source.schema, numeric=()))


def _without_features(block: Block) -> Block:
    return replace(block, X=np.empty((len(block), 0)))


def rows_of(held: Sequence[Source], classifies: bool) -> Rows:
    return Rows.of(chained(source.blocks() for source in held), held[0].schema, classifies)


def dual_solutions(
    rows: Rows,
    split: Split,
    structure: Structure,
    class_weight: ClassWeight,
    candidates: np.ndarray,
) -> Iterator[Solutions]:
    training = rows.take(np.flatnonzero(np.isin(rows.fold, split.training)))
    problem = training.problem(structure, class_weight)
    return problem_solutions(problem, training.task, len(rows.counts.tasks), candidates)


def dual_errors(
    rows: Rows,
    splits: Sequence[Split],
    structure: Structure,
    class_weight: ClassWeight,
    candidates: np.ndarray,
) -> np.ndarray:
    """As `held_out_errors`."""
    errors, weight = np.empty((len(candidates), len(splits))), rows.class_weighted(class_weight)
    for column, split in enumerate(splits):
        chosen = np.flatnonzero(rows.fold == split.held_out)
        held_out = rows.take(chosen)
        tasks, codes = np.unique(held_out.task, return_inverse=True)
        for which, of_tasks in dual_solutions(rows, split, structure, class_weight, candidates):
            scores = row_scores(held_out.X, codes, of_tasks(tasks))
            gaps = scores.reshape(len(codes), len(which), -1) - held_out.targets[:, None]
            errors[which, column] = weight[chosen] @ (gaps**2).mean(axis=2)
    return errors
