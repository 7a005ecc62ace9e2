"""The features' mean and variance, which set the coordinates that priors refer to."""

from typing import NamedTuple

import numpy as np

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
    def from_deviation(
        cls, origin: np.ndarray, mean: np.ndarray, deviation: np.ndarray
    ) -> "Standardization":
        return cls(
            origin, mean, np.where(varies(origin + mean, deviation, origin), deviation**2, 1.0)
        )
