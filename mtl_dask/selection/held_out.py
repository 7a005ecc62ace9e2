"""Fit a grid of (ν, λ) on some folds, and find its squared error on another."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from mtl_dask.core.threads import slices, thread_map
from mtl_dask.engine.partitions import Partitions
from mtl_dask.engine.source import chained
from mtl_dask.model import Coefficients
from mtl_dask.moments import Moments
from mtl_dask.moments.statistics import Statistics
from mtl_dask.selection.cross_validation import Split
from mtl_dask.solvers.mixed.grid import BATCH_ENTRIES, DiagonalisedTasks, Grid
from mtl_dask.solvers.mixed.isotropic import IsotropicProblem
from mtl_dask.solvers.mixed.problem import Problem, Structure
from mtl_dask.solvers.mixed.targets import (
    ClassWeight,
    class_weighted,
    regression_moments,
    with_targets,
)

#: With fewer values of ρ, eliminating the tasks anew for each is quicker than diagonalising them.
FEWEST_RHOS = 4


class Solutions(NamedTuple):
    #: Which candidates these are.
    candidates: np.ndarray
    #: The labels of the tasks that were fitted.
    tasks: np.ndarray
    #: Theirs and then a new task's, with the outputs of each candidate side by side.
    coefficients: Coefficients

    def of_tasks(self, labels: np.ndarray) -> Coefficients:
        return self.coefficients.of_tasks(_positions(self.tasks, labels))


@dataclass(frozen=True)
class Folded(ABC):
    """Rows in folds, and the objective to fit. Candidates are rows (ν, λ)."""

    structure: Structure
    class_weight: ClassWeight

    @property
    @abstractmethod
    def targets(self) -> Moments:
        """The moments of the targets alone, weighted as in the objective."""

    @abstractmethod
    def problem(self, folds: Sequence[int]) -> Problem: ...

    @abstractmethod
    def _errors(self, split: Split, candidates: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """Some of the candidates, and the squared error of each of their outputs."""

    def errors(self, splits: Sequence[Split], candidates: np.ndarray) -> np.ndarray:
        """(candidates, splits): the weighted squared error, as a mean over the outputs."""
        errors = np.empty((len(candidates), len(splits)))
        for column, split in enumerate(splits):
            for rows, squares in self._errors(split, candidates):
                errors[rows, column] = squares.reshape(len(rows), -1).mean(axis=1)
        # A perfect fit leaves only rounding error, which may be negative.
        return np.maximum(errors, 0)

    def solutions(self, split: Split, candidates: np.ndarray) -> Iterator[Solutions]:
        """The fits to the training folds alone, in groups that share their ρ."""
        problem, rhos = self.problem(split.training), self._rhos(split, candidates)
        for rho in np.unique(rhos):
            rows = np.flatnonzero(rhos == rho)
            models = problem.solve(rho, candidates[rows, 0].tolist())
            yield Solutions(rows, self._trained(split), _joined(models, axis=1))

    def _trained(self, split: Split) -> np.ndarray:
        targets = self.targets
        trained = np.bincount(targets.task[np.isin(targets.fold, split.training)])
        return targets.tasks[np.flatnonzero(trained)]

    def _rhos(self, split: Split, candidates: np.ndarray) -> np.ndarray:
        tasks = len(self._trained(split))
        # Rounded, so that pairs with the same ratio share a ρ.
        return np.array(
            [float(f"{self.structure.rho(nu, lam, tasks):.14g}") for nu, lam in candidates]
        )


@dataclass(frozen=True)
class FoldedStatistics(Folded):
    """Held-out error is a quadratic form, which each partition adds up where it is."""

    statistics: Statistics

    @cached_property
    def targets(self) -> Moments:
        return self.statistics.view(partial(_weighted_targets, self.class_weight)).gathered()

    def problem(self, folds: Sequence[int]) -> IsotropicProblem:
        return IsotropicProblem.of(
            self.statistics.of_folds(folds), self.structure, self.class_weight
        )

    def solutions(self, split: Split, candidates: np.ndarray) -> Iterator[Solutions]:
        if not (grid := self._grid(split, candidates)):
            yield from super().solutions(split, candidates)
            return
        parts, residuals = self._solved(grid, split)
        tasks, batches = zip(
            *parts.map(partial(_Part.coefficients, residuals=residuals)), strict=True
        )
        new = grid.coefficients(residuals)
        coefficients = _joined([*chained(batches), new], axis=0)
        yield Solutions(np.arange(len(candidates)), np.concatenate(tasks), coefficients)

    def _errors(self, split: Split, candidates: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        if grid := self._grid(split, candidates):
            parts, residuals = self._solved(grid, split)
            squares = parts.map(partial(_Part.squared_errors, residuals=residuals))
            yield np.arange(len(candidates)), np.sum(squares, axis=0)
            return
        held_out = self.statistics.view(partial(held_out_moments, split, self.class_weight))
        tasks = [counts.tasks for counts in held_out.partition_counts]
        for solutions in super().solutions(split, candidates):
            own = [solutions.of_tasks(labels) for labels in tasks]
            squares = held_out.partitions.map(squared_errors, own)
            yield solutions.candidates, sum(squares, np.zeros(1))

    def _grid(self, split: Split, candidates: np.ndarray) -> Grid | None:
        rhos = self._rhos(split, candidates)
        if self.structure.pooling != "partial" or len(set(rhos)) < FEWEST_RHOS:
            return None
        pooled = self.statistics.pooled.of_folds(split.training)
        return Grid.of(pooled, self.structure, candidates[:, 0], rhos)

    def _solved(self, grid: Grid, split: Split) -> tuple[Partitions["_Part"], np.ndarray]:
        parts = self.statistics.partitions.view(partial(_Part, grid, split, self.class_weight))
        return parts, grid.residuals(np.sum(parts.map(_Part.complements), axis=0))


class _Part:
    """One partition's training and held-out rows."""

    def __init__(self, grid: Grid, split: Split, weights: ClassWeight, moments: Moments) -> None:
        # Adding up the training folds first spares a copy of them all.
        moments = Moments.merge([_with_training_as_one(split, moments)])
        training = regression_moments(weights, moments.of_folds(split.training))
        self._training = DiagonalisedTasks(grid, training)
        self._held_out = partial(held_out_moments, split, weights, moments)

    def complements(self) -> np.ndarray:
        return self._training.complements()

    def coefficients(self, residuals: np.ndarray) -> tuple[np.ndarray, list[Coefficients]]:
        return self._training.tasks, self._training.coefficients(residuals)

    def squared_errors(self, residuals: np.ndarray) -> np.ndarray:
        held_out = self._held_out()
        cells = _positions(held_out.tasks, self._training.tasks)
        return self._training.squared_errors(residuals, held_out, cells)


def held_out_moments(split: Split, class_weight: ClassWeight, moments: Moments) -> Moments:
    """One cell with targets for each task, under the class weights of all rows."""
    weighted = class_weighted(moments, class_weight)
    return regression_moments(None, weighted.of_folds([split.held_out]))


def squared_errors(moments: Moments, coefficients: Coefficients) -> np.ndarray:
    """For each output, from one cell with targets and one row of coefficients for each task."""
    cells, n, origin = moments.cells, moments.n_features, moments.origin
    outputs, omitted = coefficients.intercepts.shape[1], cells.omitted
    if not len(cells):
        return np.zeros(outputs)
    target = n + np.arange(outputs) % moments.n_targets

    def of_batch(tasks: slice) -> np.ndarray:
        slopes, intercepts = coefficients.of_tasks(tasks)
        slopes = slopes[..., moments.order]
        scatter, mean = cells[tasks].matrices(), cells.mean[tasks]
        spread = slopes @ scatter[:, :n, :n] - 2 * scatter[:, target, :n]
        squares = np.einsum("ckj,ckj->k", spread, slopes) + scatter[:, target, target].sum(axis=0)
        bias = (slopes @ mean[:, :n, None])[..., 0] - mean[:, target]
        bias += slopes @ origin[:n] + intercepts - origin[target]
        return squares + cells.weight[tasks] @ bias**2

    size = BATCH_ENTRIES // (cells.width * max(cells.width, outputs))
    squares = np.sum(thread_map(of_batch, slices(len(cells), size)), axis=0)
    if omitted:
        # All tasks have the same slopes on the features whose products the cells omit.
        total, slopes = moments.total(), coefficients.slopes[0][:, moments.order[:omitted]]
        between = (cells.mean - total.mean)[:, :omitted] @ slopes.T
        squares += np.einsum("kj,kj->k", slopes @ total.matrices(np.arange(omitted))[0], slopes)
        squares -= cells.weight @ between**2
    return squares


def _with_training_as_one(split: Split, moments: Moments) -> Moments:
    fold = np.where(np.isin(moments.fold, split.training), split.training[0], moments.fold)
    shared = moments.shared and _with_training_as_one(split, moments.shared)
    return replace(moments, fold=fold, shared=shared)


def targets_alone(moments: Moments) -> Moments:
    targets = np.arange(moments.n_features, moments.cells.width)
    cells, origin = moments.cells.select(targets), moments.origin[targets]
    return replace(moments.counts(), cells=cells, origin=origin)


def _weighted_targets(class_weight: ClassWeight, moments: Moments) -> Moments:
    return with_targets(targets_alone(moments), class_weight)


def _joined(parts: Sequence[Coefficients], axis: int) -> Coefficients:
    return Coefficients(*(np.concatenate(each, axis=axis) for each in zip(*parts, strict=True)))


def _positions(known: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return pd.Index(known).get_indexer(pd.Index(labels))
