"""The features' mean and variance, which set the coordinates that priors refer to."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.core.matrices import dense
from mtl_dask.features.constant import varies
from mtl_dask.moments import Moments


class Standardization(NamedTuple):
    #: The mean is origin + mean, kept apart so that a large offset costs it no digits.
    origin: np.ndarray
    mean: np.ndarray
    #: One for a feature that is constant.
    variance: np.ndarray

    @classmethod
    def of(cls, moments: Moments) -> "Standardization":
        place = np.argsort(moments.order)
        mean, deviation = (values[place] for values in moments.mean_and_deviation())
        return cls.from_deviation(moments.origin[place], mean, deviation)

    @classmethod
    def of_blocks(cls, blocks: Sequence[Block]) -> "Standardization":
        origin = dense(blocks[0].X[:1])[0].astype(np.float64)
        sums = np.zeros((2, len(origin)))
        for block in blocks:
            gaps = dense(block.X) - origin
            sums += block.weights @ gaps, block.weights @ gaps**2
        mean, squares = sums / sum(block.weights.sum() for block in blocks)
        return cls.from_deviation(origin, mean, np.sqrt(np.maximum(squares - mean**2, 0)))

    @classmethod
    def from_deviation(
        cls, origin: np.ndarray, mean: np.ndarray, deviation: np.ndarray
    ) -> "Standardization":
        return cls(
            origin, mean, np.where(varies(origin + mean, deviation, origin), deviation**2, 1.0)
        )
