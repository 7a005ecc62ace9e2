"""The first pass of an iterative fit: its tasks, classes, weights and the features' spread."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter

import numpy as np
import scipy.sparse as sp
from sklearn.utils.sparsefuncs import mean_variance_axis

from mtl_dask.core.block import Block
from mtl_dask.core.matrices import dense
from mtl_dask.core.schema import Schema
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError, require_rows
from mtl_dask.features.constant import varies
from mtl_dask.kernels.compilation import frozen, frozen_floats, kernel
from mtl_dask.moments import Accumulator, Cells, Moments

#: A feature whose mean is so many deviations from zero is shifted before it is multiplied.
FAR = 300


@dataclass(frozen=True)
class Survey:
    #: By task, fold and class. Unless the survey is `complete`, one idle column stands for X.
    moments: Moments
    #: One cell for each feature, over all rows.
    spread: Cells
    #: What X takes in memory.
    nbytes: int
    #: Any one row of X.
    example: np.ndarray

    @classmethod
    def merge(cls, parts: Sequence["Survey"]) -> "Survey":
        spread = Cells.merge([part.spread for part in parts])
        moments = Moments.merge([part.moments for part in parts])
        return cls(
            moments,
            spread,
            sum(part.nbytes for part in parts),
            max(parts, key=attrgetter("nbytes")).example,
        )

    @property
    def centre(self) -> np.ndarray:
        return self.spread.mean[:, 0]

    @property
    def deviation(self) -> np.ndarray:
        """Zero for a feature that varies by no more than rounding."""
        deviation = np.sqrt(self.spread.scatter[:, 0] / self.spread.weight)
        return np.where(varies(self.centre, deviation, self.example), deviation, 0.0)


def survey(source: Source, classes: bool, folds: int, complete: bool) -> Survey:
    """With `classes`, y holds labels. A `complete` survey has the moments of the features too."""
    work = partial(_survey, source.schema, classes, folds, complete)
    found = scan(source, work, Survey.merge, "Surveying")
    require_rows(len(found.moments.cells))
    return found


def _survey(
    schema: Schema, classes: bool, folds: int, complete: bool, blocks: Iterator[Block]
) -> Survey:
    features = schema.numeric if complete else ("",)
    accumulator = Accumulator(
        features,
        () if classes else schema.target,
        folds,
        frequency_weights=schema.frequency_weights,
    )
    spread, nbytes = Cells.zeros(len(schema.numeric), 1), 0
    example = np.zeros(len(schema.numeric))
    for block in blocks:
        example = dense(block.X[:1])[0].astype(np.float64)
        accumulator.add(block if complete else replace(block, X=np.zeros((len(block), 1))))
        spread.add(_spread(block, schema.numeric), np.arange(len(spread)))
        nbytes += 2 * block.X.data.nbytes if sp.issparse(block.X) else block.X.nbytes
    return Survey(accumulator.result(), spread, nbytes, example)


def _spread(block: Block, names: Sequence[str]) -> Cells:
    weight = block.weights
    if not (total := weight.sum()):
        block.require_finite(block.X, names)
        return Cells.zeros(len(names), 1)
    if sp.issparse(block.X):
        block.require_finite(block.X, names)
        X = block.X.astype(np.float64)
        X.sum_duplicates()
        mean, variance = mean_variance_axis(X, 0, weight)
    else:
        mean, variance = _mean_and_variance(frozen_floats(block.X), frozen(weight))
    if not np.isfinite(variance).all():
        block.require_finite(block.X, names)
        raise DataError("the data holds values too large to add up as float64")
    return Cells(np.full(len(mean), total), mean[:, None], total * np.maximum(variance, 0)[:, None])


@kernel
def _mean_and_variance(X: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows are taken less the heaviest, so that a large offset cancels before squaring."""
    anchor = X[weight.argmax()].astype(np.float64)
    sums, squares = np.zeros(len(anchor)), np.zeros(len(anchor))
    for row in range(len(X)):
        share = weight[row]
        for j in range(len(anchor)):
            gap = X[row, j] - anchor[j]
            sums[j] += share * gap
            squares[j] += share * gap * gap
    total = weight.sum()
    for j in range(len(anchor)):
        sums[j] /= total
        squares[j] = squares[j] / total - sums[j] ** 2
        sums[j] += anchor[j]
    return sums, squares
