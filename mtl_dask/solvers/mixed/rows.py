"""Labelled rows in memory, from which dual problems are posed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from mtl_dask.core.block import Block, as_numbers
from mtl_dask.core.labels import LabelCodes
from mtl_dask.core.matrices import stacked
from mtl_dask.core.schema import Schema
from mtl_dask.moments import Accumulator, Moments
from mtl_dask.solvers.mixed.dual import DualFeatures, DualProblem
from mtl_dask.solvers.mixed.problem import Structure
from mtl_dask.solvers.mixed.targets import ClassWeight, class_factors, class_totals


@dataclass(frozen=True)
class Rows:
    """Rows of positive weight, sorted by task."""

    #: Their labels, weights and counts, as moments with no columns.
    counts: Moments
    X: Any
    #: (rows, outputs): the target, or ±1 for each class.
    targets: np.ndarray
    task: np.ndarray
    label: np.ndarray
    fold: np.ndarray
    weight: np.ndarray

    @classmethod
    def of(
        cls,
        blocks: Sequence[Block],
        schema: Schema,
        classifies: bool,
        known_classes: np.ndarray | None = None,
    ) -> Self:
        counter = Accumulator(
            (), () if classifies else schema.target, frequency_weights=schema.frequency_weights
        )
        for block in blocks:
            if not np.isfinite(block.X.sum()):
                block.require_finite(block.X, schema.numeric)
            counter.add(replace(block, X=np.empty((len(block), 0))))
        counts = Moments.merge([counter.result()]).counts()
        counts = counts if known_classes is None else counts.with_classes(known_classes)
        tasks, classes = LabelCodes("task", counts.tasks), LabelCodes("class", counts.classes)

        def columns(block: Block) -> tuple[np.ndarray, ...]:
            zeros = np.zeros(len(block), np.intp)
            label = classes.find(block.y, block) if classifies else zeros
            offset = 0.0 if block.offset is None else block.offset
            return (
                counts.signs()[label]
                if classifies
                else (as_numbers(block.y, "y") - offset)[:, None],
                zeros if block.task is None else tasks.find(block.task, block),
                label,
                zeros if block.fold is None else block.fold,
                block.weights,
            )

        X = stacked([block.X for block in blocks])
        targets, task, label, fold, weight = map(
            np.concatenate, zip(*map(columns, blocks), strict=True)
        )
        rows = cls(counts, X, targets.astype(float), task, label, fold, weight)
        order = np.argsort(task, kind="stable")
        return rows.take(order[weight[order] > 0])

    def take(self, rows: np.ndarray) -> Self:
        arrays = ("X", "targets", "task", "label", "fold", "weight")
        return replace(self, **{name: getattr(self, name)[rows] for name in arrays})

    def suit_dual(self, structure: Structure) -> bool:
        """Whether products of rows keep the digits of a typical feature's variation."""
        if structure.standardize:
            return True
        X = self.X.astype(np.float64, copy=False)
        squares = (X**2).mean(axis=0) if sp.issparse(X) else np.einsum("ij,ij->j", X, X) / len(X)
        variances = squares - X.mean(axis=0) ** 2
        varying = variances[variances > 0]
        return len(varying) > 0 and bool(squares.mean() < 1e5 * np.median(varying))

    def class_weighted(self, class_weight: ClassWeight) -> np.ndarray:
        """Each row's weight in the objective."""
        totals = class_totals(self.task, self.label, self.weight, self.counts)
        factors = class_factors(totals, self.counts.classes, class_weight)
        return self.weight * factors[self.task, self.label]

    def problem(self, structure: Structure, class_weight: ClassWeight) -> DualProblem:
        features = DualFeatures.of(self.X, self.weight, structure.standardize)
        bounds = np.append(np.unique(self.task, return_index=True)[1], len(self.task))
        observations = self.weight.sum() if self.counts.frequency_weights else len(self.weight)
        weight = self.class_weighted(class_weight)
        return DualProblem(features, self.targets, weight, bounds, structure, observations)
