"""Cross-validate penalties from per-fold moments: held-out error is a quadratic form."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mtl_dask.core.threads import slices, thread_map
from mtl_dask.engine.label_columns import columns_as_tasks, signed_columns
from mtl_dask.engine.source import Source
from mtl_dask.moments import Moments
from mtl_dask.moments.scanning import scan_moments
from mtl_dask.solvers.mixed.grid import BATCH_ENTRIES, OfTasks, Solutions, solve_grid
from mtl_dask.solvers.mixed.isotropic import IsotropicProblem
from mtl_dask.solvers.mixed.problem import Problem, Structure
from mtl_dask.solvers.mixed.rows import Rows
from mtl_dask.solvers.mixed.targets import ClassWeight, with_targets

FOLDS = 5


class Split(NamedTuple):
    training: np.ndarray
    held_out: int


def each_against_the_rest(data: Moments | Rows) -> list[Split]:
    folds = np.unique(data.fold)
    return [Split(folds[folds != each], each) for each in folds if len(folds) > 1]


def each_after_the_last(data: Moments | Rows) -> list[Split]:
    folds = np.unique(data.fold)
    return [Split(folds[folds < each], each) for each in folds[1:]]


def fold_moments(
    source: Source,
    classifies: bool,
    class_weight: ClassWeight,
    folds: int = 1,
) -> Moments:
    """The one pass over encoded rows that a proximal model needs."""
    accumulate = partial(scan_moments, folds=folds)
    if len(source.schema.target) == 1:
        return accumulate(source, classes=classifies)
    if not classifies:
        return accumulate(source).targets_as_tasks()
    source, classes = signed_columns(source)
    if class_weight is None:
        return replace(accumulate(source).targets_as_tasks(), classes=classes)
    # Class weights differ between the columns, which then cannot share their moments.
    moments = accumulate(columns_as_tasks(source), classes=True)
    return replace(moments.with_classes(np.array([-1, 1])), classes=classes)


def split_solutions(
    moments: Moments,
    split: Split,
    structure: Structure,
    class_weight: ClassWeight,
    candidates: np.ndarray,
) -> Iterator[Solutions]:
    """Each row (ν, λ) fitted on the training folds alone. Task codes are those of `moments`."""
    training = moments.select(np.isin(moments.fold, split.training))
    problem = IsotropicProblem.of(training, structure, class_weight)
    return problem_solutions(problem, training.task, len(moments.tasks), candidates)


def problem_solutions(
    problem: Problem, trained: np.ndarray, tasks: int, candidates: np.ndarray
) -> Iterator[Solutions]:
    codes = codes_in_fit(trained, tasks)
    for rows, of_tasks in solve_grid(problem, *candidates.T):
        yield Solutions(rows, recoded(of_tasks, codes))


def codes_in_fit(trained: np.ndarray, tasks: int) -> np.ndarray:
    """Each task's code in a fit that had only those in `trained`, or -1 if it is new to it."""
    codes, trained = np.full(tasks, -1), np.unique(trained)
    codes[trained] = np.arange(len(trained))
    return codes


def recoded(of_tasks: OfTasks, codes: np.ndarray) -> OfTasks:
    return lambda wanted: of_tasks(codes[wanted])


def held_out_errors(
    moments: Moments,
    splits: Sequence[Split],
    structure: Structure,
    class_weight: ClassWeight,
    candidates: np.ndarray,
) -> np.ndarray:
    """(candidates, splits): the weighted squared error, as a mean over the outputs."""
    weighted = with_targets(moments, class_weight).collapsed(folds=False)
    errors, width = np.empty((len(candidates), len(splits))), weighted.cells.width
    for column, split in enumerate(splits):
        cells = np.flatnonzero(weighted.fold == split.held_out)
        for rows, of_tasks in split_solutions(moments, split, structure, class_weight, candidates):
            size = BATCH_ENTRIES // (width * max(width, len(rows) * weighted.n_targets))
            batches = [cells[batch] for batch in slices(len(cells), size)]
            squares = thread_map(partial(squared_errors, weighted, of_tasks), batches)
            errors[rows, column] = np.sum(squares, axis=0).reshape(len(rows), -1).mean(axis=1)
    # A perfect fit leaves only rounding error, which may be negative.
    return np.maximum(errors, 0)


def squared_errors(moments: Moments, of_tasks: OfTasks, batch: np.ndarray) -> np.ndarray:
    cells, n = moments.cells[batch], moments.n_features
    slopes, intercepts = of_tasks(moments.task[batch])
    target = n + np.arange(slopes.shape[1]) % moments.n_targets
    scatter, origin = cells.matrices(), moments.origin
    spread = slopes @ scatter[:, :n, :n]
    spread -= 2 * scatter[:, target, :n]
    squares = np.einsum("ckj,ckj->k", spread, slopes) + scatter[:, target, target].sum(axis=0)
    bias = (slopes @ cells.mean[:, :n, None])[..., 0] - cells.mean[:, target]
    bias += slopes @ origin[:n] + intercepts - origin[target]
    return squares + cells.weight @ bias**2
